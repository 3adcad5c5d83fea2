"""The reference stores each stage of a step. Any other run is measured against that, and then takes it over.

So each stage starts from the same numbers on both sides, and is judged alone. Otherwise Adam would turn the rounding of
a small gradient into a whole step, and in bf16 that would hide a wrong rate.
"""

import math
from typing import Any

import torch
from torch import Tensor

from peat_lightning.checks.training.trace import (
    GRADIENT,
    READ,
    UPDATE,
    Distance,
    Trace,
    TrainingPlan,
    load_tensor,
    save_tensor,
)
from peat_lightning.checks.training.watching.initial_values import FIRST
from peat_lightning.step.distributed import whole
from peat_lightning.support.precisions import epsilon_of
from peat_lightning.support.tensors import as_real, digest_of


class Measurer:
    def __init__(self, plan: TrainingPlan, reference: Trace | None) -> None:
        self._plan, self._reference = plan, reference

    def view(self, tensor: Tensor) -> Tensor:
        return whole(tensor)

    def kept(self, name: str, gradient: Tensor) -> Tensor:
        return gradient.detach().clone()

    def taken_over(self, step: int, stage: str, name: str, tensor: Tensor, found: Distance) -> Tensor | None:
        if self._reference is None or (stage not in (GRADIENT, READ) and not found.apart):
            return None
        theirs = self.stored(step, stage, name)
        return torch.zeros_like(tensor) if theirs is None else theirs.to(tensor.device)

    def stored(self, step: int, stage: str, name: str) -> Tensor | None:
        name = self._reference.ties.get(name, name) if self._reference else name
        key = (FIRST, name) if step < 0 else (step, stage, name)
        return load_tensor(self._plan.tensor_path(*key))

    def measure(self, step: int, stage: str, name: str, tensor: Any) -> Distance | None:
        """A gradient that is None counts as zeros."""
        tensor = None if tensor is None else whole(tensor)
        if self._reference is None:
            return None if tensor is None else self._store(step, stage, name, tensor)
        theirs = self.stored(step, stage, name)
        if stage in (GRADIENT, READ) and (tensor is None) != (theirs is None):
            tensor, theirs = (
                (torch.zeros_like(theirs), theirs) if theirs is not None else (tensor, torch.zeros_like(tensor))
            )
        if tensor is None or theirs is None or tensor.shape != theirs.shape:
            return None
        theirs = theirs.to(tensor.device)
        known = self._reference.steps[step].stages[stage].get(self._reference.ties.get(name, name))
        found = Distance(
            known.size if known else 0.0,
            max(epsilon_of(tensor.dtype), epsilon_of(theirs.dtype)),
            known.rounded if known else 0.0,
        )
        found.own_step, found.is_zero = epsilon_of(tensor.dtype), stage == UPDATE and not found.size
        found.digest = digest_of(tensor) if torch.distributed.is_initialized() else 0
        if not _are_equal(tensor, theirs):
            before = self.stored(step - 1, stage, name) if stage == UPDATE else None
            difference, change = _less(tensor, theirs), _less(theirs, before)
            found.apart, found.along = _norm(difference), float(torch.dot(difference, change.to(difference)))
            found.is_zero = not (tensor if before is None else _less(tensor, before.to(tensor))).any()
        return found

    def _store(self, step: int, stage: str, name: str, tensor: Tensor) -> Distance:
        """What has not changed, such as a frozen weight, takes no more room."""
        path, before = self._plan.tensor_path(step, stage, name), (FIRST, name) if not step else (step - 1, stage, name)
        alike = self._plan.tensor_path(*(step, GRADIENT, name) if stage == READ else before)
        earlier = None if stage == GRADIENT else load_tensor(alike)
        if is_equal := earlier is not None and _are_equal(tensor, earlier.to(tensor.device)):
            path.unlink(missing_ok=True)
            path.hardlink_to(alike)
        else:
            save_tensor(tensor, path)
        size = norm = _norm(_less(tensor, None))
        if stage == UPDATE:
            size = (
                0.0
                if is_equal
                else _norm(_less(tensor, earlier if earlier is not None and earlier.shape == tensor.shape else None))
            )
        return Distance(size, epsilon_of(tensor.dtype), norm, is_zero=not size, own_step=epsilon_of(tensor.dtype))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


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
