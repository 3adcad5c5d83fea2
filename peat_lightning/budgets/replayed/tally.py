"""Turns one result's draws into its budget."""

import math

import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget, Draws, allowed_drift, root_mean_square, slope_weights, witnesses
from peat_lightning.budgets.replayed.formats import Formats
from peat_lightning.budgets.taped.memory import rounds, unit_of
from peat_lightning.budgets.thresholds import FIRST_DRAWS, MARGIN
from peat_lightning.budgets.tiles import blocks, tile_size
from peat_lightning.support.allocation import empty

#: No deviation is larger, so that sums of them stay finite.
_HUGE = {torch.float64: 1e150, torch.float32: 1e35}
#: An answer this far below its budget is zero, and only FP64's own rounding says otherwise.
_VANISHES = 2.0**-10
#: How far the response to faint noise may be from proportional.
_LINEAR = 8


class Tally:
    def __init__(self, answer: Tensor, dtype: torch.dtype, formats: Formats, terms: float) -> None:
        """`terms` is the size of what was summed to make the answer, where that is known. It works in the default
        dtype, and keeps one number for each element.
        """
        self._terms = terms if math.isfinite(terms) else 0.0
        self._answer, self._dtype, self._formats = answer, dtype.to_real(), formats
        self._roots = empty(answer.shape, torch.get_default_dtype(), answer.device).zero_()
        self._huge, self._size = _HUGE[self._roots.dtype], root_mean_square(self._sizes())
        self.count = 0
        self._picks = witnesses(answer, formats.unit) if rounds(dtype) else answer.new_zeros(0, dtype=torch.long)
        self._witnessed: list[Tensor] = []

    def add(self, rows: Tensor, draws: int) -> None:
        """One row stands for all of the draws, if no noise reached the result. A NaN says nothing."""
        for where in blocks(self._answer.shape, tile_size(rows.device)):
            deviations = self._deviations(rows[(slice(None), *where)], self._answer[where])
            root = deviations[0].mul_(math.sqrt(draws)) if len(rows) == 1 else deviations.square_().sum(0).sqrt_()
            torch.hypot(self._roots[where], root.to(self._roots.dtype), out=self._roots[where])
        if self.count < FIRST_DRAWS:
            picked = torch.stack([row.take(self._picks) for row in rows])
            self._witnessed.append(self._deviations(picked, self._answer.take(self._picks)).expand(draws, -1))
        self.count += draws

    def deviation(self, least_count: int = FIRST_DRAWS) -> Tensor:
        """The draws that are still missing count as zeros, so it is never more than it will be."""
        deviation = (self._roots / math.sqrt(max(self.count, least_count))).clamp_(max=self._huge)
        is_finite = math.isfinite(float(self._answer.sum()))
        return deviation if is_finite else deviation.masked_fill_(~self._answer.isfinite(), 0)

    def _deviations(self, rows: Tensor, answer: Tensor) -> Tensor:
        return (rows.double() - answer).nan_to_num_(0.0).clamp_(-self._huge, self._huge)

    def _sizes(self) -> Tensor:
        return self._answer.to(self._roots.dtype, copy=True).abs_().nan_to_num_(0.0, 0.0)

    def limit(self) -> Tensor:
        limit = self.deviation().mul_(MARGIN)
        if not rounds(self._dtype):
            return limit.add_(0.5)
        if self._dtype.itemsize == 1:  # the answer is quantised already
            return limit.add_(self._formats.step(self._dtype) / 4)
        limit.add_(self._sizes(), alpha=max(unit_of(self._dtype), self._formats.working_unit))
        return self._with_floor(limit).add_(self._formats.step(self._dtype))

    def budget(self, shrinkage: float) -> Budget:
        """`shrinkage` is the share of the answer that long sums may lose to one side, which no draw shows."""
        limit, formats = self.limit(), self._formats
        coarse = torch.bfloat16 if limit.dtype == torch.float32 else limit.dtype  # a large call's need few digits
        drift = allowed_drift(formats.allowed_unit, unit_of(formats.dtype))
        missing = self._answer.new_zeros(max(FIRST_DRAWS - self.count, 0), len(self._picks))
        draws = Draws(self._picks, limit.take(self._picks).double(), torch.cat([*self._witnessed, missing]))
        summation = self._sizes().mul_(shrinkage).add_(limit, alpha=formats.working_unit / formats.unit).to(coarse)
        scale = self.deviation().div_(2 * formats.unit).clamp_(min=self._sizes()).to(coarse)
        return Budget(limit, summation, scale, draws=draws, drift=drift and drift + shrinkage)

    def may_be_swamped(self, limit: Tensor) -> bool:
        return 128 * int(self._outweighs(limit).count_nonzero()) > limit.numel()

    def swamped(self, budget: Budget, linear: Tensor) -> Tensor:
        """`linear` is the deviation that faint noise foretells: none for a flip, and far more for a lost value."""
        deviation, suspects = self.deviation(), self._outweighs(budget.limit)
        foretold, seen = root_mean_square(linear), root_mean_square(deviation)
        if seen / _LINEAR <= foretold <= seen * _LINEAR and self._size <= _VANISHES * MARGIN * seen:
            return torch.zeros_like(suspects)
        if 2 * int(suspects.sum()) > int((deviation > 0).sum()) and not self._slope_is_known(budget):
            return suspects
        return suspects & self._outweighs(MARGIN * linear)

    def _slope_is_known(self, budget: Budget) -> bool:
        """Whether zeros would fail by their slope, though flips have left each element in doubt."""
        assert budget.draws is not None
        picks, limit, deviations = budget.draws
        slopes = deviations @ slope_weights(self._answer.take(picks), limit)
        return len(picks) > 0 and MARGIN * root_mean_square(slopes) < 0.5

    def _outweighs(self, limit: Tensor) -> Tensor:
        """Where zero would pass, and not merely because the element is small among the others or among its terms."""
        coarse = max(1.0, 64 * self._formats.unit)
        sizes = self._sizes().clamp_(min=max(self._size, self._terms) / 4)
        return limit > sizes.mul_(coarse).clamp_(min=self._least())

    def _least(self) -> float:
        return 2 * self._formats.step(self._dtype) if rounds(self._dtype) else 0.5

    def _with_floor(self, limit: Tensor) -> Tensor:
        """Another algebra cancels in other places: the typical limit at FP32's level, and in full at an exact zero."""
        if not limit.numel():
            return limit
        unit, working = self._formats.unit, self._formats.working_unit
        middle = float(limit.flatten()[:: limit.numel() // 4096 | 1].quantile(0.25))
        # A few flips, or a swamped part, must not widen every other element's budget.
        typical = root_mean_square(limit.clamp(max=max(64 * unit * self._size, 16 * middle)))
        fine = min(typical, max(typical * 64 * working / unit, 16 * working * self._size))
        return limit.add_(fine).add_(self._answer == 0, alpha=typical - fine if typical > fine else 0)
