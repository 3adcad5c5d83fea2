"""The few numbers that the guard reads of each step. They stay on the device, and are fetched together."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.step.distributed import Ranks, local
from peat_lightning.support.tensors import is_plain, is_real
from peat_lightning.support.torch_names import norms_of, tables_of


class StepReading(NamedTuple):
    """The same on all ranks that are in step."""

    loss: float
    #: The norm of what the optimizer is about to read, and that norm before any clip.
    gradient: float
    unclipped: float
    #: The largest running statistic. Those harm only evaluation, so no gradient shows them.
    statistic: float

    @property
    def is_finite(self) -> bool:
        """The loss is not asked. A NaN in it does no harm unless it reaches the gradients."""
        return math.isfinite(self.gradient) and math.isfinite(self.statistic)


def read_together(values: Tensor, ranks: Ranks) -> StepReading:
    """`values` are this rank's: 1, the loss, both norms' squares, and the statistic."""
    count, loss, gradient, unclipped, statistic = ranks.sum(values).tolist()
    return StepReading(loss / max(count, 1), math.sqrt(gradient), math.sqrt(unclipped), statistic)


def wide_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    return torch.float64 if any(t.dtype in (torch.float64, torch.complex128) for t in tensors) else torch.float32


def norms(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Of this rank's shares, in FP32 or wider. None counts as zeros."""
    zero, present = torch.zeros((), device=device), [local(tensor) for tensor in tensors if tensor is not None]
    with torch.no_grad():
        found = iter(norms_of(present) if present else ())
    each = [zero if tensor is None else next(found) for tensor in tensors]
    each = each if len({norm.device for norm in each}) < 2 else [norm.to(device) for norm in each]
    return torch.stack(each).to(device, wide_dtype(present)) if each else zero.expand(0).float()


def unscaled(loss: Tensor, scaler: Any) -> Tensor:
    """`get_scale` would wait for the device."""
    loss = local(loss).to(wide_dtype([loss]))
    return loss if scaler is None else loss / scaler.scale(torch.ones_like(loss))


def total(values: Sequence[Tensor], device: torch.device) -> Tensor:
    zero = torch.zeros((), dtype=wide_dtype(values), device=device)
    return torch.stack([value.to(zero) for value in values]).sum() if values else zero


class Statistics:
    """The running means and variances of the norms. One that is not finite as the step begins is left out."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        self._device, self._tables, self._unborn = device, [], []
        for module in modules:
            buffers = tables_of(module)[1]
            if is_plain(buffers.get("running_mean")) and is_plain(variance := buffers.get("running_var")):
                self._tables += [buffers] * is_real(variance)
            elif "running_var" in buffers and nn.parameter.is_lazy(buffers["running_var"]):
                self._unborn.append(module)
        self._before = self._flat()

    def tensors(self) -> list[Tensor]:
        return [table[name] for table in self._tables for name in ("running_mean", "running_var")]

    def _flat(self) -> Tensor:
        flat = [
            t if t.dim() == 1 and t.device == self._device else t.flatten().to(self._device) for t in self.tensors()
        ]
        return torch.cat(flat).detach() if flat else torch.zeros(1, device=self._device)

    def largest(self) -> Tensor:
        now = self._flat().abs()
        return (now.where(self._before.isfinite(), 0) if now.shape == self._before.shape else now).max()

    def reset_newborn(self) -> None:
        """A lazy norm has no statistics from before its first step to go back to."""
        for module in self._unborn:
            if is_plain(module.running_var):
                module.reset_running_stats()  # type: ignore[operator]
