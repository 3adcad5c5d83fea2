"""Public bugs that no single change of layout, size or value shows, each with a correct twin."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from zoo.parts import on_gradient
from zoo.public_bugs import Bug, applied, both, drawn, labels, layer_norm

TILE = 8


def with_gradient_of(value, other):
    """A forward pass with another function's backward pass."""
    return value.detach() + (other - other.detach())


def packed_attention(q, k, v, cu_seqlens):
    parts = [[x[start:end].transpose(0, 1) for x in (q, k, v)] for start, end in pairwise(cu_seqlens.tolist())]
    return torch.cat([((a @ b.mT * q.shape[-1] ** -0.5).softmax(-1) @ c).transpose(0, 1) for a, b, c in parts])


def _packed_attention(bug, q, k, v, cu_seqlens):
    """Each head keeps its normalisers in one row of scratch space, where each sequence begins at a round place."""
    spans, heads = list(pairwise(cu_seqlens.tolist())), q.shape[1]
    starts = [(start + index * 2 * TILE) // (2 * TILE) * 2 * TILE for index, (start, _) in enumerate(spans)]
    row = -(-(len(q) + len(spans) * (TILE if bug else 2 * TILE)) // (4 * TILE)) * 4 * TILE + 2 * TILE
    scratch, scores = q.new_zeros((heads + 2) * row + 2 * TILE * len(spans)), []
    for start, end in spans:
        scores.append(q[start:end].transpose(0, 1) @ k[start:end].permute(1, 2, 0) * q.shape[-1] ** -0.5)
    peaks = [own.detach().amax(-1, True) if own.numel() else own.sum(-1, True) for own in scores]
    weights = [(own - peak).exp() for own, peak in zip(scores, peaks, strict=True)]
    for head in range(heads):
        for at, own in zip(starts, weights, strict=True):
            scratch[head * row + at :][: own.shape[1]] = own[head].sum(-1)
    outputs = []
    for at, own, (start, end) in zip(starts, weights, spans, strict=True):
        totals = torch.stack([scratch[head * row + at :][: end - start] for head in range(heads)])
        outputs.append((own / totals[..., None] @ v[start:end].transpose(0, 1)).transpose(0, 1))
    return torch.cat(outputs)


def _packed_inputs(offsets=(0, 32, 64)):
    return *drawn(*[(64, 3, 16)] * 3), torch.tensor(offsets, dtype=torch.int32)


def top_k_attention(q, k, v, indices):
    scores = (q[:, None] * k[indices.clamp(min=0)]).sum(-1).masked_fill(indices < 0, -torch.inf)
    return (scores.softmax(-1)[..., None] * v[indices.clamp(min=0)]).sum(1)


def _top_k_attention(bug, q, k, v, indices):
    output = top_k_attention(q, k, v, indices)
    return with_gradient_of(output, top_k_attention(q, k, v, indices.clamp(min=0))) if bug else output


def _top_k_inputs(unused=0):
    indices = drawn((24, 40), grad=False)[0].topk(6).indices
    indices[:, 6 - unused :] = -1
    return *drawn((24, 16), (40, 16), (40, 16)), indices


def _tiled_cross_entropy(bug, logits, target):
    peak, total = logits.new_full((len(logits), 1), -torch.inf), 0
    for tile in logits.split(4 * TILE, 1):
        earlier, peak = peak, torch.maximum(peak, tile.detach().amax(1, True))
        shift = peak if bug else peak.nan_to_num(neginf=0.0)
        total = total * (earlier - shift).exp() + (tile - shift).exp().sum(1, True)
    losses = (total.log() - (logits.gather(1, target.clamp(min=0)[:, None]) - peak))[:, 0]
    return losses[target != -100].mean()


def _logits(masked=0):
    logits = drawn((16, 128), grad=False)[0]
    logits[:, :masked] = -torch.inf
    return logits.requires_grad_(), masked + labels(16, 128 - masked)


def selective_scan(u, delta, a, softplus=False):
    state, states = torch.zeros_like(u[..., 0]), []
    for value, step in zip(u.unbind(-1), (F.softplus(delta) if softplus else delta).unbind(-1), strict=True):
        states.append(state := state * (-step * a.exp()).exp() + step * value)
    return torch.stack(states, -1), state


def _selective_scan(bug, u, delta, a, softplus=False):
    """The backward pass loads zeros for the last tile's idle steps, and softplus makes them real steps."""
    states, last = selective_scan(u, delta, a, softplus)
    idle = -u.shape[-1] % TILE * F.softplus(a.new_zeros(())) * (bug and softplus)
    return states, on_gradient(last, lambda grad: grad if grad is None else grad * (-idle * a.detach().exp()).exp())


def _scan_inputs(length=16, *rest):
    u, delta, a = drawn((2, 4, length), (2, 4, length), (4,))
    return u, delta.detach().sigmoid().requires_grad_(), a, *rest


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, bug, x, weight, bias):
        ctx.save_for_backward(x, weight)
        ctx.bug = bug
        return layer_norm(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rows, grad = (own.reshape(-1, x.shape[-1]) for own in (x, grad))
        centred = rows - rows.mean(1, True)
        rstd = (centred.square().mean(1, True) + 1e-5).rsqrt()
        normed, scaled, count = centred * rstd, grad * weight, len(x) if ctx.bug else len(rows)
        d_x = (scaled - scaled.mean(1, True) - normed * (scaled * normed).mean(1, True)) * rstd
        return None, d_x.view(x.shape), (grad * normed)[:count].sum(0), grad[:count].sum(0)


def embedding_bag(weight, indices, offsets, mode="mean"):
    return F.embedding_bag(indices, weight, offsets, mode=mode)


def _embedding_bag(bug, weight, indices, offsets, mode="mean"):
    output = embedding_bag(weight, indices, offsets, mode)
    return with_gradient_of(output, embedding_bag(weight, indices, offsets)) if bug and mode == "max" else output


def _bag_inputs(*rest):
    return *drawn((50, 16)), labels(24, 50), torch.arange(0, 24, 4), *rest


SEARCHED = {
    "a head that spills into the next (flash-attention#2337)": Bug(
        packed_attention, *both(_packed_attention), _packed_inputs, lambda: _packed_inputs(range(0, 65, 2))
    ),
    "-1 masked in the forward pass alone (cudnn-frontend#676)": Bug(
        top_k_attention, *both(_top_k_attention), _top_k_inputs, lambda: _top_k_inputs(2)
    ),
    "a first tile of -inf (flash-attention#1930)": Bug(
        lambda logits, target: F.cross_entropy(logits, target),
        *both(_tiled_cross_entropy),
        _logits,
        lambda: _logits(32),
    ),
    "idle steps through softplus (mamba#368)": Bug(
        selective_scan, *both(_selective_scan), _scan_inputs, lambda: _scan_inputs(13, True)
    ),
    "the first axis for the rows (FlagGems#5392)": Bug(
        layer_norm,
        *applied(_LayerNorm),
        lambda: drawn((16, 64), (64,), (64,)),
        lambda: drawn((2, 8, 64), (64,), (64,)),
    ),
    "the mean's gradient for max (FlagGems#5220)": Bug(
        embedding_bag, *both(_embedding_bag), _bag_inputs, lambda: _bag_inputs("max")
    ),
}
