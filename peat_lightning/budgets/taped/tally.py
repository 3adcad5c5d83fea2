"""Turns one result's draws into its budget."""

import math

import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget, Draws, allowed_drift, root_mean_square, slope_weights, witnesses
from peat_lightning.budgets.taped.allowance import Allowance
from peat_lightning.budgets.taped.memory import real, rounds, unit_of

_MARGIN = 4
#: No deviation is larger, so that squares stay finite.
_HUGE = 1e150
#: An answer this far below its budget is zero, and only FP64's own rounding says otherwise.
_VANISHES = 2.0**-10
#: How far the response to faint noise may be from proportional.
_LINEAR = 8


class Tally:
    def __init__(self, answer: Tensor, dtype: torch.dtype, allowance: Allowance, terms: float) -> None:
        """`terms` is the size of what was summed to make the answer, where that is known."""
        self._terms = terms if math.isfinite(terms) else 0.0
        self._answer, self._dtype, self._allowance = answer, real(dtype), allowance
        self._sizes = answer.abs().nan_to_num_(0.0, 0.0)
        self._size = root_mean_square(self._sizes)
        self._squares = torch.zeros_like(answer)
        self._count = 0
        self._picks = witnesses(answer, allowance.unit) if rounds(dtype) else answer.new_zeros(0, dtype=torch.long)
        self._witnessed: list[Tensor] | None = []

    def add(self, rows: Tensor, draws: int) -> None:
        """One row stands for all of the draws, if no noise reached the result. A NaN says nothing."""
        deviations = (rows - self._answer).nan_to_num_(0.0, _HUGE, -_HUGE)
        if self._witnessed is not None:
            picked = deviations.reshape(len(rows), self._answer.numel())[:, self._picks]
            self._witnessed.append(picked.expand(draws, -1))
        if len(rows) == 1:
            self._squares.addcmul_(deviations[0], deviations[0], value=draws)
        else:
            self._squares += deviations.square_().sum(0)
        self._count += draws

    def deviation(self) -> Tensor:
        return (self._squares / self._count).sqrt_().clamp_(max=_HUGE).masked_fill_(~self._answer.isfinite(), 0)

    def limit(self) -> Tensor:
        limit = self.deviation().mul_(_MARGIN)
        if not rounds(self._dtype):
            return limit.add_(0.5)
        if self._dtype.itemsize == 1:  # the answer is quantised already
            return limit.add_(self._allowance.step(self._dtype) / 4)
        limit.add_(self._sizes, alpha=max(unit_of(self._dtype), self._allowance.working_unit))
        return limit.add_(self._floor(limit)).add_(self._allowance.step(self._dtype))

    def budget(self) -> Budget:
        assert self._witnessed is not None
        limit, allowance = self.limit(), self._allowance
        draws, self._witnessed = Draws(self._picks, limit.take(self._picks), torch.cat(self._witnessed)), None
        return Budget(
            limit,
            summation=limit * (allowance.working_unit / allowance.unit),
            scale=torch.maximum(self._sizes, self.deviation().div_(2 * allowance.unit)),
            draws=draws,
            swamped=limit.new_zeros((), dtype=torch.bool).expand(limit.shape),
            drift=allowed_drift(allowance.allowed_unit),
        )

    def may_be_swamped(self, limit: Tensor) -> bool:
        return 128 * int(self._outweighs(limit).sum()) > limit.numel()

    def swamped(self, budget: Budget, linear: Tensor) -> Tensor:
        """`linear` is the deviation that faint noise foretells: none for a flip, and far more for a lost value."""
        deviation, suspects = self.deviation(), self._outweighs(budget.limit)
        foretold, seen = root_mean_square(linear), root_mean_square(deviation)
        if seen / _LINEAR <= foretold <= seen * _LINEAR and self._size <= _VANISHES * _MARGIN * seen:
            return torch.zeros_like(suspects)
        if 2 * int(suspects.sum()) > int((deviation > 0).sum()) and not self._slope_is_known(budget):
            return suspects
        return suspects & self._outweighs(_MARGIN * linear)

    def _slope_is_known(self, budget: Budget) -> bool:
        """Whether zeros would fail by their slope, though flips have left each element in doubt."""
        assert budget.draws is not None
        picks, limit, deviations = budget.draws
        slopes = deviations @ slope_weights(self._answer.take(picks), limit)
        return len(picks) > 0 and _MARGIN * root_mean_square(slopes) < 0.5

    def _outweighs(self, limit: Tensor) -> Tensor:
        """Where zero would pass, and not merely because the element is small among the others or among its terms."""
        coarse = max(1.0, 64 * self._allowance.unit)
        sizes = self._sizes.clamp(min=max(self._size, self._terms) / 4)
        return limit > sizes.mul_(coarse).clamp_(min=self._least())

    def _least(self) -> float:
        return 2 * self._allowance.step(self._dtype) if rounds(self._dtype) else 0.5

    def _floor(self, limit: Tensor) -> Tensor:
        """Another algebra cancels in other places: the typical limit at FP32's level, and in full at an exact zero."""
        if not limit.numel():
            return limit
        unit, working = self._allowance.unit, self._allowance.working_unit
        middle = float(limit.flatten()[:: limit.numel() // 4096 | 1].quantile(0.25))
        # A few flips, or a swamped part, must not widen every other element's budget.
        typical = root_mean_square(limit.clamp(max=max(64 * unit * self._size, 16 * middle)))
        fine = min(typical, max(typical * 64 * working / unit, 16 * working * self._size))
        return torch.where(self._answer == 0, typical, fine)
