"""Where a NaN or an infinity was made. The files in `nan_causes` say why."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.runtime.guard import nan_causes
from peat_lightning.runtime.guard.failed_op import FailedOp, FaultyCall, floats_in
from peat_lightning.runtime.guard.naming import IncidentCause, place_in
from peat_lightning.support import torch_names as names
from peat_lightning.support.names import modules_in
from peat_lightning.support.tensors import fp64_device


class CallSite(NamedTuple):
    layer: str | None = None
    line: str = ""


@dataclass
class NanSource:
    cause: str
    op: str
    phase: str
    place: CallSite
    #: What happened there, to follow a colon.
    detail: str
    headline: str = "a kernel failed"
    faulty_call: FaultyCall | None = None
    order: int = 0
    micro_batch: int = 0
    #: For what was spoilt before any op ran: the words for it.
    given: IncidentCause | None = None

    def finding(self, certainty: float) -> IncidentCause:
        layer, line = self.place
        if self.given:
            return self.given._replace(layer=layer, certainty=certainty + 1)
        message = f"{self.headline} {place_in(layer)} ({self.phase}, {self.op}): {self.detail}"
        message += f" (at {line})" * bool(line)
        return IncidentCause(self.cause, layer, message, certainty, self.op, self.phase, self.micro_batch)


def classified(op: Any, faulty_call: FaultyCall, result: Tensor, place: CallSite, phase: str) -> NanSource:
    name = names.running_node_name() if phase == "backward" else names.name_of(op).strip("_")
    failed = FailedOp(name, phase, faulty_call, result, _in_fp64(op, faulty_call, result))
    modules = sorted(modules_in(nan_causes), key=lambda module: getattr(module, "ORDER", 0))
    cause, headline, detail = next(filter(None, (module.explain(failed) for module in modules)))
    return NanSource(cause, name, phase, place, detail, headline, faulty_call)


def _in_fp64(op: Any, faulty_call: FaultyCall, result: Tensor) -> Tensor | None:
    with suppress(RuntimeError):  # some kernels have no FP64
        args, kwargs = names.tree_map(_widened, (faulty_call.args, faulty_call.kwargs))
        results = floats_in(op(*args, **kwargs)) if op.namespace == "aten" else []
        return next((tensor for tensor in results if tensor.shape == result.shape), None)
    return None


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.to(fp64_device(value.device))
        return value.to(torch.float64, copy=True) if value.is_floating_point() else value
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value
