"""What rounding may do to one result, whether that was derived or replayed."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.tiles import HOST_TILE, Where, blocks, flat_positions, tile_size
from peat_lightning.support.randomness import SUBSAMPLE_STRIDE
from peat_lightning.support.tensors import in_fp64

FP32_UNIT = 2.0**-24
_WITNESSES = 8192


class Draws(NamedTuple):
    """The first draws at a result's witnesses. More draws leave them alone, and so change no aggregate test."""

    #: The witnesses' flat indices, and their limits after these draws.
    picks: Tensor
    limit: Tensor
    #: A row for each draw.
    deviations: Tensor


class Budget(NamedTuple):
    """For each element of one result."""

    #: The largest error that rounding explains.
    limit: Tensor
    #: The part of it that comes from summing in FP32, which may lean to one side in every element.
    summation: Tensor
    #: The size of what went into the element: the root of its terms' sum of squares.
    scale: Tensor
    #: How many separately rounded statistics the elements share among them.
    statistics: float = math.inf
    draws: Draws | None = None
    #: The witnesses of a budget that has no draws, once they are chosen.
    picks: Tensor | None = None
    #: The elements whose budget is blown up, where `scale` cannot show that.
    swamped: Tensor | None = None
    #: The share by which a waiver lets the whole result shrink: see `allowed_drift`.
    drift: float = 0.0

    def within(self, where: Where) -> "Budget":
        """That of one of the result's `blocks`."""
        limit, draws = self.limit[where], self.draws
        if limit.shape == self.limit.shape:
            return self
        if draws is not None:
            picks = draws.picks - flat_positions(draws.picks.new_zeros(1), where, self.limit.shape)
            inside = (picks >= 0) & (picks < limit.numel())
            draws = Draws(picks[inside], draws.limit[inside], draws.deviations[:, inside])
        return self._replace(limit=limit, summation=self.summation[where], scale=self.scale[where], draws=draws)


class Tile(NamedTuple):
    """A part of one result's answer, with its budget."""

    name: str
    where: Where
    answer: Tensor
    budget: Budget


class Terms(NamedTuple):
    """What one tile of a call gives to a result. Where several tiles give to one element, their tensors add."""

    answer: Tensor
    sums: list[Tensor]
    #: From the whole answer and the whole sums to the budget.
    finish: Callable[..., Budget]

    @classmethod
    def complete(cls, answer: Tensor, budget: Budget) -> "Terms":
        return cls(answer, [], lambda answer: budget)


def allowed_drift(allowed_unit: float, own_unit: float) -> float:
    """Truncation takes 0.72 units from an operand, and a gradient has passed through some four of them.

    A waiver of the kernel's own dtype narrows no operand.
    """
    return min(3 * allowed_unit, 0.18) if allowed_unit > own_unit else 0.0


def spread_over(count: int, most: int, device: torch.device) -> Tensor:
    """A bounded sample of `count` indices, which favour no row or column."""
    indices = torch.arange(min(count, most), device=device)
    return indices if count <= most else indices * SUBSAMPLE_STRIDE % count


def witnesses(answer: Tensor, unit: float) -> Tensor:
    """The flat indices of the elements that aggregates are measured on. Equal values round alike, and count once."""
    live = spread_over(answer.numel(), HOST_TILE, answer.device)
    values = answer.take(live) if len(live) < answer.numel() else answer.flatten()
    live = live[values.isfinite() & (values != 0)]
    live = live[spread_over(len(live), _WITNESSES, live.device)]
    values = answer.take(live)
    classes, order = ((values.abs().log() / (min(unit, 2.0**-8) / 4)).round() + 0.5 * (values < 0)).sort(stable=True)
    return live[order[classes != torch.cat([classes[:1] - 1, classes[:-1]])]]


def slope_weights(answer: Tensor, limit: Tensor) -> Tensor:
    """What makes a slope of errors. Each counts by how well it is known, so no outlier and no blind part decides."""
    known = answer.double() / limit
    return (known / limit / known.square().sum()).nan_to_num_(0.0, 0.0, 0.0)


def root_mean_square(values: Tensor) -> float:
    """In FP64, since the squares may not fit a narrower dtype."""
    if values.dtype in (torch.float64, torch.complex128):
        root = float(torch.linalg.vector_norm(values))
    else:
        parts = (in_fp64(values[where].abs()) for where in blocks(values.shape, tile_size(values.device)))
        root = math.hypot(*(float(torch.linalg.vector_norm(part)) for part in parts))
    return root / math.sqrt(max(values.numel(), 1))


def swamped(answer: Tensor, budget: Budget, unit: float) -> Tensor | None:
    """The elements whose budget is blown up, if any. A sum that cancels is judged against its terms."""
    lost = budget.swamped
    if budget.draws is None and answer.numel():
        if float(budget.limit.amax()) <= root_mean_square(answer) / 4 < math.inf:
            return None
        sizes = torch.maximum(answer.abs(), budget.scale).nan_to_num_(0.0, 0.0)
        least = root_mean_square(answer.nan_to_num(0.0, 0.0, 0.0)) / 4
        lost = (budget.limit > sizes.clamp(min=least) * max(1.0, 64 * unit)) & (sizes > 0)
    return lost if lost is not None and lost.any() else None
