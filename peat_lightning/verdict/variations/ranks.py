"""One axis more, in front or behind, and one fewer, where the reference treats those as a batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, islice

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.verdict.variations.variation import Pairing, Variation, accepted, if_possible, varied

_MOST_TRIALS = 8


def ranks(call: Call) -> Iterator[Variation]:
    if call.input.dim() < 2 or not call.input.numel():
        return
    rows = len(call.input)
    outer = next((size for size in range(2, rows) if rows % size == 0), 1)
    changes: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
        "more": (lambda tensor: tensor.unflatten(0, (outer, -1)), 1),
        "fewer": (lambda tensor: tensor.flatten(0, 1), 2) if call.input.dim() > 2 else (lambda tensor: tensor[0], 1),
    }
    if outer > 1:  # as an image's pixels lie behind its channels
        changes["trailing"] = (lambda tensor: tensor.unflatten(0, (outer, -1)).movedim(1, -1), 1)
    for key, (change, leading) in changes.items():
        name = f"an input of rank {change(call.input).dim()}" + ", with a new last axis" * (key == "trailing")
        pairing = Pairing.LEAD if key == "more" else Pairing.ALONE
        make = partial(_reshaped, call, change, call.input.shape[:leading])
        yield Variation(f"size.{key}_axes", name, make, pairing=pairing, factor="rank", may_be_refused=True)


def _reshaped(call: Call, change: Callable[[Tensor], Tensor], leading: torch.Size) -> Call | None:
    """The reference must give the numbers that it gave before. If it gives others, those axes were no batch to it."""
    batched = [n for n, t in call.tensors.items() if t.shape[: len(leading)] == leading and n not in call.parameters]
    first = [name for name in batched if call[name] is call.input][:1]
    others, before = [name for name in batched if name not in first], accepted(call).outputs
    subsets = (subset for size in range(len(others), -1, -1) for subset in combinations(others, size))
    for names in islice(subsets, _MOST_TRIALS) if first and before else ():
        changed = call.replace({name: change(call[name]).contiguous() for name in (*first, *names)})
        after = ran.outputs if (ran := if_possible(accepted, changed)) else {}
        if after.keys() == before.keys() and all(_agree(before[n], after[n], change, leading) for n in before):
            return varied(changed)
    return None


def _agree(before: Tensor, after: Tensor, change: Callable[[Tensor], Tensor], leading: torch.Size) -> bool:
    before = change(before) if before.shape[: len(leading)] == leading and before.shape != after.shape else before
    if before.shape != after.shape or not before.numel():
        return False
    before, after = (tensor if tensor.is_complex() else tensor.float() for tensor in (before, after))
    return bool((before - after).abs().max() <= 0.02 * before.abs().max())


VARIES = {"size": ranks}
