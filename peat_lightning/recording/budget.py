"""Fits a recording into `max_bytes` by thinning its layers, never its steps."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from peat_lightning.recording.format import SampleEntry
from peat_lightning.recording.tensors import stored_bytes
from peat_lightning.support.messages import BYTE_PREFIXES, PeatError

#: Once layers must go, this share of the room is planned for, since later batches may be longer.
PLANNED_SHARE = 0.8
_STEP_BYTES = 200
#: What a tensor's entry grows by once it has its key in a pack.
_KEY_BYTES = 30
#: `8GiB`, `8 gibibytes`, `500MB`, `1.5 g`, `100 bytes`.
_SIZE = re.compile(
    rf"\s*(?P<number>\d+(\.\d+)?)\s*((?P<prefix>[{BYTE_PREFIXES}])((?P<binary>ib|[a-z]bibyte)s?|[a-z]*)|b[a-z]*)?\s*",
    re.IGNORECASE,
)

#: What each layer adds to the rest of the recording, by file. A file that layers share counts once.
Costs = Mapping[str, Mapping[Hashable, int]]


def parse_bytes(value: int | float | str) -> int:
    size: object = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        power = BYTE_PREFIXES.index(match["prefix"].upper()) + 1 if match["prefix"] else 0
        size = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
    if isinstance(size, int | float) and not isinstance(size, bool) and 1 <= size < math.inf:
        return int(size)
    raise PeatError(f"max_bytes={value!r} is not a size; give a number of bytes, or text such as '8GiB' or '500MB'")


def priorities(kinds: Mapping[str, Hashable], named: Collection[str]) -> list[str]:
    """The layers, most wanted first: the named ones, then one of each kind in turn.

    A kind is an op with a weight shape. Each kind starts at another depth and fills in evenly.
    """
    members = defaultdict(list)
    for name, kind in kinds.items():
        members[kind].append(name)
    turn: dict[str, int] = {}
    for offset, names in enumerate(members.values()):
        depths = (_bit_reversed(offset) + _bit_reversed(index) for index in range(2 * len(names)))
        order = dict.fromkeys(names[int(depth % 1 * len(names))] for depth in depths)
        turn |= {name: position for position, name in enumerate(order)}
    return sorted(kinds, key=lambda name: (name not in named, turn[name]))


def _bit_reversed(index: int) -> float:
    """0, 1/2, 1/4, 3/4, ...: every prefix of this sequence is evenly spread."""
    return int(f"{index:032b}"[::-1], 2) / 2**32


def measured_costs(samples: Sequence[SampleEntry], steps_left: int, is_stored: Callable[[str], bool]) -> Costs:
    """One step's samples, projected over the steps that are left."""
    costs: dict[str, dict[Hashable, int]] = defaultdict(dict)
    for index, sample in enumerate(samples):
        weights = {id(entry): name for name, entry in sample.tensors.items() if name in ("weight", *sample.parameters)}
        costs[sample.layer] |= {index: (len(sample.encoded()) + _KEY_BYTES * len(sample.stored()) + 1) * steps_left}
        costs[sample.layer] |= {"step": _STEP_BYTES * steps_left}
        for entry in sample.stored():
            frozen = id(entry) in weights and not entry.requires_grad
            repeats = int(not is_stored(entry.file)) if frozen else steps_left
            # Equal values are no promise of equal values later: new norms' weights are all ones.
            file = entry.file if frozen or id(entry) not in weights else (sample.layer, weights[id(entry)])
            costs[sample.layer][file] = stored_bytes(entry) * repeats
    return costs


def total(costs: Costs, layers: Collection[str]) -> int:
    return sum({file: size for layer in layers for file, size in costs.get(layer, {}).items()}.values())


def thin(order: Sequence[str], costs: Costs, free_bytes: float) -> list[str]:
    """Each layer in turn is kept if it still fits."""
    if total(costs, order) <= free_bytes:
        return list(order)
    return _fill(order, costs, PLANNED_SHARE * free_bytes) or _fill(order, costs, free_bytes)


def _fill(order: Sequence[str], costs: Costs, free_bytes: float) -> list[str]:
    kept: list[str] = []
    counted: set[Hashable] = set()
    for layer in order:
        files = costs.get(layer, {})
        if (added := sum(size for file, size in files.items() if file not in counted)) <= free_bytes:
            kept.append(layer)
            counted.update(files)
            free_bytes -= added
    return kept
