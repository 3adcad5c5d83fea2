"""What is kept of a result that does not pass, for the words about it: how far off it is, and where."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from peat_lightning.support.tensors import as_real
from peat_lightning.verdict.judge.comparison import Comparison, relative_error

#: The typical error of a value that is rounded to nearest, in units of roundoff.
TYPICAL_ROUNDING = 0.35
_KEPT_ELEMENTS = 1024
_BLOCKS = (256, 128, 64, 32, 16, 8)
_MAP_SHAPE = (64, 128)


class ErrorLocation(NamedTuple):
    text: str
    everywhere: bool = False
    #: Whether it keeps to a few indices of some dimension.
    confined: bool = False


def locate(over: Tensor, live: Tensor, axes: dict[str, int]) -> ErrorLocation:
    """`live` marks the elements that any term went into. Padding can be neither right nor wrong."""
    over = over.reshape(list(axes.values()))
    live = live.reshape(over.shape) | over
    count = int(over.count_nonzero())
    share = count / int(live.count_nonzero())
    if count == 1 and over.numel() > 1:
        index = ", ".join(f"{name} {int(i)}" for name, i in zip(axes, over.nonzero()[0], strict=True))
        return ErrorLocation(f"in one element ({index})")
    parts = [part for dim, name in enumerate(axes) if (part := _along(name, _hit(over, dim), _hit(live, dim), count))]
    if parts:
        return ErrorLocation("only in " + " and ".join(parts), confined=True)
    if share > 0.5:
        return ErrorLocation("everywhere", everywhere=True)
    return ErrorLocation(f"in {count} scattered elements ({100 * share:.2g}%)")


def _hit(mask: Tensor, dim: int) -> np.ndarray:
    return mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1).cpu().numpy()


def _along(name: str, hit: np.ndarray, live: np.ndarray, count: int) -> str | None:
    indices, size = np.flatnonzero(hit), len(hit)
    if 2 * len(indices) > live.sum():
        return None
    unbroken = indices[-1] - indices[0] + 1 == len(indices)
    if unbroken and indices[-1] == size - 1:
        if len(indices) == 1:
            return f"the last {name}"
        # Many sizes of block leave the same tail, so the guess names all of them.
        blocks = [2**power for power in range(2, 14) if indices[0] % 2**power == 0 and len(indices) < 2**power]
        sizes = " or ".join(map(str, blocks)) if len(blocks) < 3 else f"{blocks[0]} to {blocks[-1]}"
        guess = f" (perhaps the tail after blocks of {sizes})" if blocks else ""
        return f"the last {len(indices)} of {size} {name}s{guess}"
    if unbroken:
        return f"{name} {indices[0]}" if len(indices) == 1 else f"{name}s {indices[0]} to {indices[-1]}"
    for block in _BLOCKS:
        if len(indices) >= 3 and len(set(indices % block)) == 1:
            return f"{name}s {indices[0]}, {indices[1]} and others that lie a multiple of {block} apart"
    if count < 4 * len(indices):  # so few elements would leave most indices free by chance
        return None
    return f"{name}s {', '.join(map(str, indices))}" if len(indices) <= 4 else f"{len(indices)} of {size} {name}s"


class ErrorMap(NamedTuple):
    """The share of its budget that the worst element of each cell uses."""

    cells: np.ndarray
    rows: tuple[str, int]
    columns: tuple[str, int]


def error_map(used: Tensor, axes: dict[str, int]) -> ErrorMap:
    """Over the first two dimensions, with the worst of any others."""
    named = list(axes.items())
    rows, columns = [("", 1), ("", 1), *named][-2:] if len(named) < 2 else named[:2]
    flat = used.reshape(rows[1], columns[1], -1).amax(2)
    shape = min(rows[1], _MAP_SHAPE[0]), min(columns[1], _MAP_SHAPE[1])
    return ErrorMap(F.adaptive_max_pool2d(flat[None], shape)[0].clamp(max=6e4).half().cpu().numpy(), rows, columns)


@dataclass(frozen=True)
class Excess:
    """It is small, whatever the tensor."""

    place: ErrorLocation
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
    place = locate(shares > 1, has_terms, axes) if comparison.over else ErrorLocation("everywhere", everywhere=True)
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
