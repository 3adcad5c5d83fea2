"""`batch_norm`, with batch or frozen statistics."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from peat_lightning.ops.builtin.norm import Norm, NormLayout
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import OUTPUT, Axis
from peat_lightning.support.torch_names import BATCH_NORM


class BatchNorm(Norm):
    name = "batch_norm"
    function = staticmethod(F.batch_norm)
    layer = BATCH_NORM
    arguments: dict[str, Any] = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))
    arguments |= {"training": False, "momentum": 0.1, "eps": 1e-5}
    state = ("running_mean", "running_var")

    def layout(self, call: Call) -> NormLayout:
        samples, channels, *positions = call.input.shape
        return NormLayout((samples, channels, 1, math.prod(positions)), (0, 2, 3) if call["training"] else ())

    def shortcut(self, call: Call, wanted: Collection[str]) -> Results | None:
        x, weight, eps = call.input, call["weight"], call["eps"]
        if not (call["training"] and x.is_cpu and x.numel()):  # a GPU has kernels of other makers to pick from
            return None
        output, *statistics = torch.native_batch_norm(x, weight, call["bias"], None, None, True, 0.0, eps)
        results = {OUTPUT: output}
        if any(mask := ["dA" in wanted, "dW" in wanted, False]):
            backward = torch.ops.aten.native_batch_norm_backward
            gradients = backward(call.grad_output, x, weight, None, None, *statistics, True, eps, mask)
            results |= {"dA": gradients[0], "dW": gradients[1]}
        return results

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        yield Axis({**dict.fromkeys(("weight", "bias", *self.state), (0,)), "input": (1,), OUTPUT: (1,)})


BUILT_IN = [BatchNorm()]
