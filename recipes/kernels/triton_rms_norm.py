"""An RMSNorm in Triton, and one that reads a strided dO as if it were dense.

    peat check RECORDING peat_lightning.recipes.kernels.triton_rms_norm:rms_norm --op rms_norm

Leave the variable out on a GPU. The interpreter's own bf16 arithmetic is wrong, so check FP32 and FP16 in it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _forward(x_ptr: tl.tensor, w_ptr: tl.tensor, y_ptr: tl.tensor, n: int, eps: float, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0) * n + columns, columns < n
    x = tl.load(x_ptr + offsets, mask, 0).to(tl.float32)
    w = tl.load(w_ptr + columns, mask, 0).to(tl.float32)
    tl.store(y_ptr + offsets, x / tl.sqrt(tl.sum(x * x) / n + eps) * w, mask)


@triton.jit
def _backward(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    n: int,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0) * n + columns, columns < n
    x, dy = tl.load(x_ptr + offsets, mask, 0).to(tl.float32), tl.load(dy_ptr + offsets, mask, 0).to(tl.float32)
    g = dy * tl.load(w_ptr + columns, mask, 0).to(tl.float32)
    rstd = 1 / tl.sqrt(tl.sum(x * x) / n + eps)
    normalised = x * rstd
    tl.store(dx_ptr + offsets, rstd * (g - normalised * tl.sum(g * normalised) / n), mask)
    tl.store(dw_ptr + offsets, dy * normalised, mask)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, assume_dense: bool) -> Tensor:
        x, weight, n = x.contiguous(), weight.contiguous(), weight.numel()
        ctx.save_for_backward(x, weight)
        ctx.settings, ctx.assume_dense = (n, eps, triton.next_power_of_2(n)), assume_dense
        _forward[(x.numel() // n,)](x, weight, y := torch.empty_like(x), *ctx.settings)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        dx, dw_by_row = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        dy = dy if ctx.assume_dense else dy.contiguous()
        _backward[(x.numel() // weight.numel(),)](x, weight, dy, dx, dw_by_row, *ctx.settings)
        return dx, dw_by_row.sum_to_size(weight.shape).to(weight.dtype), None, None


def rms_norm(x: Tensor, normalized_shape: tuple[int, ...], weight: Tensor, eps: float) -> Tensor:
    return _RMSNorm.apply(x, weight, eps, False)


def rms_norm_assuming_dense_gradient(
    x: Tensor, normalized_shape: tuple[int, ...], weight: Tensor, eps: float
) -> Tensor:
    return _RMSNorm.apply(x, weight, eps, True)
