"""A side's first values. They are compared, then replaced by the reference's, and in the end put back for the user."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from peat_lightning.budgets.thresholds import MARGIN
from peat_lightning.checks.training.sketching.measuring import Sketcher
from peat_lightning.checks.training.sketching.sketches import Sums, factor_between, moments_of, stored
from peat_lightning.checks.training.trace import (
    InitStatistics,
    Purpose,
    Start,
    Trace,
    TrainingPlan,
    load_tensor,
    save_tensor,
)
from peat_lightning.checks.training.watching.models import Models
from peat_lightning.step import distributed
from peat_lightning.support.precisions import epsilon_of
from peat_lightning.support.tensors import as_real, digest_of, same_bits, spread_sample
from peat_lightning.support.torch_names import version_of

FIRST = "first"
_SAMPLED = 2**20


class Starts:
    def __init__(
        self, plan: TrainingPlan, trace: Trace, reference: Trace | None, undo: ExitStack, sketcher: Sketcher | None
    ) -> None:
        self._plan, self._trace, self._reference, self._undo, self._sketcher = plan, trace, reference, undo, sketcher
        self._kept: dict[int, Tensor] = {}
        #: A model is met again after a first validation. What was replaced then is equal only for that reason.
        self._replaced: dict[tuple[int, int], Start] = {}

    def keep(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._keep(tensor, None, None)

    def _keep(self, tensor: Tensor, place: Any, equal: Path | None) -> None:
        """A side may close over a model that its next run, and the user, will need as it was."""
        is_real = not (distributed.is_sharded(tensor) or torch.nn.parameter.is_lazy(tensor))
        if id(tensor) in self._kept or not (self._plan.is_borrowed and is_real):
            return
        self._kept[id(tensor)], path = tensor, self._plan.path(self._trace.rank, FIRST, len(self._kept))
        if equal is None:
            save_tensor(distributed.whole(tensor), path)
            self._undo.callback(path.unlink)
        self._undo.callback(_restore, tensor, place, equal or path)

    def begin(self, models: Models, names: Sequence[str]) -> bool:
        """Returns whether any had other values than the reference's."""
        tensors = models.parameters | dict(models.buffers())
        starts = {name: self._begin(name, tensors[name], models) for name in names if name not in self._trace.ties}
        self._trace.starts |= starts
        return any(start.moments for start in starts.values())

    def _begin(self, name: str, tensor: Tensor, models: Models) -> Start:
        if self._sketcher:
            self._keep(tensor, models.place_of(name), None)
            return self._sketcher.begin(name, tensor)
        values, is_noted = distributed.whole(tensor), self._plan.run.purpose in (Purpose.JUDGED, Purpose.OTHER_SEED)
        path = self._plan.tensor_path(FIRST, self._reference.ties.get(name, name) if self._reference else name)
        start = Start(digest_of(values) if is_noted else 0)
        if self._reference is None:
            save_tensor(values, path)
        wanted = values if self._reference is None else load_tensor(path)
        is_equal = wanted is not None and same_bits(values, wanted.to(values.device))
        self._keep(tensor, models.place_of(name), path if is_equal else None)
        if self._reference is None or wanted is None:
            return start
        if not is_equal and not _is_rounding(values, wanted.to(values.device)):
            start.moments = _moments(values), _moments(wanted)
            ours, theirs = (stored(*Sums.of(name, tensor, masks=True).of_the_whole()) for tensor in (values, wanted))
            start.factor = factor_between(ours, theirs, _tolerance_of(values, wanted))
        # A table that the module builds for itself keeps its own rounding, which no state dict would replace.
        if (not is_equal and (start.moments or models.is_loadable(name))) or distributed.is_sharded(tensor):
            distributed.overwrite(tensor, wanted)
        distributed.overwrite_master(tensor, wanted)
        key = id(tensor), 0 if tensor.is_inference() else version_of(tensor)
        if not is_equal:
            self._replaced[key] = start
        return self._replaced.get(key, start)


def _restore(tensor: Any, place: Any, path: Path) -> None:
    tensor, values = tensor if place is None else getattr(place[0], place[1], None), load_tensor(path)
    if tensor is not None and values is not None and values.shape == tensor.shape and not tensor.is_inference():
        tensor.grad = None
        # One that the side had cast has its own values back by now.
        if values.dtype == tensor.dtype and not same_bits(distributed.whole(tensor), values.to(tensor.device)):
            distributed.overwrite(tensor, values)


def _tolerance_of(*tensors: Tensor) -> float:
    coarsest = max(epsilon_of(tensor.dtype) for tensor in tensors)
    return coarsest and max(epsilon_of(torch.float32) * MARGIN, coarsest)


def _is_rounding(ours: Tensor, theirs: Tensor) -> bool:
    step = _tolerance_of(ours, theirs)
    ours, theirs = (as_real(tensor).float().nan_to_num().clamp(-1e15, 1e15) for tensor in (ours, theirs))
    return bool((ours - theirs).norm() <= step * theirs.norm())


def _moments(tensor: Tensor) -> InitStatistics:
    return moments_of(spread_sample(as_real(tensor), _SAMPLED).cpu())
