"""`linear`."""

from collections.abc import Collection

import torch.nn.functional as F
from torch import Tensor

from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import OUTPUT, BuiltinOp
from peat_lightning.ops.shapes import row_axes


class Linear(BuiltinOp):
    name = "linear"
    function = staticmethod(F.linear)
    arguments = dict.fromkeys(("input", "weight", "bias"))

    def shortcut(self, call: Call, wanted: Collection[str]) -> Results | None:
        grad_output = call.grad_output
        results = {OUTPUT: self.compute(call)} if OUTPUT in wanted else {}
        if grad_output is not None and "dA" in wanted:
            results["dA"] = grad_output @ call["weight"]
        if grad_output is not None and "dW" in wanted:
            filters, features = call["weight"].shape
            results["dW"] = grad_output.reshape(-1, filters).T @ call.input.reshape(-1, features)
        return results

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        if result in ("dW", "dB"):
            return dict(zip(("output feature", "input feature"), tensor.shape, strict=False))
        return row_axes(tensor, tensor.shape[-1])
