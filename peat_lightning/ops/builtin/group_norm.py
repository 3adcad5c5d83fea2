"""`group_norm`."""

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch.nn import modules

from peat_lightning.ops.builtin.norm import Norm, NormLayout
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT, Axis


class GroupNorm(Norm):
    name = "group_norm"
    function = staticmethod(F.group_norm)
    layer = modules.GroupNorm
    arguments = {"input": None, "num_groups": 1, "weight": None, "bias": None, "eps": 1e-5}

    def layout(self, call: Call) -> NormLayout:
        (samples, channels, *positions), groups = call.input.shape, call["num_groups"]
        return NormLayout((samples, groups, channels // groups, math.prod(positions)), (2, 3))

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        yield Axis({"input": (0,), OUTPUT: (0,)})


BUILT_IN = [GroupNorm()]
