"""Tensors as they lie in memory: copies that keep their strides, equality bit for bit, and FP64 on any device."""

from typing import TypeGuard

import torch
import xxhash
from torch import Tensor, nn

from peat_lightning.support.randomness import private_generator

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Dense, with values of its own, and of no subclass, such as a sharded or a lazy one."""
    if type(value) is not Tensor and type(value) is not nn.Parameter:
        return False
    return value.layout is torch.strided and not (value.is_nested or value.is_meta or value.is_quantized)


def spread_sample(tensor: Tensor, count: int) -> Tensor:
    """A bounded sample of its elements, from all over it. The same ones however it lies in memory."""
    flat = tensor.detach().reshape(-1)
    return flat[:: flat.numel() // count | 1]


def checksum(tensor: Tensor) -> Tensor:
    """Of its bits, so any one flip shows, and the order of the sum does not."""
    tensor = as_real(tensor.detach()).resolve_neg()
    return tensor.view(kind := _WORDS[tensor.itemsize]).sum(dtype=kind)


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of storage a strided tensor reaches over."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def with_strides(values: Tensor, strides: tuple[int, ...], device: torch.device) -> Tensor:
    """A copy of `values` laid out with `strides`. Gaps hold zeros."""
    size = span(tuple(values.shape), strides)
    allocate = torch.empty if size == values.numel() else torch.zeros
    # Never less than the dense size: a kernel that ignores strides must give a wrong answer, and not crash.
    restored = allocate(max(size, values.numel()), dtype=values.dtype, device=device).as_strided(values.shape, strides)
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)  # expanded dimensions overlap
    restored[once].copy_(values[once])
    return restored


def like(values: Tensor, model: Tensor) -> Tensor:
    """`values` with the strides of `model`. `Tensor.to` would make a sliced or expanded tensor dense."""
    return with_strides(values.detach(), model.stride(), values.device)


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    words, others = _as_words(first), _as_words(second)
    if words is not None and others is not None and torch.equal(words, others):
        return True
    if first.element_size() == 1:
        return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _as_words(tensor: Tensor) -> Tensor | None:
    """A large tensor is compared eight bytes at a time, if it lies so."""
    fits = tensor.nbytes % 8 == 0 == tensor.storage_offset() * tensor.itemsize % 8 and not tensor.is_complex()
    is_plain = tensor.is_contiguous() and not tensor.is_neg() and fits
    return tensor.detach().view(-1).view(torch.int64) if tensor.numel() > 2**16 and is_plain else None


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor gains a last axis of length two."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def fp64_device(device: torch.device) -> torch.device:
    """Where FP64 work for this device is done. MPS has no FP64, and nor have some other accelerators."""
    if device.type in ("cpu", "cuda"):
        return device
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (TypeError, RuntimeError):
        return torch.device("cpu")


def in_fp64(tensor: Tensor) -> Tensor:
    return tensor.to(fp64_device(tensor.device)).double()


def is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def uniform_noise(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    """In (-0.5, 0.5), and the same on every device."""
    values = torch.rand(shape, generator=private_generator(seed), dtype=torch.float32, device="cpu")
    return values.sub_(0.5).to(device)


def digest_of(tensor: Tensor) -> int:
    """Of its bytes in row-major order. Baselines store it."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return xxhash.xxh3_64_intdigest(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
