"""The kernel's own copies of its tensors, laid out so that a stray read or write shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from peat_lightning.support.allocation import empty
from peat_lightning.support.messages import without_warnings
from peat_lightning.support.tensors import span
from peat_lightning.support.torch_names import set_deterministic

#: A multiple of any alignment that a kernel may count on.
_BAND_BYTES = 1024
#: Of a larger storage offset, only the alignment is kept.
_MOST_OFFSET = 2**16
_NAN_BYTE = 0xFF  # all ones is a NaN in every floating format


class Guarded:
    """A copy with the same strides and offset. Its gaps, and a band on each side, hold NaN, or zeros among integers."""

    def __init__(self, tensor: Tensor) -> None:
        tensor, size = tensor.detach().resolve_conj().resolve_neg(), tensor.element_size()
        offset = int(tensor.storage_offset())
        self._layout = tensor.shape, tensor.stride(), offset if offset < _MOST_OFFSET else 256 + offset % 256
        self._fill = _NAN_BYTE if tensor.is_floating_point() or tensor.is_complex() else 0
        # Never less than the dense size: a kernel that ignores strides must give a wrong answer, and not crash.
        length = self._layout[2] + max(span(tuple(tensor.shape), tensor.stride()), tensor.numel(), 1)
        self._is_dense = length == tensor.numel() and 0 not in tensor.stride()
        self._band = 0 if tensor.device.type == "mps" else _BAND_BYTES  # a storage cannot be cut there
        self._bytes = empty([length * size + 2 * self._band], torch.uint8, tensor.device)
        for outside in self._bands() if self._is_dense else [self._bytes]:
            outside.fill_(self._fill)
        # A storage of its own, so that the band does not show as an offset.
        storage: Any = self._bytes.untyped_storage()[self._band : self._band + length * size]
        self.tensor = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        self.tensor.set_(storage, self._layout[2], tensor.shape, tensor.stride())
        self.write(tensor)

    def write(self, values: Tensor) -> None:
        once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in self._layout[1])
        with torch.no_grad():
            self.tensor[once].copy_(values[once])

    def _bands(self) -> list[Tensor]:
        return [self._bytes[: self._band], self._bytes[len(self._bytes) - self._band :]]

    def is_intact(self) -> bool:
        """Whether nothing was written outside the tensor's own elements."""
        if self._is_dense:
            outside = torch.cat(self._bands())
        else:
            outside, size, (shape, strides, offset) = self._bytes.clone(), self.tensor.element_size(), self._layout
            steps = [stride * size for stride in strides]
            outside.as_strided((*shape, size), (*steps, 1), self._band + offset * size).fill_(self._fill)
        return bool((outside == self._fill).all())


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """`torch.empty` gives NaN, in C++ too, so that what is never written shows. Torch does that when deterministic."""
    flags = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    filled, flags.fill_uninitialized_memory = flags.fill_uninitialized_memory, True  # type: ignore[attr-defined]
    set_deterministic(True, warn_only=before[1] or not before[0])
    try:
        with without_warnings("(?s).*[Dd]eterministic"):
            yield
    finally:
        set_deterministic(before[0], warn_only=before[1])
        flags.fill_uninitialized_memory = filled  # type: ignore[attr-defined]
