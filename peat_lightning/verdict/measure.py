"""One result against its answer and budget, element by element and in the aggregate."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget, witnesses
from peat_lightning.verdict.aggregates import deserves_more_draws, lean, slope_excess
from peat_lightning.verdict.place import ErrorMap, Place, error_map, locate
from peat_lightning.verdict.reference import Reference, as_real

#: The typical error of a value that is rounded to nearest, in units of roundoff.
TYPICAL_ROUNDING = 0.35
_KEPT_ELEMENTS = 1024


@dataclass(frozen=True)
class Excess:
    """What the diagnosis needs of a result that does not pass. It is small, whatever the tensor."""

    place: Place
    error_map: ErrorMap
    #: Effective significant bits, over all elements.
    bits: float
    #: The worst offending element's relative error over the typical element's.
    outlier: float
    #: The factor that best maps the reference to the result, and whether it explains the whole error.
    scale: float
    scale_explains: bool
    #: Whether the terms of the offending elements mostly share a sign, and the results fall short.
    stagnates: bool
    is_integral: bool
    #: Whether many elements offend, and only because they are small: their errors are no larger than the others'.
    only_small_ones: bool
    #: Some offending elements, their sizes, and their errors relative to those.
    indices: np.ndarray
    sizes: np.ndarray
    errors: np.ndarray


@dataclass(frozen=True)
class Measurement:
    #: The largest share of its budget that an element uses.
    used: float
    nonfinite: int = 0
    bias: str | None = None
    #: The slope of the error on the answer, in units of roundoff, if it is over its limit.
    slope: float | None = None
    excess: Excess | None = None


def error_of(result: Tensor, answer: Tensor) -> Tensor:
    """The same infinity is no error, and nor is anything where the answer is a NaN."""
    values = as_real(result).to(answer.device).double()
    error = values - answer
    return error if math.isfinite(float(error.sum())) else error.masked_fill_((values == answer) | answer.isnan(), 0)


def relative_error(result: Tensor, answer: Tensor, budget: Budget) -> Tensor:
    return (error_of(result, answer) / torch.maximum(budget.scale, answer.abs())).nan_to_num_(0.0, 1.0, -1.0)


def measure(result: Tensor, name: str, reference: Reference) -> Measurement:
    answer = reference.answers[name]
    if not answer.numel():
        return Measurement(0.0)
    error = error_of(result, answer)
    if name in reference.integers:
        error = error.where(answer.abs() < 2**53, (result.long() - reference.integers[name]).to(error))
    used = _used(error, reference.budgets[name])
    if reference.draws_more and float(used.max()) > 1 and deserves_more_draws(used):
        used = _used(error, reference.surest_budget(name))
    worst, budget, unit = float(used.max()), reference.budgets[name], reference.unit
    nonfinite = 0 if math.isfinite(worst) else int((~error.isfinite()).sum())
    if budget.draws is None and budget.picks is None:
        budget = reference.budgets[name] = budget._replace(picks=witnesses(answer, unit))
    is_rounded = not nonfinite and (result.is_floating_point() or result.is_complex())
    bias, slope = (test(error, answer, budget, unit) if is_rounded else None for test in (lean, slope_excess))
    if worst <= 1 and not bias and not slope:
        return Measurement(worst)
    assert not isinstance(bias, float)
    assert not isinstance(slope, str)
    axes = reference.call.op.axes(name, answer, reference.call)
    excess = _excess(result, answer, budget, max(unit, reference.allowed_unit), used, axes)
    return Measurement(worst, nonfinite, bias, slope and slope / unit, excess)


def _used(error: Tensor, budget: Budget) -> Tensor:
    return error.abs().div_(budget.limit).masked_fill_(error == 0, 0).nan_to_num_(math.inf, math.inf)


def _excess(result: Tensor, answer: Tensor, budget: Budget, unit: float, used: Tensor, axes: dict[str, int]) -> Excess:
    over, live = used > 1, budget.scale > 0
    place = locate(over, live, axes) if over.any() else Place("everywhere", everywhere=True)
    relative = relative_error(result, answer, budget)
    judged = relative[live | over].abs()
    typical = max(float(judged.kthvalue(math.ceil(0.75 * len(judged))).values), unit / 8)
    offending = over.flatten().nonzero()[:, 0]
    count = min(len(offending), _KEPT_ELEMENTS)
    picks = offending[torch.linspace(0, len(offending) - 1, count, dtype=torch.float64, device=over.device).long()]
    actual, expected = (tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in (as_real(result).to(answer), answer))
    scale = float((actual * expected).sum() / expected.square().sum())
    errors = (actual - expected).abs_()
    shortfall = (relative.take(picks) * expected.take(picks).sign()).median()
    coherence = (expected.take(picks).abs() / budget.scale.take(picks)).median()
    return Excess(
        place=place,
        error_map=error_map(used, axes),
        bits=max(-math.log2(max(float(judged.square().mean().sqrt()), 1e-30) / TYPICAL_ROUNDING), 0),
        outlier=float(relative[over].abs().max()) / typical if len(offending) else 0.0,
        scale=scale,
        scale_explains=bool(((actual - scale * expected).abs() <= 2 * min(max(abs(scale), 1), 8) * budget.limit).all()),
        stagnates=bool(coherence > 4 and shortfall < 0),
        is_integral=not (result.is_floating_point() or result.is_complex()),
        only_small_ones=len(offending) >= 8 and bool(errors[over].max() <= 2 * errors.masked_fill(over, 0).max()),
        indices=picks.cpu().numpy(),
        sizes=torch.maximum(budget.scale.take(picks), expected.take(picks).abs()).cpu().numpy(),
        errors=relative.take(picks).float().cpu().numpy(),
    )
