"""Keeps the replay of a loop in proportion to its length.

For each step that reads or writes a slice, autograd fills, adds or copies a whole gradient. On the tape that becomes
a clone, which a replay need not make, and work on the slice alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.taped.calls import TapedCall
from peat_lightning.support.torch_names import OpOverload

aten = torch.ops.aten
_VIEWS = {aten.select_backward.default: aten.select.int, aten.slice_backward.default: aten.slice.Tensor}
#: A shorter loop costs little as it is. Its sums then get noise in every element, which makes its budget half as wide
#: again, and the correct scans in `benchmarks/fused_ops.py` were measured with that.
_LEAST_SLICES = 128


class SparseGradient(NamedTuple):
    """A gradient that is zero but for `values`, which lie in its `view`."""

    whole: Tensor
    values: Tensor
    view: Callable[[Tensor], Tensor]

    def is_added_by(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        if op is not aten.add.Tensor or args[1] is not self.whole or kwargs:
            return False
        is_alike = (args[0].shape, args[0].dtype, args[0].device) == (
            self.whole.shape,
            self.whole.dtype,
            self.whole.device,
        )
        return is_alike and args[0].is_contiguous() and _LEAST_SLICES * self.values.numel() <= self.whole.numel()

    def added_to(self, total: Tensor) -> Tensor:
        total = total.clone()
        self.view(total).add_(self.values)
        return total


def patch_from(op: OpOverload, args: Any, result: Any, before: SparseGradient | None) -> SparseGradient | None:
    """`before` is what the op before this one made. An index with several parts makes one patch of another."""
    if op not in _VIEWS:
        return None
    values, _, *index = args
    if before is None or before.whole is not values:
        return SparseGradient(result, values, lambda tensor: _VIEWS[op](tensor, *index))
    inner = before.view
    return SparseGradient(result, before.values, lambda tensor: inner(_VIEWS[op](tensor, *index)))


def as_clone(call: TapedCall, empty: TapedCall) -> TapedCall | None:
    """One call for both, if `call` copies over all of what `empty` has made."""
    if call.name != "copy_" or len(call.inputs) != 2 or empty.outputs != call.outputs:
        return None
    target, source = call.inputs
    is_dense = target.size * target.dtype.itemsize == target.storage_bytes
    if not is_dense or source.storage == target.storage or source[1:] != target[1:]:
        return None
    return TapedCall(aten.clone.default, [[source], {}], [source], [], [target], [0])
