"""What came of a run, judged against the spread of the clean seeds. `docs/campaigns.md` defines each outcome."""

import math
import re
from collections.abc import Sequence

import numpy as np
from scipy import stats

from peat_lightning.campaigns.store import Record
from peat_lightning.runtime.live.warning_signs import SOON, Signs

NOT_FIRED, CRASHED, MASKED, BENIGN = "not_fired", "crashed", "masked", "benign"
NONFINITE = IMMEDIATE, SHORT_TERM = "immediate_nonfinite", "short_term_nonfinite"
LATENT = SLOW, SHARP_SLOW, SHARP, LOW_TEST = "slow_degrade", "sharp_slow_degrade", "sharp_degrade", "low_test_accuracy"
OUTCOMES = (MASKED, BENIGN, *NONFINITE, *LATENT, CRASHED, NOT_FIRED)
MEANINGS = {
    MASKED: "The final weights are the clean run's, bit for bit",
    BENIGN: "The weights differ, and the loss and the metrics are as good as a clean run's",
    IMMEDIATE: "A weight became NaN or infinite in the fault's own step",
    SHORT_TERM: "A weight became NaN or infinite later",
    SLOW: "The final loss is worse, and never jumped",
    SHARP_SLOW: "The loss jumped after the fault, and then went on rising",
    SHARP: "The loss jumped after the fault, and stayed worse",
    LOW_TEST: "The training loss looks normal, and a final metric is worse",
    CRASHED: "Training raised an exception",
}
#: The chance that one more clean seed is called harmed, over all of its tests.
FALSE_ALARMS = 0.01
#: The share of a run that its final loss is the mean of.
_FINAL_SHARE = 0.1
#: In standard deviations of one step's loss among the clean seeds.
_JUMP = 3
_LEAST_EXAMPLES, _MOST_EXAMPLES = 100, 20_000
_LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|ppl|nll|(^|[^a-z])(r?mse|mae|[wc]er)", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(r"acc|f1|precision|recall|auc|score|bleu|rouge|iou|top_?\d", re.IGNORECASE)
_NO_QUALITY = re.compile(r"time|second|flos|epochs?$|steps?$", re.IGNORECASE)


