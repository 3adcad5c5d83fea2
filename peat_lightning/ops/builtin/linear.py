"""`linear`."""

from collections.abc import Collection, Iterator

from torch import Tensor
from torch.nn import modules

from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import OUTPUT, Axis, BuiltinOp, row_axes
from peat_lightning.support.torch_names import LINEAR


class Linear(BuiltinOp):
    name = "linear"
    function = staticmethod(LINEAR)
    layer = modules.Linear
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

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        last = call.input.dim() - 1
        yield Axis({"input": tuple(range(last)), OUTPUT: tuple(range(last))})
        yield Axis({"weight": (0,), "bias": (0,), OUTPUT: (last,)})
        yield Axis({"input": (last,), "weight": (1,)})


BUILT_IN = [Linear()]
