"""`layer_norm` and `rms_norm`."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import modules

from peat_lightning.ops.builtin.norm import Norm, NormLayout
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import ACTIVATION, OUTPUT, WEIGHT, Axis, row_axes


class TrailingNorm(Norm):
    """A norm over the last dimensions."""

    centred = True

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        eps = arguments["eps"]
        if eps is None:  # torch's default follows the dtype, and would change under an FP64 replay
            eps = torch.finfo(torch.promote_types(arguments["input"].dtype, torch.float32)).eps
        return arguments | {"normalized_shape": tuple(arguments["normalized_shape"]), "eps": eps}

    def compute(self, call: Call) -> Tensor:
        # Hand-written norms promote mixed dtypes; torch's functions refuse most mixtures.
        common = reduce(torch.promote_types, (tensor.dtype for tensor in call.tensors.values()))
        return super().compute(call.replace({name: tensor.to(common) for name, tensor in call.tensors.items()}))

    def layout(self, call: Call) -> NormLayout:
        columns = math.prod(call["normalized_shape"])
        return NormLayout((call.input.numel() // columns, 1, columns, 1), (2, 3), self.centred)

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        rows = tuple(range(call.input.dim() - len(call["normalized_shape"])))
        yield Axis({"input": rows, OUTPUT: rows})

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        columns = math.prod(call["normalized_shape"])
        return {"column": columns} if result in ("dW", "dB") else row_axes(tensor, columns)


class LayerNorm(TrailingNorm):
    name = "layer_norm"
    function = staticmethod(F.layer_norm)
    layer = modules.LayerNorm
    arguments = {"input": None, "normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5}


class RMSNorm(TrailingNorm):
    name = "rms_norm"
    function = staticmethod(F.rms_norm)
    layer = modules.RMSNorm
    arguments = dict.fromkeys(("input", "normalized_shape", "weight", "eps"))
    declared = (ACTIVATION, WEIGHT)
    centred = False


BUILT_IN = [LayerNorm(), RMSNorm()]
