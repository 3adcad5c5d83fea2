"""`conv1d`, `conv2d` and `conv3d`.

A module with a padding mode other than zeros pads first, so the op sees the padded input and no padding.
"""

from typing import Any

import torch.nn.functional as F
from torch import nn

from peat_lightning.ops.base import Op


class Conv(Op):
    arguments = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    by_default = True

    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self.name = f"conv{dimensions}d"
        self.function = getattr(F, self.name)
        self.modules = (getattr(nn, f"Conv{dimensions}d"),)

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {name: self._per_dimension(arguments[name]) for name in ("stride", "padding", "dilation")}

    def _per_dimension(self, value: Any) -> Any:
        if isinstance(value, str):
            return value
        sizes = tuple(int(size) for size in value) if isinstance(value, list | tuple) else (int(value),)
        return sizes * self.dimensions if len(sizes) == 1 else sizes
