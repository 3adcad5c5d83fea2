"""What the norms share."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from peat_lightning.ops.base import OUTPUT, Call, Op
from peat_lightning.ops.norm_budget import NormBudget, NormLayout
from peat_lightning.ops.rounding import Budget, Rounding
from peat_lightning.ops.shapes import image_axes

SHIFTED_MEAN = "a shifted mean"


class Norm(Op):
    by_default = True
    autocasts = False

    @abstractmethod
    def layout(self, call: Call) -> NormLayout:
        """Which elements share a statistic."""

    def budgets(
        self, call: Call, grad_output: Tensor | None, results: Mapping[str, Tensor], rounding: Rounding
    ) -> dict[str, Budget]:
        return NormBudget(call, self.layout(call), rounding).budgets(grad_output, results)

    def variations(self, call: Call) -> Iterator[tuple[str, Call]]:
        x, layout = call.input, self.layout(call)
        if not layout.dims:
            yield "another eps", call.replace(eps=float(call["running_var"].median()) / 2 + call["eps"])
            return
        spread = float(x.double().reshape(layout.shape).std(layout.dims, correction=0).median())
        unit = x.double() * 2.0 ** -round(math.log2(spread)) if 0 < spread < math.inf else x
        yield "another eps", call.replace(input=unit.to(x.dtype), eps=0.5)
        # As far as the dtype still resolves the spread.
        shift = 512 if x.dtype == torch.float32 else 16
        yield SHIFTED_MEAN, call.replace(input=(unit + shift).to(x.dtype))

    def axes(self, output: str, tensor: Tensor, call: Call) -> dict[str, int]:
        return image_axes(tensor) if output in (OUTPUT, "dA") else {"channel": tensor.numel()}
