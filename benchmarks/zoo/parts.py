"""What the zoo's kernels are built from."""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

import torch
import torch.nn.functional as F

DTYPES = ("float32", "float16", "bfloat16")


class Specimen(NamedTuple):
    name: str
    op: str
    kernel: Callable
    status: str = "pass"
    #: A phase that the verdict must name.
    phase: str | None = None
    dtypes: tuple[str, ...] = DTYPES
    #: The family of variations that shows its fault, if the recorded calls do not.
    shown_by: str | bool = False
    #: Whether its imprecision leaves no digit in some variation, which is a `fail`.
    may_fail: bool = False

    def fits(self, status):
        return status == self.status or (self.may_fail and status == "fail")


def in_fp32(kernel):
    """Widens the operands, and rounds each result once."""

    @wraps(kernel)
    def widened(*args, **kwargs):
        wide = [arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
        return kernel(*wide, **kwargs).to(args[0].dtype)

    return widened


def on_gradient(tensor, change):
    """The tensor, with `change` applied to its gradient."""
    if tensor is None or not tensor.requires_grad:
        return tensor
    tensor = tensor.clone()
    tensor.register_hook(change)
    return tensor


def as_if_dense(tensor):
    return tensor.as_strided(tensor.shape, tensor.contiguous().stride())


def truncated(tensor, bits):
    """An FP32 tensor, cut to `bits` mantissa bits. Gradients pass."""
    cut = (tensor.detach().contiguous().view(torch.int32) & -(1 << (23 - bits))).view(torch.float32)
    return tensor + (cut - tensor.detach())


def serial_sum(terms, dtype=torch.float32):
    """Over the first dimension, one term after another, in an accumulator of `dtype`."""
    total = torch.zeros_like(terms[0], dtype=dtype)
    for term in terms:
        total = (total + term.float()).to(dtype)
    return total


def sequential(a, b):
    total, b = a.new_zeros(len(a), b.shape[1]), b.contiguous()
    for column, row in zip(a.T.contiguous(), b, strict=True):
        total.addcmul_(column[:, None], row)
    return total


def pairwise(a, b):
    half = a.shape[1] // 2
    return a @ b if half < 8 else pairwise(a[:, :half], b[:half]) + pairwise(a[:, half:], b[half:])


def split_k(a, b, partial_dtype=torch.float32, splits=8):
    parts = zip(a.tensor_split(splits, 1), b.tensor_split(splits), strict=True)
    return sum((left @ right).to(partial_dtype).float() for left, right in parts)


def tensor_core(a, b):
    """Sixteen exact products at a time, added to an FP32 total that is truncated and not rounded."""
    total = a.new_zeros(len(a), b.shape[1])
    for left, right in zip(a.double().split(16, 1), b.double().split(16), strict=True):
        exact = torch.addmm(total.double(), left, right)
        total = (exact.view(torch.int64) & -(1 << 29)).view(torch.float64).float()
    return total


class Product(torch.autograd.Function):
    """x @ w.T, with all three products through `matmul`."""

    @staticmethod
    def forward(ctx, x, w, matmul):
        ctx.save_for_backward(x, w)
        ctx.matmul = matmul
        return matmul(x, w.T)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return ctx.matmul(grad, w), ctx.matmul(grad.T, x), None


def linear_through(matmul):
    @in_fp32
    def linear(x, weight, bias):
        output = Product.apply(x.reshape(-1, x.shape[-1]), weight, matmul).reshape(*x.shape[:-1], -1)
        return output if bias is None else output + bias

    return linear


def im2col_through(matmul):
    @in_fp32
    def conv2d(x, weight, bias, stride, padding, dilation, groups):
        if groups != 1:
            raise NotImplementedError("groups must be 1")
        columns = F.unfold(x, weight.shape[2:], dilation, padding, stride).transpose(1, 2)
        height = (x.shape[2] + 2 * padding[0] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
        return linear_through(matmul)(columns, weight.flatten(1), bias).transpose(1, 2).unflatten(2, (height, -1))

    return conv2d


def two_pass(x):
    """The mean and variance over the last dimension."""
    mean = x.mean(-1, keepdim=True)
    return mean, (x - mean).square().mean(-1, keepdim=True)


def one_pass(x):
    mean = x.mean(-1, keepdim=True)
    return mean, (x.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)


def welford(x):
    with torch.no_grad():
        mean, squares = torch.zeros_like(x[..., 0]), torch.zeros_like(x[..., 0])
        for count, value in enumerate(x.unbind(-1), start=1):
            delta = value - mean
            mean = mean + delta / count
            squares = squares + delta * (value - mean)
    # Welford's values, with the textbook gradient that a hand-written backward pass would use.
    values = (mean[..., None], squares[..., None] / x.shape[-1])
    return tuple(value + (plain - plain.detach()) for value, plain in zip(values, two_pass(x), strict=True))


def affine(normalised, weight, bias):
    scaled = normalised if weight is None else normalised * weight
    return scaled if bias is None else scaled + bias


def layer_norm_through(statistics):
    @in_fp32
    def layer_norm(x, shape, weight, bias, eps):
        rows = x.flatten(-len(shape))
        mean, variance = statistics(rows)
        return affine(((rows - mean) * torch.rsqrt(variance + eps)).reshape(x.shape), weight, bias)

    return layer_norm


def per_channel(tensor, x):
    return None if tensor is None else tensor.reshape(-1, *[1] * (x.dim() - 2))


def group_norm_through(statistics):
    @in_fp32
    def group_norm(x, groups, weight, bias, eps):
        rows = x.reshape(len(x), groups, -1)
        mean, variance = statistics(rows)
        normalised = ((rows - mean) * torch.rsqrt(variance + eps)).reshape(x.shape)
        return affine(normalised, per_channel(weight, x), per_channel(bias, x))

    return group_norm


def batch_norm_through(statistics, *, folded=False, unbiased_update=True):
    def batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps):
        wide, mean, variance = x.float(), running_mean, running_var
        if training:
            mean, variance = (value[:, 0] for value in statistics(wide.transpose(0, 1).flatten(1)))
        if training and running_mean is not None:
            count = x.numel() // x.shape[1]
            updates = mean, variance * (count / (count - 1) if unbiased_update else 1)
            for running, update in zip((running_mean, running_var), updates, strict=True):
                running.copy_(running.float().lerp(update.detach(), momentum))
        mean, variance, weight, bias = (
            None if t is None else per_channel(t.float(), x) for t in (mean, variance, weight, bias)
        )
        scale = affine(torch.rsqrt(variance + eps), weight, None)
        if folded:
            return (wide * scale + affine(-mean * scale, None, bias)).to(x.dtype)
        return affine((wide - mean) * scale, None, bias).to(x.dtype)

    return batch_norm


def hugging_face_rms_norm(x, shape, weight, eps):
    """The normalised values are rounded to the dtype before the weight is applied."""
    wide = x.float()
    return affine((wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype), weight, None)
