"""The reference stores each stage of a step. Any other run is measured against that, and then takes it over.

So each stage starts from the same numbers on both sides, and is judged alone. Otherwise Adam would turn the rounding of
a small gradient into a whole step, and in bf16 that would hide a wrong rate.
"""

import math

import torch
from torch import Tensor

from peat_lightning.checks.training.trace import (
    GRADIENT,
    READ,
    UPDATE,
    Distance,
    Plan,
    Trace,
    load_tensor,
    save_tensor,
)
from peat_lightning.checks.training.watching.models import FIRST
from peat_lightning.step.distributed import digest
from peat_lightning.support.tensors import as_real


class Measurer:
    def __init__(self, plan: Plan, reference: Trace | None) -> None:
        self._plan, self._reference = plan, reference

    def stored(self, step: int, stage: str, name: str) -> Tensor | None:
        name = self._reference.ties.get(name, name) if self._reference else name
        key = (FIRST, name) if step < 0 else (step, stage, name)
        return load_tensor(self._plan.reference.path(0, *key))

    def measure(self, step: int, stage: str, name: str, own: Tensor | None) -> tuple[Distance | None, Tensor | None]:
        """Also the reference's tensor. A gradient that is None counts as zeros."""
        if self._reference is None:
            return (None if own is None else self._store(step, stage, name, own)), None
        theirs = self.stored(step, stage, name)
        if stage in (GRADIENT, READ) and (own is None) != (theirs is None):
            own, theirs = (torch.zeros_like(theirs), theirs) if theirs is not None else (own, torch.zeros_like(own))  # type: ignore[arg-type]
        if own is None or theirs is None or own.shape != theirs.shape:
            return None, None
        theirs = theirs.to(own.device)
        known = self._reference.steps[step].stages[stage].get(self._reference.ties.get(name, name))
        found = Distance(
            known.size if known else 0.0, max(map(_step_of, (own, theirs))), known.rounded if known else 0.0
        )
        found.digest = digest(own) if torch.distributed.is_initialized() else 0
        if not _are_equal(own, theirs):
            before = self.stored(step - 1, stage, name) if stage == UPDATE else None
            difference, change = _less(own, theirs), _less(theirs, before)
            found.apart, found.along = _norm(difference), float(torch.dot(difference, change))
            found.is_zero = not (own if before is None else _less(own, before.to(own))).any()
        return found, theirs

    def _store(self, step: int, stage: str, name: str, own: Tensor) -> Distance:
        path, unclipped = self._plan.path(0, step, stage, name), self._plan.path(0, step, GRADIENT, name)
        earlier = load_tensor(unclipped) if stage == READ else None
        if earlier is not None and _are_equal(own, earlier.to(own.device)):
            path.unlink(missing_ok=True)
            path.hardlink_to(unclipped)
        else:
            save_tensor(own, path)
        norm = _norm(_less(own, None))
        size = _norm(_less(own, self.stored(step - 1, stage, name))) if stage == UPDATE else norm
        return Distance(size, _step_of(own), norm)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _step_of(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() or tensor.is_complex() else 0.0


def _less(first: Tensor, second: Tensor | None) -> Tensor:
    """Flat, and at least in FP32. Infinities that are equal, as in a mask, do not differ."""
    first = as_real(first).reshape(-1)
    first = first.to(torch.promote_types(first.dtype, torch.float32))
    if second is None:
        return first
    second = as_real(second).reshape(-1).to(first)
    if (difference := first - second).sum().isfinite():
        return difference
    return difference.masked_fill((first == second) | (first.isnan() & second.isnan()), 0)


def _norm(flat: Tensor) -> float:
    norm = math.sqrt(torch.dot(flat, flat))
    if not 1e-15 < norm < math.inf and flat.numel() and 0 < (largest := float(flat.abs().max())) < math.inf:
        return largest * float((flat / largest).norm())  # the squares left FP32's range
    return math.inf if math.isnan(norm) else norm
