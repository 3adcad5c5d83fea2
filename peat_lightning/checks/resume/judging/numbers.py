"""What the steps compute. A device that repeats itself must give the same bits, and any other its own spread."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch

from peat_lightning.budgets.thresholds import RESUME_MARGIN, RESUME_REPEATS, RESUME_ROUNDINGS
from peat_lightning.checks.resume.trace import BUFFERS, GRADIENT, LOSS, WEIGHTS, ProcessTrace, ResumeStep

_FP32 = torch.finfo(torch.float32).eps
#: A difference may come a little sooner in one run than in the repeats.
_AHEAD = 2


class ResumeDifference(NamedTuple):
    step: int
    rank: int
    #: What differs first, and by which share of its norm.
    what: str
    distance: float
    #: Whether a new process could have rounded so.
    is_rounding: bool


def distances(ours: ResumeStep, theirs: ResumeStep, names: Sequence[str]) -> Iterator[tuple[str, float]]:
    for name in names:
        # A model is known once it has been called, so a new process may not have met them all yet.
        if name in ours.values and name in theirs.values and ours.values[name].count == theirs.values[name].count:
            yield name, ours.values[name].distance(theirs.values[name])


class RerunSpread:
    """How far the whole run lies from itself when it runs again. It is measured only if that is in question."""

    def __init__(
        self, whole: Sequence[ProcessTrace], averages: Sequence[str], repeat: Callable[[int], Sequence[ProcessTrace]]
    ) -> None:
        self._whole, self._repeat = whole, repeat
        self.names = (WEIGHTS, *averages, BUFFERS, LOSS, GRADIENT)
        self.used = 0.0

    def is_alike(self, ranks: Sequence[ProcessTrace]) -> bool:
        """Of a run that began at the start."""
        pairs = (
            pair
            for life, other in zip(ranks, self._whole, strict=False)
            for pair in zip(life.steps, other.steps, strict=False)
        )
        return all(
            step.weights == other.weights and not any(d for _, d in distances(step, other, self.names))
            for step, other in pairs
        )

    @cached_property
    def repeats(self) -> list[Sequence[ProcessTrace]]:
        """None if the run repeats itself."""
        if self.is_alike(first := self._repeat(1)) and not self.has_differed:
            return []
        return [first, *map(self._repeat, range(2, RESUME_REPEATS + 1))]

    #: Whether a run that was to die has differed from the whole one before it did.
    has_differed = False

    @property
    def is_measured(self) -> bool:
        return bool(vars(self).get("repeats"))

    @cached_property
    def limits(self) -> dict[str, list[float]]:
        furthest = {name: [0.0] * (len(self._whole[0].steps) + _AHEAD) for name in self.names}
        for ranks in self.repeats:
            for life, other in zip(ranks, self._whole, strict=False):
                for step, pair in enumerate(zip(life.steps, other.steps, strict=False)):
                    for name, distance in distances(*pair, self.names):
                        furthest[name][step] = max(furthest[name][step], distance)
        return {
            name: [RESUME_MARGIN * far for far in accumulate(series, max)][_AHEAD:] for name, series in furthest.items()
        }

    def first_difference(self, resumed: Sequence[ProcessTrace], at: int) -> ResumeDifference | None:
        for index in range(min(len(resumed[0].steps), len(self._whole[0].steps) - at)):
            found: list[ResumeDifference] = []
            for life, whole in zip(resumed, self._whole, strict=True):
                if index < len(life.steps) and at + index < len(whole.steps):
                    found += self._differences(life.steps[index], whole.steps[at + index], at + index, life.rank)
            if found:
                return min(found, key=lambda difference: (difference.is_rounding, self.names.index(difference.what)))
        return None

    def _differences(self, ours: ResumeStep, theirs: ResumeStep, step: int, rank: int) -> Iterator[ResumeDifference]:
        has_same_buffers = len(self._whole) == 1 and [buffer[0] for buffer in ours.buffers.values()] == [
            buffer[0] for buffer in theirs.buffers.values()
        ]
        for name, distance in distances(ours, theirs, [n for n in self.names if n != BUFFERS or has_same_buffers]):
            # Three ranks or more may add their gradients in another order.
            is_summed = name == GRADIENT and len(self._whole) > 2
            rounding = RESUME_ROUNDINGS * (max(theirs.values[name].step, _FP32) if is_summed else _FP32)
            if distance and self.repeats and distance <= (limit := self.limits[name][step] + rounding):
                self.used = max(self.used, distance / limit if math.isfinite(limit) else 0)
            elif distance:
                yield ResumeDifference(step, rank, name, distance, distance <= rounding)
