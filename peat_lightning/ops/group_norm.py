"""`group_norm`."""

import math

import torch.nn.functional as F

from peat_lightning.ops.call import Call
from peat_lightning.ops.norm import Norm, NormLayout


class GroupNorm(Norm):
    name = "group_norm"
    function = staticmethod(F.group_norm)
    arguments = {"input": None, "num_groups": 1, "weight": None, "bias": None, "eps": 1e-5}

    def layout(self, call: Call) -> NormLayout:
        (samples, channels, *positions), groups = call.input.shape, call["num_groups"]
        return NormLayout((samples, groups, channels // groups, math.prod(positions)), (2, 3))
