"""Ten later public reports, each with a correct twin. A model wrote them without reading or running the checker.

Tiles and chunks are smaller than in the real kernels.
"""

from itertools import pairwise
from math import prod

import torch
import torch.nn.functional as F

from zoo.public_bugs import Bug, both, drawn, labels

KEY_TILE = 8


# https://github.com/vllm-project/vllm/pull/23279
def _scan(bug, x, dt, A, B, C, cu_seqlens, chunk_size=8, initial_states=None):
    """At its first chunk boundary, an initial state has also decayed over the chunk's earlier sequences."""
    rates, outputs, finals = dt * A, [], []
    for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        first = x.new_zeros(*x.shape[1:], B.shape[1]) if initial_states is None else initial_states[index]
        state = first
        for t in range(start, end):
            state = state * rates[t].exp()[:, None, None] + (dt[t, :, None] * x[t])[..., None] * B[t]
            outputs.append((state * C[t]).sum(-1))
            if bug and t + 1 == (start // chunk_size + 1) * chunk_size:
                of_chunk, own = (rates[since : t + 1].sum(0).exp() for since in (t + 1 - chunk_size, start))
                state = state + first * (of_chunk - own)[:, None, None]
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)


def chunk_scan(x, dt, A, B, C, cu_seqlens, chunk_size=8, initial_states=None):
    """Mamba-2 over packed (tokens, heads, channels), and each last state. The chunk size does not affect the result."""
    return _scan(False, x, dt, A, B, C, cu_seqlens, chunk_size, initial_states)


def _scan_inputs(boundary=16, continued=False):
    x, dt, A, B, C, states = drawn((32, 2, 8), (32, 2), (2,), (32, 4), (32, 4), (2, 2, 8, 4))
    dt, A = (value.detach().requires_grad_() for value in (F.softplus(dt - 3), -A.exp()))
    return x, dt, A, B, C, torch.tensor([0, boundary, 32]), *((8, states) if continued else ())


