"""Kernels that are right, and round in different ways."""

import torch
import torch.nn.functional as F

from zoo import parts
from zoo.parts import Specimen, in_fp32


def product_then_bias(x, weight, bias):
    product = (x.float() @ weight.float().T).to(x.dtype)
    return product if bias is None else (product.float() + bias.float()).to(x.dtype)


@in_fp32
def tap_by_tap(x, weight, bias, stride, padding, dilation, groups):
    total = 0
    for mask in torch.eye(weight[0, 0].numel(), device=x.device).reshape(-1, *weight.shape[2:]):
        total = total + F.conv2d(x, weight * mask, None, stride, padding, dilation, groups)
    return parts.affine(total, None, parts.per_channel(bias, x))


def layer_norm_held_in_dtype(x, shape, weight, bias, eps):
    normalised = F.layer_norm(x.float(), shape, eps=eps).to(x.dtype)
    return parts.affine(normalised, weight, bias)


def rms_norm_with_narrow_rstd(x, shape, weight, eps):
    wide = x.float()
    rstd = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    rounded = rstd + (rstd.to(x.dtype).float() - rstd).detach()
    return parts.affine((wide * rounded).to(x.dtype), weight, None)


@in_fp32
def serial_rms_norm(x, shape, weight, eps):
    squares = parts.serial_sum(x.square().movedim(-1, 0))[..., None]
    return parts.affine(x / torch.sqrt(squares / x.shape[-1] + eps), weight, None)


def compiled(kernel):
    """Layouts are made plain first, since each would be compiled anew."""
    function = torch.compile(kernel, dynamic=True)

    def run(*args):
        with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
            output = function(*(arg.contiguous() if torch.is_tensor(arg) else arg for arg in args))
        return parts.on_gradient(output, torch.Tensor.contiguous)

    return run


CORRECT = [
    Specimen("linear, BLAS in FP32", "linear", in_fp32(F.linear)),
    Specimen("linear, sequential sums", "linear", parts.linear_through(parts.sequential)),
    Specimen("linear, pairwise sums", "linear", parts.linear_through(parts.pairwise)),
    Specimen("linear, split-K in FP32", "linear", parts.linear_through(parts.split_k)),
    Specimen("linear, rounded before the bias", "linear", product_then_bias),
    Specimen(
        "linear, truncating tensor core", "linear", parts.linear_through(parts.tensor_core), dtypes=parts.DTYPES[1:]
    ),
    Specimen("conv2d, oneDNN in FP32", "conv2d", in_fp32(F.conv2d)),
    Specimen("conv2d, im2col", "conv2d", parts.im2col_through(torch.mm)),
    Specimen("conv2d, im2col with sequential sums", "conv2d", parts.im2col_through(parts.sequential)),
    Specimen("conv2d, im2col with split-K", "conv2d", parts.im2col_through(parts.split_k)),
    Specimen("conv2d, tap by tap", "conv2d", tap_by_tap),
    Specimen("batch_norm, two-pass", "batch_norm", parts.batch_norm_through(parts.two_pass)),
    Specimen("batch_norm, Welford", "batch_norm", parts.batch_norm_through(parts.welford)),
    Specimen(
        "batch_norm, folded to scale and shift", "batch_norm", parts.batch_norm_through(parts.two_pass, folded=True)
    ),
    Specimen("layer_norm, ATen in FP32", "layer_norm", in_fp32(F.layer_norm)),
    Specimen("layer_norm, two-pass", "layer_norm", parts.layer_norm_through(parts.two_pass)),
    Specimen("layer_norm, Welford", "layer_norm", parts.layer_norm_through(parts.welford)),
    Specimen("layer_norm, intermediates in the dtype", "layer_norm", layer_norm_held_in_dtype),
    Specimen("rms_norm, ATen in FP32", "rms_norm", in_fp32(F.rms_norm)),
    Specimen("rms_norm, Hugging Face's", "rms_norm", parts.hugging_face_rms_norm),
    Specimen("rms_norm, rstd in the dtype", "rms_norm", rms_norm_with_narrow_rstd),
    Specimen("rms_norm, sequential sums", "rms_norm", serial_rms_norm),
    Specimen("rms_norm, torch.compile", "rms_norm", compiled(parts.hugging_face_rms_norm)),
    Specimen("group_norm, two-pass", "group_norm", parts.group_norm_through(parts.two_pass)),
    Specimen("group_norm, Welford", "group_norm", parts.group_norm_through(parts.welford)),
]
