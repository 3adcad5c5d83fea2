"""Triton kernels as people write them for a GPU, each right or with one bug."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCKS = [triton.Config({"BLOCK": block}) for block in (16, 32, 64)]


@triton.jit
def arithmetic(a_pointer, b_pointer, results, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(a_pointer + at), tl.load(b_pointer + at)
    tl.store(results + at, a + b)
    tl.store(results + N + at, a - b)
    tl.store(results + 2 * N + at, a * b)
    tl.store(results + 3 * N + at, a / b)
    tl.store(results + 4 * N + at, tl.where(a < b, -a, b))
    tl.store(results + 5 * N + at, a.to(tl.float32) * 1.001)


@triton.autotune(BLOCKS, key=["count"])
@triton.jit
def _tanh(x, y, count, BUG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BUG == "one block size":
        at = tl.program_id(0) * 16 + tl.arange(0, BLOCK)
    inside = at < count
    values = tl.load(x + at, mask=inside)
    if BUG == "unmasked load":
        values = tl.load(x + at)
    tl.store(y + at, libdevice.tanh(values.to(tl.float32)), mask=inside)


def tanh(x, bug=None):
    assert x.is_cuda
    assert torch.cuda.get_device_properties(x.device).multi_processor_count > 0
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    _tanh[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.contiguous(), y, x.numel(), bug)
    return y


@triton.jit
def _add_up(x, total, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, mask=at < count, other=0.0)))


def summing(**tuning):
    kernel = triton.autotune(BLOCKS, key=["count"], **tuning)(_add_up)

    def total(x):
        result = torch.zeros((), device=x.device)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.contiguous(), result, x.numel())
        return result

    return total
