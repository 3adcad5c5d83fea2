"""What rounding may do to a built-in op's result. `docs/budgets.md` derives each term."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT

FP32_STEP = 2.0**-149


@dataclass(frozen=True)
class Rounding:
    #: The unit roundoff of results and intermediates, and the format's smallest step.
    unit: float
    step: float
    #: The unit roundoff of a narrower format that the kernel may put its operands in, or 0.
    operand_unit: float = 0.0
    #: Whether a convolution may go through a transform, as Winograd's or the FFT, which spreads rounding over a plane.
    transformed: bool = False
    #: Whether products run on hardware for narrow operands, whatever `unit` is.
    narrow_operands: bool = False
    #: The smallest step of that narrower format, as a share of an operand's largest magnitude.
    scaled_step: float = 0.0
    #: That of running statistics, if it is another.
    of_state: "Rounding | None" = None
    #: Whether a lower bound will do: the part of the budget that follows from the terms' squares alone.
    is_rough: bool = False

    def result(self, value: Tensor) -> Tensor:
        return value.abs().mul_(2 * self.unit).add_(self.step)

    def fp32_sum(self, count: int, value: Tensor, absolute: Tensor, root: Tensor) -> Tensor:
        """For `count` terms in any natural order, given their sum, sum of magnitudes and root sum of squares."""
        partial_sums = torch.add(2 * root, value.abs()).mul_(2 * math.sqrt(count))
        likely = partial_sums.add_(absolute, alpha=16)
        return torch.minimum(likely, (count + 2) * absolute).mul_(FP32_UNIT).add_(count * FP32_STEP)

    def dot_product(self, count: int, value: Tensor, absolute: Tensor, root: Tensor) -> Tensor:
        """As `fp32_sum`, on hardware for narrow operands, which truncates the running sum every few terms."""
        bound = self.fp32_sum(count, value, absolute, root)
        if self.unit > FP32_UNIT or self.narrow_operands:
            bound.add_(torch.add(value.abs(), root, alpha=3), alpha=count / 8 * FP32_UNIT)
        if self.operand_unit:
            bound.add_(torch.minimum(absolute, torch.add(value.abs(), root, alpha=2)), alpha=4 * self.operand_unit)
        return bound
