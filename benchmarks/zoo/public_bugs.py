"""The mechanisms of public bugs in fused kernels, and of other kinds of fault, each with a correct twin.

`plain` gives the inputs of a usual unit test. `trigger`, where there is one, gives inputs that hold the bug's trigger.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from zoo.parts import as_if_dense, in_fp32, on_gradient


class Bug(NamedTuple):
    reference: Callable
    right: Callable
    wrong: Callable
    plain: Callable
    trigger: Callable | None = None


def drawn(*shapes, dtype=torch.float32, grad=True):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes]


def labels(count, classes):
    return torch.randint(classes, (count,), generator=torch.Generator().manual_seed(1))


def both(kernel):
    """The twins of a kernel whose first argument switches its bug on."""
    return partial(kernel, False), partial(kernel, True)


def applied(function):
    return both(lambda bug, *args: function.apply(bug, *args))


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bug, logits, target):
        counted, wide = target != -100, logits.float()
        normaliser, safe = wide.logsumexp(1, True), target.clamp(min=0)[:, None]
        gradient = (wide - normaliser).exp().scatter_add(1, safe, -torch.ones_like(normaliser)) * counted[:, None]
        loss = ((normaliser - wide.gather(1, safe))[:, 0] * counted).sum() / counted.sum()
        ctx.gradient = (logits.data if bug else torch.empty_like(logits)).copy_(gradient / counted.sum())
        return loss.to(logits.dtype)

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.gradient * grad, None


def linear_cross_entropy(hidden, weight, target, reduction="mean"):
    return F.cross_entropy(F.linear(hidden, weight).float(), target, reduction=reduction)


class _ChunkedLoss(torch.autograd.Function):
    """Sixteen tokens at a time, and never the whole logits."""

    @staticmethod
    def forward(ctx, bug, hidden, weight, target):
        ctx.save_for_backward(hidden, weight, target)
        ctx.bug = bug
        return F.cross_entropy(hidden.float() @ weight.float().T, target, reduction="none")

    @staticmethod
    def backward(ctx, grad):
        hidden, weight, target = ctx.saved_tensors
        grad = grad[:1].expand_as(grad) if ctx.bug == "first dO" else grad
        d_hidden, d_weight = (
            [],
            torch.zeros_like(weight, dtype=weight.dtype if ctx.bug == "narrow dW" else torch.float32),
        )
        for x, labels, scale in zip(hidden.float().split(16), target.split(16), grad.split(16), strict=True):
            d_logits = (x @ weight.float().T).softmax(1) - F.one_hot(labels.clamp(min=0), len(weight))
            d_logits *= (scale * (labels != -100))[:, None]
            d_hidden.append(d_logits @ weight.float())
            d_weight += d_logits.T @ x
        return None, torch.cat(d_hidden).to(hidden.dtype), d_weight.to(weight.dtype), None


def _chunked_loss(bug, hidden, weight, target, reduction="mean"):
    losses = _ChunkedLoss.apply(bug, hidden, weight, target)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (target != -100).sum()}[reduction]


def _head(tokens, dtype, *rest):
    hidden, weight = drawn((tokens, 32), (128, 32), dtype=dtype)
    return hidden, (weight / 8).detach().requires_grad_(), labels(tokens, 128), *rest


def rope(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(q), rotated(k)


def _fused_rope(bug, q, k, cos, sin):
    """It reads only the first half of each table, as Liger's does."""
    cos, sin = (table[: 1 if bug else None, None, :, : q.shape[-1] // 2].float() for table in (cos, sin))
    halves = [x.float().chunk(2, -1) for x in (q, k)]
    return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(q.dtype) for a, b in halves)


def _rope_inputs(tables=1):
    positions = torch.arange(16.0) + 5 * torch.arange(tables)[:, None]
    angles = (positions[..., None] * torch.logspace(0, -3, 16)).repeat(1, 1, 2)
    return *drawn((2, 8, 16, 32), (2, 4, 16, 32)), angles.cos(), angles.sin()


def attention(q, k, v, mask):
    return (q @ k.mT * q.shape[-1] ** -0.5 + mask).softmax(-1) @ v


def _tiled_attention(bug, q, k, v, mask):
    """In base 2, where `finfo.min` times log2(e) overflows to -inf, and -inf less -inf is NaN."""
    peak, total, output = q.new_full((), -torch.inf), 0, 0
    for keys, values, part in zip(k.split(8, -2), v.split(8, -2), mask.split(8, -1), strict=True):
        scores = (q @ keys.mT * q.shape[-1] ** -0.5 + part) * 1.4426950408889634
        earlier, peak = peak, torch.maximum(peak, scores.amax(-1, True)).detach()
        shift = peak if bug else peak.nan_to_num(neginf=0.0)
        factor, weights = (earlier - shift).exp2(), (scores - shift).exp2()
        total, output = total * factor + weights.sum(-1, True), output * factor + weights @ values
    return output / total


def _attention_inputs(padding=0):
    mask = torch.zeros(2, 1, 32, 32)
    mask[0, ..., :padding] = torch.finfo(mask.dtype).min
    return *drawn(*[(2, 4, 32, 16)] * 3), mask


def experts(x, weights, counts):
    return torch.cat([rows @ weight for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)])


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bug, x, weights, counts):
        ctx.save_for_backward(x, weights, counts)
        ctx.bug = bug
        return experts(x, weights, counts)

    @staticmethod
    def backward(ctx, grad):
        x, weights, counts = ctx.saved_tensors
        d_weights = torch.empty_like(weights)
        for index, (rows, part) in enumerate(zip(x.split(counts.tolist()), grad.split(counts.tolist()), strict=True)):
            if len(rows) or not ctx.bug:
                d_weights[index] = rows.T @ part
        return None, experts(grad, weights.mT, counts), d_weights, None


