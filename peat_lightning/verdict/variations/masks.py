"""Padding in any function's mask. A test's mask is mostly empty or causal, and a batch's hides whole tiles."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.function import FunctionOp
from peat_lightning.support.tensors import is_real
from peat_lightning.verdict.variations.variation import Pairing, Variation, free_tensors, varied

#: An additive mask hides with this or less.
_HIDDEN = -1e4


def masks(call: Call) -> Iterator[Variation]:
    for name, tensor in call.tensors.items() if isinstance(call.op, FunctionOp) else ():
        for fill in _fills(name, tensor) if tensor.dim() and name not in free_tensors(call) else ():
            for side in ("left", "right"):
                label = f"{side} padding in {name}" + (f", as {fill}" if isinstance(fill, bool) else "")
                pairing = Pairing.LEAD if side == "left" else Pairing.RANDOM
                key = f"value.{side}_padding[{name}]" + "=True" * (fill is True)
                yield Variation(key, label, partial(_padded, call, name, fill, side), pairing=pairing)


def _fills(name: str, tensor: Tensor) -> list[bool | float]:
    """What may stand for a hidden place. Nothing says which of a boolean mask's values that is."""
    if tensor.dtype == torch.bool:
        return [False, True]
    if "mask" in name and tensor.any() and ((tensor == 0) | (tensor == 1)).all():
        return [0]
    if not (is_real(tensor) and tensor.numel() and ((tensor == 0) | (tensor <= _HIDDEN)).all()):
        return []
    return [float(tensor.min())] if tensor.any() else [torch.finfo(tensor.dtype).min] if "mask" in name else []


def _padded(call: Call, name: str, fill: bool | float, side: str) -> Call | None:
    """More than half of each row is hidden, but never all of it: kernels differ in what such a row gives."""
    mask = call[name]
    hidden = torch.arange(mask.shape[-1], device=mask.device) < 0.6 * mask.shape[-1]
    padded = mask.masked_fill(hidden if side == "left" else hidden.flip(0), fill)
    padded = padded.where((padded != fill).any(-1, keepdim=True), mask)
    return None if torch.equal(padded, mask) else varied(call, {name: padded})


VARIES = {"value": masks}
