"""Other sizes: the edges, the tails and the long sums that powers of two never meet."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import combinations

import torch

from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.support.tensors import is_real
from peat_lightning.verdict.case import CannotJudge
from peat_lightning.verdict.variations.integers import lengths_in
from peat_lightning.verdict.variations.resizing import (
    Axis,
    batch_axes,
    resizable_lengths,
    resized,
    with_length,
    work_of,
)
from peat_lightning.verdict.variations.variation import Pairing, Variation, free_tensors, if_possible, varied

#: Variations run on a copy that is cropped to this much work, and grow to no more than the second. See `work_of`.
MOST_WORK, MOST_GROWN_WORK = 2**19, 2**21
#: Cropping stops here, since kernels are built for a few widths of a head.
_LEAST_LENGTH = 64
#: A long axis is odd, and longer than any usual block.
_LONG, _GROWTH = 4099, 16
#: One that spans several tiles, and is still cheap enough to meet other changes.
_WIDE = 523
#: For the random combinations: at and around the usual tiles, and multiples that are no power of two.
_OTHER_LENGTHS, _MOST_GROWTH = (3, 4, 5, 6, 8, 12, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 257), 16
_MOST_LENGTHS, _MOST_PAIRED, _MOST_AXES, _MOST_HEADS = 6, 3, 8, 128


def cropped(call: Call) -> Call | None:
    """None if the call is small enough, or cannot be cropped."""
    return if_possible(varied, small) if (small := _cropped_to(call, MOST_WORK)) is not call else None


def _cropped_to(call: Call, most: int, spared: int | None = None, least: int = _LEAST_LENGTH) -> Call:
    """The longest axis is halved again and again, until there is no more than `most` work."""
    refused = {spared}
    while work_of(call) > most:
        known = lengths_in(call)
        lengths = [length for length in resizable_lengths(call) if length > least and length not in refused]
        if not lengths:
            return _cropped_to(call, most, spared, least=2) if least > 2 and work_of(call) > 4 * most else call
        length = max(lengths)
        # Lengths that differ must not become equal, or they would be varied together.
        halves = (max(length // 2 // step * step, 2) - step * lower for step in (16, 1) for lower in range(3))
        half = next((half for half in halves if 2 < half < length and half not in known and 4 * half > length), 0)
        half = half or (2 if spared != 2 else 3)  # or it would grow along with the one that is spared
        smaller = with_length(call, length, half) if half < length else None
        if smaller and _singles(smaller) > _singles(call):  # a length of 1 has lost its ties
            smaller = None
        call, refused = smaller or call, refused if smaller else refused | {length}
    return call


def _singles(call: Call) -> int:
    return sum(tensor.shape.count(1) for tensor in call.tensors.values())


def sizes(call: Call) -> Iterator[Variation]:
    lengths = sorted(resizable_lengths(call), reverse=True)[:_MOST_LENGTHS]
    for rank, length in enumerate(lengths):
        axes = [(name, tensor.shape.index(length)) for name, tensor in call.tensors.items() if length in tensor.shape]
        name, dim = (batch_axes(call, length) if length in call.known.fixed else axes)[0]
        key, words = f"[{name}:{dim}]", f"axis {dim} of {name}"
        variation = partial(Variation, factor=key)
        hiding, partner = (
            pairing if rank < _MOST_PAIRED else Pairing.RANDOM for pairing in (Pairing.HIDING, Pairing.PARTNER)
        )
        if length % 2 == 0:
            odd = length - 1 if length > 2 else 3
            make = partial(_resized, call, length, odd)
            yield variation(f"size.odd{key}", f"{words} of length {odd}", make, pairing=Pairing.LEAD)
        yield variation(f"size.one{key}", f"{words} of length 1", partial(_single, call, length), pairing=hiding)
        if length > 2:
            yield variation(
                f"size.two{key}", f"{words} of length 2", partial(_resized, call, length, 2), pairing=Pairing.RANDOM
            )
        if 2 * length < _WIDE and partner is Pairing.PARTNER:
            make = partial(if_possible, _grown, call, length, _WIDE, MOST_WORK // 2)
            yield variation(f"size.wider{key}", f"a longer {words}", make, pairing=partner)
        for new in (new for new in _OTHER_LENGTHS if new not in lengths_in(call) and new <= _MOST_GROWTH * length):
            make = partial(_at_length, call, length, new)
            yield variation(
                f"size.length{key}={new}", f"{words} of length {new}", make, pairing=Pairing.RANDOM, is_single=False
            )
        longer, wanted = (
            partial(variation, name=f"a much longer {words}", is_large=True),
            max(_LONG, _GROWTH * length + 3),
        )
        first, *smaller = (
            longer(f"size.longer{key}{suffix}", make=partial(_grown, call, length, new, work), work=work)
            for suffix, new, work in (
                ("", wanted, MOST_GROWN_WORK),
                ("/4", wanted, MOST_GROWN_WORK // 4),
                ("/16", wanted // 4 + 3, MOST_GROWN_WORK // 16),
            )
        )
        yield first._replace(smaller=tuple(smaller))
    if call.input.dim() > 1 and len(call.input) in lengths:
        yield Variation("size.empty", "no rows", partial(_empty, call))
    yield from _broadcasts(call)
    for length in lengths if not isinstance(call.op, BuiltinOp) else ():
        yield from _shared_by_groups(call, length)


def _resized(call: Call, length: int, new: int) -> Call | None:
    return varied(with_length(call, length, new))


def _at_length(call: Call, length: int, new: int) -> Call | None:
    changed = with_length(call, length, new)
    return varied(changed) if changed and (new < length or work_of(changed) <= 2 * MOST_WORK) else None


def _single(call: Call, length: int) -> Call | None:
    """An axis of 1 broadcasts, so the reference's consent counts only if it takes another length too."""
    return varied(with_length(call, length, 2 if length > 2 else 3) and with_length(call, length, 1))


