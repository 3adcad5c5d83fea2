"""`check_training` and `assert_training`: does a training set-up take the same steps as the plain one?"""

import inspect
from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from peat_lightning.checks.options import Choices, parse_choices
from peat_lightning.checks.training.baseline import Baseline, read_baseline, require_writable, write_baseline
from peat_lightning.checks.training.derived.hugging_face import is_trainer, train_a_copy
from peat_lightning.checks.training.judging.records import WAIVERS, Missing, Records
from peat_lightning.checks.training.judging.ruling import TrainingRuling, rule
from peat_lightning.checks.training.judging.summary import verdict_of
from peat_lightning.checks.training.launching.ranks import default_launcher
from peat_lightning.checks.training.running.runs import TrainingProgram, TrainingRunner
from peat_lightning.checks.training.running.side import Side
from peat_lightning.checks.training.sizes import fitting
from peat_lightning.checks.training.trace import CANDIDATE, REFERENCE, Against, Mode, TrainingRun
from peat_lightning.ops.function import name_of
from peat_lightning.support import testing
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.support.progress import progress_bar
from peat_lightning.support.threads import one_at_a_time
from peat_lightning.verdict.verdict import Verdict, asserting


@one_at_a_time
def check_training(
    candidate: Any,
    *,
    reference: Side | str | PathLike[str] | None = None,
    processes: int = 1,
    steps: int = 3,
    allow: Choices = (),
    timeout: float = 600,
) -> Verdict:
    """Runs two training set-ups for a few steps, and judges each parameter's gradient and update, and each buffer.

        check_training(train)  # which runs a Lightning or a Hugging Face Trainer
        check_training(train_sharded, reference=train_plainly, processes=2)

    It also compares their first weights, dropout, schedules and averages. No file that you already had is changed.

    Args:
        candidate: A function of no arguments that trains, or a Hugging Face `Trainer`, which stays untouched.
        reference: A function that trains in the plain way, on the same global batches. It runs several times.
            None is needed if the candidate is a `Trainer`, or runs one. Or the path of a baseline.
        processes: The candidate runs in so many, as it would under `torchrun`. The reference runs in this one.
        steps: How many optimizer steps are judged. A baseline has its own number.
        allow: `"batch_norm"`, `"buffers"`, `"lost_updates"`, `"short_window"`, `"uneven_labels"`, `"same_samples"`,
            `"same_noise"`, `"same_order"`, or a precision that the candidate may use: `"tf32"`, `"bf16"` or `"fp16"`.
        timeout: The seconds after which ranks that make no forward or backward pass count as hung.
    """
    settings, (title, side) = checked_settings(steps, allow), _candidate(candidate, processes)
    is_stored = isinstance(reference, str | PathLike)
    if is_stored and testing.current and testing.current.updates:
        save_baseline(candidate, reference, processes=processes, steps=steps, allow=allow, timeout=timeout)  # type: ignore[arg-type]
    with default_launcher(processes, checked_timeout(timeout)) as launcher:
        other: TrainingProgram | Baseline | None = None
        if isinstance(reference, str | PathLike):
            title, other = f"{title} against {Path(reference).name}", read_baseline(Path(reference))
        elif reference is not None:
            title, other = (
                f"{title} against {name_of(_function(reference, REFERENCE))}",
                TrainingProgram(reference, launcher),
            )
        return verdict_of(title, compare(TrainingProgram(side, launcher), other, settings))


assert_training = asserting(check_training)


@one_at_a_time
def save_baseline(
    train: Any,
    path: str | PathLike[str],
    *,
    processes: int = 1,
    steps: int = 3,
    allow: Choices = (),
    timeout: float = 600,
) -> Path:
    """Saves what a training set-up does in its first steps, in a file that is small enough to commit.

        save_baseline(train, "tests/train.peat")  # on the platform that you trust
        assert_training(train, reference="tests/train.peat")  # after an upgrade, or on other hardware

    The file holds sketches and measured limits, and no training data. It replaces only an earlier baseline. Nothing is
    saved unless the run passes against itself. The arguments are those of `check_training`.
    """
    settings, (title, side) = checked_settings(steps, allow), _candidate(train, processes)
    with default_launcher(processes, checked_timeout(timeout)) as launcher:
        save(title, TrainingProgram(side, launcher), Path(path), settings)
    return Path(path)


