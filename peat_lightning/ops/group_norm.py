"""`group_norm`."""

import torch.nn.functional as F
from torch import nn

from peat_lightning.ops.base import Op


class GroupNorm(Op):
    name = "group_norm"
    function = staticmethod(F.group_norm)
    arguments = {"input": None, "num_groups": 1, "weight": None, "bias": None, "eps": 1e-5}
    modules = (nn.GroupNorm,)
    by_default = True
