"""Attention and its gradients, a block of queries at a time. Memory follows the block."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.tiles import tile_size
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT

_LEAST_ROWS = 16
_ARGUMENTS = {"dQ": "query", "dK": "key", "dV": "value", "dMask": "attn_mask"}


class Block(NamedTuple):
    rows: slice
    query: Tensor
    #: Under a causal mask, only the first keys and values.
    key: Tensor
    value: Tensor
    #: The scores less their row's largest, and that largest score.
    shifted: Tensor
    peak: Tensor
    probabilities: Tensor


class BlockedAttention:
    def __init__(self, call: Call) -> None:
        self.call, self.grad_output = call, call.grad_output
        query = call["query"]
        self.scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
        key, value = (self._for_each_head(call[name]) for name in ("key", "value"))
        batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        self.query, self.key, self.value = (t.expand(*batch, *t.shape[-2:]) for t in (query, key, value))
        self.mask_has_gradient = bool(call.grad_outputs) and any(o.gradient == "dMask" for o in call.differentiable)

    def results(self) -> dict[str, Tensor]:
        return {name: answer for name, (answer,) in self.sums(lambda left, right: [left @ right]).items()}

    def sums(self, multiply: Callable[[Tensor, Tensor], list[Tensor]]) -> dict[str, list[Tensor]]:
        """Each result is a matrix product. `multiply` gives that first, and then any other sums over its terms."""
        totals = Totals(self)
        for block in self._blocks():
            totals.add(OUTPUT, forward := multiply(block.probabilities, block.value))
            if self.grad_output is not None:
                gradient = self.grad_output[..., block.rows, :]
                scores = (gradient @ block.value.mT).sub_((gradient * forward[0]).sum(-1, keepdim=True))
                scores *= block.probabilities
                totals.add("dQ", multiply(scores, block.key * self.scale))
                totals.add("dK", multiply(scores.mT, block.query * self.scale))
                totals.add("dV", multiply(block.probabilities.mT, gradient))
                if self.mask_has_gradient:
                    totals.add("dMask", [self._over_mask(scores)])
        return {name: [self._gather(name, part) for part in parts] for name, parts in totals.whole().items()}

    def _blocks(self) -> Iterator[Block]:
        (queries, keys), mask = (self.query.shape[-2], self.key.shape[-2]), self.call["attn_mask"]
        size = max(tile_size(self.query.device) // 2 // self.key[..., 0].numel(), _LEAST_ROWS)
        for start in range(0, queries, size):
            rows, seen = slice(start, start + size), slice(start + size if self.call["is_causal"] else None)
            seen = slice(None) if self.mask_has_gradient else seen
            query, key = self.query[..., rows, :], self.key[..., seen, :]
            scores = (query @ key.mT).mul_(self.scale)
            if mask is not None:
                part = mask.expand(*mask.shape[:-2], queries, keys)[..., rows, seen]
                scores = scores + part if part.is_floating_point() else scores.masked_fill(~part, -math.inf)
            if self.call["is_causal"]:
                late = scores[..., start:]
                late.masked_fill_(torch.ones(late.shape[-2:], dtype=torch.bool, device=late.device).triu_(1), -math.inf)
            peak = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
            weights = scores.sub_(peak).exp()
            weights /= weights.sum(-1, keepdim=True).clamp(min=1)  # a row with no key to attend to is zero, as in torch
            yield Block(rows, query, key, self.value[..., seen, :], scores, peak, weights)

    def _for_each_head(self, tensor: Tensor) -> Tensor:
        if not self.call["enable_gqa"]:
            return tensor
        return tensor.repeat_interleave(self.call["query"].shape[-3] // tensor.shape[-3], -3)

    def _over_mask(self, block: Tensor) -> Tensor:
        """Summed over the batch dimensions that the mask is broadcast along."""
        return block.sum_to_size(*self.call["attn_mask"].shape[:-2], *block.shape[-2:])

    def _gather(self, name: str, tensor: Tensor) -> Tensor:
        """Summed over all that shares one element of the argument."""
        if name == OUTPUT:
            return tensor
        argument = self.call[_ARGUMENTS[name]]
        if name in ("dK", "dV") and self.call["enable_gqa"]:
            tensor = tensor.unflatten(-3, (argument.shape[-3], -1)).sum(-3)
        return tensor.sum_to_size(argument.shape)


class Totals:
    """Each result's tensors over all blocks. A block has rows of its own, and adds to those of the keys."""

    def __init__(self, attention: BlockedAttention) -> None:
        self._keys = attention.key.shape[-2]
        self._by_row: dict[str, list[Sequence[Tensor]]] = defaultdict(list)
        self._by_key: dict[str, list[Tensor]] = {}

    def add(self, name: str, parts: Sequence[Tensor]) -> None:
        if name not in ("dK", "dV"):
            self._by_row[name].append(parts)
            return
        if name not in self._by_key:
            self._by_key[name] = [part.new_zeros(*part.shape[:-2], self._keys, part.shape[-1]) for part in parts]
        for total, part in zip(self._by_key[name], parts, strict=True):
            total[..., : part.shape[-2], :] += part

    def whole(self) -> dict[str, list[Tensor]]:
        by_row = {name: [torch.cat(t, -2) for t in zip(*blocks, strict=True)] for name, blocks in self._by_row.items()}
        return by_row | self._by_key
