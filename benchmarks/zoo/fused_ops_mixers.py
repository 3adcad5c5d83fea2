"""Ops that mix tokens or choose among experts."""

from functools import partial

import torch
import torch.nn.functional as F

from zoo.fused_ops_parts import FusedOp, by_hand, in_fp32

CAP, WINDOW = 30.0, 8


def shared(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def visible(q, window=None):
    positions = torch.arange(q.shape[2], device=q.device)
    distance = positions[:, None] - positions
    return (distance >= 0) & (distance < (window or q.shape[2]))


def capped_attention(q, k, v, share=shared):
    scores = torch.tanh(q @ share(k, q).mT * q.shape[-1] ** -0.5 / CAP) * CAP
    scores = scores.masked_fill(~visible(q), -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ share(v, q)


def flash(cap=None, window=None, rescales=True, through_cap=True):
    """Tiles of keys with a running maximum. Probabilities, dS and the saved output are held in the dtype."""

    def scores_of(q, k):
        scores = q @ shared(k, q).mT * q.shape[-1] ** -0.5
        scores = cap * torch.tanh(scores / cap) if cap else scores
        return scores, scores.masked_fill(~visible(q, window), -torch.inf)

    def forward(dtype, q, k, v):
        top, total, output = torch.full((*q.shape[:3], 1), -1e30, device=q.device), 0, 0
        for scores, values in zip(scores_of(q, k)[1].split(8, -1), shared(v, q).split(8, 2), strict=True):
            higher = torch.maximum(top, scores.amax(-1, True))
            p, shrink, top = (scores - higher).exp(), (top - higher).exp(), higher
            total = total * shrink + p.sum(-1, True)
            output = output * (shrink if rescales else 1) + p.to(dtype).float() @ values
        return output / total

    def backward(dtype, q, k, v, grad):
        scores, masked = scores_of(q, k)
        p, output = (masked - masked.logsumexp(-1, True)).exp(), forward(dtype, q, k, v).to(dtype)
        ds = p * (grad @ shared(v, q).mT - (grad * output).sum(-1, True))
        ds = (ds * (1 - (scores / cap).square()) if cap and through_cap else ds).to(dtype).float()
        dk, dv = ds.mT @ q * q.shape[-1] ** -0.5, p.to(dtype).float().mT @ grad
        return ds @ shared(k, q) * q.shape[-1] ** -0.5, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))

    return lambda q, k, v: by_hand(partial(forward, q.dtype), partial(backward, q.dtype))(q, k, v)


def windowed_attention(q, k, v):
    return F.scaled_dot_product_attention(q, shared(k, q), shared(v, q), visible(q, WINDOW))


def recurrence(gate, x):
    """A gated linear recurrence, a time step at a time, with its state in FP32."""
    decay, state, states = gate.float().sigmoid(), torch.zeros_like(x[:, 0], dtype=torch.float32), []
    for t in range(x.shape[1]):
        state = decay[:, t] * state + (1 - decay[:, t]) * x[:, t]
        states.append(state)
    return torch.stack(states, 1).to(x.dtype)


def doubling_scan(gate, x, reach=None):
    decay, state, span = gate.sigmoid(), x * (-gate).sigmoid(), 1
    while span < (reach or x.shape[1]):
        state = state + decay * F.pad(state, (0, 0, span, 0))[:, :-span]
        decay, span = decay * F.pad(decay, (0, 0, span, 0), value=1)[:, :-span], 2 * span
    return state


def chunked_scan(gate, x, carry=lambda state: state):
    state, chunks = torch.zeros_like(x[:, :1]), []
    for gates, values in zip(gate.split(4, 1), x.split(4, 1), strict=True):
        decay = gates.sigmoid().cumprod(1)
        chunks.append(doubling_scan(gates, values) + decay * carry(state))
        state = chunks[-1][:, -1:]
    return torch.cat(chunks, 1)


def routed(x, router):
    weights, experts = F.linear(x.float(), router.float()).softmax(-1).topk(2)
    return weights / weights.sum(-1, True), experts


def experts_in_turn(x, router, weights):
    x = x.flatten(0, 1)
    (shares, chosen), output = routed(x, router), torch.zeros_like(x)
    for expert, weight in enumerate(weights):
        token, slot = torch.where(chosen == expert)
        output.index_add_(0, token, F.silu(F.linear(x[token], weight)) * shares[token, slot, None].to(x.dtype))
    return output


def experts_all_at_once(x, router, weights, normalised=True):
    x = x.flatten(0, 1)
    logits = x @ router.T
    chosen = logits >= logits.topk(2).values[:, 1:]
    shares = logits.masked_fill(~chosen, -torch.inf).softmax(-1) if normalised else logits.softmax(-1) * chosen
    return torch.einsum("te,eto->to", shares, F.silu(x @ weights.mT))


def experts_sorted(x, router, weights, spare=0):
    x = x.flatten(0, 1)
    shares, chosen = routed(x, router)
    order = chosen.flatten().argsort(stable=True)
    groups = x[order // 2].split(chosen.flatten().bincount(minlength=len(weights)).tolist())
    outputs = F.silu(torch.cat([group @ weight.T for group, weight in zip(groups, weights, strict=True)]))
    outputs = outputs * (torch.arange(len(order), device=order.device) < len(order) - spare)[:, None]
    return (outputs[order.argsort()].view(len(x), 2, -1) * shares[..., None]).sum(1)


MIXERS = {
    "soft-capped attention": FusedOp(
        capped_attention,
        {"flash": flash(cap=CAP), "in FP32": in_fp32(capped_attention)},
        {
            "backward skips the cap": flash(cap=CAP, through_cap=False),
            "heads shared in turn": in_fp32(
                partial(capped_attention, share=lambda x, q: x.repeat(1, q.shape[1] // x.shape[1], 1, 1))
            ),
        },
        "turned_q* turned_k* v*",
        "d_attention",
    ),
    "sliding-window attention": FusedOp(
        windowed_attention,
        {"flash": flash(window=WINDOW), "native in FP32": in_fp32(windowed_attention)},
        {"window off by one": flash(window=WINDOW + 1), "no rescaling": flash(window=WINDOW, rescales=False)},
        "turned_q* turned_k* v*",
        "d_attention",
    ),
    "gated recurrence": FusedOp(
        recurrence,
        {"by doubling": in_fp32(doubling_scan), "in chunks": in_fp32(chunked_scan)},
        {
            "too few doublings": in_fp32(partial(doubling_scan, reach=8)),
            "no gradient between chunks": in_fp32(partial(chunked_scan, carry=torch.detach)),
        },
        "normed* attended*",
        "d_residual",
    ),
    "mixture of experts": FusedOp(
        experts_in_turn,
        {"all at once": in_fp32(experts_all_at_once), "sorted": in_fp32(experts_sorted)},
        {
            "shares not normalised": in_fp32(partial(experts_all_at_once, normalised=False)),
            "drops the last token": in_fp32(partial(experts_sorted, spare=1)),
        },
        "normed* router* experts*",
    ),
}