class Settings(NamedTuple):
    steps: int
    allow: Sequence[str]
    splits_batch_norm: bool = False


def checked_settings(steps: int, allow: Choices) -> Settings:
    return Settings(require_integer("steps", steps, 1), parse_choices("allow", allow, WAIVERS))


def checked_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise PeatError(f"timeout={timeout!r} is not valid; give a number of seconds above 0")
    return timeout


def compare(
    candidate: TrainingProgram, reference: TrainingProgram | Baseline | Against | None, settings: Settings
) -> TrainingRuling:
    if isinstance(reference, Baseline):
        return _ruling(candidate, reference, settings._replace(steps=reference.steps), Mode(Against.STORED, True))
    if isinstance(reference, TrainingProgram):
        has_ranks = reference.launcher is not candidate.launcher and reference.launcher.processes > 1
        return _ruling(candidate, reference, settings, Mode(Against.GIVEN, has_ranks))
    has_ranks = reference is Against.ITSELF and candidate.launcher.processes > 1
    return _ruling(candidate, None, settings, Mode(reference or Against.DERIVED, has_ranks, has_ranks))


def save(title: str, program: TrainingProgram, path: Path, settings: Settings) -> Verdict:
    require_writable(path)
    ruling = _ruling(program, None, settings, Mode(Against.GIVEN, sketches=True, shares_ranks=True, saves=True))
    if not (verdict := verdict_of(title, ruling)):
        words = " ".join(str(verdict).split())
        raise PeatError(f"no baseline was saved, since the run does not pass against itself: {words}")
    write_baseline(Baseline.of(ruling.pair.series, ruling.pair.records.traces, program.launcher.processes), path)
    return verdict


def _ruling(
    candidate: TrainingProgram, reference: TrainingProgram | Baseline | None, settings: Settings, mode: Mode
) -> TrainingRuling:
    """The judge is asked again after each run that it lacked, so no run is made that the verdict does not need."""
    launcher = candidate.launcher
    records = Records(
        {}, settings.steps, tuple(settings.allow), mode, launcher.processes > 1, settings.splits_batch_norm
    )
    if records.has_one_series and "batch_norm" in settings.allow:
        raise PeatError(
            "allow='batch_norm' does not apply to a baseline; leave it out, and split the batch as that did"
        )
    with launcher.folder() as folder, progress_bar("Checking the training"):
        recorder = TrainingRunner(
            candidate, reference if isinstance(reference, TrainingProgram) else None, folder, mode
        )
        if isinstance(reference, Baseline):
            records = records.with_traces(reference.traces())
            recorder.restore(TrainingRun(reference.series, REFERENCE), reference.judged)
        while True:
            try:
                ruling = rule(records)
                if mode.saves and ruling.is_a_pass:  # a later difference gets its second look from these
                    ruling.pair.widened(ruling.pair.spread(ruling.pair.precision))
                return ruling
            except Missing as missing:
                records = records.with_traces(traces := recorder.record(run := missing.run))
            derivation = traces[run][0].derivation
            if derivation and (wanted := fitting(mode, derivation.sizes, launcher.processes, folder)) != mode:
                return _ruling(candidate, None, settings, wanted)


def _candidate(candidate: Any, processes: int) -> tuple[str, Side]:
    if require_integer("processes", processes, 1) > 1 and is_trainer(candidate):
        raise PeatError(
            f"a Trainer that is built already cannot run in processes={processes}; "
            "pass a function that builds and trains it"
        )
    if is_trainer(candidate):
        return f"{type(candidate).__name__} of {type(candidate.model).__name__}", partial(train_a_copy, candidate)
    return name_of(_function(candidate, CANDIDATE)), candidate


def _function(side: Any, name: str) -> Side:
    if not callable(side) or hasattr(side, "named_parameters"):
        example = "lambda: trainer.fit(model)" if hasattr(side, "fit") else "lambda: train(...)"
        raise PeatError(f"the {name} is a {type(side).__name__}; pass a function that trains, such as {example}")
    try:
        inspect.signature(side).bind()
    except TypeError as error:
        raise PeatError(f"the {name}, {name_of(side)}, needs arguments ({error}); wrap it in a lambda") from None
    except ValueError:  # it has no signature to read
        pass
    return side
