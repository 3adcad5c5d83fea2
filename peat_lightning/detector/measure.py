"""One output against its reference and budget, element by element and in the aggregate."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from peat_lightning.detector.place import ErrorMap, Place, error_map, locate
from peat_lightning.ops.rounding import FP32_UNIT, Budget, Rounding
from peat_lightning.randomness import SUBSAMPLE_STRIDE

#: Truncation leans by 0.72 units, and rounding to nearest by none.
_BIAS = 0.35
_STANDARD_ERRORS = 4
_MIN_ELEMENTS_FOR_BIAS = 32
#: The typical error of a value that is rounded to nearest, in units of roundoff.
_TYPICAL_ROUNDING = 0.35
_MIN_TELLING, _EXACT_SHARE = 48, 0.95
_WITNESSES = 8192
_KEPT_ELEMENTS = 1024


@dataclass(frozen=True)
class Excess:
    """What the diagnosis needs of an output that is over budget or biased. It is small, whatever the tensor."""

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
    excess: Excess | None = None


def relative_error(result: Tensor, expected: Tensor, budget: Budget) -> Tensor:
    size = torch.maximum(budget.scale, expected.abs())
    return ((result.to(expected.device) - expected) / size).nan_to_num_(0.0, 1.0, -1.0)


def bias_witnesses(expected: Tensor, budget: Budget, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """The flat indices of the elements that a bias is measured on, and the unit that it is measured in at each.

    Elements whose budget is mostly something else say nothing of it, and equal values are rounded alike and count once.
    """
    size = expected.numel()
    picks = torch.arange(min(size, _WITNESSES), device=expected.device) * SUBSAMPLE_STRIDE % size
    values = expected.take(picks)
    unit = torch.add(budget.summation.take(picks), values.abs(), alpha=rounding.unit)
    telling = (budget.limit.take(picks) <= 16 * unit) & (values != 0)
    picks, values, unit = picks[telling], values[telling], unit[telling]
    classes = (values.abs().log() / (rounding.unit / 4)).round() + 0.5 * (values < 0)
    first = torch.from_numpy(np.unique(classes.cpu().numpy(), return_index=True)[1]).to(picks.device)
    return picks[first], unit[first]


def bias_threshold(budget: Budget) -> float:
    """A statistic that is held in the dtype moves all its elements one way, so few statistics may lean by chance."""
    return max(_BIAS, 0.15 + 2 / math.sqrt(budget.statistics))


def held_to_own_standard(error: Tensor, expected: Tensor, budget: Budget, rounding: Rounding) -> Budget:
    """A kernel that rounds nearly every element exactly holds no term in the dtype, and gets no allowance for it.

    One that does hold its terms so misses the nearest value in about a third of the telling elements.
    """
    if budget.unheld is None or rounding.unit == FP32_UNIT or rounding.operand_unit:
        return budget
    half_step = rounding.unit * expected.abs().log2().floor().exp2()
    exact = (error.abs() <= half_step)[budget.telling]
    if len(exact) < _MIN_TELLING or exact.double().mean() < _EXACT_SHARE:
        return budget
    tight = half_step + budget.unheld + rounding.step + rounding.unit / 2 * torch.maximum(budget.scale, expected.abs())
    return budget._replace(limit=torch.minimum(budget.limit, tight))


def measure(result: Tensor, expected: Tensor, budget: Budget, rounding: Rounding, axes: dict[str, int]) -> Measurement:
    error = result.to(expected.device) - expected
    budget = held_to_own_standard(error, expected, budget, rounding)
    used = error.abs().div_(budget.limit)
    worst, nonfinite = float(used.max()), 0
    if not math.isfinite(worst):
        nonfinite, worst = int((~result.isfinite()).sum()), math.inf
        used.nan_to_num_(math.inf, math.inf)
    bias = None if nonfinite or rounding.operand_unit else _bias(error, expected, budget, rounding)
    if worst <= 1 and bias is None:
        return Measurement(worst)
    return Measurement(worst, nonfinite, bias, _excess(result, expected, budget, rounding, used, axes))


def _bias(error: Tensor, expected: Tensor, budget: Budget, rounding: Rounding) -> str | None:
    picks, unit = bias_witnesses(expected, budget, rounding)
    if (count := len(picks)) < _MIN_ELEMENTS_FOR_BIAS:
        return None
    units = error.take(picks) / unit
    square = float(units.square().mean())
    outward, upward = float((units * expected.take(picks).sign()).mean()), float(units.mean())
    mean, directions = (outward, ("toward zero", "away from zero"))
    if abs(upward) > 1.5 * abs(outward):
        mean, directions = upward, ("downward", "upward")
    noise = math.sqrt(max(square - mean * mean, 0) / count)
    return directions[mean > 0] if abs(mean) > bias_threshold(budget) + _STANDARD_ERRORS * noise else None


def _excess(
    result: Tensor, expected: Tensor, budget: Budget, rounding: Rounding, used: Tensor, axes: dict[str, int]
) -> Excess:
    over, live = used > 1, budget.scale > 0
    place = locate(over, live, axes) if over.any() else Place("everywhere", everywhere=True)
    relative = relative_error(result, expected, budget)
    judged = relative[live | over].abs()
    typical = max(float(judged.kthvalue(math.ceil(0.75 * len(judged))).values), rounding.unit / 8)
    offending = over.flatten().nonzero()[:, 0]
    picks = offending[
        torch.linspace(0, len(offending) - 1, min(len(offending), _KEPT_ELEMENTS), dtype=torch.float64).long()
    ]
    actual = result.to(expected).nan_to_num(0.0, 0.0, 0.0)
    scale = float((actual * expected).sum() / expected.square().sum())
    shortfall = (relative.take(picks) * expected.take(picks).sign()).median()
    coherence = (expected.take(picks).abs() / budget.scale.take(picks)).median()
    return Excess(
        place=place,
        error_map=error_map(used, axes),
        bits=max(-math.log2(max(float(judged.square().mean().sqrt()), 1e-30) / _TYPICAL_ROUNDING), 0),
        outlier=float(relative[over].abs().max()) / typical if len(offending) else 0.0,
        scale=scale,
        scale_explains=bool(((actual - scale * expected).abs() <= 2 * min(max(abs(scale), 1), 8) * budget.limit).all()),
        stagnates=bool(coherence > 4 and shortfall < 0),
        indices=picks.cpu().numpy(),
        sizes=torch.maximum(budget.scale.take(picks), expected.take(picks).abs()).cpu().numpy(),
        errors=relative.take(picks).float().cpu().numpy(),
    )
