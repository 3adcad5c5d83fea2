"""Linear layers and convolutions on top of any GEMM, and a plain-PyTorch GEMM with the effect of a race.

peat check RECORDING peat_lightning.recipes.kernels.gemm:racy_conv2d --op conv2d
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

#: The product of two FP32 matrices.
Gemm = Callable[[Tensor, Tensor], Tensor]
TILE = 16


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, gemm: Gemm) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gemm = gemm
        return gemm(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        return ctx.gemm(grad, weight), ctx.gemm(grad.T, x), None


def linear_through(gemm: Gemm, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = _Product.apply(x.float().reshape(-1, x.shape[-1]), weight.float(), gemm).reshape(*x.shape[:-1], -1)
    return (output if bias is None else output + bias.float()).to(x.dtype)


def conv2d_through(gemm: Gemm, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, groups = settings
    if groups != 1:
        raise NotImplementedError("groups must be 1")
    columns = F.unfold(x.float(), weight.shape[2:], dilation, padding, stride).transpose(1, 2)
    height = (x.shape[2] + 2 * padding[0] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    output = linear_through(gemm, columns, weight.flatten(1), bias)
    return output.transpose(1, 2).unflatten(2, (height, -1)).to(x.dtype).contiguous()


def racy_gemm(a: Tensor, b: Tensor) -> Tensor:
    """As if the first thread of each tile read the last tile of `a` before it was loaded, and got the one before."""
    product, start = a @ b, (a.shape[1] - 1) // TILE * TILE
    if start:
        stale = a[::TILE, start - TILE : a.shape[1] - TILE] - a[::TILE, start:]
        product[::TILE, ::TILE] += stale @ b[start:, ::TILE]
    return product


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return conv2d_through(torch.mm, x, weight, bias, *settings)


def racy_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return conv2d_through(racy_gemm, x, weight, bias, *settings)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_through(torch.mm, x, weight, bias)


def racy_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_through(racy_gemm, x, weight, bias)
