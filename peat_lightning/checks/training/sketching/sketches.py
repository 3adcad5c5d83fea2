"""A tensor as 256 signed sums of its elements. They are linear, so shards add up, and two give a difference's norm.

Baselines store these numbers. So each sign and each stand-in value comes from SHAKE-128, and never from a generator.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from peat_lightning.checks.training.trace import InitStatistics, Sketch
from peat_lightning.step import distributed
from peat_lightning.support.tensors import as_real, fp64_device

_SIDE, _SIZE = 16, 256
#: The elements that are worked on at once, and the rows.
_CHUNK, _MOST_ROWS = 2**18, 2**10
_LEVELS = 2**23


def _words(key: str, count: int) -> Tensor:
    words = np.frombuffer(hashlib.shake_128(key.encode()).digest(4 * count), "<u4")
    return torch.from_numpy(words.astype(np.int64))


class _Matrix:
    """This rank's shard of a tensor, with the first axis as rows, and where its rows and columns lie in the whole."""

    def __init__(self, tensor: Tensor) -> None:
        values, places = distributed.shard_with_places(tensor)
        shape, values = list(tensor.shape) or [1], as_real(values)
        places = places or [torch.zeros(1, dtype=torch.long, device="cpu")]
        if tensor.is_complex():
            shape, places = [*shape, 2], [*places, torch.arange(2, device="cpu")]
        self.rows, self.columns = places[0], torch.zeros(1, dtype=torch.long, device="cpu")
        for size, indices in zip(shape[1:], places[1:], strict=True):
            self.columns = (self.columns[:, None] * size + indices).flatten()
        self.shape, self.values = (shape[0], math.prod(shape[1:])), values.reshape(len(self.rows), len(self.columns))

    def chunks(self) -> Iterator[slice]:
        rows = min(_CHUNK // max(len(self.columns), 1) + 1, _MOST_ROWS)
        return (slice(start, start + rows) for start in range(0, len(self.rows), rows))

    def in_fp64(self, chunk: slice) -> Tensor:
        return self.values[chunk].to(fp64_device(self.values.device)).double()


def _signed_buckets(words: Tensor, places: Tensor, buckets: int, device: torch.device) -> Tensor:
    """An axis that has no more elements than there are buckets is kept whole."""
    chosen = places if len(words) <= buckets else (words[places] >> 1) % buckets
    signs = (words[places] & 1).double() * 2 - 1
    matrix = torch.zeros(len(places), buckets, dtype=torch.float64, device="cpu")
    return matrix.scatter_(1, chosen[:, None], signs[:, None]).to(device)


@dataclass(frozen=True)
class Sums:
    """Of this rank's shard: the sketch, and then the sum of the squares."""

    numbers: Tensor
    spread_over: distributed.Layout | None
    dtype: torch.dtype

    @classmethod
    def of(cls, name: str, tensor: Tensor, *, masks: bool = False) -> "Sums":
        """With `masks`, an infinity counts as one. A mask or a running minimum holds those on purpose."""
        matrix = _Matrix(tensor)
        (rows, columns), device = matrix.shape, fp64_device(matrix.values.device)
        height = max(min(rows, _SIZE // max(min(columns, _SIDE), 1)), 1)
        width, of_rows = max(min(columns, _SIZE // height), 1), _words(f"rows of {name}", rows)
        right = _signed_buckets(_words(f"columns of {name}", columns), matrix.columns, width, device)
        numbers = torch.zeros(height * width + 1, dtype=torch.float64, device=device)
        for chunk in matrix.chunks():
            values = matrix.in_fp64(chunk).nan_to_num(0, 1, -1) if masks else matrix.in_fp64(chunk)
            left = _signed_buckets(of_rows, matrix.rows[chunk], height, device)
            numbers[:-1] += (left.T @ (values @ right)).flatten()
            numbers[-1] += values.flatten() @ values.flatten()
        return cls(numbers, distributed.layout_of(tensor), tensor.dtype)

    def __truediv__(self, scale: float) -> "Sums":
        return replace(self, numbers=torch.cat([self.numbers[:-1] / scale, self.numbers[-1:] / scale**2]))

    def of_the_whole(self) -> tuple[Tensor, float]:
        """The sketch, and the norm. Every rank must call it."""
        numbers = distributed.summed_over_shards(self.numbers, self.spread_over).cpu()
        return numbers[:-1], math.sqrt(numbers[-1]) if numbers[-1].isfinite() else math.inf


def stored(numbers: Tensor, norm: float) -> Sketch:
    """As shares of the norm, so that FP32 holds them whatever their size."""
    return Sketch((numbers / (norm or 1)).numpy().astype("<f4").tobytes(), norm)


def _numbers(sketch: Sketch) -> np.ndarray:
    return np.frombuffer(sketch.shares, "<f4").astype(np.float64) * sketch.norm


def difference(ours: Sketch | None, theirs: Sketch | None) -> tuple[float, float]:
    """Its norm, and its dot product with `theirs`. A common factor comes out exactly. None stands for zeros."""
    if not (ours and ours.norm and theirs and theirs.norm):
        size = theirs.norm if theirs else 0.0
        return max(ours.norm if ours else 0.0, size), -(size**2)
    if not (math.isfinite(ours.norm) and math.isfinite(theirs.norm)) or len(ours.shares) != len(theirs.shares):
        return math.inf, 0.0
    apart = _numbers(ours) - (base := _numbers(theirs))
    factor = float(apart @ base / (base @ base or 1))
    norm = math.hypot(factor * theirs.norm, float(np.linalg.norm(apart - factor * base)))
    return max(norm, abs(ours.norm - theirs.norm)), factor * theirs.norm**2


def factor_between(ours: Sketch, theirs: Sketch, step: float) -> float | None:
    """If one is a multiple of the other, but for rounding. Two numbers or fewer may be so by chance."""
    sums, other = _numbers(ours), _numbers(theirs)
    if len(sums) != len(other) or len(sums) < 3 + 5 * (step > 1e-6) or not (sums.any() and other.any()):
        return None
    factor = float(sums @ other / (other @ other))
    return factor if np.linalg.norm(sums - factor * other) <= 4 * step * np.linalg.norm(sums) else None


def moments_of(tensor: Tensor) -> InitStatistics:
    matrix, count = _Matrix(tensor), max(tensor.numel() * (1 + tensor.is_complex()), 1)

    def mean_of(centre: float, power: int) -> float:
        total = torch.zeros(1, dtype=torch.float64, device=fp64_device(matrix.values.device))
        for chunk in matrix.chunks():
            total += (matrix.in_fp64(chunk).nan_to_num(0, 0, 0) - centre).pow(power).sum()
        return float(distributed.summed_over_shards(total, distributed.layout_of(tensor))) / count

    variance, root = mean_of(mean := mean_of(0, 1), 2), math.sqrt(min(count, 2**20))
    deviation, of_squares = math.sqrt(variance), math.sqrt(max(mean_of(mean, 4) - variance**2, 0))
    # Few values show too little of their tails, so they get at least a normal distribution's.
    error = max(of_squares / (2 * deviation or 1), deviation / math.sqrt(2)) / root
    return InitStatistics(mean, deviation / root, deviation, error)


def stand_in(key: str, like: Tensor, deviation: float, mean: float = 0.0) -> Tensor:
    """Values that depend only on the key and on their place in the whole tensor, on any device and in any shard."""
    matrix = _Matrix(like)
    rows, columns = (_words(f"{axis} of {key}", size) >> 1 | 1 for axis, size in enumerate(matrix.shape))
    rows, columns = (indices.to(matrix.values.device) for indices in (rows[matrix.rows], columns[matrix.columns]))
    values, spacing = torch.empty_like(matrix.values), deviation * math.sqrt(12) / _LEVELS
    for chunk in matrix.chunks():  # the middle bits of a product are as good as uniform, and exact everywhere
        levels = (rows[chunk, None] * columns).bitwise_right_shift_(8).bitwise_and_(_LEVELS - 1)
        values[chunk] = levels.float().sub_((_LEVELS - 1) / 2).mul_(spacing).add_(mean)
    shard = distributed.local(like)
    values = (
        torch.view_as_complex(values.reshape(*shard.shape, 2)) if like.is_complex() else values.reshape(shard.shape)
    )
    return distributed.as_shard_of(like, values)
