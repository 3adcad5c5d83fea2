"""`scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from peat_lightning.ops.call import Call, Operand
from peat_lightning.ops.op import BuiltinOp


class Attention(BuiltinOp):
    name = "scaled_dot_product_attention"
    function = staticmethod(F.scaled_dot_product_attention)
    arguments: dict[str, Any] = dict.fromkeys(("query", "key", "value", "attn_mask"))
    arguments |= {"dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    keyword_only = ("scale", "enable_gqa")
    declared = (
        Operand("query", "query", "dQ", "input_grad"),
        Operand("key", "key", "dK", "input_grad"),
        Operand("value", "value", "dV", "input_grad"),
        Operand("mask", "attn_mask", "dMask", "input_grad", may_be_constant=True),
    )

    def replayable(self, call: Call) -> Call:
        return call.replace(dropout_p=0.0)

    def may_be_random(self, call: Call) -> bool:
        return call["dropout_p"] > 0

    def rounded(self, argument: str, tensor: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        if argument != "attn_mask":
            return rounding(tensor)
        # A dtype's lowest value means "masked". It must neither overflow nor set FP8's scale.
        masked = tensor <= torch.finfo(tensor.dtype).min / 2
        values = rounding(tensor.masked_fill(masked, 0))
        lowest = max(torch.finfo(values.dtype).min, torch.finfo(tensor.dtype).min)
        return values.masked_fill(masked, lowest).masked_fill(tensor.isneginf(), -torch.inf)

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        last = {"dK": ("key", "feature"), "dV": ("key", "feature"), "dMask": ("query row", "key")}.get(result)
        names = ("sample", "head", *(last or ("query row", "feature")))
        if not 0 < tensor.dim() <= 4:
            return super().axes(result, tensor, call)
        return dict(zip(names[-tensor.dim() :], tensor.shape, strict=True))


BUILT_IN = [Attention()]
