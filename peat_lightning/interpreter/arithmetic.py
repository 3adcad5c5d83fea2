"""Narrow floats in Triton's interpreter, which holds bf16 in 16-bit integers and would add those.

Each step widens its operands, works in FP32, and rounds to nearest even, as PyTorch and a GPU do.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from scipy import special
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_EMULATED = ("bf16", *_FP8)
_QUIET_NAN = 0x7FC0
#: By `input_precision`: the bits of FP32 that each piece of an operand loses, and the number of pieces.
_PIECES = {"TF32x3": (13, 2), "BF16x3": (16, 2), "BF16x6": (16, 3)}
_TF32_MASK = np.uint32(0xFFFFE000)
_tritons_dtype = cache(interpreter._get_np_dtype)


class BranchesOnABlock(Exception):
    """A function that was written for scalars has been given whole blocks."""


def numpy_dtype(kind: Any) -> np.dtype:
    """Triton's own builds a table in each call, which is a third of a kernel's time."""
    return np.dtype(np.uint64) if kind.scalar.is_ptr() else _tritons_dtype(kind.scalar)


def widened(handle: Any) -> Any:
    if (name := handle.dtype.scalar.name) not in _EMULATED:
        return handle
    if name == "bf16":
        return TensorHandle(np.asarray(handle.data.astype(np.uint32) << np.uint32(16)).view(np.float32), tl.float32)
    return TensorHandle(torch.from_numpy(handle.data.copy()).view(_FP8[name]).float().numpy(), tl.float32)


def rounded(values: Any, kind: Any) -> Any:
    if (name := kind.scalar.name) not in _EMULATED:
        return TensorHandle(values.astype(numpy_dtype(kind), copy=False), kind.scalar)
    values = np.array(values, dtype=np.float32)
    if name == "bf16":
        bits = values.view(np.uint32)
        nearest = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
        return TensorHandle(np.where(np.isnan(values), _QUIET_NAN, nearest).astype(np.uint16), tl.bfloat16)
    limit = torch.finfo(_FP8[name]).max  # a GPU's conversion saturates
    narrow = torch.from_numpy(values).clamp(-limit, limit).to(_FP8[name])
    return TensorHandle(narrow.view(torch.uint8).numpy(), kind.scalar)


def saturated(values: Any, kind: Any) -> Any:
    """As NVIDIA's `cvt.rzi`, which Triton uses for 8 bits by way of 16, so that those wrap around."""
    dtype = np.dtype(f"{'i' if kind.scalar.is_int_signed() else 'u'}{max(kind.scalar.primitive_bitwidth // 8, 2)}")
    is_nan, has_64_bits = np.isnan(values), 8 in (values.itemsize, dtype.itemsize)
    limits, values = np.iinfo(dtype), np.nan_to_num(values.astype(np.float64))
    if has_64_bits:  # a NaN then gives the top bit alone, and otherwise 0
        values = np.where(is_nan, limits.min or 2.0 ** (limits.bits - 1), values)
    is_over = values >= float(limits.max)  # FP64 cannot hold the largest of 64 bits
    return np.where(is_over, dtype.type(limits.max), np.where(is_over, 0, values.clip(min=limits.min)).astype(dtype))


def as_tensor(handle: Any, shape: Any) -> Any:
    return tl.tensor(handle, tl.block_type(handle.dtype, list(shape)) if len(shape) else handle.dtype)


class Builder(interpreter.InterpreterBuilder):
    def __init__(self) -> None:
        super().__init__()
        # The check for overflow is compiled only for debugging, and would triple the work on integers.
        precisions = ("ieee", "tf32", *map(str.lower, _PIECES))
        self.options = replace(self.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions)  # type: ignore[has-type]

    def get_bf16(self, value: float) -> Any:
        return rounded([value], tl.bfloat16)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        is_to_integer = src.dtype.scalar.is_floating() and dst_type.scalar.is_int()
        return rounded(saturated(widened(src).data, dst_type) if is_to_integer else widened(src).data, dst_type)

    def create_fp_to_fp(self, src: Any, dst_type: Any, rounding_mode: Any) -> Any:
        is_known = all(
            kind.scalar.name in _EMULATED or kind.scalar.primitive_bitwidth > 8 for kind in (src.dtype, dst_type)
        )
        if is_known and "RTZ" not in str(rounding_mode):
            return self.cast_impl(src, dst_type)
        return super().create_fp_to_fp(src, dst_type, rounding_mode)

    def binary_op(self, lhs: Any, rhs: Any, op: Callable[..., Any]) -> Any:
        values = op(widened(lhs).data, widened(rhs).data)
        return TensorHandle(values, tl.int1) if values.dtype == bool else rounded(values, lhs.dtype)

    def unary_op(self, arg: Any, op: Callable[..., Any]) -> Any:
        return rounded(op(widened(arg).data), arg.dtype)

    def ternary_op(self, lhs: Any, rhs: Any, other: Any, op: Callable[..., Any]) -> Any:
        return rounded(op(*(widened(operand).data for operand in (lhs, rhs, other))), other.dtype)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return self.ternary_op(x, y, z, lambda a, b, c: a.astype(np.float64) * b + c)

    def create_erf(self, arg: Any) -> Any:
        return self.unary_op(arg, special.erf)

    def create_dot(self, a: Any, b: Any, d: Any, input_precision: Any, max_num_imprecise_acc: Any) -> Any:
        if any(operand.dtype.is_fp8() and operand.dtype.name not in _FP8 for operand in (a, b)):
            return super().create_dot(a, b, d, input_precision, max_num_imprecise_acc)
        wide = np.promote_types((total := widened(d).data).dtype, np.float32 if d.dtype.is_floating() else np.int32)
        left, right = (widened(operand).data.astype(wide) for operand in (a, b))
        precision = input_precision.name if a.dtype.is_fp32() and input_precision is not None else ""
        if precision == "TF32":  # the matrix unit ignores the last 13 bits
            left, right = ((operand.view(np.uint32) & _TF32_MASK).view(np.float32) for operand in (left, right))
        product = _in_pieces(left, right, *_PIECES[precision]) if precision in _PIECES else np.matmul(left, right)
        return rounded(product + total, d.dtype)


