"""The smallest call on which a kernel still goes wrong."""

from collections.abc import Callable

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.op import crop
from peat_lightning.support.tensors import with_strides
from peat_lightning.verdict.variations.integers import lengths_in
from peat_lightning.verdict.variations.resizing import resizable_lengths, with_length
from peat_lightning.verdict.variations.variation import if_possible, varied

#: Each trial needs a reference of its own.
_MOST_TRIALS = 60


def shrunk(call: Call, still_fails: Callable[[Call], bool]) -> Call:
    """Each length in turn, the longest first, takes the least size at which the call still fails."""
    settled: set[int] = set()
    trials = 0
    while lengths := [length for length in resizable_lengths(call) if length not in settled]:
        length, others = max(lengths), set(lengths_in(call))
        settled.add(length)
        # A length that meets another would be tied to it. One past a power of two leaves a block its tail.
        sizes = (1, 2, 3, 4, *(2**power + extra for power in range(2, length.bit_length()) for extra in (1, 2**power)))
        for new in (size for size in sizes if size < length and (size == 1 or size not in others - settled)):
            smaller = _smaller(call, length, new) if trials < _MOST_TRIALS else None
            trials += smaller is not None
            if smaller is not None and still_fails(smaller):
                call, settled = smaller, settled | {new}
                break
    return call


def _smaller(call: Call, length: int, new: int) -> Call | None:
    if (small := if_possible(varied, with_length(call, length, new))) is None:
        return None
    kept = {name: crop(call.grad_outputs[name], t.shape) for name, t in small.grad_outputs.items()}
    if all(t is not None and t.shape == small.grad_outputs[name].shape for name, t in kept.items()):
        small = small.but(grad_outputs=kept, loss_scale=call.loss_scale)
    gradients = {name: _laid_out_like(t, call.grad_outputs[name]) for name, t in small.grad_outputs.items()}
    tensors = {name: _laid_out_like(tensor, call[name]) for name, tensor in small.tensors.items()}
    return small.replace(tensors).but(grad_outputs=gradients)


def _laid_out_like(values: Tensor, model: Tensor) -> Tensor:
    """With the model's order of axes, its expanded axes, a gap where it has one, and an offset if it has one."""
    if values.shape == model.shape or values.dim() != model.dim():
        return model if values.shape == model.shape and torch.equal(values, model) else values
    strides, ours, theirs = [0] * model.dim(), 1, 1
    for dim in sorted((dim for dim in range(model.dim()) if model.stride(dim)), key=model.stride):
        strides[dim] = 2 * ours if model.stride(dim) > theirs and model.shape[dim] > 1 else ours
        ours, theirs = strides[dim] * max(values.shape[dim], 1), max(theirs, model.stride(dim) * model.shape[dim])
    laid_out = with_strides(values, tuple(strides), values.device)
    if not model.storage_offset():
        return laid_out
    flat = laid_out.as_strided((laid_out.untyped_storage().nbytes() // laid_out.element_size(),), (1,))
    return torch.cat([flat.new_zeros(16), flat]).as_strided(values.shape, strides, 16)
