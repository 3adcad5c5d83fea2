"""`layer_norm` and `rms_norm`: torch's modules, and the many that models write by hand."""

import math
import re
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from peat_lightning.ops.base import ACTIVATION, OUTPUT, WEIGHT, Axis, Call, Formula
from peat_lightning.ops.norm import Norm
from peat_lightning.ops.norm_budget import NormLayout
from peat_lightning.ops.shapes import crop, odd_sizes, row_axes

# The name only nominates: T5LayerNorm is an RMS norm, and Gemma's multiplies by `1 + weight`.
_NORM_NAME = re.compile(r"(RMS|Layer)_?Norm", re.IGNORECASE)
_EPS_ATTRIBUTES = ("eps", "variance_epsilon", "epsilon", "_eps")
_WEIGHT_ATTRIBUTES = ("weight", "scale", "gamma")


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
        return super().compute(call.map(lambda tensor: tensor.to(common)))

    def layout(self, call: Call) -> NormLayout:
        columns = math.prod(call["normalized_shape"])
        return NormLayout((call.input.numel() // columns, 1, columns, 1), (2, 3), self.centred)

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        rows = tuple(range(call.input.dim() - len(call["normalized_shape"])))
        yield Axis({"input": rows, OUTPUT: rows})

    def cropped(self, call: Call) -> Call:
        tensors = {name: crop(tensor, odd_sizes(tensor.shape)) for name, tensor in call.tensors.items()}
        return call.replace(**tensors, normalized_shape=tuple(odd_sizes(call["normalized_shape"])))

    def axes(self, output: str, tensor: Tensor, call: Call) -> dict[str, int]:
        columns = math.prod(call["normalized_shape"])
        return {"column": columns} if output in ("dW", "dB") else row_axes(tensor, columns)

    def formulas(self, module: nn.Module) -> Iterator[Formula]:
        if not _NORM_NAME.search(type(module).__name__):
            return
        weight = next((name for name in _WEIGHT_ATTRIBUTES if module._parameters.get(name) is not None), None)
        values = [getattr(module, name, None) for name in _EPS_ATTRIBUTES]
        eps = next((value for value in values if isinstance(value, float)), 1e-5)
        for plus_one in (False, True) if weight else (False,):
            bind = partial(self._bind_module, weight, plus_one, eps)
            yield Formula(bind, {"weight": weight} if weight else {})

    def _bind_module(self, name: str | None, plus_one: bool, eps: float, module: nn.Module, x: Tensor) -> Call:
        weight = getattr(module, name) if name else None
        if weight is None:
            return self.bind(x, x.shape[-1:], eps=eps)
        if x.shape[x.dim() - weight.dim() :] != weight.shape:
            raise TypeError(f"its input {tuple(x.shape)} does not end in its weight's shape {tuple(weight.shape)}")
        if plus_one:  # in FP32 at least, as Gemma adds it
            weight = 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
        return self.bind(x, weight.shape, weight=weight, bias=getattr(module, "bias", None), eps=eps)


class LayerNorm(TrailingNorm):
    name = "layer_norm"
    function = staticmethod(F.layer_norm)
    arguments = {"input": None, "normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5}
    modules = (nn.LayerNorm,)


class RMSNorm(TrailingNorm):
    name = "rms_norm"
    function = staticmethod(F.rms_norm)
    arguments = dict.fromkeys(("input", "normalized_shape", "weight", "eps"))
    operands = (ACTIVATION, WEIGHT)
    centred = False
    modules = (nn.RMSNorm,)
