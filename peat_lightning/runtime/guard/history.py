"""Holds a step's reading against the run so far: is the run lost, was that a spike, or does it diverge?"""

import math
from collections import deque
from itertools import pairwise
from statistics import median, quantiles, stdev

from peat_lightning.runtime.guard.readings import StepReading

#: No healthy run gets to this many times its largest gradient. That is the largest of the whole run, and at least 1: a
#: model that has learnt its data has tiny gradients for long, until one hard sample comes. `benchmarks/guard.py`
#: measures how near healthy runs get. A variance is a square, so the statistics get the square of this.
FAR_OUT = 1e4
#: Before this many steps the run has shown no size of its own, and only what is not finite is lost.
_LEAST_STEPS = 10
#: A gradient is a spike at `SPIKE` times its maximum over the last `_RECENT` steps.
SPIKE, _RECENT = 2, 100
#: A spike stands alone if there was none in this many steps before it.
_APART = 10
#: A maximum over fewer steps than this is soon beaten by chance, so the factor is larger then.
_SETTLED = 30
#: A loss has diverged once it has stayed above twice its first value for this many steps. It may instead stay for
#: `_RECENT` steps above twice its best level, having lost half of all that was learnt.
WINDOW = 16
#: It must also lie this many of its own deviations higher, since the loss of a small batch may begin low by chance.
#: Fewer do if an update was large, which is evidence of its own.
_DEVIATIONS, _DEVIATIONS_AFTER_A_LARGE_UPDATE, _EARLY = 7, 3, 3 * WINDOW
#: A slow rise may be meant, as when a value function's targets grow. So it must be by the first factor within a
#: window, or end at the second, unless an update was large.
_SUDDEN, _EXPLODED = 1.7, 100
#: A loss below this is no sign of divergence, whatever it began at. A policy's loss begins at 0, and grows.
_LEAST_LOSS = 0.1


class GradientHistory:
    """Of one optimizer."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._last_spike = -math.inf
        self._steps, self._largest_gradient, self._largest_statistic = 0, 1.0, 1.0

    def is_lost(self, reading: StepReading) -> bool:
        return not reading.is_finite or (self._steps >= _LEAST_STEPS and self.how_far_out(reading) > FAR_OUT)

    def how_far_out(self, reading: StepReading) -> float:
        return max(reading.gradient / self._largest_gradient, math.sqrt(reading.statistic / self._largest_statistic))

    def spike(self, reading: StepReading) -> float | None:
        """How many times its recent maximum the gradient is, if that is a spike."""
        times = reading.unclipped / maximum if (maximum := max(self._recent, default=0)) else 0
        return times if self._factor() < times < math.inf else None

    def _factor(self) -> float:
        return SPIKE * max(_SETTLED / max(len(self._recent), 1), 1) ** 0.7

    def learn(self, reading: StepReading) -> None:
        """A lone spike counts only up to the limit, so that it hides no later one. A second one is a lasting change."""
        self._steps += 1
        is_lone = self.spike(reading) is not None and self._steps - self._last_spike > _APART
        self._last_spike = self._steps if self.spike(reading) else self._last_spike
        self._largest_gradient = max(self._largest_gradient, reading.gradient)
        self._largest_statistic = max(self._largest_statistic, reading.statistic)
        if 0 < reading.unclipped < math.inf:
            self._recent.append(self._factor() * max(self._recent) if is_lone else reading.unclipped)


class LossTrend:
    """Of the loss."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=_RECENT)
        self._first, self.best, self._count = math.inf, math.inf, 0
        #: For how many steps in a row the loss has been far above its best level.
        self.high_for = 0
        #: False for a loss that can be negative, or that another loss plays against. Its size says nothing.
        self.is_meaningful = True
        self._sizes: deque[int] = deque(maxlen=_RECENT)
        #: The loss and the batch's size just before that rise, and whether it was sudden.
        self._before, self._size_before, self._was_sudden = math.inf, 0.0, False

    @property
    def latest(self) -> float:
        return self._losses[-1]

    def learn(self, loss: float, size: int = 0) -> None:
        """`size` is the number of elements in the batch."""
        self.is_meaningful &= not loss < 0
        if not self.is_meaningful:
            self.high_for = 0
        elif 0 < loss < math.inf:
            self._losses.append(loss)
            self._count += 1
            if self._count == 1:
                self._first = self.best = loss
            elif self._count == _EARLY:  # no divergence has shown, so a low first loss was chance
                self._first = self.best = max(self._first, quantiles(self._losses)[0])
            if self._count >= WINDOW:
                self.best = min(self.best, median(self._window()))
            is_high = loss > max(2 * self.best, (self.best + self._first) / 2, _LEAST_LOSS)
            self.high_for = self.high_for + 1 if is_high else 0
            self._note_rise(size)

    def _note_rise(self, size: int) -> None:
        if self.high_for == 1:
            self._before, self._size_before = median(self._window()[:-1]), median(self._sizes)
        self._sizes.append(size)
        if self.high_for == WINDOW:
            self._was_sudden = median(self._window()) > _SUDDEN * self._before
            if median(list(self._sizes)[-WINDOW:]) > _SUDDEN * self._size_before:  # a summed loss grows with its batch
                self._first, self.best, self.high_for = self.latest, median(self._window()), 0
                self._losses = deque(self._window(), maxlen=_RECENT)

    def _window(self) -> list[float]:
        return list(self._losses)[-WINDOW:]

    def has_diverged(self, *, was_update_large: bool = False) -> bool:
        if self.high_for < WINDOW or (self.high_for < _RECENT and min(self._window()) <= 2 * self._first):
            return False
        if not (was_update_large or self._was_sudden or min(self._window()) > _EXPLODED * self._first):
            return False
        # From one step to the next, so that a steady rise is no noise.
        logs = [math.log(loss) for loss in self._losses][-self.high_for :]
        moves = [after - before for before, after in pairwise(logs)]
        deviation = stdev(moves) / math.sqrt(2)
        return math.log(median(self._window()) / self.best) > deviation * (
            _DEVIATIONS_AFTER_A_LARGE_UPDATE if was_update_large else _DEVIATIONS
        )
