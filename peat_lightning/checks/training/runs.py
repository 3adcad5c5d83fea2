"""The runs that a check needs, each made when it is first asked for."""

import gc
import math
from collections.abc import Callable
from pathlib import Path

from peat_lightning.budgets.thresholds import FURTHER, TRAINING_DRAWS
from peat_lightning.checks.training.judging import Spread
from peat_lightning.checks.training.ranks import run_ranks
from peat_lightning.checks.training.trace import REFERENCE, Noise, Plan, Trace, load_trace
from peat_lightning.checks.training.watching.shaking import step_of
from peat_lightning.checks.training.watching.side import Side, run_side
from peat_lightning.support.messages import PeatError
from peat_lightning.support.progress import doing

CANDIDATE = "candidate"
#: Runs a side in one process, be it this one or another.
Runner = Callable[[Side, Plan], object]
_MOST_RESTARTS, _LARGE = 6, 10**7


class Runs:
    def __init__(self, reference: Side, folder: Path, steps: int, runner: Runner = run_side) -> None:
        self._side, self._runner = reference, runner
        doing("the reference")
        self.plan = Plan(folder, REFERENCE, steps)
        traces, self._most_scale = self._without_overflow(lambda plan: [self._ran(reference, plan)], self.plan)
        self.reference = self._require_success(traces[0])

    def candidate(self, side: Side | bytes, processes: int, timeout: float) -> list[Trace]:
        def run(plan: Plan) -> list[Trace]:
            doing("the candidate")
            return run_ranks(side, plan, processes, timeout) if isinstance(side, bytes) else [self._ran(side, plan)]

        return self._without_overflow(run, self.plan._replace(run=CANDIDATE))[0]

    def again(self, run: str, noise: Noise | None = None, *, reseeds: bool = False) -> Trace:
        doing(f"the reference again ({run})")
        plan = self.plan._replace(run=run, noise=noise, reseeds=reseeds, most_scale=self._most_scale)
        return self._require_success(self._ran(self._side, plan))

    def spread(self, precision: str) -> Spread:
        """As if nothing were finer than `precision`."""
        noises = [Noise(seed, 1.0, step_of(precision)) for seed in range(1, TRAINING_DRAWS + 1)]
        return Spread([self.again(f"rounding {own.seed} of {len(noises)}", own) for own in noises])

    def widened(self, spread: Spread, precision: str) -> Spread:
        """In half precision every draw already flips many a kink, and a larger one would leave nothing."""
        is_fine = precision == self.reference.precision == "fp32"
        noises = [Noise(0, sign * (FURTHER if is_fine else 1.0), step_of(precision)) for sign in (1, -1)]
        more = [self.again(f"second look {index} of 2", noise) for index, noise in enumerate(noises, start=1)]
        return spread._replace(further=more) if is_fine else Spread([*spread.draws, *more])

    def _ran(self, side: Side, plan: Plan) -> Trace:
        self._runner(side, plan)
        trace = load_trace(plan)
        assert trace is not None
        if sum(map(math.prod, trace.shapes.values())) > _LARGE:
            gc.collect()  # a trainer holds its model in a cycle
        return trace

    def _without_overflow(self, run: Callable[[Plan], list[Trace]], plan: Plan) -> tuple[list[Trace], float]:
        """A loss scaler begins too high, and skips batches until it is low enough. So it begins lower."""
        for _ in range(_MOST_RESTARTS):
            traces = run(plan)
            if not (scales := [trace.overflowed for trace in traces if trace.overflowed]):
                break
            plan = plan._replace(most_scale=min(scales) / 16)
        return traces, plan.most_scale

    def _require_success(self, trace: Trace) -> Trace:
        if trace.failure:
            place = trace.stack.rstrip().rpartition('  File "')[2].partition("\n")[0].replace('"', "")
            raise PeatError(f"the reference {trace.failure} (at {place}); it must run, and more than once")
        return trace
