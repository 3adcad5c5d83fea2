"""Holds a step's norms against their recent maxima. It all stays on the device, until one answer is read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from peat_lightning.support.torch_names import norms_of

#: A norm trips at so many times its maximum over so many steps. On a small GPT that saw 54 of 55 harmful bit flips,
#: and never tripped in 490 clean steps.
FACTOR, STEPS = 2, 100
#: A maximum over fewer steps than this is soon beaten by chance, so the factor is larger then.
_SETTLED = 30
#: With no history at all, this is suspect.
_HUGE = 1e4
#: Below this share of the whole gradient, a norm may be mere rounding, as that of a bias before a norm is.
_NEGLIGIBLE = 1e-3
#: The readings begin with the loss, and the norm of the whole gradient.
WHOLE_AT = 1


def local(tensor: Tensor) -> Tensor:
    """This rank's share of it, as a dense tensor."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def norms(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """In FP32. None counts as zeros."""
    zero, present = torch.zeros((), device=device), [local(tensor) for tensor in tensors if tensor is not None]
    with torch.no_grad():
        found = iter(norms_of(present) if present else ())
    each = [zero if tensor is None else next(found) for tensor in tensors]
    each = each if len({own.device for own in each}) < 2 else [own.to(device) for own in each]
    return torch.stack(each).to(device, torch.float32) if each else zero.expand(0)


class Tripwire:
    def __init__(self) -> None:
        self._history: Tensor | None = None
        self._limits: Tensor | None = None
        self._count = 0

    def maxima(self, readings: Tensor) -> Tensor:
        if self._history is None or self._history.shape[1] != len(readings):
            self._history, self._count = readings.new_zeros(STEPS, len(readings)), 0
        return self._history.amax(0)

    def limits(self, readings: Tensor) -> Tensor:
        if self._limits is None or len(self._limits) != len(readings):
            self._limits = self._limits_for(self.maxima(readings))
        return self._limits

    def _limits_for(self, maxima: Tensor) -> Tensor:
        factor = FACTOR * max(_SETTLED / max(self._count, 1), 1) ** 0.7
        return torch.where(maxima > 0, factor * maxima.maximum(_NEGLIGIBLE * maxima[WHOLE_AT]), _HUGE)

    def trips(self, readings: Tensor) -> Tensor:
        return ~(readings <= self.limits(readings))

    def learn(self, readings: Tensor) -> None:
        """A spike counts only up to the limit. So it does not blind the wire, and a lasting change is soon learnt."""
        limited = readings.minimum(self.limits(readings))
        assert self._history is not None
        self._history[self._count % STEPS] = limited
        self._count, self._limits = self._count + 1, None
