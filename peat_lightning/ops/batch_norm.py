"""`batch_norm`, with batch or frozen statistics."""

import math
from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peat_lightning.ops.base import OUTPUT, Axis, Call
from peat_lightning.ops.norm import Norm
from peat_lightning.ops.norm_budget import NormBudget, NormLayout
from peat_lightning.ops.rounding import Rounding
from peat_lightning.ops.shapes import crop, odd_sizes


class BatchNorm(Norm):
    name = "batch_norm"
    function = staticmethod(F.batch_norm)
    arguments = {
        **dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias")),
        "training": False,
        "momentum": 0.1,
        "eps": 1e-5,
    }
    state = ("running_mean", "running_var")
    modules = (nn.modules.batchnorm._BatchNorm,)

    def layout(self, call: Call) -> NormLayout:
        samples, channels, *positions = call.input.shape
        return NormLayout((samples, channels, 1, math.prod(positions)), (0, 2, 3) if call["training"] else ())

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        dims = {**dict.fromkeys(("weight", "bias", *self.state), (0,)), "input": (1,), OUTPUT: (1,)}
        yield Axis(dims)

    def shortcut(self, call: Call, outputs: Collection[str], grad_output: Tensor | None) -> dict[str, Tensor] | None:
        x, weight, eps = call.input, call["weight"], call["eps"]
        if not (call["training"] and x.is_cpu and x.numel()):  # a GPU has kernels of other makers to pick from
            return None
        output, *statistics = torch.native_batch_norm(x, weight, call["bias"], None, None, True, 0.0, eps)
        results = {OUTPUT: output}
        if any(wanted := ["dA" in outputs, "dW" in outputs, False]):
            backward = torch.ops.aten.native_batch_norm_backward
            gradients = backward(grad_output, x, weight, None, None, *statistics, True, eps, wanted)
            results |= {"dA": gradients[0], "dW": gradients[1]}
        return results

    def state_limits(self, call: Call, rounding: Rounding) -> dict[str, Tensor]:
        return NormBudget(call, self.layout(call), rounding).running_statistics() if call["training"] else {}

    def variations(self, call: Call) -> Iterator[tuple[str, Call]]:
        yield from super().variations(call)
        if call["training"] and call["running_mean"] is not None:
            yield "another momentum", call.replace(momentum=0.25 + call["momentum"] / 2)

    def cropped(self, call: Call) -> Call:
        sizes = odd_sizes(call.input.shape)
        return call.replace(
            **{name: crop(t, sizes if name == "input" else sizes[1:2]) for name, t in call.tensors.items()}
        )
