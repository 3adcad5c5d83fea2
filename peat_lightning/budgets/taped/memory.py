"""A replay's values. It keeps storages, not tensors, so views, overlaps and writes through them need no replaying."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.support.allocation import Allocator, empty
from peat_lightning.support.torch_names import negated_view

Tensors = list[Tensor]


class Place(NamedTuple):
    """Where a tensor of the reference's run lay."""

    storage: int
    #: The size of the whole storage, in bytes.
    storage_bytes: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conjugated: bool = False
    negated: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def rounds(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def working(dtype: torch.dtype) -> torch.dtype:
    """What a replay holds such values in: floats in the default dtype."""
    default = torch.get_default_dtype()
    return default.to_complex() if dtype.is_complex else default if dtype.is_floating_point else dtype


def unit_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def mapped(change: Callable[[Any], Any], kind: Any, tree: Any) -> Any:
    """An op's arguments or results, with every leaf of one kind changed. This is far cheaper than a pytree's map."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: mapped(change, kind, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple) and not isinstance(tree, Place):
        return [mapped(change, kind, value) for value in tree]
    return tree


def leaves(kind: Any, tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, kind, tree)
    return found


@contextmanager
def working_in(dtype: torch.dtype) -> Iterator[None]:
    """It also serves the ops that name no dtype, such as a quotient of integers."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Memory:
    """Each storage in the working dtype, with a row for each draw, or one row while all draws agree."""

    def __init__(self, allocator: Allocator | None = None) -> None:
        self._allocator = allocator
        self._buffers: dict[int, tuple[Tensor, torch.dtype]] = {}

    def load(self, storage: int, rows: Tensor, dtype: torch.dtype) -> None:
        self._buffers[storage] = rows, dtype

    def free(self, storage: int) -> None:
        self._buffers.pop(storage, None)
        if self._allocator:
            self._allocator.note_other_work()

    def share(self, storage: int, place: Place) -> None:
        """The place's storage takes over that one's memory."""
        if storage in self._buffers and self._buffers[storage][0].shape[1] == place.size:
            self.load(place.storage, self._buffers[storage][0], place.dtype)

    def read(self, place: Place) -> Tensor:
        return view_of(self._rows(place), place)

    def create(self, place: Place, value: Tensor) -> None:
        """`value` is the caller's to give away: it becomes the storage, if it is laid out as the reference's was."""
        length = place.storage_bytes // place.dtype.itemsize
        if _fills(value, place, length):
            self.load(place.storage, value.as_strided((len(value), length), (length, 1)), place.dtype)
        else:
            self.write(place, value)

    def write(self, place: Place, value: Tensor) -> None:
        rows = self._rows(place)
        if len(rows) < len(value):
            rows = rows.repeat(len(value), 1)
        target = view_of(rows, place)
        for axis, stride in enumerate(place.stride, start=1):
            if stride == 0 and target.shape[axis] > 1:
                target, value = target.narrow(axis, 0, 1), value.narrow(axis, 0, 1)
        target.copy_(value)
        self.load(place.storage, rows, place.dtype.to_real())

    def _rows(self, place: Place) -> Tensor:
        dtype = place.dtype.to_real()
        length = place.storage_bytes // dtype.itemsize
        if place.storage not in self._buffers:
            return (self._allocator.empty if self._allocator else empty)((1, length), working(dtype), place.device)
        rows, held_as = self._buffers[place.storage]
        if held_as != dtype:  # the same bits, read as another type
            rows = rows.to(held_as).view(dtype).to(working(dtype))
        return rows if rows.shape[1] >= length else torch.nn.functional.pad(rows, (0, length - rows.shape[1]))


def _fills(value: Tensor, place: Place, length: int) -> bool:
    if place.dtype.is_complex or place.negated or place.offset or value.numel() != len(value) * length:
        return False
    strides = zip(value.shape, value.stride(), (length, *place.stride), strict=True)
    return all(size == 1 or ours == theirs != 0 for size, ours, theirs in strides)


def view_of(rows: Tensor, place: Place) -> Tensor:
    if place.dtype.is_complex:
        rows = torch.view_as_complex(rows.view(len(rows), rows.shape[1] // 2, 2))
    shape, stride = (len(rows), *place.shape), (rows.stride(0), *place.stride)
    view = rows.as_strided(shape, stride, rows.storage_offset() + place.offset)
    view = view.conj() if place.conjugated else view
    return negated_view(view) if place.negated else view
