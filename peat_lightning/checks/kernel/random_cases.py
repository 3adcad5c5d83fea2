"""Seeded combinations of three changes and more, for the triggers that no pair meets."""

from collections.abc import Callable
from operator import attrgetter
from random import Random

from peat_lightning.ops.call import Call
from peat_lightning.verdict.printing import grouped
from peat_lightning.verdict.variations.catalogue import BEFORE_VALUES, ORDER, chained, one_after_another, variations_of
from peat_lightning.verdict.variations.variation import Pairing, Variation

#: By family: the chance that each of its subjects is changed, and the most that are.
_CHANCES = {
    "option": (0.6, 4),
    "size": (0.5, 3),
    "shape": (0.3, 1),
    "value": (0.4, 3),
    "layout": (0.25, 1),
    "sequence": (0.15, 1),
    "launch": (0.4, 1),
}


def random_case(call: Call, families: list[str], is_fit: Callable[[Variation], bool], seed: int) -> Variation | None:
    """Values are chosen for the call that the options and sizes have made, so an optional tensor is varied too."""
    random, parts = Random(seed), list[Variation]()
    for stage in (BEFORE_VALUES, *([family] for family in ORDER if family not in BEFORE_VALUES)):
        ids = [
            variation for family in stage if family in families for variation in _chosen(call, family, is_fit, random)
        ]
        if new := one_after_another(call, ids):
            call, parts = new[-1].make() or call, parts + new
    return chained(parts) if len(parts) > 1 else None


def _chosen(call: Call, family: str, is_fit: Callable[[Variation], bool], random: Random) -> list[str]:
    chance, most = _CHANCES[family]
    if most == 1 and random.random() > chance:
        return []
    pool = (
        variation
        for variation in variations_of(call, [family])
        if variation.pairing is not Pairing.ALONE and is_fit(variation)
    )
    subjects = grouped(pool, attrgetter("subject") if most > 1 else type)
    changed = [subject for subject in subjects if most == 1 or random.random() < chance]
    return [random.choice(subject).id for subject in random.sample(changed, min(most, len(changed)))]
