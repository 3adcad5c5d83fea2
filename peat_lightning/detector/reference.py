"""The FP64 answer to a case, and each element's budget. PyTorch's kernel in the dtype is never the yardstick."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from peat_lightning.detector.case import Case
from peat_lightning.detector.options import PRECISION_UNITS, Options
from peat_lightning.faults.precision import PRECISIONS
from peat_lightning.ops.base import OUTPUT, Call
from peat_lightning.ops.rounding import Budget, Rounding


@dataclass(frozen=True)
class Reference:
    results: dict[str, Tensor]
    budgets: dict[str, Budget]
    rounding: Rounding
    #: Running statistics after the call, and how far they may be off.
    state: dict[str, tuple[Tensor, Tensor]]
    #: Why the case cannot be judged, if it cannot.
    obstacle: str | None


def reference_for(case: Case, options: Options) -> Reference:
    def wide(tensor: Tensor) -> Tensor:
        moved = tensor.to(options.reference_device)
        return moved.double() if tensor.is_floating_point() else moved

    call, rounding = case.call.map(wide), _rounding(case, options)
    grad_output = None if case.grad_output is None else wide(case.grad_output)
    results = call.op.reference(call, grad_output)
    budgets = call.op.budgets(call, grad_output, results, rounding)
    for change, floor in _accepted_changes(case, options):
        moved = call.replace(
            **{
                operand.argument: wide(call.op.rounded(operand.argument, case.call[operand.argument], change))
                for operand in call.operands
            }
        )
        answers = call.op.reference(moved, None if case.grad_output is None else wide(change(case.grad_output)))
        for name, value in results.items():
            budgets[name].limit.add_((answers[name] - value).abs_().nan_to_num_(0.0, 0.0).add_(floor))
    return Reference(results, budgets, rounding, _state(call, rounding), _obstacle(case, results, budgets))


def _rounding(case: Case, options: Options) -> Rounding:
    formats = [torch.finfo(dtype) for dtype in case.dtypes]
    unit = max(format.eps / 2 for format in formats)
    step = max(format.smallest_normal * format.eps for format in formats)
    # Given wider parameters, a product's kernel narrows them first, as autocast does.
    operand_unit = unit if len(formats) > 1 and case.call.op.autocasts else 0.0
    if options.precision and PRECISION_UNITS[options.precision] > unit:
        unit = operand_unit = PRECISION_UNITS[options.precision]
        step = max(step, 2.0**-24) if options.precision == "fp16" else step
    return Rounding(unit, step, operand_unit, transformed="winograd" in options.allow)


def _accepted_changes(case: Case, options: Options) -> list[tuple[Callable[[Tensor], Tensor], float]]:
    """What `allow` lets the kernel do to its operands, each with what it may take from any result."""
    changes: list[tuple[Callable[[Tensor], Tensor], float]] = []
    if options.precision:
        changes.append((PRECISIONS[options.precision], 0.0))
    if "flush_denormals" in options.allow:
        floor = max(torch.finfo(dtype).smallest_normal for dtype in case.dtypes)
        changes.append((lambda tensor: tensor * (tensor.abs() >= torch.finfo(tensor.dtype).smallest_normal), floor))
    return changes


def _state(call: Call, rounding: Rounding) -> dict[str, tuple[Tensor, Tensor]]:
    if not (limits := call.op.state_limits(call, rounding)):
        return {}
    updated = call.with_own_state()
    call.op.compute(updated)
    return {name: (updated[name], limit) for name, limit in limits.items()}


def _obstacle(case: Case, results: dict[str, Tensor], budgets: dict[str, Budget]) -> str | None:
    dtypes = {OUTPUT: case.dtype} | {o.gradient: case.call[o.argument].dtype for o in case.call.operands}
    for name, value in results.items():
        largest = float((value.abs() + budgets[name].limit).max())
        if not largest <= torch.finfo(dtypes[name]).max:
            dtype = str(dtypes[name]).removeprefix("torch.")
            return f"the reference's {name} overflows {dtype} or is not finite"
    return None
