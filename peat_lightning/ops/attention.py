"""`scaled_dot_product_attention`, named after the module that calls it."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peat_lightning.ops.attention_blocks import BlockedAttention
from peat_lightning.ops.base import Call, Op, Operand
from peat_lightning.ops.rounding import Budget, Rounding
from peat_lightning.ops.shapes import crop, odd

_CLASS_NAME = re.compile(r"Attention|Attn")
# Hugging Face's models look the function up in this table.
_NAMES_IN_CODE = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
_HELPER_DEPTH = 3


class Attention(Op):
    name = "scaled_dot_product_attention"
    function = staticmethod(F.scaled_dot_product_attention)
    arguments = {
        **dict.fromkeys(("query", "key", "value", "attn_mask")),
        "dropout_p": 0.0,
        "is_causal": False,
        "scale": None,
        "enable_gqa": False,
    }
    keyword_only = ("scale", "enable_gqa")
    operands = (
        Operand("query", "query", "dQ", "input_grad"),
        Operand("key", "key", "dK", "input_grad"),
        Operand("value", "value", "dV", "input_grad"),
        Operand("mask", "attn_mask", "dMask", "input_grad", may_be_constant=True),
    )

    def is_called_by(self, module: nn.Module) -> bool:
        """Its code reaches the function, or it is named for attention and holds nothing nearer to it."""
        if _reaches(type(module).forward, module, _HELPER_DEPTH):
            return True
        inner = (child for child in module.modules() if child is not module)
        return bool(_CLASS_NAME.search(type(module).__name__)) and not any(
            isinstance(child, nn.MultiheadAttention) or self.is_called_by(child) for child in inner
        )

    def obstacle(self, module: nn.Module) -> str | None:
        if isinstance(module, nn.MultiheadAttention):
            return "nn.MultiheadAttention hides its attention inside multi_head_attention_forward"
        return None

    def replayable(self, call: Call) -> Call:
        return call.replace(dropout_p=0.0)

    def is_random(self, call: Call) -> bool:
        return call["dropout_p"] > 0

    def rounded(self, argument: str, tensor: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        if argument != "attn_mask":
            return rounding(tensor)
        # A dtype's lowest value means "masked". It must neither overflow nor set FP8's scale.
        masked = tensor <= torch.finfo(tensor.dtype).min / 2
        values = rounding(tensor.masked_fill(masked, 0))
        lowest = max(torch.finfo(values.dtype).min, torch.finfo(tensor.dtype).min)
        return values.masked_fill(masked, lowest).masked_fill(tensor.isneginf(), -torch.inf)

    def reference(self, call: Call, grad_output: Tensor | None) -> dict[str, Tensor]:
        if call.input.dtype != torch.float64 or self.is_random(call):
            return super().reference(call, grad_output)
        return BlockedAttention(call, grad_output).results()

    def budgets(
        self, call: Call, grad_output: Tensor | None, results: Mapping[str, Tensor], rounding: Rounding
    ) -> dict[str, Budget]:
        return BlockedAttention(call, grad_output).budgets(results, rounding)

    def cropped(self, call: Call) -> Call:
        """Odd lengths. Heads and their width stay, since kernels are built for a few widths."""
        cropped = {name: crop(t, [*t.shape[:-2], odd(t.shape[-2])]) for name, t in call.tensors.items()}
        if (mask := call["attn_mask"]) is not None:
            cropped["attn_mask"] = crop(mask, [*mask.shape[:-2], *map(odd, mask.shape[-2:])])
        return call.replace(**cropped)

    def variations(self, call: Call) -> Iterator[tuple[str, Call]]:
        query, key, value = call["query"], call["key"], call["value"]
        default = query.shape[-1] ** -0.5
        yield "another scale", call.replace(scale=0.6 * min(call["scale"] or default, default))
        if call["attn_mask"] is not None or call["is_causal"]:
            yield "no mask", call.replace(attn_mask=None, is_causal=False)
        if not call["is_causal"] and query.shape[-2] == key.shape[-2]:
            yield "a causal mask", call.replace(attn_mask=None, is_causal=True)
        if query.dim() != 4:
            return
        heads = query.shape[1]
        if call["enable_gqa"]:
            key, value = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (key, value))
            yield "ungrouped heads", call.replace(key=key, value=value, enable_gqa=False)
        elif heads > 1 and key.shape[1] == heads:
            group = next(size for size in range(2, heads + 1) if heads % size == 0)
            key, value = (tensor[:, ::group].contiguous() for tensor in (key, value))
            yield "grouped heads", call.replace(key=key, value=value, enable_gqa=True)

    def axes(self, output: str, tensor: Tensor, call: Call) -> dict[str, int]:
        last = {"dK": ("key", "feature"), "dV": ("key", "feature"), "dMask": ("query row", "key")}.get(output)
        names = ("sample", "head", *(last or ("query row", "feature")))
        return (
            dict(zip(names[-tensor.dim() :], tensor.shape, strict=True))
            if 0 < tensor.dim() <= 4
            else super().axes(output, tensor, call)
        )


def _reaches(function: Any, module: nn.Module, depth: int) -> bool:
    """Follows the names in a function's code to its globals, its closure and the module's own attributes."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if function is F.scaled_dot_product_attention:
        return True
    if not inspect.isfunction(function) or not depth or (function.__module__ or "").startswith("torch."):
        return False
    names = function.__code__.co_names
    if _NAMES_IN_CODE & set(names):
        return True
    named = [scope.get(name) for name in names for scope in (function.__globals__, vars(module))]
    methods = [inspect.getattr_static(type(module), name, None) for name in names if name != "forward"]
    enclosed = inspect.getclosurevars(function).nonlocals.values()
    helpers = (value for value in (*named, *methods, *enclosed) if inspect.isroutine(value))
    return any(_reaches(helper, module, depth - 1) for helper in helpers)
