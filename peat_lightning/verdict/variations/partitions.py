"""Other ways to divide an axis, where an argument holds the counts or the offsets of its parts."""

from collections.abc import Iterator, Sequence
from functools import partial
from random import Random

from peat_lightning.ops.call import Call
from peat_lightning.ops.function import FunctionOp
from peat_lightning.verdict.variations.integers import Meaning, numbers_in, partitions_in, shared_out, sizes_of_parts
from peat_lightning.verdict.variations.resizing import divided
from peat_lightning.verdict.variations.variation import Pairing, Variation, accepted, if_possible, varied

_MOST_PARTS, _DRAWS = 48, 8


def partitions(call: Call) -> Iterator[Variation]:
    found: dict[str, tuple[Meaning, int]] = partitions_in(call) if isinstance(call.op, FunctionOp) else {}
    for name, (meaning, total) in found.items():
        twins = [other for other in found if numbers_in(call[other]) == numbers_in(call[name])]
        if twins[0] != name:  # what is equal in the example stays equal
            continue
        count = len(sizes_of_parts(call[name], meaning))
        shares = [(1.2, 0.35, 1.0, 0.15, 0.6)[index % 5] for index in range(count)]
        others = [*shares[:1], *shares[2:]]
        same_count = {
            "uneven": (f"uneven {name}", shares),
            "zero": (f"a zero in {name}", [others[0], 0, *others[1:]]),
            "zero_ends": (f"no first or last part in {name}", [0, *shares[1:-1], 0] if count > 2 else [0, 1]),
            "single": (f"a part of length 1 in {name}", [others[0], sum(others) / max(total - 1, 1), *others[1:]]),
        }
        for key, (label, sizes) in same_count.items() if count > 1 else ():
            pairing = Pairing.LEAD if key in ("uneven", "zero") else Pairing.RANDOM
            yield Variation(f"value.{key}[{name}]", label, partial(_divided, call, twins, sizes), pairing=pairing)
        short = [(1, 3, 2, 2)[index % 4] for index in range(min(total // 2, _MOST_PARTS))]
        for key, label, sizes in (("short_parts", "many short parts", short), ("one_part", "one part", [1])):
            if sizes and len(sizes) != count:
                make = partial(if_possible, _divided, call, twins, sizes)
                pairing = Pairing.LEAD if sizes is short else Pairing.RANDOM
                yield Variation(f"value.{key}[{name}]", f"{label} in {name}", make, pairing=pairing)
        for seed in range(_DRAWS):
            random = Random(seed)
            drawn = [
                random.choice((0, 1, 1, 2, 3, 7, total // 4, total // 2))
                for _ in range(count if seed % 2 else seed // 2 + 3)
            ]
            make, words = (
                partial(if_possible, _divided, call, twins, [*drawn[:-1], drawn[-1] + 1]),
                f"random parts in {name}",
            )
            yield Variation(f"value.random[{name}]={seed}", words, make, pairing=Pairing.RANDOM, is_single=False)
        make = partial(if_possible, _with_tail, call, twins, meaning, total)
        yield Variation(f"value.tail[{name}]", f"a tail after the last part of {name}", make, may_be_refused=True)


def _with_tail(call: Call, names: Sequence[str], meaning: Meaning, total: int) -> Call | None:
    """As a batch that is padded to a fixed size has. Only if the reference still returns the whole axis."""
    shares = sizes_of_parts(call[names[0]], meaning)
    changed = varied(call, {name: shared_out(call[name], meaning, shares, total - total // 5 - 1) for name in names})
    before, after = ({name: t.shape for name, t in accepted(each).outputs.items()} for each in (call, changed))
    return changed if before == after and any(total in shape for shape in after.values()) else None


def _divided(call: Call, names: Sequence[str], shares: Sequence[float]) -> Call:
    return varied(divided(call, names, shares))


VARIES = {"value": partitions}
