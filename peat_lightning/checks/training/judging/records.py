"""The traces that a check has so far. Asking for one that it lacks raises `Missing`, and the check then records it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from peat_lightning.budgets.thresholds import FURTHER, TRAINING_DRAWS
from peat_lightning.checks.training.joining import joined
from peat_lightning.checks.training.judging import single_run
from peat_lightning.checks.training.judging.limits import Spread
from peat_lightning.checks.training.trace import (
    CANDIDATE,
    REFERENCE,
    SHORT,
    UNEVEN,
    Against,
    Derivation,
    Mode,
    Noise,
    Purpose,
    Series,
    Trace,
    TrainingRun,
)
from peat_lightning.checks.training.watching.rounding_noise import step_of

PRECISIONS = ("tf32", "bf16", "fp16")
#: What a derived check adds to the user's batches, with the waiver that leaves it out.
TRIGGERS = {UNEVEN: "uneven_labels", SHORT: "short_window"}
WAIVERS = ("batch_norm", "buffers", "lost_updates", *TRIGGERS.values(), *single_run.WAIVERS, *PRECISIONS)


class Missing(BaseException):
    """No `Exception`, since it is no error."""

    def __init__(self, run: TrainingRun) -> None:
        self.run = run


class Stopped(BaseException):
    """A run that the verdict needs raised or hung."""

    def __init__(self, run: TrainingRun, trace: Trace) -> None:
        self.run, self.trace = run, trace


class OtherDraws(BaseException):
    """Two runs with dropout and shuffling on did not draw the same masks and orders."""


class Records(NamedTuple):
    #: For each run, the trace of each of its ranks.
    traces: Mapping[TrainingRun, Sequence[Trace]]
    steps: int
    allow: tuple[str, ...]
    mode: Mode
    has_ranks: bool
    #: Whether BatchNorm may depend on how a Trainer splits its batch, with no waiver.
    splits_batch_norm: bool = False

    @property
    def derives(self) -> bool:
        return self.mode.against is Against.DERIVED

    @property
    def is_stored(self) -> bool:
        return self.mode.against is Against.STORED

    @property
    def has_one_series(self) -> bool:
        """A baseline holds no other."""
        return self.is_stored or self.mode.saves

    def with_traces(self, traces: Mapping[TrainingRun, Sequence[Trace]]) -> "Records":
        has_ranks = self.has_ranks or any(len(trace) > 1 for trace in traces.values())
        return self._replace(traces={**self.traces, **traces}, has_ranks=has_ranks)

    def __call__(self, run: TrainingRun) -> Sequence[Trace]:
        if run not in self.traces:
            raise Missing(run)
        if failed := next((trace for trace in self.traces[run] if trace.failure), None):
            raise Stopped(run, failed)
        return self.traces[run]


class TracePair(NamedTuple):
    """The two sides, on the terms of one series."""

    records: Records
    series: Series

    def traces(self, side: str, purpose: Purpose = Purpose.JUDGED, noise: Noise | None = None) -> Sequence[Trace]:
        traces = self.records(run := TrainingRun(self.series, side, purpose, noise))
        if self.series.is_as_written and not run.is_the_reference and purpose in (Purpose.JUDGED, Purpose.ROUNDING):
            draws = self.reference.randomness.draws
            if any(trace.randomness.draws != draws for trace in traces) or (draws and len(traces) > 1):
                raise OtherDraws
        return traces

    @property
    def reference(self) -> Trace:
        return self.traces(REFERENCE)[0]

    @property
    def ranks(self) -> Sequence[Trace]:
        return self.traces(CANDIDATE)

    @property
    def candidate(self) -> Trace:
        return joined(self.ranks)

    @property
    def scouts(self) -> Sequence[Trace]:
        """Of the run that collected the first batches of the candidate's Trainer."""
        series = self.series._replace(is_as_written=True, freezes_batch_norm=False)
        return self.records(TrainingRun(series, CANDIDATE, Purpose.BATCHES))

    @property
    def derivation(self) -> Derivation | None:
        return self.scouts[0].derivation if self.records.derives else None

    @property
    def precision(self) -> str:
        """The one that is judged."""
        allowed = (waiver for waiver in self.records.allow if waiver in PRECISIONS)
        return max([self.reference.setup.precision, *allowed], key=step_of)

    def again(self, purpose: Purpose, noise: Noise | None = None) -> Trace:
        """The candidate makes the runs that a baseline lacks."""
        is_lacking = (
            self.records.is_stored and TrainingRun(self.series, REFERENCE, purpose, noise) not in self.records.traces
        )
        return joined(self.traces(CANDIDATE if is_lacking else REFERENCE, purpose, noise))

    def spread(self, precision: str) -> Spread:
        """As if nothing were finer than `precision`."""
        noises = (Noise(seed, 1.0, step_of(precision)) for seed in range(1, TRAINING_DRAWS + 1))
        return Spread(step_of(precision), [self.again(Purpose.ROUNDING, noise) for noise in noises])

    def widened(self, spread: Spread) -> Spread:
        """In half precision every draw already flips many a kink, and a larger one would leave nothing."""
        is_fine = self.precision == "fp32"
        noises = (Noise(0, sign * (FURTHER if is_fine else 1.0), spread.step) for sign in (1, -1))
        more = [self.again(Purpose.ROUNDING, noise) for noise in noises]
        return spread._replace(further=more) if is_fine else spread._replace(draws=[*spread.draws, *more])