# https://github.com/Dao-AILab/flash-attention/issues/895
def local_attention(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Over (batch, time, heads, channels), the last query at the last key. A query that sees no key gives zeros."""
    left, right = window_size[0], 0 if causal else window_size[1]
    queries, keys = (torch.arange(-x.shape[1], 0, device=q.device) for x in (q, k))
    ahead = keys - queries[:, None]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    weights = scores.masked_fill(hidden & ~hidden.all(1, True), -torch.inf).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def _local_attention(bug, q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """The number of keys stands in for an open right side, which is too little for the earliest of many queries."""
    left, right = window_size
    if bug:
        left, right = (-1 if side >= k.shape[1] else side for side in window_size)
        right = k.shape[1] if right < 0 <= left else right
    return local_attention(q, k, v, softmax_scale, causal, (left, right))


def _attention_inputs(*rest, keys=32):
    return *drawn((2, 32, 2, 16), *[(2, keys, 2, 16)] * 2), *rest


# https://github.com/vllm-project/vllm/pull/30887
def _paged_decode(bug, q, k_cache, v_cache, block_table, seq_lens, sliding_window=None):
    """The first tile's values from before the window get a weight of zero, but are still multiplied by it."""
    outputs, size = [], k_cache.shape[1]
    for query, blocks, length in zip(q, block_table, seq_lens.tolist(), strict=True):
        start = 0 if sliding_window is None else max(length - sliding_window, 0)
        places = torch.arange(start - start % KEY_TILE * bug, length, device=q.device)
        k, v = (cache[blocks[places // size], places % size] for cache in (k_cache, v_cache))
        scores = torch.einsum("hd,thd->ht", query, k) * q.shape[-1] ** -0.5
        outputs.append(torch.einsum("ht,thd->hd", scores.masked_fill(places < start, -torch.inf).softmax(-1), v))
    return torch.stack(outputs)


def paged_decode(q, k_cache, v_cache, block_table, seq_lens, sliding_window=None):
    """One query for each sequence, over caches of (blocks, slots, heads, channels)."""
    return _paged_decode(False, q, k_cache, v_cache, block_table, seq_lens, sliding_window)


def _paged_inputs(freed=False):
    q, k_cache, v_cache = drawn((2, 2, 16), *[(32, 4, 2, 16)] * 2, grad=False)
    table, lengths = torch.arange(16, 32).view(2, 8), torch.tensor([32, 32])
    if not freed:
        return q, k_cache, v_cache, table, lengths
    table[:, :5], v_cache[0] = 0, torch.nan  # inferred: freed blocks all point to one that holds garbage
    return q, k_cache, v_cache, table, lengths, 12


# https://github.com/vllm-project/vllm/pull/56196
def _cached_conv(bug, x, weight, conv_states, query_start_loc, cache_indices, bias=None, initial_state_idx=None):
    """A sequence shorter than the state stores its new state in the slot that it read."""
    sources = cache_indices if initial_state_idx is None else initial_state_idx
    outputs, updated, width = [], conv_states.clone(), weight.shape[1]
    spans = pairwise(query_start_loc.tolist())
    for (start, end), source, own in zip(spans, sources.tolist(), cache_indices.tolist(), strict=True):
        whole, length = torch.cat([conv_states[source], x[start:end]]), end - start
        outputs.append(sum(whole[tap : tap + length] * weight[:, tap] for tap in range(width)))
        updated[source if bug and length < width - 1 else own] = whole[length:]
    return torch.cat(outputs) + (0 if bias is None else bias), updated


def cached_conv(x, weight, conv_states, query_start_loc, cache_indices, bias=None, initial_state_idx=None):
    """Over packed (tokens, channels). It returns the new cache, which the real kernel writes in place."""
    return _cached_conv(False, x, weight, conv_states, query_start_loc, cache_indices, bias, initial_state_idx)


def _conv_inputs(*rest, boundary=16):
    tensors = drawn((32, 8), (8, 4), (8, 3, 8), grad=False)
    return *tensors, torch.tensor([0, boundary, 32]), torch.tensor([0, 1]), *rest


# https://github.com/MetaX-MACA/vLLM-metax/issues/270
def _topk_softmax(bug, gating_output, topk, renormalize=False, bias=None):
    """Inferred from the symptoms: the variant for one shape returns the scores by which it ranked the experts."""
    scores = gating_output.softmax(-1)
    ranked, experts = (scores if bias is None else scores + bias).topk(topk)
    weights = ranked if bug and (scores.shape[-1], topk) == (128, 8) else scores.gather(-1, experts)
    return weights / weights.sum(-1, True) if renormalize else weights, experts


def topk_softmax(gating_output, topk, renormalize=False, bias=None):
    """The bias affects only which experts are chosen."""
    return _topk_softmax(False, gating_output, topk, renormalize, bias)


def _biased_routing():
    gating_output, bias = drawn((16, 128), (128,), grad=False)
    return gating_output, 8, False, bias


# https://github.com/pytorch/pytorch/issues/191965
def _embedding_bag(bug, indices, weight, offsets, mode="mean", include_last_offset=False):
    """Indices past the closing offset enter the last bag's maximum and its mean's divisor, but not its sum."""
    assert mode in {"sum", "mean", "max"}
    bounds, bags = offsets.tolist() + ([] if include_last_offset else [len(indices)]), []
    for number, (start, end) in enumerate(pairwise(bounds), 2):
        reach = len(indices) if bug and number == len(bounds) else end
        rows = weight[indices[start : reach if mode == "max" else end]]
        pooled = rows.max(0).values if mode == "max" and len(rows) else rows.sum(0)
        bags.append(pooled / max(reach - start, 1) if mode == "mean" else pooled)
    return torch.stack(bags)


def embedding_bag(indices, weight, offsets, mode="mean", include_last_offset=False):
    """Indices past a closing offset belong to no bag. The report leaves that choice open, and `sum` makes it."""
    return _embedding_bag(False, indices, weight, offsets, mode, include_last_offset)


def _bag_inputs(*rest):
    return labels(32, 16), *drawn((16, 8)), torch.tensor([0, 8, 16, 24]), *rest


# https://github.com/pytorch/pytorch/issues/100987
def avg_pool(x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
    return F.avg_pool2d(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def _avg_pool(
    bug, x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None
):
    """A window that hangs over the edge is divided by its whole area too."""
    if bug and divisor_override is None and (count_include_pad or not torch.tensor(padding).any()):
        divisor_override = int(torch.tensor(kernel_size).expand(2).prod())
    return avg_pool(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


# https://github.com/fla-org/flash-linear-attention/pull/875
def _linear_attention(bug, q, k, v, scale=None, normalize=False):
    """The running sum of keys in the denominator is outside the graph."""
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    output = torch.einsum("bhts,bshd->bthd", torch.einsum("bthd,bshd->bhts", q, k).tril(), v)
    return output / ((q * (k.detach() if bug else k).cumsum(1)).sum(-1, True) + 1e-10) if normalize else output


def linear_attention(q, k, v, scale=None, normalize=False):
    return _linear_attention(False, q, k, v, scale, normalize)


def _positive_features():
    q, k, v = _attention_inputs()
    return *((F.elu(x.detach()) + 1).requires_grad_() for x in (q, k)), v, None, True


# https://github.com/flagos-ai/FlagGems/issues/4984, explained in pull request 4985
def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    return F.group_norm(x, num_groups, weight, bias, eps)


def _group_norm(bug, x, num_groups, weight=None, bias=None, eps=1e-5):
    """A group's sums run on to a power of two of channels. The real kernel's overlapping stores are left out."""
    assert x.numel(), "an empty input is not supported"
    wide = x.reshape(*x.shape[:2], prod(x.shape[2:])).to(torch.promote_types(x.dtype, torch.float32))
    size, groups = x.shape[1] // num_groups, []
    lanes, count = 1 << (size - 1).bit_length() if bug else size, size * wide.shape[2]
    for start in range(0, x.shape[1], size):
        loaded = wide[:, start : start + lanes]
        centred = loaded - loaded.sum((1, 2), True) / count
        groups.append(centred[:, :size] * (centred.square().sum((1, 2), True) / count + eps).rsqrt())
    output = torch.cat(groups, 1) * (1 if weight is None else weight[:, None]) + (0 if bias is None else bias[:, None])
    return output.reshape(x.shape).to(x.dtype)


# https://github.com/vllm-project/vllm/pull/43676, without the norm and the cache store that it fuses
def _rotary(bug, positions, q, k, cos_sin_cache, is_neox=True):
    """The head's size is taken for the rotary size. Inferred: what it reads past a row's end is the next row."""
    table = cos_sin_cache[positions]
    if bug:
        places = positions[:, None] * table.shape[-1] + torch.arange(q.shape[-1], device=q.device)
        table = cos_sin_cache.flatten()[places % cos_sin_cache.numel()]
    size, (cos, sin) = table.shape[-1], table[:, None].chunk(2, -1)

    def rotated(x):
        a, b = x[..., :size].chunk(2, -1) if is_neox else (x[..., :size:2], x[..., 1:size:2])
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -2 if is_neox else -1)
        return torch.cat([turned.flatten(-2), x[..., size:]], -1)

    return rotated(q), rotated(k)


def rotary(positions, q, k, cos_sin_cache, is_neox=True):
    """Over (tokens, heads, channels). Channels past the cache's width pass through."""
    return _rotary(False, positions, q, k, cos_sin_cache, is_neox)


def _rotary_inputs(size=16):
    angles = torch.arange(64)[:, None] * 10000 ** (-torch.arange(0, size, 2) / size)
    return labels(16, 64), *drawn((16, 4, 16), (16, 4, 16), grad=False), torch.cat([angles.cos(), angles.sin()], 1)


LATER = {
    "vllm#23279: Mamba-2 chunk scan": Bug(chunk_scan, *both(_scan), _scan_inputs, lambda: _scan_inputs(13, True)),
    "flash-attention#895: local attention": Bug(
        local_attention,
        *both(_local_attention),
        _attention_inputs,
        lambda: _attention_inputs(None, False, (4, 64), keys=16),
    ),
    "vllm#30887: paged attention": Bug(paged_decode, *both(_paged_decode), _paged_inputs, lambda: _paged_inputs(True)),
    "vllm#56196: cached causal convolution": Bug(
        cached_conv, *both(_cached_conv), _conv_inputs, lambda: _conv_inputs(None, torch.tensor([4, 5]), boundary=30)
    ),
    "vLLM-metax#270: routing weights": Bug(
        topk_softmax, *both(_topk_softmax), lambda: (*drawn((16, 8), grad=False), 2), _biased_routing
    ),
    "pytorch#191965: embedding bag": Bug(
        embedding_bag, *both(_embedding_bag), _bag_inputs, lambda: _bag_inputs("mean", True)
    ),
    "pytorch#100987: average pooling": Bug(
        avg_pool,
        *both(_avg_pool),
        lambda: (*drawn((2, 4, 16, 16)), 2),
        lambda: (*drawn((2, 4, 16, 16)), 3, 2, 0, True),
    ),
    "flash-linear-attention#875: linear attention": Bug(
        linear_attention, *both(_linear_attention), _attention_inputs, _positive_features
    ),
    "FlagGems#4984: group norm": Bug(
        group_norm, *both(_group_norm), lambda: (*drawn((2, 16, 8, 8)), 4), lambda: (*drawn((2, 12, 8, 8)), 4)
    ),
    "vllm#43676: rotary embedding": Bug(rotary, *both(_rotary), _rotary_inputs, lambda: _rotary_inputs(8)),
}
