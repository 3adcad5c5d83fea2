"""What is kept of a result that does not pass, for the words about it."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from peat_lightning.support.tensors import as_real
from peat_lightning.verdict.judge.comparison import Comparison, relative_error
from peat_lightning.verdict.judge.place import ErrorMap, Place, error_map, locate

#: The typical error of a value that is rounded to nearest, in units of roundoff.
TYPICAL_ROUNDING = 0.35
_KEPT_ELEMENTS = 1024


@dataclass(frozen=True)
class Excess:
    """It is small, whatever the tensor."""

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


def excess_of(comparison: Comparison) -> Excess:
    expected, result = comparison.expected, comparison.result
    (values, answer, error, used, budget, positions), (shares, has_terms) = comparison.elements, comparison.maps()
    axes = expected.call.op.axes(comparison.name, as_real(result), expected.call)
    place = locate(shares > 1, has_terms, axes) if comparison.over else Place("everywhere", everywhere=True)
    over, relative = used > 1, relative_error(error, answer, budget)
    judged = relative[(budget.scale > 0) | over].abs()
    typical = float(judged.kthvalue(math.ceil(0.75 * len(judged))).values)
    typical = max(typical, expected.unit / 8, expected.allowed_unit / 8)
    offending = over.flatten().nonzero()[:, 0]
    count = min(len(offending), _KEPT_ELEMENTS)
    picks = offending[torch.linspace(0, len(offending) - 1, count, dtype=torch.float64, device=over.device).long()]
    actual, right = (tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in (values.to(answer.device).to(answer), answer))
    scale = float((actual * right).sum() / right.square().sum())
    errors = (actual - right).abs_()
    shortfall = (relative.take(picks) * right.take(picks).sign()).median()
    coherence = (right.take(picks).abs() / budget.scale.take(picks)).median()
    return Excess(
        place=place,
        error_map=error_map(shares, axes),
        bits=max(-math.log2(max(float(judged.square().mean().sqrt()), 1e-30) / TYPICAL_ROUNDING), 0),
        outlier=float(relative[over].abs().max()) / typical if len(offending) else 0.0,
        scale=scale,
        scale_explains=bool(((actual - scale * right).abs() <= 2 * min(max(abs(scale), 1), 8) * budget.limit).all()),
        stagnates=bool(coherence > 4 and shortfall < 0),
        is_integral=not (result.is_floating_point() or result.is_complex()),
        only_small_ones=comparison.over >= 8 and bool(errors[over].max() <= 2 * errors.masked_fill(over, 0).max()),
        indices=(picks if positions is None else positions[picks]).cpu().numpy(),
        sizes=torch.maximum(budget.scale.take(picks), right.take(picks).abs()).cpu().numpy(),
        errors=relative.take(picks).float().cpu().numpy(),
    )
