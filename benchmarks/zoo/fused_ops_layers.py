"""Activations, norms, RoPE and small blocks."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from zoo.fused_ops_parts import FusedOp, by_hand, in_fp32, truncated

EPS = 1e-5


def swiglu_backward(gate, up, grad, slope=1):
    s = gate.sigmoid()
    return grad * up * s * (1 + slope * gate * (1 - s)), grad * gate * s


def swiglu(gate, up):
    return gate * up / (1 + torch.exp2(-gate * math.log2(math.e)))


def swiglu_without_tail(gate, up):
    kept = torch.arange(gate.shape[-1], device=gate.device) < gate.shape[-1] - 3
    return swiglu(gate, up) * kept


def swiglu_that_overflows(gate, up):
    """Its sigmoid is e / (1 + e), with e in FP16."""
    e = gate.exp().half().float()
    return gate * up * e / (1 + e)


def tanh_gelu(x, cubic=0.044715):
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + cubic * x * x))


def add_rms_norm(x, residual, weight):
    total = x + residual
    normed = total.float() * torch.rsqrt(total.float().pow(2).mean(-1, keepdim=True) + EPS)
    return weight * normed.to(x.dtype), total


def add_rms_forward(x, residual, weight, columns=0):
    total = x + residual
    return total * weight / (total.square().sum(-1, True) / (x.shape[-1] + columns) + EPS).sqrt(), total


def add_rms_backward(x, residual, weight, grad, grad_total, skip=1, rows=None):
    total = x + residual
    r = (total.square().mean(-1, True) + EPS).rsqrt()
    dx = r * (grad * weight - total * r * r * (grad * weight * total).mean(-1, True)) + skip * grad_total
    return dx, dx, (grad * total * r).flatten(0, -2)[:rows].sum(0)


def modulated_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale[:, None]) + shift[:, None]


def modulated_by_moments(x, scale, shift, correction=0, samples=slice(None)):
    variance, mean = torch.var_mean(x, -1, correction=correction, keepdim=True)
    normed = (x - mean) / (variance + EPS).sqrt()
    return torch.addcmul(normed + shift[:, None], normed, scale[samples, None])


def rope(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


def complex_rope(q, k, cos, sin, samples=slice(None)):
    turn = torch.complex(cos, sin)[samples, None, :, : cos.shape[-1] // 2]
    turned = [torch.complex(*x.chunk(2, -1)) * turn for x in (q, k)]
    return tuple(torch.cat([z.real, z.imag], -1) for z in turned)


def rope_backward(q, k, cos, sin, grad_q, grad_k, sign=-1):
    return rope(grad_q, grad_k, cos, sign * sin)


def lora(x, weight, down, up):
    return F.linear(x, weight) + F.linear(F.linear(x, down), up) * 2


def lora_backward(x, weight, down, up, grad, scale=2):
    rows, grads = x.flatten(0, -2), grad.flatten(0, -2)
    whole = grads.T @ rows
    return grad @ (weight + 2 * up @ down), whole, scale * up.T @ whole, 2 * whole @ down.T


def lora_split_k(x, weight, down, up, partial_sums=torch.float32):
    total = F.linear(F.linear(x, down), up) * 2
    for columns, weights in zip(x.chunk(48, -1), weight.chunk(48, -1), strict=True):
        total = (total + F.linear(columns, weights)).to(partial_sums).float()
    return total


def squared_relu_mlp(x, first, second):
    return F.linear(F.relu(F.linear(x, first)).square(), second)


def squared_relu_backward(x, first, second, grad, factor=2):
    x, grad, shape = x.flatten(0, -2), grad.flatten(0, -2), x.shape
    active = (x @ first.T).clamp(min=0)
    inner = grad @ second * active * factor
    return (inner @ first).view(shape), inner.T @ x, grad.T @ (active * active)


def squared_relu_in_chunks(x, first, second, chunks=slice(None)):
    hidden = [x @ rows.T for rows in first.chunk(16)]
    return sum([(h * h.clamp(min=0)) @ w.T for h, w in zip(hidden, second.chunk(16, 1), strict=True)][chunks])


def unit_length(x):
    return x * x.square().sum(-1, True).rsqrt()


def unit_length_backward(x, grad, projected=1):
    y = unit_length(x)
    return ((grad - projected * y * (grad * y).sum(-1, True)) / x.norm(dim=-1, keepdim=True),)


LAYERS = {
    "SwiGLU": FusedOp(
        lambda gate, up: F.silu(gate) * up,
        {
            "by hand": by_hand(swiglu, swiglu_backward),
            "by tanh": in_fp32(lambda gate, up: gate * up * (1 + torch.tanh(gate / 2)) / 2),
        },
        {
            "truncates": by_hand(swiglu, swiglu_backward, truncated),
            "drops its tail": by_hand(swiglu_without_tail, swiglu_backward),
            "overflows": by_hand(swiglu_that_overflows, swiglu_backward),
            "backward lacks a term": by_hand(swiglu, partial(swiglu_backward, slope=0)),
        },
        "hot_gate* up*",
        "d_activation",
    ),
    "GeGLU": FusedOp(
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        {
            "native in FP32": in_fp32(lambda gate, up: F.gelu(gate, approximate="tanh") * up),
            "by sigmoid": in_fp32(lambda gate, up: tanh_gelu(gate) * up),
        },
        {
            "erf for tanh": in_fp32(lambda gate, up: F.gelu(gate) * up),
            "mistyped constant": in_fp32(lambda gate, up: tanh_gelu(gate, 0.04715) * up),
        },
        "gate* up*",
        "d_activation",
    ),
    "add and RMSNorm": FusedOp(
        add_rms_norm,
        {
            "by hand": by_hand(add_rms_forward, add_rms_backward),
            "native in FP32": in_fp32(lambda x, r, w: (F.rms_norm(x + r, w.shape, w, EPS), x + r)),
        },
        {
            "loses the residual's gradient": by_hand(add_rms_forward, partial(add_rms_backward, skip=0)),
            "dW lacks the last row": by_hand(add_rms_forward, partial(add_rms_backward, rows=-1)),
            "mean counts padding": by_hand(partial(add_rms_forward, columns=64), add_rms_backward),
        },
        "attended* residual* norm_weight*",
        "d_normed d_residual",
    ),
    "modulated LayerNorm": FusedOp(
        modulated_norm,
        {"native in FP32": in_fp32(modulated_norm), "by moments": in_fp32(modulated_by_moments)},
        {
            "unbiased variance": in_fp32(partial(modulated_by_moments, correction=1)),
            "first sample's scale": in_fp32(partial(modulated_by_moments, samples=slice(1))),
        },
        "residual* scale* shift*",
        "d_normed",
    ),
    "RoPE": FusedOp(
        rope,
        {"by hand": by_hand(rope, rope_backward), "complex": in_fp32(complex_rope)},
        {
            "first sample's table": in_fp32(partial(complex_rope, samples=slice(1))),
            "backward turns forward": by_hand(rope, partial(rope_backward, sign=1)),
        },
        "q* k* cos sin",
        "d_q d_k",
    ),
    "LoRA": FusedOp(
        lora,
        {
            "merged": by_hand(lambda x, w, down, up: F.linear(x, w + 2 * up @ down), lora_backward),
            "split K": in_fp32(lora_split_k),
        },
        {
            "partial sums in bf16": in_fp32(partial(lora_split_k, partial_sums=torch.bfloat16)),
            "a gradient lacks the scale": by_hand(lora, partial(lora_backward, scale=1)),
        },
        "normed* projection* lora_down* lora_up*",
        "d_residual",
    ),
    "squared ReLU MLP": FusedOp(
        squared_relu_mlp,
        {"by hand": by_hand(squared_relu_mlp, squared_relu_backward), "in chunks": in_fp32(squared_relu_in_chunks)},
        {
            "backward lacks the 2": by_hand(squared_relu_mlp, partial(squared_relu_backward, factor=1)),
            "skips the last chunk": in_fp32(partial(squared_relu_in_chunks, chunks=slice(-1))),
        },
        "normed* first* second*",
        "d_residual",
    ),
    "L2 norm of heads": FusedOp(
        lambda x: F.normalize(x, dim=-1),
        {"by hand": by_hand(unit_length, unit_length_backward), "by rsqrt": in_fp32(unit_length)},
        {
            "norm held constant": by_hand(unit_length, partial(unit_length_backward, projected=0)),
            "truncates": by_hand(unit_length, unit_length_backward, truncated),
        },
        "q*",
        "d_q",
    ),
}
