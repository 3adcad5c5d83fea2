"""What the norms share. They differ only in which elements share a statistic and a parameter."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT, BuiltinOp, image_axes


class NormLayout(NamedTuple):
    #: The input as (sample, group, channel in the group, position).
    shape: tuple[int, int, int, int]
    #: The dimensions that a statistic is taken over. Empty for running statistics.
    dims: tuple[int, ...]
    centred: bool = True


class Norm(BuiltinOp):
    @abstractmethod
    def layout(self, call: Call) -> NormLayout: ...

    def cast_by(self, autocast: torch.dtype | None, device: str, *, hand_written: bool = False) -> torch.dtype | None:
        """The list that holds norms is FP32's. A norm that is written out gets what it is given."""
        return torch.float32 if not hand_written and super().cast_by(autocast, device) else None

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        return image_axes(tensor) if result in (OUTPUT, "dA") else {"channel": tensor.numel()}
