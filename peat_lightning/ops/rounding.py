"""What rounding may do to a result. `docs/checking-kernels.md` derives each term."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP32_UNIT = 2.0**-24
FP32_STEP = 2.0**-149


class Budget(NamedTuple):
    """For each element of one output."""

    #: The largest error that rounding explains.
    limit: Tensor
    #: The part of it that comes from summing in FP32, which may lean to one side in every element.
    summation: Tensor
    #: The size of what went into the element: the root of its terms' sum of squares.
    scale: Tensor
    #: How many separately rounded statistics the elements share among them.
    statistics: float = math.inf
    #: What remains of `limit`, beyond the result's own rounding, for a kernel that holds no term in the dtype.
    unheld: Tensor | None = None
    #: The elements in which such a held term would show.
    telling: Tensor | None = None


@dataclass(frozen=True)
class Rounding:
    #: The unit roundoff of results and intermediates, and the format's smallest step.
    unit: float
    step: float
    #: The unit roundoff of a narrower format that the kernel may put its operands in, or 0.
    operand_unit: float = 0.0
    #: Whether a convolution may go through a transform, as Winograd's or the FFT, which spreads rounding over a plane.
    transformed: bool = False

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
        if self.unit > FP32_UNIT:
            bound.add_(torch.add(value.abs(), root, alpha=3), alpha=count / 8 * FP32_UNIT)
        if self.operand_unit:
            bound.add_(torch.minimum(absolute, torch.add(value.abs(), root, alpha=2)), alpha=4 * self.operand_unit)
        return bound
