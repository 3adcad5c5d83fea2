"""Follows the loss for a rise that lasts, and measures the updates, which tell whether the rate is to blame."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from peat_lightning.runtime.guard import naming
from peat_lightning.runtime.guard.history import LossTrend
from peat_lightning.runtime.guard.naming import IncidentCause
from peat_lightning.step.distributed import local
from peat_lightning.step.events import parameters_of
from peat_lightning.support.tensors import is_plain, is_real, spread_sample

_SAMPLED, _MOST_TENSORS = 1024, 32
#: Only this many steps of a rise are measured. Its first updates tell most, since later the weights have grown.
_MEASURED = 2
#: A loss that has been high for this many steps when the run is lost was on its way there.
_ON_ITS_WAY = 2


class Divergence:
    def __init__(self) -> None:
        self.trend, self.is_reported = LossTrend(), False
        self._optimizer: Any = None
        self._before: Tensor | None = None
        self._updates: deque[float] = deque(maxlen=_MEASURED + 1)

    @property
    def is_under_way(self) -> bool:
        return self.trend.high_for >= _ON_ITS_WAY

    def before_update(self, optimizer: Any, loss: float, size: int) -> None:
        is_first, self._optimizer = self._optimizer is None, optimizer
        self.trend.learn(loss, size)
        if not self.trend.high_for:
            self._updates.clear()
        if is_first or (0 < self.trend.high_for <= _MEASURED and not self.is_reported):
            self._before = self._weights()

    def after_update(self) -> None:
        before, self._before = self._before, None
        if before is not None and (now := self._weights()) is not None and now.shape == before.shape:
            self._updates.append(float((now - before).norm() / before.norm()))

    def _weights(self) -> Tensor | None:
        """Of the matrices, if there are any. A bias begins at zero, so its first update is all of its size."""
        shares = [
            t
            for p in parameters_of(self._optimizer)
            if is_plain(t := local(p.detach())) and is_real(t) and p.requires_grad
        ]
        chosen = [tensor for tensor in shares if tensor.dim() > 1] or shares
        chosen = chosen[:: len(chosen) // _MOST_TENSORS + 1]
        return (
            torch.cat([spread_sample(t, _SAMPLED).to(chosen[0].device, torch.float32) for t in chosen])
            if chosen
            else None
        )

    def finding(self, *, is_lost: bool) -> IncidentCause | None:
        """Once in a run."""
        if self.is_reported or not self.is_under_way:
            return None
        update = max(filter(math.isfinite, self._updates), default=None)
        if not (is_lost or self.trend.has_diverged(was_update_large=(update or 0) >= naming.LARGE_UPDATE)):
            return None
        self.is_reported = True
        rates = [float(group["lr"]) for group in self._optimizer.param_groups if group.get("lr") is not None]
        return naming.diverged(
            self.trend.best, self.trend.latest, self.trend.high_for, max(rates, default=None), update
        )
