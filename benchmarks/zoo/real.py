"""Triton kernels that others wrote, each with a reference in plain PyTorch and plain inputs.

The references of flash-linear-attention's scans and of RoPE are their authors' own.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fla.modules.norm.l2norm import l2norm
from fla.ops.gla import chunk_gla, fused_recurrent_gla
from fla.ops.gla.naive import naive_recurrent_gla
from fla.ops.hgrn import chunk_hgrn, fused_recurrent_hgrn
from fla.ops.hgrn.naive import naive_recurrent_hgrn
from liger_kernel.transformers import functional as liger
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


class Real(NamedTuple):
    kernel: Callable
    reference: Callable
    #: From a function that draws a tensor of a shape, to the arguments.
    example: Callable
    allow: tuple = ()


def rms_norm(x, weight, eps):
    return weight * (x.float() * x.float().square().mean(-1, True).add(eps).rsqrt()).to(x.dtype)


def add_rms_norm(x, residual, weight, eps):
    return rms_norm(x + residual, weight, eps), x + residual


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def poly_norm(x, weight, bias):
    powers = [x.float() ** power for power in (3, 2, 1)]
    normed = [power * power.square().mean(-1, True).add(1e-6).rsqrt() for power in powers]
    return (weight[0] * normed[0] + weight[1] * normed[1] + weight[2] * normed[2] + bias).to(x.dtype)


def cross_entropy(input, target, *, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return F.cross_entropy(input.float(), target, **options).to(input.dtype)


def linear_cross_entropy(input, weight, target, *, ignore_index=-100, label_smoothing=0.0):
    logits = F.linear(input, weight).float()
    return F.cross_entropy(logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing)


def l2_norm(x, eps=1e-6):
    return (x.float() * x.float().square().sum(-1, True).add(eps).rsqrt()).to(x.dtype)


def _labels(draw, rows, classes):
    return torch.randint(classes, (rows,), device=draw(1).device)


def _rope(draw):
    angles = draw(1, 16, 16).detach().float()
    cos, sin = (torch.cat([table, table], -1).to(draw(1).dtype) for table in (angles.cos(), angles.sin()))
    return draw(2, 4, 16, 32), draw(2, 2, 16, 32), cos, sin


def _gated(draw, *shape, count):
    return *(draw(*shape) for _ in range(count)), F.logsigmoid(draw(*shape)).detach().requires_grad_()


MUTATES = ("mutation",)
REAL = {
    "Liger RMSNorm": Real(liger.liger_rms_norm, rms_norm, lambda d: (d(16, 64), d(64), 1e-6), MUTATES),
    "Liger add and RMSNorm": Real(
        liger.liger_fused_add_rms_norm, add_rms_norm, lambda d: (d(16, 64), d(16, 64), d(64), 1e-6), MUTATES
    ),
    "Liger LayerNorm": Real(liger.liger_layer_norm, layer_norm, lambda d: (d(16, 64), d(64), d(64), 1e-6)),
    "Liger PolyNorm": Real(liger.liger_poly_norm, poly_norm, lambda d: (d(16, 64), d(3), d()), MUTATES),
    "Liger SwiGLU": Real(liger.liger_swiglu, lambda a, b: F.silu(a) * b, lambda d: (d(16, 64), d(16, 64)), MUTATES),
    "Liger GeGLU": Real(
        liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, lambda d: (d(16, 64), d(16, 64)), MUTATES
    ),
    "Liger squared ReLU": Real(
        liger.liger_relu_squared, lambda x: x.relu().square(), lambda d: (d(16, 64),), ("nan_lost",)
    ),
    "Liger softmax": Real(liger.liger_softmax, lambda x: x.softmax(-1), lambda d: (d(16, 64),)),
    "Liger RoPE": Real(liger.liger_rope, lambda q, k, cos, sin: apply_rotary_pos_emb(q, k, cos, sin), _rope, MUTATES),
    "Liger cross-entropy": Real(
        liger.liger_cross_entropy, cross_entropy, lambda d: (d(16, 64), _labels(d, 16, 64)), MUTATES
    ),
    "Liger linear cross-entropy": Real(
        liger.liger_fused_linear_cross_entropy,
        linear_cross_entropy,
        lambda d: (d(16, 32), d(64, 32), _labels(d, 16, 64)),
    ),
    "fla L2 norm": Real(l2norm, l2_norm, lambda d: (d(16, 64),)),
    "fla recurrent HGRN": Real(
        fused_recurrent_hgrn, lambda x, g: naive_recurrent_hgrn(x, g), lambda d: _gated(d, 2, 8, 32, count=1)
    ),
    "fla recurrent GLA": Real(
        fused_recurrent_gla,
        lambda q, k, v, gk: naive_recurrent_gla(q, k, v, gk),
        lambda d: _gated(d, 1, 8, 2, 16, count=3),
    ),
    "fla chunked HGRN": Real(
        chunk_hgrn, lambda x, g: naive_recurrent_hgrn(x, g), lambda d: _gated(d, 2, 8, 32, count=1)
    ),
    "fla chunked GLA": Real(
        chunk_gla,
        lambda q, k, v, g: naive_recurrent_gla(q, k, v, g),
        lambda d: _gated(d, 1, 8, 2, 16, count=3),
        ("tf32",),
    ),
}
