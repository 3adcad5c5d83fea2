"""`batch_norm`, with batch or frozen statistics."""

import math
from collections.abc import Iterator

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
