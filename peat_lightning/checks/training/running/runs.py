"""Makes one run of a side, and leaves the user's files as they were."""

import gc
import math
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cloudpickle
import msgspec

from peat_lightning.checks.training.running.ranks import Launcher, packed
from peat_lightning.checks.training.running.side import Side, overlay_of, run_side
from peat_lightning.checks.training.trace import CANDIDATE, Plan, Purpose, Run, Series, Trace, load_trace, save_trace
from peat_lightning.support.messages import PeatError
from peat_lightning.support.progress import doing

_MOST_RESTARTS, _LARGE = 6, 10**7


class Recorder:
    def __init__(
        self, candidate: Side, reference: Side | None, folder: Path, launcher: Launcher, *, are_scripts: bool
    ) -> None:
        """Each run of a script has a process of its own."""
        self._candidate, self._reference, self._folder = candidate, reference, folder
        self._launcher, self._are_scripts = launcher, are_scripts
        self._sent = packed(candidate) if launcher.processes > 1 else None
        self._most_scales: dict[str, float] = {}
        self._reference_seconds = 0.0
        #: The series whose reference's tensors are on disk.
        self._stored: Series | None = None

    def record(self, run: Run) -> list[Trace]:
        """A loss scaler begins too high, and skips batches until it is low enough. So it begins again from lower."""
        if self._stored != run.series and not (
            run.is_the_reference or run.purpose in (Purpose.BATCHES, Purpose.UNWATCHED)
        ):
            self.record(run.reference)
        doing(f"the {run.side}" + f" ({run.purpose.value})" * (run.purpose is not Purpose.JUDGED))
        for _ in range(_MOST_RESTARTS):
            traces = self._once(run)
            if wanted := traces[0].wants_ranks:
                if run.side != CANDIDATE:
                    raise PeatError(f"the reference's Trainer wants {wanted} processes; give it devices=1")
                self._launcher, self._sent = self._launcher._replace(processes=wanted), packed(self._candidate)
            elif (scales := [t.overflowed for t in traces if t.overflowed]) and run.purpose is Purpose.JUDGED:
                self._most_scales[run.side] = min(scales) / 16
            else:
                break
        return traces

    def _once(self, run: Run) -> list[Trace]:
        most_scale, start = self._most_scales.get(run.side, math.inf), time.monotonic()
        plan = Plan(self._folder, run, self._reference is None, self._launcher.processes, most_scale)
        if run.is_the_reference:
            shutil.rmtree(tensors := plan.tensor_path().parent, ignore_errors=True)
            tensors.mkdir()
            self._stored = run.series
        side = self._candidate if run.side == CANDIDATE else self._reference or self._candidate
        try:
            if run.side == CANDIDATE and self._sent:
                return self._launched(self._sent, plan, self._launcher)
            if self._are_scripts:
                save_trace(self._launched(packed(side), plan, self._launcher._replace(processes=1))[0], plan)
            else:
                run_side(side, plan)
        finally:
            overlay_of(plan).end_run()
        trace = load_trace(plan)
        assert trace is not None
        self._reference_seconds = time.monotonic() - start if run.is_the_reference else self._reference_seconds
        if sum(map(math.prod, trace.shapes.values())) > _LARGE or run.purpose is Purpose.BATCHES:
            gc.collect()  # a trainer holds its model in a cycle
        return [trace]

    def _launched(self, side: bytes, plan: Plan, launcher: Launcher) -> list[Trace]:
        launcher.prepare([__name__])
        traces = launcher.run(partial(_in_its_process, side, plan), plan, Trace, 2 * self._reference_seconds)
        if traces[0].refusal:
            raise PeatError(traces[0].refusal)
        launcher.prepare(traces[0].imports)
        return traces if launcher.processes > 1 else [msgspec.structs.replace(traces[0], rank=0)]


def _in_its_process(side: bytes, plan: Plan, rank: int, on_progress: Callable[[], None]) -> None:
    try:
        run_side(lambda: cloudpickle.loads(side)(), plan, rank, on_progress)
    except PeatError as error:
        save_trace(Trace(rank, obstacle=str(error), refusal=str(error)), plan)
