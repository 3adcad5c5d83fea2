"""One result against its answer and budget, element by element and in the aggregate."""

from dataclasses import dataclass

from torch import Tensor

from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.thresholds import FEW_ELEMENTS, FEW_SHARE
from peat_lightning.ops.call import Results
from peat_lightning.verdict.judge.aggregates import lean, slope_excess
from peat_lightning.verdict.judge.comparison import Comparison, compare
from peat_lightning.verdict.judge.excess import Excess, excess_of


@dataclass(frozen=True)
class Measurement:
    #: The largest share of its budget that an element uses.
    used: float
    elements: int = 0
    is_fault: bool = False
    nonfinite: int = 0
    bias: str | None = None
    #: The slope of the error on the answer, in units of roundoff, if it is over its limit.
    slope: float | None = None
    excess: Excess | None = None
    #: The unit roundoff of the call's dtype.
    unit: float = 0.0
    #: Whether so many elements of a half-precision result lose so much that `strict=True` would not pass it.
    is_far_from_strict: bool = False

    @property
    def extent(self) -> str:
        times = f"{float(f'{self.used:.2g}'):,.0f}" if 10 <= self.used < 1e9 else f"{self.used:.3g}"
        size = "wrong" if self.nonfinite else f"{times}x the rounding budget" if self.used > 1 else "biased"
        return f"{size} {self.excess.place.text}" if self.excess else size


def measure(result: Tensor, name: str, expected: Expected) -> Measurement:
    return measured(settled({name: result}, expected)[name])


def settled(results: Results, expected: Expected, *, scored: bool = False) -> dict[str, Comparison]:
    """The comparisons, after more draws wherever the first leave doubt."""
    comparisons = compare(results, expected, scored=scored)

    def again(names: list[str], surer: bool = False) -> None:
        comparisons.update(compare({name: results[name] for name in names}, expected, surer, scored))

    doubted = list(results)
    while doubted := [name for name in doubted if comparisons[name].is_provisional and _offends(comparisons[name])]:
        expected.firm_up(doubted)
        again(doubted)
    few = [name for name in results if expected.draws_more and _has_few_offenders(comparisons[name])]
    if few and expected.is_replayed:
        again(few, surer=True)  # an earlier case may have called for more draws already
    while (few := [name for name in few if comparisons[name].over]) and expected.draw_further(few):
        again(few, surer=True)
    return comparisons


def measured(comparison: Comparison) -> Measurement:
    if not comparison.size:
        return Measurement(0.0)
    (bias, slope), unit = _aggregates(comparison), comparison.expected.unit
    if comparison.worst <= 1 and not bias and not slope:
        return Measurement(comparison.worst, comparison.size, is_far_from_strict=_is_far_from_strict(comparison))
    try:
        excess = excess_of(comparison)
    except (RuntimeError, ValueError, ArithmeticError, LookupError):  # it only serves the words, and the fault stands
        excess = None
    slope = slope and slope / unit
    return Measurement(comparison.worst, comparison.size, True, comparison.nonfinite, bias, slope, excess, unit)


def _is_far_from_strict(comparison: Comparison) -> bool:
    if not comparison.is_scored or comparison.expected.dtype.itemsize != 2:
        return False
    _, answer, error, _, budget, _ = comparison.elements
    beyond = error.abs().sub_(answer.abs(), alpha=comparison.expected.unit).sub_(budget.summation)
    return 100 * int((beyond > budget.limit / 16).sum()) > max(answer.numel(), 100)


def _offends(comparison: Comparison) -> bool:
    return comparison.worst > 1 or any(_aggregates(comparison))


def _has_few_offenders(comparison: Comparison) -> bool:
    """So few that the draws may have missed a flip, which moves a whole row."""
    return 0 < comparison.over <= FEW_SHARE * comparison.size + FEW_ELEMENTS and not comparison.nonfinite


def _aggregates(comparison: Comparison) -> tuple[str | None, float | None]:
    comparison.aggregates = comparison.aggregates or _lean_and_slope(comparison)
    return comparison.aggregates


def _lean_and_slope(comparison: Comparison) -> tuple[str | None, float | None]:
    result = comparison.result
    if comparison.nonfinite or not comparison.size or not (result.is_floating_point() or result.is_complex()):
        return None, None
    kept = comparison.elements
    facts = kept.error, kept.answer, kept.budget, comparison.expected.unit
    return lean(*facts), slope_excess(*facts)