class CleanRuns:
    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        length = min(len(record.loss) for record in records)
        losses = np.array([record.loss[:length] for record in records])
        #: Losses spread by a factor, so they are compared as logarithms where they can be.
        self._in_logs = bool((losses[np.isfinite(losses)] > 0).all())
        self.has_losses = bool(np.isfinite(losses).any())
        self.losses = np.array([self._curve(record)[:length] for record in records])
        shared = set.intersection(*(set(record.metrics) for record in records))
        self.metrics = sorted(name for name in shared if not _NO_QUALITY.search(name))
        self._chance = FALSE_ALARMS / (len(self.metrics) + 1)

    def outcome(self, run: Record, golden: Record) -> str:
        if run.fired_at is not None and run.nonfinite_at is not None:
            struck_loss = run.loss[run.steps.index(run.fired_at)] if self.has_losses else 0.0
            return IMMEDIATE if run.nonfinite_at <= run.fired_at or not math.isfinite(struck_loss) else SHORT_TERM
        if run.crash or run.fired_at is None:
            return CRASHED if run.crash else NOT_FIRED
        if run.weights == golden.weights:
            return MASKED
        after = run.steps.index(run.fired_at) + 1
        if self._ends_too_high(run, after):
            return self._shape(self._curve(run)[after:], self._curve(golden)[after:])
        return LOW_TEST if any(self._is_worse(name, run) for name in self.metrics) else BENIGN

    def signs(self, run: Record) -> Signs:
        """The largest of each, soon after the strike."""
        at = run.steps.index(run.fired_at) if run.fired_at in run.steps else len(run.steps)
        return Signs(*(max(getattr(run, name)[at : at + SOON], default=math.nan) for name in Signs._fields))

    def sign_limits(self) -> Signs:
        """What a clean seed stays below throughout its run."""
        peaks = np.array([[max(getattr(record, name)) for name in Signs._fields] for record in self.records])
        with np.errstate(divide="ignore", invalid="ignore"):
            return Signs(*(float(np.exp(_band(np.log(column), FALSE_ALARMS / 2)[1])) for column in peaks.T))

    def _curve(self, run: Record) -> np.ndarray:
        """A step that a scaler skipped has no loss to speak of."""
        losses = np.array(run.loss)
        losses[~np.isfinite(losses)] = math.nan
        return np.log(losses.clip(min=np.finfo(np.float32).tiny)) if self._in_logs else losses

    def _ends_too_high(self, run: Record, after: int) -> bool:
        stop = min(self.losses.shape[1], len(run.loss))
        start = max(stop - math.ceil(_FINAL_SHARE * stop), after)
        if start >= stop or not self.has_losses:
            return False
        clean = np.array([self._level(loss[start:stop]) for loss in self.losses])
        high = _band(clean, self._chance, self._step_noise(start, stop) / math.sqrt(stop - start))[1]
        return not self._level(self._curve(run)[start:stop]) <= high

    def _step_noise(self, start: int = 0, stop: int | None = None) -> float:
        """The standard deviation of one step's loss among the clean seeds."""
        variances = self.losses[:, start:stop].var(0, ddof=1)
        return math.sqrt(np.nanmedian(variances)) if np.isfinite(variances).any() else 0.0

    @staticmethod
    def _level(curve: np.ndarray) -> float:
        known = curve[~np.isnan(curve)]
        return float(known.mean()) if len(known) else math.inf

    def _shape(self, curve: np.ndarray, golden: np.ndarray) -> str:
        """Both begin at the step after the strike."""
        jump = _JUMP * self._step_noise()
        if curve[0] - self._level(golden[:1]) <= jump:
            return SLOW
        width = math.ceil(_FINAL_SHARE * len(curve))
        worst = max(self._level(curve[start : start + width]) for start in range(len(curve) - width + 1))
        return SHARP_SLOW if worst - curve[0] > jump else SHARP

    def _is_worse(self, name: str, run: Record) -> bool:
        """A metric whose name does not tell which way is better may go neither way."""
        values = np.array([run.metrics.get(name, math.nan), *(record.metrics[name] for record in self.records)])
        if not np.isfinite(values[1:]).all():
            return False
        may_fall, may_rise = bool(_LOWER_IS_BETTER.search(name)), bool(_HIGHER_IS_BETTER.search(name))
        noise = _counting_noise(values)
        if may_fall and (values > 0).all() and not noise:
            values = np.log(values)
        low, high = _band(values[1:], self._chance / (1 if may_fall or may_rise else 2), noise)
        return not ((may_fall or low <= values[0]) and ((may_rise and not may_fall) or values[0] <= high))


def _band(clean: np.ndarray, chance: float, noise: float = 0.0) -> tuple[float, float]:
    """Student's prediction interval, which one more clean seed leaves on each side by this chance.

    A few seeds may agree by luck, so it is never narrower than the measure's own known `noise` makes it.
    """
    width = max(stats.t.isf(chance, len(clean) - 1) * clean.std(ddof=1), stats.norm.isf(chance) * noise)
    width *= math.sqrt(1 + 1 / len(clean))
    return float(clean.mean() - width), float(clean.mean() + width)


def _counting_noise(values: np.ndarray) -> float:
    """The binomial error of a share of examples, whose number its digits give away. 0 for any other metric."""
    shares, sizes = values[np.isfinite(values)], np.arange(_LEAST_EXAMPLES, _MOST_EXAMPLES + 1)
    counts = sizes[:, None] * shares
    fits = (np.abs(counts - counts.round()) <= counts * 2.0**-22).all(1) & (shares >= 0).all() & (shares <= 1).all()
    if not fits.any():
        return 0.0
    examples = sizes[fits.argmax()]
    share = (values[1:].mean() * examples + 1) / (examples + 2)
    return math.sqrt(share * (1 - share) / examples)
