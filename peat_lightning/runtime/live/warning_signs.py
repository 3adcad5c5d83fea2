"""The two states in which a fault's harm can lie in wait (He et al., doi 10.1145/3579371.3589105)."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

#: They show within this many steps of the strike, its own included.
SOON = 3


class Signs(NamedTuple):
    """The largest magnitude in each. NaN if the run has no such state, and infinite if any value is not finite."""

    optimizer_history: float
    running_variance: float


def warning_signs(model: nn.Module, optimizers: Sequence[Any]) -> Signs:
    states = (state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict))
    history = (value for state in states for name, value in state.items() if name != "step")
    variances = (buffer for name, buffer in model.named_buffers() if name.endswith("running_var"))
    return Signs(largest_magnitude(history), largest_magnitude(variances))


def largest_magnitude(values: Iterable[Any]) -> float:
    """Of this process's own shards, so that no other need take part."""
    tensors = (getattr(value, "to_local", value.detach)() for value in values if isinstance(value, Tensor))
    dense = [t for t in tensors if t.is_floating_point() and t.numel() and t.itemsize > 1 and not t.is_sparse]
    if not dense:
        return math.nan
    # On a CPU the infinity norm is ten times slower than this.
    ends = [torch.stack(torch.aminmax(tensor)).to(dense[0].device) for tensor in dense]
    largest = float(torch.cat(ends).abs().max())
    return math.inf if math.isnan(largest) else largest
