"""The FP64 answer to a call, and each element's budget. PyTorch's kernel in the dtype is never the yardstick."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from peat_lightning.budgets.answer import answer, widened
from peat_lightning.budgets.budget import FP32_UNIT, Budget, allowed_drift
from peat_lightning.budgets.derived import Derivation, derivation_for, state_limits
from peat_lightning.budgets.logarithms import floors
from peat_lightning.budgets.replayed import Replayed
from peat_lightning.budgets.rounding import FP32_STEP, Rounding
from peat_lightning.faults.precision import PRECISIONS
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.norm import Norm
from peat_lightning.ops.op import OUTPUT
from peat_lightning.ops.running import Pass, full_fp32, under_autocast
from peat_lightning.verdict.memory import like
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.rehearsal import rehearse


def as_real(tensor: Tensor) -> Tensor:
    """A complex result gains a last axis of length two."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def narrowest_dtype(call: Call) -> torch.dtype:
    """FP8 is a format of operands and results, and never one to compute in."""
    dtypes = [dtype.to_real() for dtype in (call.autocast, *call.dtypes) if dtype]
    computed_in = (dtype if dtype.itemsize > 1 else torch.float32 for dtype in dtypes)
    return max(computed_in, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


class Reference:
    """Its results are the outputs, the gradients, and the arguments that the reference changes in place."""

    answers: Results
    #: What each result is meant to be: its dtype and shape, on the `meta` device.
    forms: Results
    updated: list[str]
    is_replayed = False
    #: Whether a few elements that are over their limits get the benefit of more draws.
    draws_more = True
    #: Whether it multiplies matrices, which is where TF32 comes in.
    has_products: bool
    #: The integer results as they are, since FP64 cannot hold one above 2^53.
    integers: Results = {}

    def __init__(self, call: Call, options: Options) -> None:
        self.call, self.options = call, options
        self.dtype = narrowest_dtype(call)
        allowed = PRECISIONS[options.precision].unit if options.precision else 0.0
        self.unit = torch.finfo(self.dtype).eps / 2
        #: The unit roundoff of a narrower format that `allow` admits, or 0.
        self.allowed_unit = allowed if allowed > self.unit else 0.0

    @cached_property
    def budgets(self) -> dict[str, Budget]:
        raise NotImplementedError

    def surest_budget(self, name: str) -> Budget:
        """After more draws, if it was drawn at all. Its limits are never lower."""
        return self.budgets[name]

    @property
    def outputs(self) -> list[str]:
        others = {*self.updated, *(operand.gradient for operand in self.call.operands)}
        return [name for name in self.answers if name not in others]

    @cached_property
    def obstacle(self) -> str | None:
        """Why the call cannot be judged, if it cannot."""
        for name, form in self.forms.items():
            if form.is_floating_point() and self.answers[name].numel() and self._is_out_of_range(name):
                return f"the reference's {name} overflows {str(form.dtype).removeprefix('torch.')} or is not finite"
        return None

    def _is_out_of_range(self, name: str) -> bool:
        largest = float((self.answers[name].abs() + self.budgets[name].limit).max())
        return not largest <= torch.finfo(self.forms[name].dtype).max


def reference_for(call: Call, options: Options) -> Reference:
    with under_autocast(call.input.device, None), full_fp32(call.input.device):
        derive = derivation_for(call.op) if call.input.numel() else None
        return _Derived(call, options, derive) if derive else _Replayed(call, options)


class _Derived(Reference):
    def __init__(self, call: Call, options: Options, derive: Derivation) -> None:
        super().__init__(call, options)
        wide, rounding = widened(call), self._rounding()
        self.answers, self.has_products = answer(wide), not isinstance(call.op, Norm)
        self.budgets = derive(wide, self.answers, rounding)
        dtypes = {OUTPUT: call.input.dtype} | {o.gradient: call[o.argument].dtype for o in call.operands}
        for change, floor in self._accepted_changes():
            self._admit(change, floor)
        limits = state_limits(wide, self._rounding(strict=False))
        self.updated = list(limits)
        self._add_state(wide, limits)
        dtypes |= {name: call[name].dtype for name in self.updated}
        self.forms = {name: torch.empty_like(t, dtype=dtypes[name], device="meta") for name, t in self.answers.items()}
        for name, budget in self.budgets.items():
            if options.strict and name not in limits:
                budget.limit.add_(_half_step(self.answers[name].abs() + budget.limit, dtypes[name]))
            self.budgets[name] = budget._replace(drift=allowed_drift(self.allowed_unit))

    def _rounding(self, strict: bool = True) -> Rounding:
        call, options, formats = self.call, self.options, [torch.finfo(dtype) for dtype in self.call.dtypes]
        transformed = "winograd" in options.allow
        if strict and options.strict and not self.allowed_unit:
            return Rounding(FP32_UNIT, FP32_STEP, transformed=transformed, narrow_operands=self.unit > FP32_UNIT)
        step = max(format.smallest_normal * format.eps for format in formats)
        if self.allowed_unit:
            step = max(step, PRECISIONS[options.precision or ""].step)
            return Rounding(self.allowed_unit, step, self.allowed_unit, transformed)
        # Given wider parameters, a product's kernel narrows them first, as autocast does.
        is_mixed = len(formats) > 1 and not isinstance(call.op, Norm)
        return Rounding(self.unit, step, self.unit if is_mixed else 0.0, transformed)

    def _accepted_changes(self) -> list[tuple[Callable[[Tensor], Tensor], float]]:
        """What `allow` lets the kernel do to its operands, each with what it may take from any result."""
        changes: list[tuple[Callable[[Tensor], Tensor], float]] = []
        if self.options.precision:
            changes.append((PRECISIONS[self.options.precision].round, 0.0))
        if "flush_denormals" in self.options.allow:
            floor = max(torch.finfo(dtype).smallest_normal for dtype in self.call.dtypes)
            changes.append((lambda tensor: tensor * (tensor.abs() >= torch.finfo(tensor.dtype).smallest_normal), floor))
        return changes

    def _admit(self, change: Callable[[Tensor], Tensor], floor: float) -> None:
        call = self.call
        moved = call.replace({o.argument: call.op.rounded(o.argument, call[o.argument], change) for o in call.operands})
        for name, value in answer(moved.but(grad_outputs={n: change(t) for n, t in call.grad_outputs.items()})).items():
            budget, moved_by = self.budgets[name], (value - self.answers[name]).abs_().nan_to_num_(0.0, 0.0).add_(floor)
            summation = budget.summation + moved_by if floor else budget.summation  # what is flushed leans one way
            self.budgets[name] = budget._replace(limit=budget.limit + moved_by, summation=summation)

    def _add_state(self, wide: Call, limits: dict[str, Tensor]) -> None:
        after = Pass(wide, writable=list(limits)).call if limits else wide
        for name, limit in limits.items():
            self.answers[name] = after[name]
            self.budgets[name] = Budget(limit, limit, after[name].abs())


def _half_step(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """What rounding to nearest may take from a value of each size."""
    info = torch.finfo(dtype)
    return sizes.clamp(min=info.smallest_normal).log2_().floor_().exp2_().mul_(info.eps / 2)


class _Replayed(Reference):
    is_replayed = True

    def __init__(self, call: Call, options: Options) -> None:
        super().__init__(call, options)
        self.updated = list(rehearse(call, backward=bool(call.grad_outputs)).updated)
        copies = call.map(lambda tensor: like(tensor, tensor))
        self._replayed = Replayed(
            lambda: self._run(copies),
            dtype=self.dtype,
            strict=options.strict,
            allowed_unit=self.allowed_unit,
            flush_denormals="flush_denormals" in options.allow,
            backward_stable=options.backward_stable,
        )
        self.answers, self.has_products = self._replayed.answers, self._replayed.has_products
        self.forms = {name: torch.empty_like(t, device="meta") for name, t in self._replayed.nominal.items()}
        self._floors = floors(call, self.answers) if self.dtype != torch.float64 else {}
        self.integers = {name: t for name, t in self._replayed.nominal.items() if t.dtype == torch.int64}

    @cached_property
    def budgets(self) -> dict[str, Budget]:
        return {name: self._with_floor(name, budget) for name, budget in self._replayed.budgets().items()}

    def surest_budget(self, name: str) -> Budget:
        first = self.budgets[name]
        if first.draws is not None:
            self._replayed.draw_more()
        return first if first.draws is None else self._with_floor(name, self._replayed.budgets()[name])

    def _with_floor(self, name: str, budget: Budget) -> Budget:
        if not (floor := self._floors.get(name)):
            return budget
        draws = budget.draws and budget.draws._replace(limit=budget.draws.limit + floor)
        return budget._replace(limit=budget.limit + floor, summation=budget.summation + floor, draws=draws)

    def _run(self, call: Call) -> Results:
        operands = call.differentiable if call.grad_outputs else []
        ran = Pass(call, operands, writable=[o.argument for o in operands if o.argument in self.updated])
        results = ran.outputs | {name: ran.call[name] for name in self.updated}
        for operand, gradient in zip(operands, ran.backward(call.grad_outputs).values(), strict=True):
            results[operand.gradient] = torch.zeros_like(call[operand.argument]) if gradient is None else gradient
        return results

    def _is_out_of_range(self, name: str) -> bool:
        """An infinity or a NaN that both runs give, as in a masked logit, is an answer like any other."""
        exact, nominal = self.answers[name], self._replayed.nominal[name].to(self.answers[name])
        finite = exact.isfinite()
        return bool((finite != nominal.isfinite()).any()) or not (finite.any() or exact.isinf().all())
