"""A covering array: few cases, each of several changes, among which every pair that matters meets."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from peat_lightning.verdict.variations.variation import Pairing, Variation

Pair = frozenset[str]


def wanted_pairs(pool: Sequence[Variation]) -> list[Pair]:
    """Of each lead with every change of another kind. Those of two leads come first, and those that hide last."""
    pairs = [pair for pair in combinations(pool, 2) if _can_meet(*pair) and Pairing.LEAD in (v.pairing for v in pair)]
    pairs.sort(key=lambda pair: sum(variation.pairing.value for variation in pair))
    return [frozenset((first.id, second.id)) for first, second in pairs]


def shown_by(row: Sequence[Variation]) -> set[Pair]:
    """A change that leaves work out, as `no_grad` does, may hide what the others would show between themselves."""
    hiding = {variation.id for variation in row if variation.pairing is Pairing.HIDING}
    return {pair for pair in map(frozenset, combinations([variation.id for variation in row], 2)) if hiding <= pair}


def covering(pool: Sequence[Variation]) -> Iterator[list[Variation]]:
    """Each row begins with a pair that has not met, and greedily takes on whatever makes more of them meet."""
    by_id, waiting = {variation.id: variation for variation in pool}, dict.fromkeys(wanted_pairs(pool))
    while waiting:
        row = [variation for variation in pool if variation.id in next(iter(waiting))]
        while others := [
            v for v in by_id.values() if v.pairing is not Pairing.HIDING and all(_can_meet(v, member) for member in row)
        ]:
            gains = [len(shown_by([*row, other]) & waiting.keys()) for other in others]
            if max(gains) == len(shown_by(row) & waiting.keys()):
                break
            row.append(others[gains.index(max(gains))])
        for pair in shown_by(row):
            waiting.pop(pair, None)
        yield [variation for variation in pool if variation in row]


def _can_meet(first: Variation, second: Variation) -> bool:
    return first.changes != second.changes
