"""`batch_norm`, with batch or frozen statistics."""

import torch.nn.functional as F
from torch import nn

from peat_lightning.ops.base import Op


class BatchNorm(Op):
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
    by_default = True
