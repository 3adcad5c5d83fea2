"""The paper's four scores of an absolute error, and a tensor's own statistics.

Large CPU tensors stream through buffers that stay in the cache, and only the errors above a threshold taken from a
subsample are partitioned. Whenever that shortcut could be inexact, the plain formula is used.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peat_lightning.support.randomness import SUBSAMPLE_STRIDE
from peat_lightning.support.tensors import in_fp64

_CHUNK = 2**16
#: BLAS keeps a dot product of this length on one thread. Its other threads would fight torch's, and miss the cache.
_DOT_LENGTH = 2**12
_SUBSAMPLE = 2**12
_PICKS = np.arange(_SUBSAMPLE, dtype=np.int64) * SUBSAMPLE_STRIDE
#: The subsample's share above the threshold: a tenth, and four standard errors more.
_CANDIDATE_SHARE = 0.12


class Scores(NamedTuple):
    max: float
    mean: float
    #: The exact mean of the largest `ceil(n / 10)` errors.
    top10: float
    variance: float

    def divided(self, factor: float) -> "Scores":
        """The scores of the error divided by `factor`, such as a loss scale."""
        return Scores(self.max / factor, self.mean / factor, self.top10 / factor, self.variance / factor**2)


NO_ERROR = Scores(0.0, 0.0, 0.0, 0.0)


class Moments(NamedTuple):
    mean: float = math.nan
    variance: float = math.nan
    largest: float = math.nan


def score(result: Tensor, golden: Tensor, size: int | None = None) -> Scores:
    """A NaN or an infinity in either tensor shows in the scores.

    With `size`, the tensors are the part of a result of that many elements outside which the error is zero.
    """
    size = size or result.numel()
    if result.numel() == 0:
        return NO_ERROR
    if result.is_cpu and result.numel() > _SUBSAMPLE and (streamed := _streamed(size, *_arrays(result, golden))):
        return streamed
    return _plain((in_fp64(result.detach()) - in_fp64(golden.detach())).abs_().flatten(), size)


def joined(parts: Sequence[tuple[int, Scores]]) -> Scores:
    """From each tile's size and scores. The top tenth is that of each tile, which is a little low if they differ."""
    if len(parts) == 1:
        return parts[0][1]
    weights, (largest, means, tops, variances) = (
        [size for size, _ in parts],
        np.array([scores for _, scores in parts]).T,
    )
    mean, top10 = (float(np.average(column, weights=weights)) for column in (means, tops))
    with np.errstate(over="ignore", invalid="ignore"):
        variance = float(np.average(variances + (means - mean) ** 2, weights=weights))
    return Scores(float(largest.max()), mean, top10, variance)


@np.errstate(over="ignore", invalid="ignore")
def moments(tensor: Tensor | None) -> Moments:
    if tensor is None or tensor.numel() == 0 or tensor.is_complex():
        return Moments()
    if tensor.is_cpu and tensor.numel() > _SUBSAMPLE:
        (values,), sums = _arrays(tensor), _Sums()
        for part in _chunks(len(values)):
            sums.add(values[part])
        if spread := sums.mean_and_variance(len(values)):
            return Moments(*spread, float(max(values.max(), -values.min())))
    wide = in_fp64(tensor.detach())
    return Moments(*torch.stack([wide.mean(), wide.var(correction=0), wide.abs().max()]).tolist())


def _plain(error: Tensor, size: int) -> Scores:
    count = math.ceil(size / 10)
    mean = error.sum() / size
    variance = ((error - mean).square().sum() + (size - error.numel()) * mean.square()) / size
    top = error.topk(count, sorted=False).values if count < error.numel() else error
    return Scores(*torch.stack([error.max(), mean, top.sum() / count, variance]).tolist())


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    """Flat, in the first one's memory order, which spares a channels-last tensor its copy."""
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride().__getitem__, reverse=True)
    flat = (tensor.detach().permute(order).reshape(-1) for tensor in tensors)
    return [(tensor if tensor.dtype == torch.float64 else tensor.float()).numpy() for tensor in flat]


def _chunks(length: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, length, _CHUNK))


class _Sums:
    """The sum and the sum of squares, in FP64."""

    def __init__(self) -> None:
        self._buffer = np.empty(_CHUNK)
        self._total = self._squares = 0.0

    def add(self, values: np.ndarray) -> None:
        if values.dtype != np.float64:
            np.copyto(wide := self._buffer[: len(values)], values)
            values = wide
        self._total += float(np.einsum("i->", values))
        whole = len(values) - len(values) % _DOT_LENGTH
        rows, rest = values[:whole].reshape(-1, 1, _DOT_LENGTH), values[whole:]
        self._squares += float((rows @ rows.swapaxes(1, 2)).sum() + rest @ rest)

    def mean_and_variance(self, size: int) -> tuple[float, float] | None:
        """None if a value was not finite, or the subtraction cancels."""
        mean = self._total / size
        variance = self._squares / size - mean * mean
        return (mean, variance) if math.isfinite(variance) and variance >= 1e-6 * mean * mean else None


@np.errstate(over="ignore", invalid="ignore")
def _streamed(size: int, result: np.ndarray, golden: np.ndarray) -> Scores | None:
    count = math.ceil(size / 10)
    threshold = _threshold(result, golden, share=_CANDIDATE_SHARE * size / len(result))
    buffer, sums, parts = np.empty(_CHUNK, np.result_type(result, golden)), _Sums(), []
    # Zeros are not gathered: they may be nearly all there is, and they add nothing to a sum.
    is_candidate = np.greater_equal if threshold else np.greater
    for part in _chunks(len(result)):
        error = buffer[: len(result[part])]
        np.abs(np.subtract(result[part], golden[part], out=error), out=error)
        parts.append(error.compress(is_candidate(error, threshold)))
        sums.add(error)
    spread, top = sums.mean_and_variance(size), np.concatenate(parts)
    if spread is None or (threshold and len(top) < count):
        return None
    if len(top) > count:
        top.view(f"i{top.itemsize}").partition(len(top) - count)  # positive floats sort as integers do, which is faster
        top = top[-count:]
    return Scores(float(top.max(initial=0)), spread[0], float(top.sum(dtype=np.float64)) / count, spread[1])


def _threshold(result: np.ndarray, golden: np.ndarray, share: float) -> float:
    if share >= 1:
        return 0.0
    picks = _PICKS % len(result)
    rank = int((1 - share) * _SUBSAMPLE)
    return float(np.partition(np.abs(result[picks] - golden[picks]), rank)[rank])
