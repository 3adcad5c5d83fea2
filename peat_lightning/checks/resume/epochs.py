"""Where the epochs of a run begin, as its samples tell."""

from collections.abc import Sequence
from typing import NamedTuple

from peat_lightning.checks.training.data.records import Seen

#: Data sets hold some samples twice. More than this share in one epoch means that they are drawn with replacement.
_TWINS = 0.05


class Epochs(NamedTuple):
    starts: list[int]
    replaces: bool


def samples_of(steps: Sequence[Seen], *, by_index: bool) -> list[list[int]]:
    return [seen.indices if by_index else seen.rows for seen in steps]


def has_indices(steps: Sequence[Seen]) -> bool:
    return all(seen.indices for seen in steps)


def epochs_of(steps: Sequence[Seen]) -> Epochs:
    """With no loader to tell it, an epoch begins where the samples come again."""
    has_loader = all(seen.dataset is not None for seen in steps)
    starts, known, twins, replaces = [0], set[int](), 0, any(seen.replaces for seen in steps)
    for index, samples in enumerate(samples_of(steps, by_index=has_indices(steps))):
        again = len(known & {*samples})
        if index and (steps[index].begins_epoch if has_loader else again > 0.9 * len({*samples}) and not replaces):
            starts, known, twins, again = [*starts, index], set(), 0, 0
        known, twins = known | {*samples}, twins + again
        replaces |= twins > _TWINS * len(known)
    return Epochs(starts, replaces)