def _empty(call: Call) -> Call | None:
    """Only a batch can be empty, and not one that statistics are taken over."""
    rows = len(call.input)
    is_batch = not any(rows in tensor.shape[1:] for tensor in call.tensors.values())
    is_batch &= not any(rows in call[o.argument].shape for o in call.operands if o.phase == "weight_grad")
    return _resized(call, rows, 0) if is_batch and not call.arguments.get("training") else None


def _grown(call: Call, length: int, wanted: int, most: int) -> Call | None:
    """The other axes give way. The work is foretold from a doubling, so that no huge call is ever made."""
    small = _cropped_to(call, most * length // wanted, spared=length)
    sizes, grown = [length], [small]
    while sizes[-1] < wanted:
        step = min(wanted, 4 * sizes[-1] + 3 if len(sizes) > 1 else 2 * length + 1)
        works = [work_of(each) for each in grown[-2:]]
        order = max(tensor.shape.count(length) for tensor in small.tensors.values())
        order = max(order, _order(works, sizes[-2:])) if len(works) > 1 else order
        is_affordable = works[-1] * (step / sizes[-1]) ** order <= most
        if not (is_affordable and (longer := with_length(small, length, step))):
            break
        sizes.append(step)
        grown.append(longer)
    if len(grown) == 1 and with_length(small, length, 2 * length + 1):
        raise CannotJudge("the call would be too large")
    return varied(grown[-1] if len(grown) > 1 else None)


def _order(works: list[int], sizes: list[int]) -> int:
    """Whether the work grows with the length, or with its square."""
    return 2 if works[1] / works[0] > 1.1 * sizes[1] / sizes[0] else 1


def _broadcasts(call: Call) -> Iterator[Variation]:
    """A table that all samples share in the example may be one for each sample in training."""
    first, free = call.input, free_tensors(call)
    if first.dim() < 3 or isinstance(call.op, BuiltinOp):
        return
    shared = [name for name, t in call.tensors.items() if t.dim() > 2 and len(t) == 1 and name not in call.parameters]
    if len(first) == 1:
        yield Variation("size.samples", "several samples", partial(_for_each_sample, call, shared, 3))
    for name in [name for name in shared if name not in free][:1] if len(first) > 1 else ():
        alike = [other for other in shared if call[other].shape == call[name].shape and is_real(call[other])]
        make = partial(_for_each_sample, call, alike, len(first))
        yield Variation(f"size.samples[{name}]", f"a {name} for each sample", make)


def _for_each_sample(call: Call, names: list[str], samples: int) -> Call | None:
    changed = {}
    for name in names:
        tensor = call[name]
        factors = 1 - 0.3 * (torch.arange(samples, device=tensor.device) % 3).view(-1, *[1] * (tensor.dim() - 1))
        is_mask = not is_real(tensor) or float(tensor.float().abs().max()) > 1e4
        changed[name] = torch.cat([tensor] * samples) if is_mask else (tensor * factors).to(tensor.dtype)
    return varied(call, changed) if changed else None


def _axes_of(call: Call, length: int) -> list[Axis]:
    return [(name, dim) for name, t in call.tensors.items() for dim, size in enumerate(t.shape) if size == length]


def _shared_by_groups(call: Call, length: int) -> Iterator[Variation]:
    """A reference that takes half of a length, and no other share, was written for groups, as of heads."""
    axes = _axes_of(call, length)
    for size in range(1, len(axes) if len(axes) <= 5 else 2) if length % 2 == 0 and 4 <= length <= _MOST_HEADS else ():
        for chosen in combinations(axes[1:_MOST_AXES], size):
            halved = {length: length // 2}
            if resized(call, halved, chosen) and not resized(call, {length: length // 2 + 1}, chosen):
                words = f"groups that share {' and '.join(f'axis {dim} of {name}' for name, dim in chosen)}"
                key, make = "[{}:{}]".format(*axes[0]), partial(_apart, call, halved, chosen)
                yield Variation(f"size.grouped{key}", words, make, pairing=Pairing.LEAD, factor=key)
                return


def shapes(call: Call) -> Iterator[Variation]:
    """Axes that are equal in the example, apart, in the smallest sets that the reference allows."""
    for length in sorted(resizable_lengths(call), reverse=True)[:_MOST_LENGTHS]:
        axes = _axes_of(call, length)
        lengths, taken = {length: length // 2 + 1 if length > 3 else length + 1}, set[Axis]()
        for size in range(1, len(axes) // 2 + 1) if len(axes) <= _MOST_AXES else ():
            for chosen in combinations(axes, size):
                if not taken & {*chosen} and resized(call, lengths, chosen):
                    taken |= {*chosen}
                    label = " and ".join(f"axis {dim} of {name}" for name, dim in chosen)
                    key = ",".join(f"{name}:{dim}" for name, dim in chosen)
                    make = partial(_apart, call, lengths, chosen)
                    yield Variation(
                        f"shape.apart[{key}]", f"another length in {label} alone", make, pairing=Pairing.RANDOM
                    )


def _apart(call: Call, lengths: Mapping[int, int], axes: tuple[Axis, ...]) -> Call | None:
    return varied(resized(call, lengths, axes))


VARIES = {"size": sizes, "shape": shapes}
