"""`conv1d`, `conv2d` and `conv3d`.

A module with a padding mode other than zeros pads first, so the op sees the padded input and no padding.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import modules

from peat_lightning.ops.builtin.conv_products import by_products
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import OUTPUT, Axis, BuiltinOp, image_axes


class Conv(BuiltinOp):
    arguments = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.dimensions = dimensions
        self.name = f"conv{dimensions}d"
        self.function, self.layer = getattr(F, self.name), getattr(modules, self.name.capitalize())

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {name: self._per_dimension(arguments[name]) for name in ("stride", "padding", "dilation")}

    def shortcut(self, call: Call, wanted: Collection[str]) -> Results | None:
        if isinstance(call["padding"], str) or call.input.dim() != self.dimensions + 2:
            return None
        if results := by_products(call, wanted):
            return results
        results = {OUTPUT: self.compute(call)} if OUTPUT in wanted else {}
        if any(mask := ["dA" in wanted, "dW" in wanted, False]):
            settings = (call["stride"], call["padding"], call["dilation"], False, [0], call["groups"], mask)
            backward = torch.ops.aten.convolution_backward
            gradients = backward(call.grad_output, call.input, call["weight"], None, *settings)
            results |= {"dA": gradients[0], "dW": gradients[1]}
        return results

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        if result in ("dW", "dB"):
            return image_axes(tensor, ("output channel", "input channel"))
        return image_axes(tensor, ("sample", "channel")[self.dimensions + 2 - tensor.dim() :])

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        channel, groups = call.input.dim() - 1 - self.dimensions, call["groups"]
        if groups == 1:
            yield Axis({"weight": (0,), "bias": (0,), OUTPUT: (channel,)})
            yield Axis({"input": (channel,), "weight": (1,)})
        elif call["weight"].shape[:2] == (groups, 1):  # depthwise
            yield Axis({"input": (channel,), "weight": (0,), "bias": (0,), OUTPUT: (channel,)}, counted_by=("groups",))
        if channel:
            yield Axis({"input": (0,), OUTPUT: (0,)})

    def _per_dimension(self, value: Any) -> Any:
        if isinstance(value, str):
            return value
        sizes = tuple(int(size) for size in value) if isinstance(value, list | tuple) else (int(value),)
        return sizes * self.dimensions if len(sizes) == 1 else sizes


BUILT_IN = [Conv(1), Conv(2), Conv(3)]
