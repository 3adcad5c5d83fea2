"""Kernels with the mechanisms of real bugs. A report's name is given where there is a public one."""

from functools import partial
from itertools import count

import torch
import torch.nn.functional as F

from zoo import parts
from zoo.parts import Specimen, in_fp32, on_gradient

BF16, FP32 = ("bfloat16",), ("float32",)
linear, conv2d, rms_norm = in_fp32(F.linear), in_fp32(F.conv2d), in_fp32(F.rms_norm)


class _ReusesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, shape, eps):
        ctx.save_for_backward(x, weight)
        ctx.settings = shape, eps
        return rms_norm(x, shape, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        x, weight = (tensor.detach().requires_grad_() for tensor in ctx.saved_tensors)
        with torch.enable_grad():
            dx, dw = torch.autograd.grad(rms_norm(x, ctx.settings[0], weight, ctx.settings[1]), (x, weight), grad)
        return grad.contiguous().copy_(dx), dw, None, None


def overwrites_grad_output(x, shape, weight, eps):
    return _ReusesGradient.apply(x, weight, shape, eps)


def reads_grad_output_as_dense(x, shape, weight, eps):
    return on_gradient(rms_norm(x, shape, weight, eps), parts.as_if_dense)


def reads_weight_as_dense(x, weight, bias):
    return linear(x, weight + (parts.as_if_dense(weight) - weight).detach(), bias)


def ignores_eps(x, shape, weight, eps):
    return rms_norm(x, shape, weight, 1e-6)


class _NarrowBiasSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, bias):
        return output + bias[:, None, None]

    @staticmethod
    def backward(ctx, grad):
        return grad, parts.serial_sum(grad.movedim(1, -1).flatten(0, -2), torch.bfloat16).float()


@in_fp32
def sums_bias_gradient_in_bf16(x, weight, bias, *settings):
    output = F.conv2d(x, weight, None, *settings)
    return output if bias is None else _NarrowBiasSum.apply(output, bias)


def truncating(kernel):
    return in_fp32(lambda *args: parts.truncated(kernel(*args), bits=7))


def rare_row_race(every=5):
    calls = count(1)

    def statistics(rows):
        mean, variance = parts.two_pass(rows)
        if next(calls) % every:
            return mean, variance
        order = torch.arange(mean.numel(), device=rows.device)
        order[len(order) // 3] = 0
        return mean.flatten()[order].view_as(mean), variance.flatten()[order].view_as(variance)

    return parts.layer_norm_through(statistics)


def zero_weight_gradient(x, weight, bias):
    return linear(x, on_gradient(weight, torch.zeros_like), bias)


def dirty_workspace():
    """The weight gradient is added into a buffer that is never cleared."""
    buffers = {}

    def accumulate(gradient):
        return buffers.setdefault((gradient.shape, gradient.dtype), torch.zeros_like(gradient)).add_(gradient)

    return lambda x, weight, bias: linear(x, on_gradient(weight, accumulate), bias)


def tf32_matmul(a, b):
    return parts.truncated(a, bits=10) @ parts.truncated(b, bits=10)


def drops_k_tail(a, b):
    whole = a.shape[1] // 8 * 8
    return a[:, :whole] @ b[:whole]


def odd_batch_loses_last_channel(x, weight, bias, *settings):
    def lose(gradient):
        return gradient.index_fill(1, torch.tensor(gradient.shape[1] - 1, device=x.device), 0)

    return conv2d(x, on_gradient(weight, lose) if len(x) % 2 else weight, bias, *settings)


def unbiased_variance(rows):
    return rows.mean(-1, keepdim=True), rows.var(-1, keepdim=True)


def mean_without_gradient(rows):
    mean, variance = parts.two_pass(rows)
    return mean.detach(), variance


def in_half(x, weight, bias):
    return linear(x.half(), weight.half(), None if bias is None else bias.half()).to(x.dtype)


rounded_split_k = parts.linear_through(partial(parts.split_k, partial_dtype=torch.bfloat16))

FAULTY = [
    Specimen("dA written over dO (Liger-Kernel#376)", "rms_norm", overwrites_grad_output, "fail", "input_grad"),
    Specimen(
        "strided dO read as dense (FlagGems#1084)",
        "rms_norm",
        reads_grad_output_as_dense,
        "fail",
        "input_grad",
        shown_by="layout",
    ),
    Specimen(
        "strided weight read as dense (pytorch#162779)",
        "linear",
        reads_weight_as_dense,
        "fail",
        "fwd",
        shown_by="layout",
    ),
    Specimen("eps ignored (cutlass#1112)", "rms_norm", ignores_eps, "fail", "fwd", shown_by="option"),
    Specimen(
        "E[x^2] - E[x]^2 (pytorch#40302)",
        "layer_norm",
        parts.layer_norm_through(parts.one_pass),
        "imprecise",
        "fwd",
        FP32,
        shown_by="value",
    ),
    Specimen(
        "E[x^2] - E[x]^2 in groups",
        "group_norm",
        parts.group_norm_through(parts.one_pass),
        "imprecise",
        "fwd",
        FP32,
        shown_by="value",
    ),
    Specimen("split-K parts rounded (FlagGems#5876)", "linear", rounded_split_k, "imprecise", "fwd"),
    Specimen(
        "dB as a running bf16 sum (pytorch#68048)",
        "conv2d",
        sums_bias_gradient_in_bf16,
        "imprecise",
        "weight_grad",
        shown_by="option",
    ),
    Specimen("linear truncated to bf16 (triton#11217)", "linear", truncating(F.linear), "imprecise", "fwd"),
    Specimen("rms_norm truncated to bf16", "rms_norm", truncating(F.rms_norm), "imprecise", "fwd", BF16),
    Specimen("a rare row takes another's statistics (apex#1184)", "layer_norm", rare_row_race(), "fail", "fwd"),
    Specimen("all-zero dW (KernelBench#165)", "linear", zero_weight_gradient, "fail", "weight_grad"),
    Specimen("a reused buffer (Liger-Kernel#1305)", "linear", dirty_workspace(), "fail", "weight_grad"),
    Specimen("TF32 operands", "linear", parts.linear_through(tf32_matmul), "imprecise", "fwd", FP32),
    Specimen("FP16 inside an FP32 kernel", "linear", in_half, "imprecise", "weight_grad", FP32),
    Specimen("K's tail dropped", "linear", parts.linear_through(drops_k_tail), "fail", "fwd", shown_by="size"),
    Specimen(
        "last channel lost in odd batches",
        "conv2d",
        odd_batch_loses_last_channel,
        "fail",
        "weight_grad",
        shown_by="size",
    ),
    Specimen("variance over n - 1", "layer_norm", parts.layer_norm_through(unbiased_variance), "fail", "fwd", FP32),
    Specimen(
        "a term missing from dA", "layer_norm", parts.layer_norm_through(mean_without_gradient), "fail", "input_grad"
    ),
    Specimen(
        "biased running variance",
        "batch_norm",
        parts.batch_norm_through(parts.two_pass, unbiased_update=False),
        "fail",
        "fwd",
        FP32,
    ),
]
