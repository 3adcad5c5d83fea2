"""Tiled attention with an online softmax, as FlashAttention computes it, in plain PyTorch.

    peat check RECORDING peat_lightning.recipes.kernels.flash_attention:attention --op scaled_dot_product_attention

Scores and sums are FP32. Probabilities and their gradients are held in the dtype, as they are for a tensor core.
Each step is a method, so that a subclass can get one wrong.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class TiledAttention:
    def __init__(self, block: int = 64) -> None:
        self.block = block

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        *,
        scale: float | None,
        enable_gqa: bool,
    ) -> Tensor:
        if dropout_p:
            raise NotImplementedError("dropout is not supported")
        if enable_gqa:
            heads = self.key_heads(query.shape[1], key.shape[1]).to(key.device)
            key, value = (tensor.float()[:, heads].to(tensor.dtype) for tensor in (key, value))
        return _Tiled.apply(self, query, key, value, attn_mask, is_causal, self.scale(scale, query.shape[-1]))

    def scale(self, scale: float | None, width: int) -> float:
        return width**-0.5 if scale is None else scale

    def key_heads(self, query_heads: int, key_heads: int) -> Tensor:
        return torch.arange(query_heads) // (query_heads // key_heads)

    def blocks(self, keys: int) -> Iterator[slice]:
        return (slice(start, min(start + self.block, keys)) for start in range(0, keys, self.block))

    def is_future(self, rows: Tensor, columns: Tensor) -> Tensor:
        return columns > rows

    def rescale(self, output: Tensor, factor: Tensor) -> Tensor:
        return output * factor

    def add_to_denominator(self, denominator: Tensor, weights: Tensor) -> Tensor:
        return denominator + weights.sum(-1, keepdim=True)

    def score_gradients(self, probabilities: Tensor, d_probabilities: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """dS, for dQ and for dK."""
        d_scores = probabilities * (d_probabilities - offset)
        return d_scores, d_scores

    def scores(
        self, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float, block: slice
    ) -> Tensor:
        scores = query.float() @ key[..., block, :].float().mT * scale
        if mask is not None:
            part = mask.expand(*mask.shape[:-1], key.shape[-2])[..., block]
            scores = scores + part.float() if part.is_floating_point() else scores.masked_fill(~part, -math.inf)
        if is_causal:
            rows = torch.arange(query.shape[-2], device=query.device)[:, None]
            columns = torch.arange(block.start, block.stop, device=query.device)
            scores = scores.masked_fill(self.is_future(rows, columns).to(scores.device), -math.inf)
        return scores


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernel: TiledAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scale: float,
    ) -> Tensor:
        peak = query.new_full((*query.shape[:-1], 1), torch.finfo(torch.float32).min, dtype=torch.float32)
        denominator = torch.zeros_like(peak)
        output = peak.new_zeros(*query.shape[:-1], value.shape[-1])
        for block in kernel.blocks(key.shape[-2]):
            scores = kernel.scores(query, key, mask, is_causal, scale, block)
            earlier, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            factor, weights = (earlier - peak).exp(), (scores - peak).exp()
            denominator = kernel.add_to_denominator(denominator * factor, weights)
            output = kernel.rescale(output, factor) + weights.to(value.dtype).float() @ value[..., block, :].float()
        denominator = denominator.clamp(min=1)  # a row with no key to attend to is zero
        output = (output / denominator).to(query.dtype)
        ctx.save_for_backward(query, key, value, mask, output, peak, denominator)
        ctx.settings = kernel, is_causal, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (query, key, value, mask, output, peak, denominator), (kernel, is_causal, scale) = (
            ctx.saved_tensors,
            ctx.settings,
        )
        grad = grad.float()
        offset = (grad * output.float()).sum(-1, keepdim=True)
        d_query, d_key, d_value = (grad.new_zeros(tensor.shape) for tensor in (query, key, value))
        d_mask = grad.new_zeros(*query.shape[:-1], key.shape[-2]) if ctx.needs_input_grad[4] else None
        for block in kernel.blocks(key.shape[-2]):
            probabilities = (kernel.scores(query, key, mask, is_causal, scale, block) - peak).exp() / denominator
            d_value[..., block, :] = probabilities.to(value.dtype).float().mT @ grad
            for_query, for_key = kernel.score_gradients(probabilities, grad @ value[..., block, :].float().mT, offset)
            d_query += for_query.to(key.dtype).float() @ key[..., block, :].float() * scale
            d_key[..., block, :] = for_key.to(query.dtype).float().mT @ query.float() * scale
            if d_mask is not None:
                d_mask[..., block] = for_query
        return None, d_query, d_key, d_value, None if d_mask is None else d_mask.sum_to_size(mask.shape), None, None


class SkipsRescale(TiledAttention):
    """The running output is not rescaled when a later block raises the maximum."""

    def rescale(self, output: Tensor, factor: Tensor) -> Tensor:
        return output


attention = TiledAttention()
attention_without_rescale = SkipsRescale()
