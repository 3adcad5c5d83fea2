"""Makes one run of a side, and leaves the user's files as they were."""

import gc
import math
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from peat_lightning.checks.training.joining import joined
from peat_lightning.checks.training.launching.ranks import Launcher, packed
from peat_lightning.checks.training.running.side import Side, overlay_of, run_side
from peat_lightning.checks.training.trace import (
    CANDIDATE,
    USERS_FOLDER,
    Mode,
    Purpose,
    Series,
    Trace,
    TrainingPlan,
    TrainingRun,
    save_trace,
)
from peat_lightning.support.messages import PeatError
from peat_lightning.support.progress import doing

_MOST_RESTARTS, _LARGE = 8, 10**7


class TrainingProgram(NamedTuple):
    """A side, and where it runs. Each run of a command has processes of its own."""

    side: Side
    launcher: Launcher


class TrainingRunner:
    def __init__(self, candidate: TrainingProgram, reference: TrainingProgram | None, folder: Path, mode: Mode) -> None:
        self._candidate, self._reference, self._folder, self.mode = candidate, reference or candidate, folder, mode
        self._is_alone = not mode.shares_ranks and self._reference.launcher is candidate.launcher
        if candidate.launcher.processes > 1:
            packed(candidate.side)  # so that it is refused before any run
        self._most_scales: dict[str, float] = {}
        self._reference_seconds = 0.0
        #: The series whose reference is on disk.
        self._stored: Series | None = None

    def restore(self, run: TrainingRun, reference: Trace) -> None:
        save_trace(reference, TrainingPlan(self._folder, run))
        self._stored = run.series

    def record(self, run: TrainingRun) -> dict[TrainingRun, list[Trace]]:
        """With the runs that it needs first. The reference's ranks come joined."""
        made: dict[TrainingRun, list[Trace]] = {}
        if run.is_the_reference and self.mode.sketches:  # it must know which of its weights are drawn at random
            TrainingPlan(self._folder, run).path(0, "trace").unlink(missing_ok=True)
            first = run._replace(purpose=Purpose.OTHER_SEED)
            made[first] = self._until_it_ran(first)
        elif self._stored != run.series and not (
            run.is_the_reference or run.purpose in (Purpose.BATCHES, Purpose.FIRST_BATCH, Purpose.UNWATCHED)
        ):
            self.record(run.reference)
        return made | {run: self._until_it_ran(run)}

    def _until_it_ran(self, run: TrainingRun) -> list[Trace]:
        """A loss scaler begins too high, and skips batches until it is low enough. So it begins again from lower."""
        doing(f"the {run.side}" + f" ({run.purpose.value})" * (run.purpose is not Purpose.JUDGED))
        program = self._candidate if run.side == CANDIDATE else self._reference
        for _ in range(_MOST_RESTARTS):
            traces = self._once(run, program)
            if (wanted := traces[0].wants_ranks) > 1 and run.side != CANDIDATE and not self.mode.sketches:
                raise PeatError(f"the reference wants {wanted} processes; run it in one, or start it with torchrun")
            if program.launcher.follows(traces[0]):
                continue
            if not (scales := [t.overflowed for t in traces if t.overflowed]) or run.purpose is not Purpose.JUDGED:
                break
            self._most_scales[run.side] = min(scales) / 16
        return traces

    def _once(self, run: TrainingRun, program: TrainingProgram) -> list[Trace]:
        launcher, start = program.launcher, time.monotonic()
        ranks = 1 if run.side != CANDIDATE and self._is_alone else launcher.processes
        most_scale, is_borrowed = self._most_scales.get(run.side, math.inf), ranks == 1 and not launcher.is_a_command
        plan = TrainingPlan(
            self._folder,
            run,
            self.mode,
            self._candidate.launcher.processes,
            ranks,
            most_scale,
            is_borrowed,
            launcher.shrinks,
        )
        if run.is_the_reference:
            shutil.rmtree(tensors := plan.tensor_path().parent, ignore_errors=True)
            tensors.mkdir()
            self._stored = run.series
        (users := self._folder / USERS_FOLDER).mkdir()
        try:
            traces = [run_side(program.side, plan)] if is_borrowed else self._launched(program, plan)
        finally:
            overlay_of(plan).end_run()
            shutil.rmtree(users, ignore_errors=True)
        self._reference_seconds = time.monotonic() - start if run.is_the_reference else self._reference_seconds
        if is_borrowed and (sum(map(math.prod, traces[0].shapes.values())) > _LARGE or run.purpose is Purpose.BATCHES):
            gc.collect()  # a trainer holds its model in a cycle
        if not is_borrowed and (run.side != CANDIDATE or self.mode.sketches):  # later runs are measured against it
            (whole := joined(traces, with_samples=True)).rank = 0
            save_trace(whole, plan)
            return traces if run.side == CANDIDATE else [whole]
        return traces

    def _launched(self, program: TrainingProgram, plan: TrainingPlan) -> list[Trace]:
        launcher, is_alone = program.launcher, plan.ranks == 1
        launcher.prepare([__name__], is_alone=is_alone)
        work = partial(_in_its_process, packed(program.side), plan)
        traces = launcher.run(work, plan, Trace, 2 * self._reference_seconds, is_alone=is_alone)
        launcher.prepare(traces[0].imports, is_alone=is_alone)
        return traces


def _in_its_process(side: bytes, plan: TrainingPlan, rank: int, on_progress: Callable[[], None]) -> None:
    try:
        run_side(lambda: cloudpickle.loads(side)(), plan, rank, on_progress)
    except PeatError as error:
        save_trace(Trace(rank, obstacle=str(error), refusal=str(error)), plan)
