"""Values that only the reference's own code suggests: its thresholds, its marker for "none", and masked scores."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.function import FunctionOp
from peat_lightning.support.tensors import is_real, uniform_noise
from peat_lightning.verdict.variations.integers import (
    IGNORED,
    has_distinct_rows,
    is_sorted,
    label_tensors,
    lengths_in,
    must_be_distinct,
)
from peat_lightning.verdict.variations.values import can_be_scaled
from peat_lightning.verdict.variations.variation import Pairing, Variation, accepted, free_tensors, if_possible, varied
from peat_lightning.verdict.variations.watching import COMPARISONS, Use, watched

_MOST_CONSTANTS = 3
Change = Callable[[], dict[str, Tensor]]


def learnt(call: Call) -> Iterator[Variation]:
    if not isinstance(call.op, FunctionOp):
        return
    (uses, has_softmax), free, labels = watched(call), free_tensors(call), label_tensors(call)
    for name, use in uses.items():
        if name in labels:
            yield from _markers(call, name, use, whole_rows=not has_softmax)
            yield from _indices(call, name, use)
        elif is_real(call[name]) and call[name].numel() > 1:
            yield from _thresholds(call, name, use) if can_be_scaled(call[name], name in free) else ()
            yield from _masked_scores(call, name, use, [label for label in labels if uses[label].indexed])


def _variation(
    call: Call, key: str, name: str, change: Change, pairing: Pairing, *, is_exact: bool = True
) -> Variation:
    """The reference may only have been checking its input. Then it raises, and there is no such case."""
    return Variation(
        f"value.{key}", name, lambda: if_possible(varied, call, change()), is_exact=is_exact, pairing=pairing
    )


def _tile(tensor: Tensor, side: str) -> Tensor:
    """Most of the last axis, so that a whole tile of any size lies in it."""
    length = tensor.shape[-1]
    chosen = torch.arange(length, device=tensor.device) < length - max(length // 8, 1)
    return chosen if side == "first" else chosen.flip(0)


def _markers(call: Call, name: str, use: Use, *, whole_rows: bool) -> Iterator[Variation]:
    """Kernels differ in what a softmax over no entries gives, so there a whole row needs the reference's word."""
    tensor, markers = call[name], []
    for op, constant in use.constants:
        if op in ("eq", "ne") and (constant < 0 or not (tensor == constant).any()):
            markers.append(int(constant))
        elif (op, constant) in (("lt", 0), ("ge", 0), ("le", -1), ("gt", -1), ("clamp_min", 0), ("clamp", 0)):
            markers.append(-1)
        elif op in ("lt", "ge") and constant > tensor.max() and constant in lengths_in(call):
            markers.append(int(constant))
    some = uniform_noise(tensor.shape, tensor.device) > 0.2
    some[..., 0], some.view(-1)[-1] = False, True
    places = {
        "some": ("{}", some),
        **{side: (f"the {side} tile of {{}}", _tile(tensor, side)) for side in ("last", "first")},
    }
    if tensor.dim() > 1:
        row = torch.zeros_like(some)
        row.view(-1, row.shape[-1])[row[..., 0].numel() // 2] = True
        places["row"] = "a whole row of {}", row
    for marker in list(dict.fromkeys(markers))[:_MOST_CONSTANTS]:
        for key, (where, chosen) in list(places.items())[marker == IGNORED :]:  # that one is scattered already
            change = partial(lambda *fill: {name: tensor.masked_fill(*fill)}, chosen, marker)
            pairing = Pairing.LEAD if key == "some" else Pairing.RANDOM
            variation = _variation(
                call, f"{key}[{name}]={marker}", f"{marker} in {where.format(name)}", change, pairing
            )
            is_doubtful = key == "row" and not whole_rows and marker != IGNORED
            yield variation._replace(make=partial(_if_zeroed, call, variation.make)) if is_doubtful else variation


def _if_zeroed(call: Call, make: Callable[[], Call | None]) -> Call | None:
    """A reference that gives such a row zeros has provided for it."""

    def zero_rows(each: Call) -> int:
        return sum(int((output == 0).all(-1).sum()) for output in accepted(each).outputs.values() if output.dim())

    return changed if (changed := make()) and zero_rows(changed) > zero_rows(call) else None


def _indices(call: Call, name: str, use: Use) -> Iterator[Variation]:
    tensor, flat = call[name], call[name].flatten()
    if use.indexed is None or use.overwrites or is_sorted(tensor) or must_be_distinct(call, name):
        return
    rows = tensor.reshape(-1, tensor.shape[-1]) if has_distinct_rows(tensor) else flat[:, None]
    repeated = rows[torch.arange(len(rows), device=rows.device) % 3 // 2 % len(rows)].view(tensor.shape)
    yield _variation(call, f"repeats[{name}]", f"repeats in {name}", lambda: {name: repeated}, Pairing.PARTNER)
    if use.indexed - 1 not in flat:
        last = flat.index_fill(0, flat.argmax()[None], use.indexed - 1).view(tensor.shape)
        yield _variation(
            call, f"highest[{name}]", f"the highest index in {name}", lambda: {name: last}, Pairing.PARTNER
        )


def _thresholds(call: Call, name: str, use: Use) -> Iterator[Variation]:
    """At a comparison the reference says on which side the constant itself lies. At a bend either slope is right."""
    tensor, draws = call[name], uniform_noise(call[name].shape, call[name].device)

    def around(constant: float) -> dict[str, Tensor]:
        spread = (constant + 4 * max(1.0, abs(constant) / 4) * draws).where(draws.abs() > 0.1, constant)
        return {name: spread.to(tensor.dtype) if math.isfinite(constant) else tensor.masked_fill(draws > 0.2, constant)}

    compared = {constant for op, constant in use.constants if op in COMPARISONS}
    for constant in list(dict.fromkeys(constant for _, constant in use.constants))[:_MOST_CONSTANTS]:
        is_exact = constant in compared and float(torch.tensor(constant, device="cpu").to(tensor.dtype)) == constant
        is_crossed = float(tensor.min()) < constant < float(tensor.max())
        if is_exact or not (is_crossed or abs(constant) > torch.finfo(tensor.dtype).max / 4):
            key, words = f"around[{name}]={constant:g}", f"values at and around {constant:g} in {name}"
            yield _variation(call, key, words, partial(around, constant), Pairing.LEAD, is_exact=is_exact)


def _masked_scores(call: Call, name: str, use: Use, labels: list[str]) -> Iterator[Variation]:
    """Logits are masked with -inf, and a bias that is added to scores also with the lowest number."""
    tensor, length = call[name], call[name].shape[-1]
    if use.softmax is None or length < 2 or float(tensor.min()) < -1e4:
        return

    def masked(side: str, fill: float) -> dict[str, Tensor]:
        kept = (~(hidden := _tile(tensor, side))).nonzero()[:, 0]
        classes = {label: call[label] for label in labels if int(call[label].max()) < length}
        moved = {argument: t.where(t < 0, kept[t.long() % len(kept)].to(t.dtype)) for argument, t in classes.items()}
        return {name: tensor.masked_fill(hidden, fill), **moved}

    fills = {"-inf": -math.inf} | ({"finfo.min": torch.finfo(tensor.dtype).min} if use.softmax == "added" else {})
    for word, fill in fills.items():
        for side in ("first", "last"):
            key, words = f"{side}[{name}]={word}", f"{word} in the {side} tile of {name}"
            pairing = Pairing.LEAD if side == "first" else Pairing.RANDOM
            yield _variation(call, key, words, partial(masked, side, fill), pairing)


VARIES = {"value": learnt}