def _expert_inputs(counts=(16, 16, 16, 16)):
    return *drawn((64, 32), (4, 32, 8)), torch.tensor(counts)


def adamw(params, grads, means, squares, steps, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    for p, g, m, v, step in zip(params, grads, means, squares, steps, strict=True):
        m.mul_(betas[0]).add_(g, alpha=1 - betas[0])
        v.mul_(betas[1]).addcmul_(g, g, value=1 - betas[1])
        p.mul_(1 - lr * weight_decay).sub_(
            lr * m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
        )


def _fused_adamw(bug, params, grads, means, squares, steps, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    for p, g, m, v, step in zip(params, grads, means, squares, [steps[-1]] * len(steps) if bug else steps, strict=True):
        m.lerp_(g, 1 - betas[0])
        v.lerp_(g * g, 1 - betas[1])
        denominator = v.sqrt() / (1 - betas[1] ** step) ** 0.5 + eps
        p.copy_(p - lr * weight_decay * p - lr / (1 - betas[0] ** step) * m / denominator)


def _adamw_inputs(steps=(8, 8)):
    tensors = drawn(*[(16, 32), (64,)] * 4, grad=False)
    return tensors[0:2], tensors[2:4], tensors[4:6], [x.square() for x in tensors[6:]], list(steps)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def _layer_norm(bug, x, weight, bias):
    unwritten = partial(on_gradient, change=torch.zeros_like) if bug and not x.requires_grad else lambda tensor: tensor
    return layer_norm(x, unwritten(weight), unwritten(bias))


def _norm_inputs(frozen=False, dtype=torch.float32):
    x, weight, bias = drawn((16, 64), (64,), (64,), dtype=dtype)
    return x.requires_grad_(not frozen), weight, bias


PUBLIC = {
    "the gradient stored over the logits (Liger-Kernel#272)": Bug(
        lambda logits, target: F.cross_entropy(logits, target),
        *applied(_CrossEntropy),
        *[lambda: (*drawn((16, 128)), labels(16, 128))] * 2,
    ),
    "the first token's dO for all (Liger-Kernel#1298)": Bug(
        linear_cross_entropy,
        partial(_chunked_loss, None),
        partial(_chunked_loss, "first dO"),
        lambda: _head(64, torch.float32),
        lambda: _head(64, torch.float32, "none"),
    ),
    "dW rounded after each chunk (Liger-Kernel#1391)": Bug(
        linear_cross_entropy,
        partial(_chunked_loss, None),
        partial(_chunked_loss, "narrow dW"),
        lambda: _head(16, torch.bfloat16),
        lambda: _head(3000, torch.bfloat16),
    ),
    "the first sample's table for all (Liger-Kernel#477)": Bug(
        rope, *both(_fused_rope), _rope_inputs, lambda: _rope_inputs(2)
    ),
    "a first tile under finfo.min (pytorch#109517)": Bug(
        attention, *both(_tiled_attention), _attention_inputs, lambda: _attention_inputs(8)
    ),
    "an expert with no tokens (grouped_gemm#36)": Bug(
        experts, *applied(_GroupedProduct), _expert_inputs, lambda: _expert_inputs((30, 0, 25, 9))
    ),
    "one tensor's step count for all (DeepSpeed#8471)": Bug(
        adamw, *both(_fused_adamw), _adamw_inputs, lambda: _adamw_inputs((500, 2))
    ),
    "dW only beside dA (pytorch#183825)": Bug(layer_norm, *both(_layer_norm), _norm_inputs, lambda: _norm_inputs(True)),
}


def gated(x, weight):
    return x.sigmoid() * weight


class _Scratch(torch.autograd.Function):
    buffers = {}

    @staticmethod
    def forward(ctx, bug, x, weight):
        shared = _Scratch.buffers.setdefault((x.shape, x.dtype, x.device), x.new_empty(x.shape))
        ctx.gate = (shared if bug else torch.empty_like(x)).copy_(x.sigmoid())
        ctx.save_for_backward(weight)
        return ctx.gate * weight

    @staticmethod
    def backward(ctx, grad):
        return None, grad * ctx.saved_tensors[0] * ctx.gate * (1 - ctx.gate), (grad * ctx.gate).sum(0)


def _caches_weight(bug, x, weight):
    if bug and not hasattr(weight, "packed"):
        weight.packed = weight.detach().clone()
    return gated(x, weight + (getattr(weight, "packed", weight) - weight).detach())


def _shares_output(bug, x, weight):
    output = gated(x, weight)
    if bug:
        output.data = _Scratch.buffers.setdefault((x.shape, x.device), x.new_empty(x.shape)).copy_(output.detach())
    return output


def _fast_path(bug, x, weight):
    return gated(x, weight) if torch.is_grad_enabled() or not bug else x.sigmoid()


def standardise(x, mean, training=True):
    return x - (x.mean(0) if training else mean)


def _ignores_offset(bug, x, weight):
    return gated(x + (x.as_strided(x.shape, x.stride(), 0) - x).detach() if bug else x, weight)


def _writes_in_gaps(bug, x, weight):
    if bug and len(x) > 1 and x.stride(0) > x.shape[1] * x.stride(1):
        x.data.as_strided((1,), (1,), x.storage_offset() + x.stride(0) - 1).zero_()
    return gated(x, weight)


def _leaves_a_tail(bug, x, weight):
    output, done = torch.empty_like(x), x.shape[1] // 8 * 8 if bug else x.shape[1]
    output[:, :done] = gated(x, weight)[:, :done]
    return output


def rms_norm(x, weight):
    return weight * (x.float() * x.float().square().mean(-1, True).add(1e-6).rsqrt()).to(x.dtype)


def _rms_norm(bug, x, weight):
    squares = (x if bug == "narrow squares" else x.float()).square().float().mean(-1, True)
    rstd = (squares + (0 if bug == "no eps" else 1e-6)).rsqrt()
    return (x.float() * rstd * weight.float()).to(x.dtype)


def centred(x, weight):
    return (x - x.mean(0)) * weight


def _single_row(bug, x, weight):
    return (x - (x.squeeze() if bug else x).mean(0)) * weight


def _no_rows(bug, x, weight):
    return gated(x, on_gradient(weight, torch.empty_like) if bug and not len(x) else weight)


def _pair(dtype=torch.float32):
    return drawn((16, 64), (64,), dtype=dtype)


KINDS = {
    "scratch space that a second forward pass overwrites": Bug(gated, *applied(_Scratch), _pair),
    "an output buffer that every call returns": Bug(gated, *both(_shares_output), _pair),
    "a cached copy of a weight": Bug(gated, *both(_caches_weight), _pair),
    "a wrong path under no_grad": Bug(gated, *both(_fast_path), _pair),
    "training=False ignored": Bug(
        standardise, *both(lambda bug, x, mean, training=True: standardise(x, mean, training or bug)), _pair
    ),
    "a storage offset ignored": Bug(gated, *both(_ignores_offset), _pair),
    "a read in the gaps": Bug(gated, *both(lambda bug, x, weight: gated(as_if_dense(x) if bug else x, weight)), _pair),
    "a write in the gaps": Bug(gated, *both(_writes_in_gaps), _pair),
    "part of an empty tensor never written": Bug(gated, *both(_leaves_a_tail), _pair),
    "a row of zeros": Bug(
        rms_norm, partial(_rms_norm, None), partial(_rms_norm, "no eps"), lambda: _pair(torch.bfloat16)
    ),
    "squares that overflow FP16": Bug(
        rms_norm, partial(_rms_norm, None), partial(_rms_norm, "narrow squares"), lambda: _pair(torch.float16)
    ),
    "a single row": Bug(centred, *both(_single_row), _pair),
    "no rows": Bug(gated, *both(_no_rows), _pair),
}


def _sdpa(bug, query, key, value, mask, dropout_p, is_causal, *, scale, enable_gqa):
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    if bug == "equal lengths":
        key, value = key[..., : query.shape[-2], :], value[..., : query.shape[-2], :]
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    mask = (
        scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else None if bug == "no mask" else mask
    )
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    weights = (scores if bug == "no maximum" else scores - scores.amax(-1, True).nan_to_num(neginf=0.0).detach()).exp()
    total = weights.sum(-1, True)
    return weights / (total if bug == "masked row" else total.where(total > 0, 1)) @ value


def _conv2d(bug, x, weight, bias, stride, padding, dilation, groups):
    x = x.reshape(*x.shape[:2], x.shape[3], x.shape[2]) if bug == "height and width" else x
    stride, padding = stride[0] if bug == "stride" else stride, padding[0] if bug == "padding" else padding
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _built_in(op, kernel, bugs, *shapes):
    return {
        name: Bug(op, in_fp32(partial(kernel, None)), in_fp32(partial(kernel, bug)), lambda: drawn(*shapes))
        for name, bug in bugs.items()
    }


_ATTENTION = {
    "the mask ignored": "no mask",
    "no maximum subtracted": "no maximum",
    "equal query and key lengths assumed": "equal lengths",
    "NaN in a fully masked row": "masked row",
}
_CONVOLUTION = {
    "height and width swapped": "height and width",
    "one stride for both axes": "stride",
    "one padding for both axes": "padding",
}
#: Their reference is an op's name.
KINDS |= _built_in("scaled_dot_product_attention", _sdpa, _ATTENTION, *[(2, 4, 16, 8)] * 3)
KINDS |= _built_in("conv2d", _conv2d, _CONVOLUTION, (2, 4, 8, 8), (16, 4, 3, 3))
