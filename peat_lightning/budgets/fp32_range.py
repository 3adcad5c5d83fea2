"""Sums of squares need few digits, so they are taken in FP32 wherever its range holds them."""

import math

from torch import Tensor

#: Terms that underflowed are a negligible part of a sum of squares that is this large.
_LEAST_SQUARES = 2.0**-90


def scale_toward(size: float, tensor: Tensor | None) -> float:
    """The power of two that brings the largest magnitude near `size`."""
    low, high = (0.0, 0.0) if tensor is None or not tensor.numel() else map(float, tensor.aminmax())
    largest = max(-low, high)
    return size * 2.0 ** -math.frexp(largest)[1] if 0 < largest < math.inf else 1.0


def held_by_fp32(squares: Tensor, answer: Tensor) -> bool:
    if not squares.numel():
        return True
    low, high = map(float, squares.aminmax())
    return high < math.inf and (low >= _LEAST_SQUARES or not ((squares < _LEAST_SQUARES) & (answer != 0)).any())
