"""Tensors as safetensors files: one whole, one without its zeros, or many small ones. Every bit comes back."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from peat_lightning.support.randomness import SUBSAMPLE_STRIDE

_WHOLE, _VALUES, _MASK = "tensor", "values", "mask"
#: With fewer zeros or elements than these, leaving the zeros out takes longer than writing them.
_LEAST_ZEROS = 0.4
_LEAST_ELEMENTS = 2**12
_CHUNK = 2**16
_PICKS = np.arange(256, dtype=np.int64) * SUBSAMPLE_STRIDE

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CODES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_CODES |= {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.uint8: "U8"}
_CODES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"}

Layout = Mapping[str, tuple[torch.dtype, Sequence[int]]]


def bits_of(values: Tensor) -> np.ndarray:
    """A contiguous CPU tensor's memory as flat integers, among which -0.0 is no zero."""
    return values.as_strided((values.numel(),), (1,)).view(_INTEGERS[values.element_size()]).numpy()


def save_values(values: Tensor, path: Path) -> int:
    """Returns the file's size. A half file that a killed run leaves belongs to no step, and is removed later."""
    bits = bits_of(values)
    if len(bits) >= _LEAST_ELEMENTS and _is_worth_packing(bits[_PICKS % len(bits)]):
        kept = bits != 0
        if _is_worth_packing(kept):
            mask = np.packbits(kept)
            chunks = [slice(start, start + _CHUNK) for start in range(0, len(bits), _CHUNK)]
            layout = {_VALUES: (values.dtype, [int(np.count_nonzero(kept))]), _MASK: (torch.uint8, mask.shape)}
            return _write(path, layout, chain((bits[chunk].compress(kept[chunk]) for chunk in chunks), [mask]))
    return _write(path, {_WHOLE: (values.dtype, tuple(values.shape))}, [bits])


def save_pack(tensors: Mapping[str, Tensor], path: Path) -> int:
    """The widest dtypes come first, so that each tensor is aligned."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
    layout = {key: (values.dtype, tuple(values.shape)) for key, values in ordered.items()}
    return _write(path, layout, map(bits_of, ordered.values()))


def load_packed(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as pack:
        return pack.get_tensor(key)


def load_values(path: Path, shape: tuple[int, ...]) -> Tensor:
    """`shape` is what a tensor without its zeros is restored to."""
    stored = load_file(path)
    if _WHOLE in stored:
        return stored[_WHOLE]
    values, mask, size = stored[_VALUES], stored[_MASK], math.prod(shape)
    if mask.dtype != torch.uint8 or mask.shape != (-(-size // 8),):
        raise ValueError(f"its mask is not that of {size} elements")
    kept = np.unpackbits(mask.numpy(), count=size).view(bool)
    if values.shape != (np.count_nonzero(kept),):
        raise ValueError("its mask does not count its values")
    restored, unread = torch.zeros(shape, dtype=values.dtype, device="cpu"), bits_of(values)
    bits = bits_of(restored)
    for start in range(0, size, _CHUNK):
        places = np.flatnonzero(kept[start : start + _CHUNK])
        bits[start:][places], unread = unread[: len(places)], unread[len(places) :]
    return restored


def _is_worth_packing(values: np.ndarray) -> bool:
    return int(np.count_nonzero(values)) <= (1 - _LEAST_ZEROS) * len(values)


def _write(path: Path, layout: Layout, data: Iterable[np.ndarray]) -> int:
    """safetensors' own writer cannot stream, takes a quarter longer, and makes files that only their owner can read."""
    fields, end = {}, 0
    for key, (dtype, shape) in layout.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        fields[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    header = msgspec.json.encode(fields)
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.writelines(part.data for part in data)
    return 8 + len(header) + end
