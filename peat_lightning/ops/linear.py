"""`linear`: `nn.Linear`, GPT-2's `Conv1D`, and subclasses that write the product out."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import nn

from peat_lightning.ops.base import Formula, Op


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
