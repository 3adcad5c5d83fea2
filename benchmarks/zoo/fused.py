"""Attention, SwiGLU and cross-entropy kernels, right and wrong."""

import math

import torch
import torch.nn.functional as F
from peat_lightning.recipes import custom_ops
from peat_lightning.recipes.kernels.flash_attention import SkipsRescale, TiledAttention

from zoo.parts import Specimen, in_fp32

ATTENTION = "scaled_dot_product_attention"


@in_fp32
def math_form(query, key, value, mask, dropout_p, is_causal, *, scale, enable_gqa):
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    hidden = scores.isneginf().all(-1, keepdim=True)  # a row with no key to attend to is zero
    return scores.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0) @ value


class PeeksAtBlockEdge(TiledAttention):
    def is_future(self, rows, columns):
        return columns > rows + (rows % self.block == self.block - 1)


class DropsLastBlock(TiledAttention):
    """The number of blocks is rounded down."""

    def blocks(self, keys):
        return super().blocks(max(keys // self.block * self.block, min(keys, self.block)))


class WrongKeyHead(TiledAttention):
    def key_heads(self, query_heads, key_heads):
        return torch.arange(query_heads) % key_heads


class NarrowDenominator(TiledAttention):
    def add_to_denominator(self, denominator, weights):
        for weight in weights.split(1, -1):
            denominator = (denominator + weight).bfloat16().float()
        return denominator


class MissesTermInKeyGradient(TiledAttention):
    def score_gradients(self, probabilities, d_probabilities, offset):
        return probabilities * (d_probabilities - offset), probabilities * d_probabilities


class IgnoresScale(TiledAttention):
    def scale(self, scale, width):
        return width**-0.5


def cross_entropy_in_dtype(logits, target, ignore_index):
    """Not torch's own half-precision log_softmax, which on a CPU loses the logarithms of probabilities near 1."""
    return F.nll_loss(logits.float().log_softmax(1).to(logits.dtype).float(), target, ignore_index=ignore_index)


FUSED = [
    Specimen("attention, the math form", ATTENTION, math_form),
    *(Specimen(f"attention, tiles of {block}", ATTENTION, TiledAttention(block)) for block in (16, 64, 128)),
    Specimen("SwiGLU, fused in FP32", "swiglu", custom_ops.fused_swiglu),
    Specimen("SwiGLU, step by step in the dtype", "swiglu", lambda gate, up: F.silu(gate) * up),
    Specimen("cross-entropy, fused in FP32", "cross_entropy", custom_ops.fused_cross_entropy),
    Specimen("cross-entropy, log-probabilities in the dtype", "cross_entropy", cross_entropy_in_dtype),
    Specimen("causal mask off by one at a block edge", ATTENTION, PeeksAtBlockEdge(32), "fail", "fwd"),
    Specimen("running maximum not rescaled", ATTENTION, SkipsRescale(32), "fail", "fwd"),
    Specimen("last key block dropped", ATTENTION, DropsLastBlock(32), "fail", "fwd", shown_by="option"),
    Specimen("wrong key head for a query group", ATTENTION, WrongKeyHead(), "fail", "fwd"),
    Specimen("softmax denominator summed in bf16", ATTENTION, NarrowDenominator(), "imprecise", "fwd", may_fail=True),
    Specimen("a term missing from dK", ATTENTION, MissesTermInKeyGradient(), "fail", "input_grad"),
    Specimen("scale ignored", ATTENTION, IgnoresScale(), "fail", "fwd", shown_by="option"),
    Specimen("a term missing from SwiGLU's gradient", "swiglu", custom_ops.swiglu_missing_a_term, "fail", "input_grad"),
    Specimen(
        "ignore_index left out of the mean", "cross_entropy", custom_ops.cross_entropy_over_all_rows, "fail", "fwd"
    ),
]
