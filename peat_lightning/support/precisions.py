"""The precisions that a fault may round to and a verdict may allow. A rounded tensor is still held in FP32."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


def _through(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype).float()


def _tf32(tensor: Tensor) -> Tensor:
    """Ten mantissa bits, to nearest, ties to even."""
    tensor = tensor.float()
    bits = tensor.view(torch.int32)
    rounded = (bits + 0xFFF + ((bits >> 13) & 1)) & ~0x1FFF
    return torch.where(tensor.isfinite(), rounded.view(torch.float32), tensor)


def _fp8(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """The largest finite magnitude is scaled to the format's maximum."""
    tensor = tensor.float()
    if tensor.numel() == 0:
        return tensor
    limit = torch.finfo(dtype).max
    largest = tensor.nan_to_num(0.0, 0.0, 0.0).abs().max()
    scale = (largest / limit).clamp_min(torch.finfo(torch.float32).tiny)
    rounded = (tensor / scale).clamp(-limit, limit).to(dtype).float() * scale
    return torch.where(tensor.isfinite(), rounded, tensor)


class Precision(NamedTuple):
    round: Callable[[Tensor], Tensor]
    #: The unit roundoff, and the smallest step where no scale keeps the values clear of it.
    unit: float
    step: float = 0.0
    #: Where a scale puts the largest magnitude at the format's maximum, the smallest step as a share of that.
    scaled_step: float = 0.0


PRECISIONS = {
    "fp64": Precision(torch.Tensor.double, 2.0**-53),
    "fp16": Precision(partial(_through, torch.float16), 2.0**-11, step=2.0**-24),
    "bf16": Precision(partial(_through, torch.bfloat16), 2.0**-8),
    "tf32": Precision(_tf32, 2.0**-11),
    "fp8_e4m3": Precision(partial(_fp8, torch.float8_e4m3fn), 2.0**-4, scaled_step=2.0**-9 / 448),
    "fp8_e5m2": Precision(partial(_fp8, torch.float8_e5m2), 2.0**-3, scaled_step=2.0**-16 / 57344),
}


def epsilon_of(dtype: torch.dtype) -> float:
    """0 for a dtype that does not round."""
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
