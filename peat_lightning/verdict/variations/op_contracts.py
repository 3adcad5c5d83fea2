"""What only a built-in op's contract allows, and no general rule could know."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.builtin.attention import Attention
from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.ops.builtin.norm import Norm
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BIAS, BuiltinOp, crop
from peat_lightning.support.tensors import in_fp64, uniform_noise
from peat_lightning.verdict.variations.variation import Pairing, Variation, varied

Changes = Iterator[tuple[str, str, dict[str, Any]]]


def op_contracts(call: Call) -> Iterator[Variation]:
    for kind, changes in ((BuiltinOp, _of_bias), (Conv, _of_convolution), (Norm, _of_norm), (Attention, _of_attention)):
        for key, name, arguments in changes(call) if isinstance(call.op, kind) else ():
            yield Variation(
                f"option.{key}", name, partial(varied, call, arguments), pairing=Pairing.LEAD, factor=min(arguments)
            )


def _of_bias(call: Call) -> Changes:
    """ResNet's convolutions and Llama's projections have none, so their recordings would never try one."""
    weight = call.arguments.get("weight")
    if BIAS in call.op.declared and weight is not None and call["bias"] is None:  # type: ignore[attr-defined]
        rows = weight if isinstance(call.op, Norm) else weight.flatten(1).sum(1)
        yield "bias", "a bias", {"bias": (rows.flip(0) / 2).contiguous()}


def _of_convolution(call: Call) -> Changes:
    x, weight, stride, padding = call.input, call["weight"], call["stride"], call["padding"]
    yield "dilation", "another dilation", {"dilation": tuple(dilation + 1 for dilation in call["dilation"])}
    if call["groups"] == 1 and weight.shape[0] % 2 == weight.shape[1] % 2 == 0:
        yield "two_groups", "two groups", {"weight": crop(weight, [len(weight), weight.shape[1] // 2]), "groups": 2}
    if not isinstance(padding, str):
        yield "stride", "another stride", {"stride": tuple(step + 1 for step in stride)}
        yield "padding", "another padding", {"padding": tuple(width + 1 for width in padding)}
    if len(stride) > 1:
        narrow, oblong = x[..., : max(x.shape[-1] * 2 // 3, 1)], weight[..., : max(weight.shape[-1] - 1, 1)]
        yield "oblong[input]", "unequal height and width", {"input": narrow.contiguous()}
        yield "oblong[weight]", "a kernel that is not square", {"weight": oblong.contiguous()}
        for name in ("stride", "padding", "dilation") if not isinstance(padding, str) else ("dilation",):
            yield f"unequal[{name}]", f"unequal {name}s", {name: (*call[name][:-1], call[name][0] + 1)}


def _of_norm(call: Call) -> Changes:
    """Whatever the input's scale, `eps` must show."""
    assert isinstance(call.op, Norm)
    x, layout = call.input, call.op.layout(call)
    if not layout.dims:
        yield "eps", "another eps", {"eps": float(call["running_var"].median()) / 2 + call["eps"]}
        return
    spread = float(in_fp64(x).reshape(layout.shape).std(layout.dims, correction=0).median())
    unit = in_fp64(x) * 2.0 ** -round(math.log2(spread)) if 0 < spread < math.inf else x
    yield "eps", "another eps", {"input": unit.to(x), "eps": 0.5}


def _of_attention(call: Call) -> Changes:
    query, key, value = call["query"], call["key"], call["value"]
    (queries, width), keys, unmasked = query.shape[-2:], key.shape[-2], {"attn_mask": None, "is_causal": False}
    yield "scale", "another scale", {"scale": 0.6 * min(call["scale"] or width**-0.5, width**-0.5)}
    if call["attn_mask"] is not None or call["is_causal"]:
        yield "no_mask", "no mask", unmasked
    flipped = f"is_causal={not call['is_causal']}"
    yield flipped, flipped, unmasked | {"is_causal": not call["is_causal"]}
    for kind, name, mask in _masks(query, keys):
        yield kind, name, unmasked | {"attn_mask": mask}
    if min(queries, keys) > 2:
        fewer = {n: call[n][..., : min(queries, keys) // 2, :].contiguous() for n in ("query", "key", "value")}
        yield "fewer_queries", "fewer queries than keys", unmasked | {"query": fewer.pop("query")}
        yield "fewer_keys", "fewer keys than queries", unmasked | fewer
    if value.shape[-1] > 1:
        yield "narrower_values", "narrower values", {"value": value[..., : value.shape[-1] // 2].contiguous()}
    if query.dim() == 4:
        yield from _of_heads(call, query.shape[1], key, value)


def _masks(query: Tensor, keys: int) -> Iterator[tuple[str, str, Tensor]]:
    batch, queries = query.shape[:-2], query.shape[-2]
    samples = batch[0] if batch else 1
    # More than half, so that a whole tile is hidden, and another length in each sample.
    hidden = (keys * 0.6 / torch.arange(1, samples + 1, device=query.device)).long()[:, None]
    left = (torch.arange(keys, device=query.device) >= hidden).view(samples, *[1] * len(batch), keys)
    for side, kept in (("left", left), ("right", left.flip(-1))):
        kept = kept.expand(*kept.shape[:-2], queries, keys).contiguous()
        zeros = torch.zeros(kept.shape, dtype=query.dtype, device=query.device)
        yield f"mask=boolean_{side}", f"a boolean mask with {side} padding", kept
        lowest = torch.finfo(query.dtype).min
        yield f"mask=min_{side}", f"a mask of finfo.min with {side} padding", zeros.masked_fill(~kept, lowest)
        yield f"mask=inf_{side}", f"a mask of -inf with {side} padding", zeros.masked_fill(~kept, -math.inf)
    additive = 4 * uniform_noise((*batch, queries, keys), query.device)
    yield "mask=additive", "an additive mask", additive.to(query.dtype)
    if queries > 1:
        row = torch.tensor(queries // 2, device=query.device)
        yield "mask=empty_row", "a fully masked row", kept.index_fill(-2, row, False)


def _of_heads(call: Call, heads: int, key: Tensor, value: Tensor) -> Changes:
    if call["enable_gqa"]:
        key, value = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (key, value))
        yield "enable_gqa=False", "ungrouped heads", {"key": key, "value": value, "enable_gqa": False}
    elif heads > 1 and key.shape[1] == heads:
        group = next(size for size in range(2, heads + 1) if heads % size == 0)
        key, value = (tensor[:, ::group].contiguous() for tensor in (key, value))
        yield "enable_gqa=True", "grouped heads", {"key": key, "value": value, "enable_gqa": True}


VARIES = {"option": op_contracts}
