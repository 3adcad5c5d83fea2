"""Other ways to divide an axis, where an argument holds the counts or the offsets of its parts."""

from collections.abc import Iterator, Sequence
from functools import partial

from peat_lightning.ops.call import Call
from peat_lightning.ops.function import FunctionOp
from peat_lightning.verdict.variations.integers import Meaning, numbers_in, partitions_in, sizes_of_parts
from peat_lightning.verdict.variations.resizing import divided
from peat_lightning.verdict.variations.variation import Pairing, Variation, if_possible, varied

_MOST_PARTS = 48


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
        for key, (label, own) in same_count.items() if count > 1 else ():
            pairing = Pairing.LEAD if key in ("uneven", "zero") else Pairing.ALONE
            yield Variation(f"value.{key}[{name}]", label, partial(_divided, call, twins, own), pairing=pairing)
        short = [(1, 3, 2, 2)[index % 4] for index in range(min(total // 2, _MOST_PARTS))]
        for key, label, own in (("short_parts", "many short parts", short), ("one_part", "one part", [1])):
            if own and len(own) != count:
                make = partial(if_possible, _divided, call, twins, own)
                pairing = Pairing.LEAD if own is short else Pairing.ALONE
                yield Variation(f"value.{key}[{name}]", f"{label} in {name}", make, pairing=pairing)


def _divided(call: Call, names: Sequence[str], shares: Sequence[float]) -> Call:
    return varied(divided(call, names, shares))


VARIES = {"value": partitions}
