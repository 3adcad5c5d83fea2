"""The formats that a kernel may work in."""

from dataclasses import dataclass

import torch

from peat_lightning.budgets.budget import FP32_UNIT
from peat_lightning.budgets.taped.memory import unit_of

#: Under a waiver, smaller tensors are statistics, which no kernel holds in less than bf16.
_STATISTIC_SIZE, _STATISTIC_UNIT = 256, 2.0**-8


@dataclass(frozen=True)
class Formats:
    dtype: torch.dtype
    strict: bool = False
    allowed_unit: float = 0.0
    flush_denormals: bool = False
    #: Whether a kernel need only be right for inputs within FP32's rounding of the given ones.
    backward_stable: bool = False
    #: The smallest step of a product's operands, as a share of their largest magnitude.
    scaled_step: float = 0.0
    #: Whether a convolution may go through a transform.
    transforms: bool = False

    @property
    def working_unit(self) -> float:
        """Of a kernel's own arithmetic. For FP64 it also covers the answer's rounding."""
        return 2.0**-51 if self.dtype == torch.float64 else FP32_UNIT

    @property
    def unit(self) -> float:
        return max(unit_of(self.dtype), self.allowed_unit, self.working_unit)

    @property
    def has_narrow_sums(self) -> bool:
        """Whether the waiver is that of the kernel's own dtype."""
        return self.allowed_unit == unit_of(self.dtype)

    @property
    def alters_constants(self) -> bool:
        """Whether even the arguments get noise."""
        return bool(self.backward_stable or self.flush_denormals or self.allowed_unit)

    def held_in(self, dtype: torch.dtype) -> torch.dtype:
        return dtype.to_real() if dtype.to_real().itemsize == 2 and not self.strict else torch.float32

    def step(self, dtype: torch.dtype) -> float:
        info = torch.finfo(dtype)
        return info.smallest_normal * (1 if self.flush_denormals else info.eps)

    def waived(self, size: int) -> float:
        return self.allowed_unit if size >= _STATISTIC_SIZE else min(self.allowed_unit, _STATISTIC_UNIT)
