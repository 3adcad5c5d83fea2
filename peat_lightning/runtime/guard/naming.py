"""An incident in the user's words: its cause, its layer, and one line."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from peat_lightning.runtime.guard.origins import Guilty, Origin
from peat_lightning.runtime.guard.passes import Fingerprint

#: A layer's largest output has grown if it is so many times that of the step before.
_GROWN = 3


class Named(NamedTuple):
    cause: str
    layer: str | None
    message: str
    #: How surely it is this rank's, from 0. A spoilt gradient reaches every rank, and its origin is on one.
    certainty: float = 0
    op: str | None = None
    phase: str | None = None


def _in(layer: str | None) -> str:
    name = f"layer {layer}" if layer and layer[0].isdigit() else layer or "the top module"
    return "in your step's own code" if layer is None else f"in {name}"


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def transient(first: Fingerprint, again: Fingerprint) -> Named:
    def named(layer: str | None, where: str, phase: str, certainty: int) -> Named:
        message = f"a transient fault {where}: the same step gave different numbers when it ran again"
        return Named("transient", layer, message, certainty, None, phase)

    pairs = zip_longest(first.outputs, again.outputs)
    if (layer := next(((ours or theirs)[0] for ours, theirs in pairs if ours != theirs), None)) is not None:
        return named(layer, f"{_in(layer)} (forward)", "forward", 3)
    if first.loss != again.loss:
        return named(None, "in the loss" if first.outputs else "in the forward pass", "forward", 2)
    own = [ours[0] for ours, theirs in zip(first.own_gradients, again.own_gradients, strict=False) if ours != theirs]
    results = [name for name in first.results | again.results if first.results.get(name) != again.results.get(name)]
    order = list(dict.fromkeys([*(name for name, _ in first.outputs), *map(_owner, again.results)]))
    differing = sorted({*(own or map(_owner, results))} & {*order}, key=order.index)
    if not differing:
        return named(None, "in the backward pass", "backward", 0)
    # A wrong gradient of a layer's input spoils every layer before it, and leaves its own weight's alone.
    layer = differing[0] if len(differing) == 1 else order[min(order.index(differing[-1]) + 1, len(order) - 1)]
    return named(layer, f"{_in(layer)}{' or just before it' * (len(differing) > 1)} (backward)", "backward", bool(own))


def nonfinite(origin: Origin | None, certainty: float, spoilt: Sequence[str]) -> tuple[Named, Guilty | None]:
    """`spoilt` are the parameters and statistics whose norms are not finite."""
    if origin is None:
        layer = _owner(spoilt[-1]) if spoilt else None
        what = f"the norm of {spoilt[-1]}" if spoilt else "the loss"
        return Named("overflow", layer, f"{what} is not finite, though no op gave a NaN or an infinity"), None
    layer, line = origin.place
    if origin.cause == "input":
        return Named("input", layer, origin.detail, certainty + 1, None, origin.phase), None
    starts = {"overflow": f"{origin.dtype} overflowed", "kernel": "a kernel failed", "math": "a result is undefined"}
    message = f"{starts[origin.cause]} {_in(layer)} ({origin.phase}, {origin.op}): {origin.detail}"
    if origin.cause == "overflow":
        is_fp16 = origin.dtype == "float16"
        message += "; use bf16, or keep this op in FP32" if is_fp16 else "; keep its input smaller, as log_softmax does"
    message += f" (at {line})" * bool(line)
    return Named(origin.cause, layer, message, certainty, origin.op, origin.phase), origin.guilty


def spike(what: str, times: float, sizes: Sequence[tuple[str, float]], usual: Sequence[tuple[str, float]]) -> Named:
    """`sizes` hold each layer's largest output, and `usual` those of the last sound step."""
    start = f"{what} is {times:.3g} times its recent maximum, and again when the step is repeated"
    before: dict[str, float] = {}
    for name, size in usual:
        before[name] = max(size, before.get(name, 0.0))
    if grown := [(name, size / before[name]) for name, size in sizes if size > _GROWN * before.get(name, size) > 0]:
        layer, factor = grown[0]
        message = f"{start}; the first output that grew is {_in(layer)}, by {factor:.3g} times"
        return Named("data", layer, message, 1e30 + times, None, "forward")
    layer = sizes[-1][0] if sizes else None  # type: ignore[assignment]
    message = f"{start}; no output grew, so it begins at the loss, after {layer or 'the model'}: look at the labels"
    return Named("data", layer, message if usual else start, times, None, "backward")
