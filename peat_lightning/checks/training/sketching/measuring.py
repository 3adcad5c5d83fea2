"""Measures each stage of a step by its sketch, so that no process holds more than its shard.

Neither run can take over the other's tensors. So both get the same stand-ins instead: for each weight that is drawn at
random, and for each gradient, once it has been measured. Each stage is then judged alone, as it is with stored tensors.
"""

import math

import torch
import xxhash
from torch import Tensor

from peat_lightning.budgets.thresholds import MARGIN
from peat_lightning.checks.training.sketching.sketches import (
    Sums,
    difference,
    factor_between,
    moments_of,
    stand_in,
    stored,
)
from peat_lightning.checks.training.trace import (
    BUFFER,
    CANDIDATE,
    GRADIENT,
    READ,
    UPDATE,
    Distance,
    Purpose,
    Start,
    Trace,
    TrainingPlan,
    TrainingRun,
    load_trace,
)
from peat_lightning.step import distributed
from peat_lightning.support.precisions import epsilon_of
from peat_lightning.support.tensors import digest_of


class Sketcher:
    def __init__(self, plan: TrainingPlan, reference: Trace | None) -> None:
        self._reference, self._is_judged, run = reference, plan.run.purpose is Purpose.JUDGED, plan.run
        # Where a baseline lacks a run, the candidate makes it, and is measured against itself.
        stands_in = run.side == CANDIDATE and not self._is_judged
        self._base = load_trace(plan._replace(run=TrainingRun(run.series, CANDIDATE))) if stands_in else reference
        other_seed = plan._replace(run=run._replace(purpose=Purpose.OTHER_SEED))
        self._other_seed = load_trace(other_seed) if run.is_the_reference else None
        self._weights: dict[str, Tensor] = {}
        #: A model is met again after a first validation. By the digest of the stand-in that it holds by then.
        self._replaced: dict[int, Start] = {}

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if distributed.is_sharded(tensor) else distributed.whole(tensor)

    def kept(self, name: str, gradient: Tensor) -> Sums:
        return Sums.of(self._name(name), self.view(gradient))

    def _name(self, name: str) -> str:
        return self._reference.ties.get(name, name) if self._reference else name

    def _known(self, trace: Trace | None, step: int, stage: str, name: str) -> Distance | None:
        stages = trace.steps[step].stages[stage] if trace and step < len(trace.steps) else {}
        return stages.get(name) or stages.get(self._name(name))

    def measure(self, step: int, stage: str, name: str, tensor: Tensor | Sums | None) -> Distance | None:
        """A gradient that is None counts as zeros."""
        known = self._known(self._base, step, stage, name)
        theirs = known.sketch if known else None
        if tensor is None:
            apart, along = difference(None, theirs)
            return known and Distance(known.size, known.step, known.rounded, apart, along, True, known.own_step)
        if self._base and not known and stage == BUFFER:
            return None
        sums = tensor if isinstance(tensor, Sums) else Sums.of(self._name(name), tensor, masks=stage == BUFFER)
        (numbers, norm), own_step = sums.of_the_whole(), epsilon_of(sums.dtype)
        if stage == UPDATE:
            numbers, self._weights[name] = numbers - self._weights.get(name, numbers), numbers
        sketch = stored(numbers, float(numbers.norm().nan_to_num(math.inf, math.inf)) if stage == UPDATE else norm)
        found = Distance(sketch.norm, own_step, norm, is_zero=not sketch.norm, own_step=own_step)
        if self._base:
            found.apart, found.along = difference(sketch, theirs)
            found.size, found.step = (known.size, max(own_step, known.own_step)) if known else (0.0, own_step)
            found.rounded = known.rounded if known else norm * (stage == UPDATE)
        found.digest, found.sketch = xxhash.xxh3_64_intdigest(sketch.shares), sketch if self._is_judged else None
        return found

    def taken_over(self, step: int, stage: str, name: str, tensor: Tensor, found: Distance) -> Tensor | None:
        """Half the size of the reference's gradient at most, so that no later clip changes it."""
        if stage not in (GRADIENT, READ):
            return None
        size = (self._known(self._reference, step, READ, name) or found).size
        if not 0 < size < math.inf:
            return None if size else torch.zeros_like(tensor)
        deviation = 2.0 ** math.floor(math.log2(size / math.sqrt(tensor.numel())) - 1)
        return stand_in(f"{self._name(name)} in step {step}", tensor, deviation)

    def begin(self, name: str, tensor: Tensor) -> Start:
        (start, numbers), theirs = self._start(name, tensor), self._reference and self._reference.starts.get(name)
        self._weights[name] = numbers
        if start.digest in self._replaced:
            return self._replaced[start.digest]
        if self._other_seed:
            start.is_drawn = self._other_seed.starts.get(name, start).digest != start.digest
            start.own_moments = moments_of(self.view(tensor))
        elif theirs and theirs.sketch and theirs.own_moments and start.sketch:
            step = max(torch.finfo(torch.float32).eps * MARGIN, start.step, theirs.step) if start.step else 0.0
            is_apart = difference(start.sketch, theirs.sketch)[0] > 2 * step * theirs.sketch.norm
            start.moments = (moments_of(self.view(tensor)), theirs.own_moments) if is_apart else None
            start.factor = factor_between(start.sketch, theirs.sketch, step) if is_apart else None
        if (wanted := theirs or start).is_drawn and (moments := wanted.own_moments) and start.step:
            # In fewer digits, so that ranks whose sums round otherwise agree.
            deviation, mean = (float(f"{value:.4g}") for value in (moments.deviation, moments.mean))
            distributed.overwrite(tensor, values := stand_in(self._name(name), self.view(tensor), deviation, mean))
            distributed.overwrite_master(tensor, values)
            after, self._weights[name] = self._start(name, tensor)
            self._replaced[after.digest] = start
        return start

    def _start(self, name: str, tensor: Tensor) -> tuple[Start, Tensor]:
        numbers, norm = Sums.of(self._name(name), values := self.view(tensor), masks=True).of_the_whole()
        digest = digest_of(numbers if distributed.is_sharded(values) else values)
        return Start(digest, sketch=stored(numbers, norm), step=epsilon_of(tensor.dtype)), numbers
