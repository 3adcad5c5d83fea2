"""`conv1d`, `conv2d` and `conv3d`.

A module with a padding mode other than zeros pads first, so the op sees the padded input and no padding.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peat_lightning.ops.base import OUTPUT, Axis, Call, Op
from peat_lightning.ops.conv_products import by_products
from peat_lightning.ops.product_budget import product_budgets
from peat_lightning.ops.rounding import Budget, Rounding
from peat_lightning.ops.shapes import crop, image_axes, odd, odd_sizes


class Conv(Op):
    arguments = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    by_default = True

    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self.name = f"conv{dimensions}d"
        self.function = getattr(F, self.name)
        self.modules = (getattr(nn, f"Conv{dimensions}d"),)

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {name: self._per_dimension(arguments[name]) for name in ("stride", "padding", "dilation")}

    def shortcut(self, call: Call, outputs: Collection[str], grad_output: Tensor | None) -> dict[str, Tensor] | None:
        if isinstance(call["padding"], str) or call.input.dim() != self.dimensions + 2:
            return None
        if results := by_products(call, outputs, grad_output):
            return results
        results = {OUTPUT: self.compute(call)} if OUTPUT in outputs else {}
        if any(wanted := ["dA" in outputs, "dW" in outputs, False]):
            settings = (call["stride"], call["padding"], call["dilation"], False, [0], call["groups"], wanted)
            gradients = torch.ops.aten.convolution_backward(grad_output, call.input, call["weight"], None, *settings)
            results |= {"dA": gradients[0], "dW": gradients[1]}
        return results

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        channel, groups = call.input.dim() - 1 - self.dimensions, call["groups"]
        if groups == 1:
            yield Axis({"weight": (0,), "bias": (0,), OUTPUT: (channel,)})
            yield Axis({"input": (channel,), "weight": (1,)})
        elif call["weight"].shape[:2] == (groups, 1):  # depthwise
            dims = {"input": (channel,), "weight": (0,), "bias": (0,), OUTPUT: (channel,)}
            yield Axis(dims, counted_by=("groups",))
        if channel:
            yield Axis({"input": (0,), OUTPUT: (0,)})

    def budgets(
        self, call: Call, grad_output: Tensor | None, results: Mapping[str, Tensor], rounding: Rounding
    ) -> dict[str, Budget]:
        return product_budgets(call, grad_output, results, rounding, channel_dim=-1 - self.dimensions)

    def cropped(self, call: Call) -> Call:
        sizes, channel_dim = odd_sizes(call.input.shape), -1 - self.dimensions
        (outputs, per_group), groups = call["weight"].shape[:2], call["groups"]
        if groups == 1:
            outputs, per_group = odd(outputs), odd(per_group)
        else:
            outputs, groups = outputs // groups * odd(groups), odd(groups)
        sizes[channel_dim] = per_group * groups
        weight, bias = crop(call["weight"], [outputs, per_group]), crop(call["bias"], [outputs])
        return call.replace(input=crop(call.input, sizes), weight=weight, bias=bias, groups=groups)

    def variations(self, call: Call) -> Iterator[tuple[str, Call]]:
        weight = call["weight"]
        if not isinstance(call["padding"], str):
            yield "another stride", call.replace(stride=tuple(stride + 1 for stride in call["stride"]))
        yield "another dilation", call.replace(dilation=tuple(dilation + 1 for dilation in call["dilation"]))
        if call["groups"] == 1 and weight.shape[0] % 2 == weight.shape[1] % 2 == 0:
            yield "two groups", call.replace(weight=crop(weight, [len(weight), weight.shape[1] // 2]), groups=2)

    def axes(self, output: str, tensor: Tensor, call: Call) -> dict[str, int]:
        if output in ("dW", "dB"):
            return image_axes(tensor, ("output channel", "input channel"))
        return image_axes(tensor, ("sample", "channel")[self.dimensions + 2 - tensor.dim() :])

    def _per_dimension(self, value: Any) -> Any:
        if isinstance(value, str):
            return value
        sizes = tuple(int(size) for size in value) if isinstance(value, list | tuple) else (int(value),)
        return sizes * self.dimensions if len(sizes) == 1 else sizes
