"""Other values in the integer arguments, which are indices, counts, offsets or steps."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.function import FunctionOp
from peat_lightning.ops.trees import Slot
from peat_lightning.support.tensors import uniform_noise
from peat_lightning.support.torch_names import OpLog, as_written
from peat_lightning.verdict.variations.variation import Pairing, Variation, accepted, if_possible, varied
from peat_lightning.verdict.variations.watching import watched

IGNORED = -100
_DRAWS = 6
_SLOTS = re.compile(r"slot|(cache|state).*(idx|ind|loc)")


class Meaning(Enum):
    #: Parts of an axis, their running totals, each of its places once, or anything else.
    COUNTS, OFFSETS, PERMUTATION, OTHER = auto(), auto(), auto(), auto()


def is_integral(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def numbers_in(value: Any) -> list[int] | None:
    """Of a short vector of whole numbers, be it a tensor or a list."""
    if isinstance(value, Tensor):
        return value.tolist() if is_integral(value) and value.dim() == 1 and len(value) else None
    is_list = isinstance(value, list | tuple) and len(value) > 1 and all(type(item) is int for item in value)
    return list(value) if is_list else None


def meaning_of(call: Call, name: str) -> tuple[Meaning, int]:
    """Also the length that the numbers add up to."""
    if (numbers := numbers_in(call[name])) and min(numbers) >= 0 and len(numbers) > 1:
        lengths = [] if name in call.known.no_partitions else lengths_in(call)
        if sorted(numbers) == list(range(len(numbers))) and len(numbers) > 3:
            return Meaning.PERMUTATION, len(numbers)
        if numbers[-1] in lengths and numbers == sorted(numbers) and numbers[0] < numbers[-1]:
            return Meaning.OFFSETS, numbers[-1]
        if sum(numbers) in lengths and sum(numbers) > len(numbers):
            return Meaning.COUNTS, sum(numbers)
    return Meaning.OTHER, 0


def shared_out(value: Any, meaning: Meaning, shares: Sequence[float], total: int) -> Any:
    """Counts or offsets like `value`, which divide `total` in these shares."""
    ends = [round(total * part / (sum(shares) or 1)) for part in accumulate(shares)]
    if meaning is Meaning.OFFSETS:
        numbers = [0, *ends] if int(value[0]) == 0 else ends
    else:
        numbers = [end - start for start, end in pairwise([0, *ends])]
    return value.new_tensor(numbers) if isinstance(value, Tensor) else type(value)(numbers)


def sizes_of_parts(value: Any, meaning: Meaning) -> list[int]:
    numbers = numbers_in(value) or []
    if meaning is Meaning.COUNTS:
        return numbers
    return [end - start for start, end in pairwise(numbers if numbers[0] == 0 else [0, *numbers])]


def lengths_in(call: Call) -> list[int]:
    return list(dict.fromkeys(length for tensor in call.tensors.values() for length in tensor.shape))


def partitions_in(call: Call) -> dict[str, tuple[Meaning, int]]:
    """The arguments that are counts or offsets, each with the length that it divides."""
    meanings = {name: meaning_of(call, name) for name in call.arguments}
    return {name: meaning for name, meaning in meanings.items() if meaning[0] in (Meaning.COUNTS, Meaning.OFFSETS)}


def is_sorted(tensor: Tensor) -> bool:
    """And too long to be so by chance, or beginning at 0, as the starts of bags do."""
    is_telling = tensor.dim() > 0 and (tensor.shape[-1] > 3 or (tensor.dim() == 1 < len(tensor) and tensor[0] == 0))
    return bool(is_telling and (tensor.diff() >= 0).all())


def integers(call: Call) -> Iterator[Variation]:
    if not isinstance(call.op, FunctionOp):
        return
    for name, value in call.arguments.items():
        meaning = meaning_of(call, name)[0]
        if meaning is Meaning.OTHER and isinstance(value, Tensor) and is_integral(value) and value.numel() > 1:
            yield Variation(
                f"value.zero[{name}]", f"a zero in {name}", partial(_with_zero, call, name), pairing=Pairing.RANDOM
            )
            yield Variation(
                f"value.ignored[{name}]",
                f"{IGNORED} in {name}",
                partial(_with_ignored, call, name),
                pairing=Pairing.LEAD,
            )
            yield Variation(
                f"value.unused[{name}]",
                f"an unused value in {name}",
                partial(_one_unused, call, name),
                pairing=Pairing.PARTNER,
            )
            for seed in range(_DRAWS):
                make, words = partial(_redrawn, call, name, seed), f"other values in {name}"
                pairing = Pairing.RANDOM if seed or not holds_lengths(name) else Pairing.LEAD
                yield Variation(
                    f"value.random[{name}]={seed}", words, make, pairing=pairing, is_single=pairing is Pairing.LEAD
                )
        if meaning is Meaning.OTHER and (uneven := _uneven(call, name)):
            yield Variation(f"value.uneven[{name}]", f"uneven {name}", partial(varied, call, uneven))


def label_tensors(call: Call) -> list[str]:
    whole = (name for name, tensor in call.tensors.items() if is_integral(tensor) and tensor.numel() > 1)
    return [name for name in whole if meaning_of(call, name)[0] is Meaning.OTHER]


def has_distinct_rows(tensor: Tensor) -> bool:
    """As the experts that top-k picks for a token are."""
    return tensor.dim() > 1 and tensor.shape[-1] > 1 and bool(tensor.sort().values.diff().ne(0).all())


def has_repeats(tensor: Tensor) -> bool:
    return len((used := tensor[tensor >= 0]).unique()) < len(used)


def must_be_distinct(call: Call, name: str) -> bool:
    """Places that are written to, such as the slots of a cache. With a repeat, the order of the writes would decide."""
    return not has_repeats(call[name]) and bool(_SLOTS.search(name) or watched(call)[0][name].overwrites)


def _keeping_structure(call: Call, name: str, changed: Tensor) -> Call | None:
    tensor = call[name]
    breaks = is_sorted(tensor) and bool((changed.diff() < 0).any())
    breaks |= len(tensor) >= 8 and has_distinct_rows(tensor) and not has_distinct_rows(changed)
    breaks |= has_repeats(changed) and must_be_distinct(call, name)
    return None if breaks or torch.equal(tensor, changed) else varied(call, {name: changed})


def _with_zero(call: Call, name: str) -> Call | None:
    changed = call[name].clone(memory_format=torch.contiguous_format)
    changed.view(-1)[0] = 0
    return _keeping_structure(call, name, changed)


def holds_lengths(name: str) -> bool:
    """As `seqlens` does, which says how much of each row is in use."""
    return bool(re.search(r"len(s|gths?)?$", name)) and not name.startswith("cu_")


def _redrawn(call: Call, name: str, seed: int) -> Call | None:
    """Lengths get any value up to their largest. Other numbers change places, and so stay as valid as they were."""
    tensor = call[name]
    draws = uniform_noise(tensor.shape, tensor.device, seed) + 0.5
    if holds_lengths(name) and int(tensor.min()) >= 0:
        lengths = (draws ** (1 + seed % 2) * tensor.max()).ceil().clamp(min=1).to(tensor.dtype)
        return if_possible(varied, call, {name: torch.minimum(lengths, tensor)})
    order = draws.reshape(len(tensor), -1)[:, 0].argsort()
    return if_possible(_keeping_structure, call, name, tensor[order])


def _one_unused(call: Call, name: str) -> Call | None:
    """Among few values, as of experts, one that nothing is sent to."""
    tensor, used = call[name], call[name].unique()
    if not 2 < len(used) <= tensor.numel() / 4 or used[0] < 0:
        return None
    if not has_distinct_rows(tensor):
        return _keeping_structure(call, name, tensor.masked_fill(tensor == used[1], used[0]))
    absent = (tensor[..., None] != used).all(-2).int().argmax(-1, keepdim=True)  # the first that the row lacks
    return _keeping_structure(call, name, torch.where(tensor == used[1], used[absent], tensor))


def _with_ignored(call: Call, name: str) -> Call | None:
    """Only where the reference knows the value. Elsewhere it is an index from the end, which no kernel promises."""
    chosen = uniform_noise(call[name].shape, call[name].device) > 0.2
    with as_written(), OpLog() as log:
        accepted(call)
    is_known = any(type(leaf) is int and leaf == IGNORED for _, given, _ in log.calls for leaf in given)
    return varied(call, {name: call[name].masked_fill(chosen, IGNORED)}) if is_known and chosen.any() else None


def _uneven(call: Call, name: str) -> dict[str, Any]:
    """Steps that are equal in the example, as numbers, as a vector or as a list of scalar tensors."""
    value = call[name]
    if isinstance(value, list | tuple) and len(value) > 1 and all(isinstance(item, Slot) for item in value):
        scalars = {item.name: call[item.name] for item in value}
        if all(t.numel() == 1 and float(t) == int(t) for t in scalars.values()):
            return {value[0].name: scalars[value[0].name] + 499} if len({*map(float, scalars.values())}) == 1 else {}
    if (numbers := numbers_in(value)) and len(set(numbers)) == 1 < len(numbers) and not isinstance(value, tuple):
        uneven = [numbers[0] + 499, *numbers[1:]]
        return {name: value.new_tensor(uneven) if isinstance(value, Tensor) else uneven}
    return {}


VARIES = {"value": integers}
