"""Makes one run of a side, and leaves the user's files as they were."""

import gc
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from peat_lightning.checks.training.running.ranks import packed, run_ranks
from peat_lightning.checks.training.running.side import Side, overlay_of
from peat_lightning.checks.training.trace import CANDIDATE, Plan, Purpose, Run, Series, Trace, load_trace
from peat_lightning.support.messages import PeatError
from peat_lightning.support.progress import doing

#: Runs a side in one process, be it this one or another.
Runner = Callable[[Side, Plan], object]
_MOST_RESTARTS, _LARGE = 6, 10**7


class Recorder:
    def __init__(
        self, candidate: Side, reference: Side | None, folder: Path, processes: int, timeout: float, runner: Runner
    ) -> None:
        self._candidate, self._reference, self._folder = candidate, reference, folder
        self._processes, self._timeout, self._runner = processes, timeout, runner
        self._sent = packed(candidate) if processes > 1 else None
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
                self._processes, self._sent = wanted, packed(self._candidate)
            elif (scales := [t.overflowed for t in traces if t.overflowed]) and run.purpose is Purpose.JUDGED:
                self._most_scales[run.side] = min(scales) / 16
            else:
                break
        return traces

    def _once(self, run: Run) -> list[Trace]:
        most_scale, start = self._most_scales.get(run.side, math.inf), time.monotonic()
        plan = Plan(self._folder, run, self._reference is None, self._processes, most_scale)
        if run.is_the_reference:
            shutil.rmtree(tensors := plan.tensor_path().parent, ignore_errors=True)
            tensors.mkdir()
            self._stored = run.series
        try:
            if run.side == CANDIDATE and self._sent:
                return run_ranks(self._sent, plan, self._timeout, self._reference_seconds)
            self._runner(self._candidate if run.side == CANDIDATE else self._reference or self._candidate, plan)
        finally:
            overlay_of(plan).end_run()
        trace = load_trace(plan)
        assert trace is not None
        self._reference_seconds = time.monotonic() - start if run.is_the_reference else self._reference_seconds
        if sum(map(math.prod, trace.shapes.values())) > _LARGE or run.purpose is Purpose.BATCHES:
            gc.collect()  # a trainer holds its model in a cycle
        return [trace]
