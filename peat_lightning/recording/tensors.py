"""Tensors on disk: each is known by its checksum, so that repeats are stored once."""

import math
from pathlib import Path
from typing import Protocol, cast

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from peat_lightning.recording.encoding import bits_of, load_packed, load_values
from peat_lightning.recording.format import DtypeName, TensorEntry, span_is_reasonable
from peat_lightning.support.messages import PeatError
from peat_lightning.support.tensors import with_strides


class DamagedTensor(PeatError):
    """One file is unreadable. The rest of the recording is not affected."""


class TensorSource(Protocol):
    def get(self, entry: TensorEntry, device: torch.device) -> Tensor:
        """A fresh copy, with the strides that the tensor had in training."""


class TensorSink(Protocol):
    def put(self, tensor: Tensor) -> TensorEntry:
        """Keep the tensor's values as they are now."""


def dtype_name(dtype: torch.dtype) -> DtypeName:
    return cast(DtypeName, str(dtype).removeprefix("torch."))


def host_values(tensor: Tensor) -> Tensor:
    """Contiguous and on the CPU, with no copy if it is both already.

    NumPy's view of a storage forbids resizing it for good, which FSDP needs. So the memory gets a storage of its own.
    """
    values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    if values.is_pinned() or values.element_size() == 1:  # older releases have no DLPack type for FP8
        return values if values.is_pinned() else values.clone()
    return from_dlpack(to_dlpack(values))


def checksum(values: Tensor) -> str:
    """XXH3-128 of the dtype, the shape and the bytes of a contiguous CPU tensor."""
    digest = xxhash.xxh3_128(f"{dtype_name(values.dtype)}{list(values.shape)}".encode())
    if values.numel():
        digest.update(bits_of(values).data)
    return digest.hexdigest()


def describe(tensor: Tensor, name: str, rank: int) -> TensorEntry:
    shape, strides = tuple(tensor.shape), tensor.stride()
    if not span_is_reasonable(shape, strides):
        strides = torch.empty(shape, device="meta").stride()
    file = f"tensors/rank{rank}/{name}.safetensors"
    return TensorEntry(file, dtype_name(tensor.dtype), shape, strides, tensor.requires_grad)


def size_of(entry: TensorEntry) -> int:
    return math.prod(entry.shape) * getattr(torch, entry.dtype).itemsize


def stored_bytes(entry: TensorEntry) -> int:
    """An upper bound on the file's size, header included."""
    return size_of(entry) + 112 + 12 * len(entry.shape)


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, entry: TensorEntry, device: torch.device) -> Tensor:
        return with_strides(self.read(entry), entry.strides, device)

    def read(self, entry: TensorEntry) -> Tensor:
        path = self.folder / entry.file
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise DamagedTensor(f"{str(path)!r} is a link that points outside the recording")
        if not path.is_file():
            raise DamagedTensor(f"{str(path)!r} is missing")
        try:
            values = load_packed(path, entry.key) if entry.key else load_values(path, entry.shape)
        except (SafetensorError, KeyError, OSError, ValueError) as error:
            raise DamagedTensor(f"{str(path)!r} is truncated or damaged ({error})") from None
        if tuple(values.shape) != entry.shape or dtype_name(values.dtype) != entry.dtype:
            raise DamagedTensor(f"{str(path)!r} does not hold the {entry.dtype} {entry.shape} that its step claims")
        if checksum(values) != entry.checksum:
            raise DamagedTensor(f"{str(path)!r} is damaged: its checksum does not match")
        return values
