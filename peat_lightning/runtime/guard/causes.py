"""Why one op made a NaN or an infinity: it overflowed, its result is undefined, or its kernel failed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.runtime.guard.naming import IncidentCause, kind_of, place_in
from peat_lightning.step.distributed import local
from peat_lightning.support import torch_names as names
from peat_lightning.support.tensors import as_real, fp64_device


class CallSite(NamedTuple):
    layer: str | None = None
    line: str = ""


class FaultyCall(NamedTuple):
    """A call, as a recording would hold it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    incoming: Sequence[Tensor | None] = ()


@dataclass
class NanSource:
    cause: str
    op: str
    phase: str
    place: CallSite
    #: What happened there, to follow a colon.
    detail: str
    dtype: str = ""
    faulty_call: FaultyCall | None = None
    order: int = 0
    micro_batch: int = 0
    #: For what was spoilt before any op ran: the words for it.
    given: IncidentCause | None = None

    def finding(self, certainty: float) -> IncidentCause:
        layer, line = self.place
        if self.given:
            return self.given._replace(layer=layer, certainty=certainty + 1)
        starts = {"overflow": f"{self.dtype} overflowed", "kernel": "a kernel failed", "math": "a result is undefined"}
        message = f"{starts[self.cause]} {place_in(layer)} ({self.phase}, {self.op}): {self.detail}"
        if self.cause == "overflow" and self.dtype == "float16":
            message += "; use bf16, or keep this op in FP32"
        elif self.cause == "overflow" and self.op == "exp":
            message += "; keep its input smaller, as log_softmax does"
        message += f" (at {line})" * bool(line)
        return IncidentCause(self.cause, layer, message, certainty, self.op, self.phase, self.micro_batch)


def floats_in(tree: Any) -> list[Tensor]:
    tensors = (
        as_real(local(leaf.detach()))
        for leaf in names.tree_leaves(tree)
        if isinstance(leaf, Tensor) and not leaf.is_nested
    )
    return [
        t for t in tensors if t.is_floating_point() and t.itemsize > 1 and t.layout == torch.strided and not t.is_meta
    ]


def classified(op: Any, faulty_call: FaultyCall, result: Tensor, place: CallSite, phase: str) -> NanSource:
    """By what the same op gives in FP64."""
    name = names.running_node_name() if phase == "backward" else names.name_of(op).strip("_")
    dtype, origin = (
        str(result.dtype).removeprefix("torch."),
        partial(NanSource, op=name, phase=phase, place=place, faulty_call=faulty_call),
    )
    if op.namespace != "aten":
        return origin("kernel", detail=f"it gives {kind_of(result)} from finite operands")
    wide: list[Tensor] = []
    with suppress(RuntimeError):  # some kernels have no FP64
        args, kwargs = names.tree_map(_widened, (faulty_call.args, faulty_call.kwargs))
        wide = [tensor for tensor in floats_in(op(*args, **kwargs)) if tensor.shape == result.shape][:1]
    if wide and wide[0].isfinite().all():
        largest, limit = float(wide[0].abs().max()), torch.finfo(result.dtype).max
        detail = f"{_number(largest)} is over {_number(limit)}" if largest > limit else "a value inside it is too large"
        return origin("overflow", detail=detail, dtype=dtype)
    if not wide and result.itemsize == 2:
        return origin("kernel", detail=f"it gives {kind_of(result)} from finite operands")
    return origin(
        "math", detail=f"these operands give {kind_of(result)} in FP64 too{_usual_reason(name.lower(), faulty_call)}"
    )


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.to(fp64_device(value.device))
        return value.to(torch.float64, copy=True) if value.is_floating_point() else value
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _number(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"


def _usual_reason(op: str, faulty_call: FaultyCall) -> str:
    """Only where the operands show it."""
    floats = floats_in(faulty_call.args) or [torch.ones(())]
    first, has_zero = floats[0], any((tensor == 0).any() for tensor in floats)
    is_number_zero = any(type(arg) in (int, float) and arg == 0 for arg in faulty_call.args[1:2])
    if first.dtype == torch.float16 and has_zero and op.startswith(("div", "recip", "sqrt", "rsqrt", "log")):
        return ", from a 0 in FP16, where an eps below 6e-8 is 0 too; use a larger one, or keep this op in FP32"
    if "softmax" in op and (first == -math.inf).all(-1).any():
        return ", since a row is fully masked; let each row keep one position, or mask with finfo.min"
    if "nll" in op and _are_all_ignored(faulty_call):
        return ", since every label is ignored; drop such samples, or divide a summed loss by at least 1"
    if op == "div" and not first.dim() and first == 0:
        return ", from 0 / 0, as when every label is ignored; drop such samples, or divide by at least 1"
    if "sqrt" in op or "pow" in op:
        return "; a root has no slope at 0 and no value below it, so add a small eps inside" * has_zero
    if op.startswith("log") and has_zero:  # an eps would hide an underflow, and leave no gradient
        return "; if a softmax or a sigmoid before it gave 0, use log_softmax or logsigmoid, or else add a small eps"
    if op.startswith(("div", "recip")) and (has_zero or is_number_zero):
        return ", from a division by 0; add a small eps to the divisor"
    return "; clamp its operand to just inside -1 and 1" if op in ("acos", "asin") else ""


def _are_all_ignored(faulty_call: FaultyCall) -> bool:
    given = names.arguments_of(faulty_call.function, faulty_call.args, faulty_call.kwargs)
    return "ignore_index" in given and bool((given["target"] == given["ignore_index"]).all())
