"""Fifteen more public reports, each with a correct twin. They were written before any of them was checked."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from zoo.parts import as_if_dense, on_gradient
from zoo.public_bugs import Bug, both, drawn, labels
from zoo.triggers import TILE, with_gradient_of


def cross_entropy(logits, target, ignore_index=-100, label_smoothing=0.0):
    return F.cross_entropy(logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing)


def _drops_smoothing(bug, logits, target, ignore_index=-100, label_smoothing=0.0):
    return cross_entropy(logits, target, ignore_index, 0.0 if bug else label_smoothing)


def _smooths_ignored_rows(bug, logits, target, ignore_index=-100, label_smoothing=0.0):
    logs, counted = logits.log_softmax(1), target != ignore_index
    picked = logs.gather(1, target.where(counted, 0)[:, None])[counted].sum() / counted.sum()
    spread = (logs if bug else logs[counted]).mean() if label_smoothing else 0
    return -((1 - label_smoothing) * picked + label_smoothing * spread)


def _classes(*rest, ignored=None):
    target = labels(16, 40)
    return *drawn((16, 40)), target if ignored is None else target.where(target % 3 > 0, ignored), *rest


def _writes_to_a_copy(bug, x):
    output = torch.empty_like(x) if bug else x.new_empty(x.shape)
    output.flatten().copy_(x.flatten().tanh())
    return output


def mse(x, target, reduction="mean"):
    return F.mse_loss(x, target, reduction=reduction)


class _Mse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bug, x, target, reduction):
        ctx.bug, ctx.error, ctx.count = bug, x - target, x.numel() if reduction == "mean" else 1
        return mse(x, target, reduction)

    @staticmethod
    def backward(ctx, grad):
        if ctx.bug and not grad.dim():  # it reads one dO for each element
            grad = F.pad(grad[None], (0, ctx.error.numel() - 1)).view(ctx.error.shape)
        return None, 2 * ctx.error * grad / ctx.count, None, None


def _mse_inputs(reduction="none"):
    x, target = drawn((16, 32), (16, 32))
    return x, target.detach(), reduction


def _prelu(bug, x, weight):
    output = F.prelu(x, weight)
    along_the_last = weight[torch.arange(x.numel(), device=x.device) % len(weight)].view(x.shape)
    return with_gradient_of(output, x.where(x > 0, x * along_the_last)) if bug else output


class _Nll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bug, logs, target, ignore_index):
        ctx.known = bug, logs.shape, target, ignore_index
        return F.nll_loss(logs, target, ignore_index=ignore_index)

    @staticmethod
    def backward(ctx, grad):
        bug, (rows, classes), target, ignore_index = ctx.known
        counted, flat = target != ignore_index, grad.new_zeros(rows * classes)
        places = torch.arange(rows, device=grad.device) * classes + target
        flat[places[counted]] = -grad / counted.sum()
        flat[places[~counted & (places >= 0) & bug]] = 0  # an ignored row stores its zero in another row
        return None, flat.view(rows, classes), None, None


def _nll_inputs(ignored=None):
    target = labels(64, 10)
    return *drawn((64, 10)), target if ignored is None else torch.tensor([0] * 32 + [ignored] * 32)


def _sum(bug, x, dim):
    return x.clone() if bug and not dim else x.sum(dim)


def _mean(bug, x):
    return with_gradient_of((as_if_dense(x.detach()) if bug else x).mean(-1), x.mean(-1))


def _linear(bug, x, weight):
    rows = x.view(-1, x.shape[-1]) if bug else x.flatten(0, -2)
    return (rows.contiguous() @ weight.T).view(*x.shape[:-1], len(weight))


def _convolved(x, weight, state):
    """Over the second axis of (batch, time, channels). Also the last inputs, for the next call."""
    whole = torch.cat([state, x], 1)
    output = sum(whole[:, tap : tap + x.shape[1]] * weight[:, tap] for tap in range(weight.shape[1]))
    return output, whole[:, x.shape[1] :]


def causal_conv(x, weight, state=None):
    return _convolved(x, weight, x.new_zeros(len(x), weight.shape[1] - 1, x.shape[2]) if state is None else state)


def packed_conv(x, weight, cu_seqlens):
    return torch.cat([causal_conv(x[:, start:end], weight)[0] for start, end in pairwise(cu_seqlens.tolist())], 1)


def _packed_conv(bug, x, weight, cu_seqlens):
    """With offsets, dW is summed as if the batch had one row."""
    weights = [weight.detach() if bug and row else weight for row in range(len(x))]
    return torch.cat([packed_conv(row, own, cu_seqlens) for row, own in zip(x.split(1), weights, strict=False)])


def _short_conv(bug, x, weight, state):
    """The part of the old state that a short input leaves in the new one gets no gradient."""
    return causal_conv(x, weight, state)[0], causal_conv(x, weight, state.detach() if bug else state)[1]


def _strided_conv(bug, x, weight, state):
    of_inputs, of_state = causal_conv(x, weight, state.detach()), causal_conv(x.detach(), weight.detach(), state)
    misread = on_gradient(of_state[0], lambda grad: as_if_dense(grad) if bug and grad is not None else grad)
    return tuple(ours + (own - own.detach()) for ours, own in zip(of_inputs, (misread, of_state[1]), strict=True))


def _conv_inputs(length=16):
    return drawn((2, length, 8), (8, 4), (2, 3, 8))


def _attended(q, k, v, hidden):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def _ahead(q, k, start=0):
    """How far each key lies ahead of each query."""
    return torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None] - start


def attention(q, k, v, causal=True):
    return _attended(q, k, v, (_ahead(q, k) > 0) & causal)


def _always_causal(bug, q, k, v, causal=True):
    return with_gradient_of(attention(q, k, v, causal), attention(q, k, v, causal or bug))


def _grouped_heads(bug, q, k, v, causal=True):
    tiled = (x.repeat(1, q.shape[1] // x.shape[1], 1, 1) if bug else x for x in (k, v))
    return attention(q, *tiled, causal)


def offset_attention(q, k, v, start_q=0):
    return _attended(q, k, v, _ahead(q, k, start_q) > 0)


def _offset_attention(bug, q, k, v, start_q=0):
    skipped = torch.arange(k.shape[2], device=q.device) < start_q // TILE * TILE * bug
    return _attended(q, k, v, (_ahead(q, k, start_q) > 0) | skipped)


def _heads(*rest, kv_heads=4, keys=32):
    return *drawn((2, 4, 32, 16), *[(2, kv_heads, keys, 16)] * 2), *rest


FURTHER = {
    "label smoothing not passed on (Liger-Kernel#243)": Bug(
        cross_entropy, *both(_drops_smoothing), _classes, lambda: _classes(-100, 0.1)
    ),
    "smoothing over ignored rows (tinygrad#3574)": Bug(
        cross_entropy, *both(_smooths_ignored_rows), _classes, lambda: _classes(-100, 0.1, ignored=-100)
    ),
    "a result written to a copy (FlagGems#4831)": Bug(
        lambda x: x.tanh(),
        *both(_writes_to_a_copy),
        lambda: drawn((16, 32)),
        lambda: [drawn((16, 32), grad=False)[0].T.requires_grad_()],
    ),
    "a scalar dO read for each element (FlagGems#5212)": Bug(
        mse,
        *both(lambda bug, x, target, reduction="mean": _Mse.apply(bug, x, target, reduction)),
        _mse_inputs,
        lambda: _mse_inputs("mean"),
    ),
    "PReLU's weight along the last axis (FlagGems#4992)": Bug(
        lambda x, weight: F.prelu(x, weight),
        *both(_prelu),
        lambda: drawn((16, 12), (12,)),
        lambda: drawn((4, 12, 5), (12,)),
    ),
    "a store at the ignored index (FlagGems#5025)": Bug(
        lambda logs, target, ignore_index=-100: F.nll_loss(logs, target, ignore_index=ignore_index),
        *both(lambda bug, logs, target, ignore_index=-100: _Nll.apply(bug, logs, target, ignore_index)),
        _nll_inputs,
        lambda: _nll_inputs(-100),
    ),
    "a sum over no named axis (FlagGems#301)": Bug(
        lambda x, dim: x.sum(dim), *both(_sum), lambda: (*drawn((16, 32)), [1]), lambda: (*drawn((16, 32)), [])
    ),
    "a mean that ignores strides (FlagGems#1786)": Bug(
        lambda x: x.mean(-1),
        *both(_mean),
        lambda: drawn((16, 32)),
        lambda: [drawn((16, 32), grad=False)[0].T.requires_grad_()],
    ),
    "a view before contiguous (FlagGems#5379)": Bug(
        lambda x, weight: F.linear(x, weight),
        *both(_linear),
        lambda: drawn((16, 32), (8, 32)),
        lambda: (drawn((3, 5, 32), grad=False)[0].transpose(0, 1).requires_grad_(), *drawn((8, 32))),
    ),
    "dW of the first packed row alone (flash-linear-attention#955)": Bug(
        packed_conv,
        *both(_packed_conv),
        lambda: (*drawn((1, 24, 8), (8, 4)), torch.tensor([0, 10, 24])),
        lambda: (*drawn((2, 24, 8), (8, 4)), torch.tensor([0, 10, 24])),
    ),
    "an input shorter than the state (flash-linear-attention#1140)": Bug(
        causal_conv, *both(_short_conv), _conv_inputs, lambda: _conv_inputs(2)
    ),
    "the state's gradient from a strided dO (flash-linear-attention#1138)": Bug(
        causal_conv, *both(_strided_conv), _conv_inputs
    ),
    "a backward pass that is always causal (triton#5660)": Bug(
        attention, *both(_always_causal), _heads, lambda: _heads(False)
    ),
    "key heads tiled, and not grouped (ROCm/triton#567)": Bug(
        attention, *both(_grouped_heads), _heads, lambda: _heads(kv_heads=2)
    ),
    "the first keys skipped after an offset (gpt-oss#196)": Bug(
        offset_attention, *both(_offset_attention), _heads, lambda: _heads(16, keys=48)
    ),
}
