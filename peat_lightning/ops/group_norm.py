"""`group_norm`."""

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import nn

from peat_lightning.ops.base import OUTPUT, Axis, Call
from peat_lightning.ops.norm import Norm
from peat_lightning.ops.norm_budget import NormLayout
from peat_lightning.ops.shapes import crop, odd, odd_sizes


class GroupNorm(Norm):
    name = "group_norm"
    function = staticmethod(F.group_norm)
    arguments = {"input": None, "num_groups": 1, "weight": None, "bias": None, "eps": 1e-5}
    modules = (nn.GroupNorm,)

    def layout(self, call: Call) -> NormLayout:
        (samples, channels, *positions), groups = call.input.shape, call["num_groups"]
        return NormLayout((samples, groups, channels // groups, math.prod(positions)), (2, 3))

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        yield Axis({"input": (0,), OUTPUT: (0,)})

    def cropped(self, call: Call) -> Call:
        sizes, groups = odd_sizes(call.input.shape), odd(call["num_groups"])
        sizes[1] = groups * odd(call.input.shape[1] // call["num_groups"])
        tensors = {name: crop(t, sizes if name == "input" else sizes[1:2]) for name, t in call.tensors.items()}
        return call.replace(**tensors, num_groups=groups)
