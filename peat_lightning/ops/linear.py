"""`linear`: `nn.Linear`, GPT-2's `Conv1D`, and subclasses that write the product out."""

from collections.abc import Collection, Iterator, Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from peat_lightning.ops.base import OUTPUT, Axis, Call, Formula, Op
from peat_lightning.ops.product_budget import product_budgets
from peat_lightning.ops.rounding import Budget, Rounding
from peat_lightning.ops.shapes import crop, odd_sizes, row_axes


class Linear(Op):
    name = "linear"
    function = staticmethod(F.linear)
    arguments = dict.fromkeys(("input", "weight", "bias"))
    modules = (nn.Linear,)
    by_default = True

    def formulas(self, module: nn.Module) -> Iterator[Formula]:
        if isinstance(module, nn.Linear):
            yield Formula(lambda layer, x: self.bind(x, layer.weight, layer.bias))
        elif any(base.__name__ == "Conv1D" for base in type(module).__mro__):
            yield Formula(lambda layer, x: self.bind(x, layer.weight.t(), layer.bias), transposed=True)

    def shortcut(self, call: Call, outputs: Collection[str], grad_output: Tensor | None) -> dict[str, Tensor] | None:
        results = {OUTPUT: self.compute(call)} if OUTPUT in outputs else {}
        if grad_output is not None and "dA" in outputs:
            results["dA"] = grad_output @ call["weight"]
        if grad_output is not None and "dW" in outputs:
            filters, features = call["weight"].shape
            results["dW"] = grad_output.reshape(-1, filters).T @ call.input.reshape(-1, features)
        return results

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        last = call.input.dim() - 1
        yield Axis({"input": tuple(range(last)), OUTPUT: tuple(range(last))})
        yield Axis({"weight": (0,), "bias": (0,), OUTPUT: (last,)})
        yield Axis({"input": (last,), "weight": (1,)})

    def budgets(
        self, call: Call, grad_output: Tensor | None, results: Mapping[str, Tensor], rounding: Rounding
    ) -> dict[str, Budget]:
        return product_budgets(call, grad_output, results, rounding, channel_dim=-1)

    def cropped(self, call: Call) -> Call:
        weight_sizes = odd_sizes(call["weight"].shape)
        return call.replace(
            input=crop(call.input, odd_sizes(call.input.shape)),
            weight=crop(call["weight"], weight_sizes),
            bias=crop(call["bias"], weight_sizes[:1]),
        )

    def axes(self, output: str, tensor: Tensor, call: Call) -> dict[str, int]:
        if output in ("dW", "dB"):
            return dict(zip(("output feature", "input feature"), tensor.shape, strict=False))
        return row_axes(tensor, tensor.shape[-1])
