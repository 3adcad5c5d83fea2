"""Triton kernels that an interpreter runs without complaint, and a GPU takes otherwise."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _elementwise(x, y, count, HOW: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < count)
    if HOW == "tanh":
        values = libdevice.tanh(values)
    if HOW == "a loop that widens":
        for _ in range(count // count):
            values = values.to(tl.float32)
    if HOW == "a count of one":
        values += count.to(tl.float32) * 0
    if HOW == "halving":
        left = count + tl.program_id(0)
        while left > 1:
            left = tl.where(left % 2 == 0, left // 2, left)
    if HOW == "an assertion":
        tl.static_assert(BLOCK < 0, "no such block")
    if HOW == "an unknown instruction":  # noqa: SIM102
        if count < 0:
            values = tl.inline_asm_elementwise("nonsense $0, $1;", "=r,r", [values], tl.float32, False, 1)
    tl.store(y + at, values, mask=at < count)


def elementwise(x, how="", make=None, dtype=None):
    y = make(x) if make else torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device)
    _elementwise[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), y, x.numel(), how, 1024)
    return y


@triton.jit
def _product(a, b, c, length, M: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    rows, terms = tl.arange(0, M), tl.arange(0, K)
    total = tl.zeros((M, M), c.dtype.element_ty)
    for start in range(0, length, K):
        left = tl.load(a + rows[:, None] * length + start + terms)
        right = tl.load(b + (start + terms[:, None]) * M + rows)
        total += tl.dot(left, right, input_precision=PRECISION)
    tl.store(c + rows[:, None] * M + rows, total)


def product(a, b, precision=None, kernel=_product, **options):
    c = a.new_empty(len(a), len(a), dtype=torch.int32 if a.dtype == torch.int8 else torch.float32)
    kernel[(1,)](a, b, c, len(b), M=len(a), K=len(b), PRECISION=precision, **options)
    return c


def tuned_product(*stages):
    return triton.autotune([triton.Config({}, num_stages=count) for count in stages], key=[])(_product)


@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 96)], key=[])
@triton.jit
def _copy(x, y, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < count), at < count)


def copy_with_a_bad_config(x):
    _copy[(1,)](x, y := torch.empty_like(x), x.numel())
    return y


@triton.jit
def _row_sums(x, y, width, HOW: tl.constexpr, BLOCK: tl.constexpr):
    at, row = tl.arange(0, BLOCK), x + tl.program_id(0) * width
    if HOW == "other":
        values = tl.load(row + at, at < width, other=0)
    elif HOW == "one lane":
        values = tl.load(row + at, at < width, other=0) + tl.load(row, width < 0, other=0)
    elif HOW == "where":
        values = tl.where(at < width, tl.load(row + at, at < width), 0)
    elif HOW == "block pointer":
        values = tl.load(tl.make_block_ptr(row, (width,), (1,), (0,), (BLOCK,), (0,)), boundary_check=(0,))
    else:
        values = tl.load(row + at, at < width)  # undefined
    tl.store(y + tl.program_id(0), values.sum() + tl.sum(tl.zeros_like(values)))


def row_sums(x, how):
    y = x.new_empty(len(x))
    _row_sums[(len(x),)](x.contiguous(), y, x.shape[1], how, triton.next_power_of_2(x.shape[1]))
    return y