def _in_pieces(left: Any, right: Any, lost_bits: int, count: int) -> Any:
    """Each operand is a sum of narrow pieces, and the products of two small pieces are left out."""

    def pieces(rest: Any) -> Iterator[Any]:
        for _ in range(count):
            bits = (
                (rest.view(np.uint32) + np.uint32(1 << lost_bits - 1)) >> np.uint32(lost_bits) << np.uint32(lost_bits)
            )
            yield (piece := np.where(np.isfinite(rest), bits.view(np.float32), rest))
            rest = rest - piece

    lefts, rights = [*pieces(left)], [*pieces(right)]
    small = sum(lefts[i] @ rights[j] for i in range(count) for j in range(count - i) if i + j)
    return lefts[0] @ rights[0] + np.where(np.isnan(small), np.float32(0), small)


def _in_fp32(apply: Callable[[Any], Any], tensor: Any) -> Any:
    """NumPy would keep a running FP16 sum, where a GPU sums in a tree."""
    if not tensor.dtype.is_floating() or tensor.dtype.primitive_bitwidth >= 32:
        return apply((tensor,))
    result = apply((as_tensor(rounded(widened(tensor.handle).data, tl.float32), tensor.shape),))
    result = result[0] if isinstance(result, list) else result
    return as_tensor(rounded(result.handle.data, tensor.dtype), result.shape)


def _combined(combine: Any, kinds: list[Any], earlier: list[Any], later: list[Any]) -> list[Any]:
    """The user's function for scalars, on whole blocks at once."""
    arrays = zip([*earlier, *later], kinds * 2, strict=True)
    results = combine(*(as_tensor(TensorHandle(array, kind), array.shape) for array, kind in arrays))
    results = [results] if isinstance(results, tl.tensor) else results
    return [np.broadcast_to(result.handle.data, earlier[0].shape) for result in results]


class Reduction(interpreter.ReduceOps):
    combine_fn: Any

    def apply_impl(self, input: Any) -> Any:
        library = tl.standard
        if any(
            self.combine_fn is f for f in (library._sum_combine, library._elementwise_max, library._elementwise_min)
        ):
            return _in_fp32(super().apply_impl, input[0])
        try:
            return self._in_a_tree(input)
        except BranchesOnABlock:
            self.combine_fn = SimpleNamespace(fn=self.combine_fn)
            return self.generic_reduce(input)

    def _in_a_tree(self, tensors: Any) -> list[Any]:
        axis, kinds, rank = self.axis, [tensor.dtype for tensor in tensors], tensors[0].handle.data.ndim
        arrays = [t.handle.data.reshape(-1) if axis is None else np.moveaxis(t.handle.data, axis, 0) for t in tensors]
        while len(arrays[0]) > 1:
            arrays = _combined(
                self.combine_fn, kinds, [array[::2] for array in arrays], [array[1::2] for array in arrays]
            )
        if self.keep_dims:
            arrays = [array.reshape([1] * rank) if axis is None else np.moveaxis(array, 0, axis) for array in arrays]
        return [
            self.to_tensor(array if self.keep_dims else array[0], kind)
            for array, kind in zip(arrays, kinds, strict=True)
        ]


class Scan(interpreter.ScanOps):
    combine_fn: Any

    def apply_impl(self, input: Any) -> Any:
        if self.combine_fn is tl.standard._sum_combine or self.combine_fn is tl.standard._prod_combine:
            return _in_fp32(super().apply_impl, input[0])
        return super().apply_impl(input)

    def generic_scan(self, input: Any) -> list[Any]:
        kinds, arrays = (
            [tensor.dtype for tensor in input],
            [np.moveaxis(tensor.handle.data, self.axis, -1) for tensor in input],
        )
        places = np.arange(arrays[0].shape[-1])
        try:
            for shift in (2**power for power in range((len(places) - 1).bit_length())):
                longer = _combined(self.combine_fn, kinds, [np.roll(array, shift, -1) for array in arrays], arrays)
                arrays = [np.where(places >= shift, new, old) for new, old in zip(longer, arrays, strict=True)]
        except BranchesOnABlock:
            self.combine_fn = SimpleNamespace(fn=self.combine_fn)
            return super().generic_scan(input)
        return [
            self.to_tensor(np.moveaxis(array, -1, self.axis), kind) for array, kind in zip(arrays, kinds, strict=True)
        ]
