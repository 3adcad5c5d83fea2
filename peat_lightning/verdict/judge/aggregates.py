"""Tests of a result as a whole, which see errors that are small in every element, and budgets that see nothing.

Each compares a multiple of the error with a limit that does not depend on it. So a smaller error never fails.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget, root_mean_square, slope_weights, witnesses
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.thresholds import DEVIATIONS, LEAN
from peat_lightning.ops.call import Call
from peat_lightning.verdict.judge.excess import locate

_LEAST_FOR_LEAN = 32
#: A slice is a large part of a result if there are few slices, and each has enough elements.
_MOST_PARTS, _LEAST_IN_PART = 64, 16
#: With more of its elements blind than this, a result is not judged at all.
_NEARLY_ALL = 0.9


def slope_excess(error: Tensor, answer: Tensor, budget: Budget, unit: float) -> float | None:
    """The slope of the error on the answer, if it is over its limit. A result 1% too large has a slope of 0.01."""
    picks, weights, limit = _slope_test(answer, budget, unit)
    slope = float(error.take(picks).double().nan_to_num(0.0, 0.0, 0.0) @ weights)
    return slope if abs(slope) > limit else None


def lean(error: Tensor, answer: Tensor, budget: Budget, unit: float) -> str | None:
    """The side to which the errors lean, as those of truncation do, if they do."""
    if budget.drift:
        return None
    picks, limit = _witnesses(answer, budget, unit)
    values = answer.take(picks)
    step = torch.add(budget.summation.take(picks), values.abs(), alpha=unit)
    telling = limit <= 16 * step  # elements whose budget is mostly something else say nothing of it
    if (count := int(telling.sum())) < _LEAST_FOR_LEAN:
        return None
    units = (error.take(picks) / step)[telling].nan_to_num(0.0, 0.0, 0.0)
    signs, sides = values[telling].sign(), ("toward zero", "away from zero")
    if abs(float(units.mean())) > 1.5 * abs(float((units * signs).mean())):
        signs, sides = torch.ones_like(signs), ("downward", "upward")
    mean, chance = float((units * signs).mean()), float((units * signs).std()) / math.sqrt(count)
    # A statistic that is held in the dtype moves all its elements one way, so few statistics may lean by chance.
    threshold = max(LEAN, 0.15 + 2 / math.sqrt(budget.statistics))
    if budget.draws is not None:
        shared = root_mean_square(((budget.draws.deviations / step)[:, telling] * signs).mean(1))
        threshold = max(threshold, 0.15 + 2 * shared)
    return sides[mean > 0] if abs(mean) > threshold + DEVIATIONS * chance else None


def is_blind(lost: Tensor, live: Tensor) -> bool:
    """Whether a result, or a large slice of it, is not judged."""
    live = lost | live
    if 2 * int(lost.count_nonzero()) > int(live.count_nonzero()):
        return True
    return any(_has_blind_slice(lost, live, axis) for axis in range(lost.dim()))


def _has_blind_slice(lost: Tensor, live: Tensor, axis: int) -> bool:
    lost_counts, live_counts = (mask.movedim(axis, 0).reshape(mask.shape[axis], -1).sum(1) for mask in (lost, live))
    mostly = (2 * lost_counts > live_counts) & (lost_counts >= _LEAST_IN_PART)
    return _MOST_PARTS * int(live_counts[mostly].sum()) >= int(live_counts.sum())


def _witnesses(answer: Tensor, budget: Budget, unit: float) -> tuple[Tensor, Tensor]:
    if budget.draws is not None:
        return budget.draws.picks, budget.draws.limit
    picks = witnesses(answer, unit) if budget.picks is None else budget.picks
    return picks, budget.limit.take(picks)


def _slope_test(answer: Tensor, budget: Budget, unit: float) -> tuple[Tensor, Tensor, float]:
    """The witnesses, the weights that make a slope of their errors, and its limit."""
    picks, limit = _witnesses(answer, budget, unit)
    weights = slope_weights(answer.take(picks), limit)
    if budget.draws is not None:
        chance = DEVIATIONS * root_mean_square(budget.draws.deviations @ weights)
    else:
        chance = float(torch.linalg.vector_norm(weights * limit)) + 2 * unit / math.sqrt(budget.statistics)
    summation = float(weights.abs() @ budget.summation.take(picks).double())
    if budget.drift:  # a kernel that truncates and is unlucky too would leave no room to see a wrong scale
        # Most of `summation` is then the narrowed operands, which the drift stands for already.
        return picks, weights, math.hypot(max(unit, budget.drift), chance) + min(summation, budget.drift / 4)
    return picks, weights, unit + chance + summation


class Blindness(NamedTuple):
    place: str
    is_total: bool


def blind_results(expected: Expected) -> dict[str, Blindness]:
    found = {}
    for name in expected.forms:
        if (lost := expected.lost(name)) is not None and is_blind(lost, live := expected.live(name)):
            place = locate(lost, live, expected.call.op.axes(name, lost, expected.call)).text
            found[name] = Blindness(place, int(lost.count_nonzero()) > _NEARLY_ALL * int((live | lost).count_nonzero()))
    return found


def without_blind_rows(expected: Expected) -> Call | None:
    """A row that lost its values, as under a mask of `finfo.min`, widens the budget of every gradient that it feeds."""
    call, changed = expected.call, {}
    for name, gradient in call.grad_outputs.items():
        if (lost := expected.lost(name)) is not None and lost.shape == gradient.shape:
            rows = lost.any(-1, keepdim=True) if lost.dim() > 1 else lost
            changed[name] = gradient.masked_fill(rows.to(gradient.device), 0)
    return call.but(grad_outputs={**call.grad_outputs, **changed}) if changed else None
