"""Large tensors on the CPU. To touch fresh memory takes longer than most work on it."""

import ctypes
import math
import platform
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

#: From this size on, NumPy asks Linux for huge pages, and torch does not.
_HUGE_BYTES = 2**22
#: Torch's own, which a kernel may count on.
_ALIGNMENT = 64
_PATIENCE = 64


class Allocator:
    """While it lives, a new tensor takes the memory of one that is gone."""

    def __init__(self) -> None:
        #: Each block, with the part of it that a tensor has, or had.
        self._blocks: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []
        self._since_last_large = 0

    def note_other_work(self) -> None:
        """After a while with only small tensors, the free blocks are given back, or they would add to the peak."""
        self._since_last_large += 1
        if self._since_last_large % _PATIENCE == 0:
            self._release()

    def _release(self) -> None:
        self._blocks = [(block, part) for block, part in self._blocks if part() is not None]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu" or (nbytes := math.prod(shape) * dtype.itemsize) < _HUGE_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        block, self._since_last_large = self._free_block(nbytes + _ALIGNMENT), 0
        start = -block.ctypes.data % _ALIGNMENT
        part = block[start : start + nbytes]
        self._blocks.append((block, weakref.ref(part)))
        return torch.from_numpy(part).view(dtype).view(shape)

    def _free_block(self, nbytes: int) -> np.ndarray:
        for index, (block, part) in enumerate(self._blocks):
            if part() is None and nbytes <= len(block) < 2 * nbytes:
                return self._blocks.pop(index)[0]
        self._release()
        return np.empty(nbytes, np.uint8)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return Allocator().empty(shape, dtype, device)


def trim_heap() -> None:
    """glibc keeps the holes that freed tensors leave, and seldom fits a new one into them. That can be a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
