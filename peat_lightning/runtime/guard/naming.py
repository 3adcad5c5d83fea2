"""An incident in the user's words: its cause, its layer, and one line. Advice needs a cause that was seen."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from peat_lightning.support.tensors import is_real
from peat_lightning.support.torch_names import plain_name

#: A layer's output has grown if it is this many times that of the step before.
_GROWN = 3
#: An update that moves the weights by this share of their size shows that the rate is too high.
LARGE_UPDATE = 0.1


class IncidentCause(NamedTuple):
    cause: str
    layer: str | None
    message: str
    #: How surely it is this rank's, from 0. A spoilt gradient reaches every rank, and its origin is on one.
    certainty: float = 0
    op: str | None = None
    phase: str | None = None
    #: The micro-batch and its rows, where they are known, and then their indices in the data set.
    micro_batch: int | None = None
    rows: Sequence[int] = ()
    row_count: int = 0
    samples: Sequence[int] = ()
    rank: int | None = None
    #: The name of the batch's tensor that is spoilt.
    tensor: str | None = None


class Names:
    def __init__(self, model: nn.Module) -> None:
        self.modules = {module: plain_name(name) for name, module in model.named_modules()}
        self._tensors = {id(t): plain_name(name) for name, t in (*model.named_parameters(), *model.named_buffers())}

    def of_module(self, module: nn.Module) -> str:
        return self.modules.get(module, f"a {type(module).__name__} outside the model")

    def of_tensor(self, tensor: Tensor) -> str:
        return self._tensors.get(id(tensor), "a tensor outside the model")

    def of_owner(self, tensor: Tensor) -> str | None:
        return self._tensors[id(tensor)].rpartition(".")[0] if id(tensor) in self._tensors else None


def place_in(layer: str | None) -> str:
    name = f"layer {layer}" if layer and layer[0].isdigit() else layer or "the top module"
    return "in your step's own code" if layer is None else f"in {name}"


def kind_of(tensor: Tensor) -> str:
    return "NaN" if tensor.isnan().any() else "an infinity"


def _transient(layer: str | None, where: str, phase: str, certainty: float) -> IncidentCause:
    message = f"a transient fault {where}: the same step gave different numbers when it ran again"
    return IncidentCause("transient", layer, message, certainty, None, phase)


def transient_forward(layer: str | None, certainty: float) -> IncidentCause:
    return _transient(
        layer, "in the forward pass" if layer is None else f"{place_in(layer)} (forward)", "forward", certainty
    )


def transient_backward(struck: Sequence[str | None], layers: Sequence[str | None], is_own: bool) -> IncidentCause:
    """`layers` are in the order of the forward pass. `is_own` says that this rank made the wrong gradients."""
    order = [layer for layer in dict.fromkeys(layers) if layer is not None]
    if not (found := [layer for layer in order if layer in struck]):
        return _transient(None, "in this step", "backward", 0)._replace(phase=None)
    # A wrong gradient of a layer's input spoils every layer before it, and leaves its own weight's alone.
    layer = found[0] if len(found) == 1 else order[min(order.index(found[-1]) + 1, len(order) - 1)]
    return _transient(
        layer, f"{place_in(layer)}{' or just before it' * (len(found) > 1)} (backward)", "backward", is_own
    )


def audited(layer: str | None, op: str, phase: str) -> IncidentCause:
    message = f"a transient fault {place_in(layer)} ({phase}, {op}): that op gave two results for the same operands"
    return IncidentCause("transient", layer, message, 1, op, phase)


def unproven(what: str, doubt: str) -> IncidentCause:
    return IncidentCause("unknown", None, f"{what}. A repeat was sound, but that shows no cause, since {doubt}")


def only_unwatched(what: str, *, is_compiled: bool) -> IncidentCause:
    seen = (
        "It is so again under torch.compile, and not without it"
        if is_compiled
        else "One repeat was sound, and one was not"
    )
    return IncidentCause("unknown", None, f"{what}. {seen}")


def spoilt_input(name: str, tensor: Tensor, micro_batch: int, *, is_one_of_several: bool) -> IncidentCause | None:
    """Zeros and -inf alone are an attention mask."""
    if (
        not (is_real(tensor) or tensor.is_complex())
        or tensor.isfinite().all()
        or ((tensor == 0) | (tensor == -math.inf)).all()
    ):
        return None
    rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()[:, 0].tolist() if tensor.dim() else []
    where = (f", in row {rows[0]}" if rows else "") + f" of micro-batch {micro_batch}" * is_one_of_several
    return IncidentCause(
        "input",
        None,
        f"{name} holds {kind_of(tensor)}{where}",
        1,
        None,
        "forward",
        micro_batch,
        rows,
        len(tensor) if rows else 0,
        tensor=name,
    )


def spike(start: str, sizes: Sequence[tuple[str, float]], usual: Mapping[str, float], loss: float) -> IncidentCause:
    """`sizes` hold each layer's output in this step, and `usual` that in the last step that was not reported."""
    if grown := [(name, size / usual[name]) for name, size in sizes if size > _GROWN * usual.get(name, size) > 0]:
        layer, factor = grown[0]
        message = f"{start}; the first output that grew is {place_in(layer)}, by {factor:.3g} times"
        return IncidentCause("data", layer, message, 1e30 * min(factor, 1e30), None, "forward")
    message = f"{start}; no layer's output grew" if usual else start
    return IncidentCause("data", None, message, min(abs(loss), 1e29) if math.isfinite(loss) else 0)


def diverged(best: float, now: float, steps: int, rate: float | None, update: float | None) -> IncidentCause:
    message = f"the loss has risen from {best:.3g} to {now:.3g}, and has been high for {steps} steps"
    message += "" if rate is None else f". The learning rate is {rate:.3g}"
    if update is not None:
        message += f". One update moved the weights by {100 * update:.3g}% of their size"
        message += ", so lower the rate" * (update >= LARGE_UPDATE)
    return IncidentCause("diverged", None, message)
