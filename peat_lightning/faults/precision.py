"""Precision errors: tensors rounded to a narrower format, and still held in FP32."""

from collections.abc import Callable
from functools import partial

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


PRECISIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "fp64": torch.Tensor.double,
    "fp16": partial(_through, torch.float16),
    "bf16": partial(_through, torch.bfloat16),
    "tf32": _tf32,
    "fp8_e4m3": partial(_fp8, torch.float8_e4m3fn),
    "fp8_e5m2": partial(_fp8, torch.float8_e5m2),
}
