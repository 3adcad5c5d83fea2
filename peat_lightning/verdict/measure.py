"""One result against its answer and budget, element by element and in the aggregate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from peat_lightning.ops.call import Results
from peat_lightning.support.tensors import as_real
from peat_lightning.verdict.aggregates import lean, slope_excess
from peat_lightning.verdict.comparison import Comparison, compare, relative_error
from peat_lightning.verdict.place import ErrorMap, Place, error_map, locate
from peat_lightning.verdict.reference import Reference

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
    #: The unit roundoff of the call's dtype.
    unit: float = 0.0


def measure(result: Tensor, name: str, reference: Reference) -> Measurement:
    return measured(settled({name: result}, reference)[name])


def settled(results: Results, reference: Reference, *, scored: bool = False) -> dict[str, Comparison]:
    """The comparisons, after more draws wherever the first leave doubt."""

    def again(doubts: Callable[[Comparison], bool], surer: bool = False) -> None:
        comparisons.update(
            compare({n: results[n] for n in results if doubts(comparisons[n])}, reference, surer=surer, scored=scored)
        )

    comparisons = compare(results, reference, scored=scored)
    while reference.is_provisional and any(map(_offends, comparisons.values())):
        reference.firm_up()
        again(lambda _: True)
    if reference.draws_more and any(map(_has_few_offenders, comparisons.values())):
        few = {name for name, comparison in comparisons.items() if _has_few_offenders(comparison)}
        for _ in reference.further_draws():
            again(lambda comparison: comparison.name in few and comparison.over > 0, surer=True)
            if not any(comparisons[name].over for name in few):
                break
    return comparisons


def measured(comparison: Comparison) -> Measurement:
    if not comparison.size:
        return Measurement(0.0)
    (bias, slope), unit = _aggregates(comparison), comparison.reference.unit
    if comparison.worst <= 1 and not bias and not slope:
        return Measurement(comparison.worst)
    return Measurement(comparison.worst, comparison.nonfinite, bias, slope and slope / unit, _excess(comparison), unit)


def _offends(comparison: Comparison) -> bool:
    return comparison.worst > 1 or any(_aggregates(comparison))


def _has_few_offenders(comparison: Comparison) -> bool:
    """So few that the draws may have missed a flip, which moves a whole row."""
    return 0 < comparison.over <= comparison.size / 50 + 8 and not comparison.nonfinite


def _aggregates(comparison: Comparison) -> tuple[str | None, float | None]:
    result = comparison.result
    if comparison.nonfinite or not comparison.size or not (result.is_floating_point() or result.is_complex()):
        return None, None
    kept = comparison.elements
    facts = kept.error, kept.answer, kept.budget, comparison.reference.unit
    return lean(*facts), slope_excess(*facts)


def _excess(comparison: Comparison) -> Excess:
    reference, result, (values, answer, error, used, budget, positions) = (
        comparison.reference,
        comparison.result,
        comparison.elements,
    )
    axes, (shares, has_terms) = (
        reference.call.op.axes(comparison.name, as_real(result), reference.call),
        comparison.maps(),
    )
    place = locate(shares > 1, has_terms, axes) if comparison.over else Place("everywhere", everywhere=True)
    over, relative = used > 1, relative_error(error, answer, budget)
    judged = relative[(budget.scale > 0) | over].abs()
    typical = float(judged.kthvalue(math.ceil(0.75 * len(judged))).values)
    typical = max(typical, reference.unit / 8, reference.allowed_unit / 8)
    offending = over.flatten().nonzero()[:, 0]
    count = min(len(offending), _KEPT_ELEMENTS)
    picks = offending[torch.linspace(0, len(offending) - 1, count, dtype=torch.float64, device=over.device).long()]
    actual, expected = (tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in (values.to(answer), answer))
    scale = float((actual * expected).sum() / expected.square().sum())
    errors = (actual - expected).abs_()
    shortfall = (relative.take(picks) * expected.take(picks).sign()).median()
    coherence = (expected.take(picks).abs() / budget.scale.take(picks)).median()
    return Excess(
        place=place,
        error_map=error_map(shares, axes),
        bits=max(-math.log2(max(float(judged.square().mean().sqrt()), 1e-30) / TYPICAL_ROUNDING), 0),
        outlier=float(relative[over].abs().max()) / typical if len(offending) else 0.0,
        scale=scale,
        scale_explains=bool(((actual - scale * expected).abs() <= 2 * min(max(abs(scale), 1), 8) * budget.limit).all()),
        stagnates=bool(coherence > 4 and shortfall < 0),
        is_integral=not (result.is_floating_point() or result.is_complex()),
        only_small_ones=comparison.over >= 8 and bool(errors[over].max() <= 2 * errors.masked_fill(over, 0).max()),
        indices=(picks if positions is None else positions[picks]).cpu().numpy(),
        sizes=torch.maximum(budget.scale.take(picks), expected.take(picks).abs()).cpu().numpy(),
        errors=relative.take(picks).float().cpu().numpy(),
    )
