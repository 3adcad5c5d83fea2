"""The bit-exact arithmetic of GPUs' matrix units, from Microsoft's `mmasim`, as kernels that run on a CPU."""

import os
import sysconfig
from functools import cache, partial
from unittest.mock import patch

import torch
import torch.nn.functional as F

from zoo.parts import Product, truncated

FP8 = torch.float8_e4m3fn
#: For each device and format of operands: mmasim's class, architecture and instruction. All sum in FP32.
UNITS = {
    ("V100", "fp16"): ("MMA", "Volta", "m8n8k4.f32.f16.f16.f32"),
    ("A100", "fp16"): ("MMA", "Ampere", "m16n8k16.f32.f16.f16.f32"),
    ("A100", "bf16"): ("MMA", "Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    ("A100", "tf32"): ("MMA", "Ampere", "m16n8k8.f32.tf32.tf32.f32"),
    ("H100", "fp16"): ("WGMMA", "Hopper", "m64n8k16.f32.f16.f16"),
    ("H100", "bf16"): ("WGMMA", "Hopper", "m64n8k16.f32.bf16.bf16"),
    ("H100", "tf32"): ("WGMMA", "Hopper", "m64n8k8.f32.tf32.tf32"),
    ("H100", "fp8"): ("WGMMA", "Hopper", "m64n8k32.f32.e4m3.e4m3"),
    ("MI250", "fp16"): ("MFMA", "CDNA2", "f32_16x16x16f16"),
    ("MI250", "bf16"): ("MFMA", "CDNA2", "f32_16x16x16bf16_1k"),
    ("MI300", "fp16"): ("MFMA", "CDNA3", "f32_16x16x16_f16"),
    ("MI300", "bf16"): ("MFMA", "CDNA3", "f32_16x16x16_bf16"),
    ("MI300", "tf32"): ("MFMA", "CDNA3", "f32_16x16x8_xf32"),
    ("MI300", "fp8"): ("MFMA", "CDNA3", "f32_16x16x32_fp8_fp8"),
}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "3xtf32": torch.float32}


@cache
def instruction(device, operands):
    with patch.dict(os.environ, PATH=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])):
        from mmasim import amd, nv_ptx  # it builds an extension, with the ninja beside this Python
    kind, *names = UNITS[device, operands]
    return getattr(amd if kind == "MFMA" else nv_ptx, kind)(*names)


def unit_product(device, operands, a, b, total=None):
    """`total + a @ b` in FP32, by one instruction after another along the sum."""
    unit = instruction(device, operands)
    rows, columns = (F.pad(t.float(), (0, -t.shape[1] % unit.k)).to(unit.a_type) for t in (a, b.T))
    total = torch.zeros(len(rows), len(columns)) if total is None else total
    for left, right in zip(rows.split(unit.k, 1), columns.split(unit.k, 1), strict=True):
        total = unit.dpa(*torch.broadcast_tensors(left[:, None], right[None]), total)
    return total


def three_tf32_products(device, a, b):
    """As Triton's `tf32x3` and CUTLASS's 3xTF32: each operand in two parts, and the smallest product left out."""
    (a_high, a_low), (b_high, b_low) = ((truncated(t, 10), t - truncated(t, 10)) for t in (a, b))
    product = partial(unit_product, device, "tf32")
    return product(a_high, b_high, product(a_high, b_low, product(a_low, b_high)))


def _remembering(matmul):
    """A check runs its kernel several times, and the simulation is slow."""
    known = {}

    def remembered(a, b):
        if (key := (a.shape, a.numpy().tobytes(), b.numpy().tobytes())) not in known:
            known[key] = matmul(a, b)
        return known[key].clone()

    return lambda a, b: remembered(a.detach(), b.detach())


def linear_on(device, operands):
    matmul = partial(three_tf32_products, device) if operands == "3xtf32" else partial(unit_product, device, operands)
    matmul = _remembering(matmul)

    def linear(x, weight, bias=None):
        flat = Product.apply(x.reshape(-1, x.shape[-1]).float(), weight.float(), matmul)
        return (flat if bias is None else flat + bias).to(x.dtype).reshape(*x.shape[:-1], -1)

    return linear


def quantised(values, block, dtype=FP8):
    """In FP8, with a scale for each block of each row."""
    blocks = values.unflatten(1, (-1, block))
    scales = blocks.abs().amax(2, keepdim=True) / torch.finfo(dtype).max
    return (blocks / scales).to(dtype).flatten(1), scales[..., 0]


def scaled_product(a, a_scales, b, b_scales):
    """The reference of a block-scaled GEMM."""
    a, b = (
        t.float() * s.float().repeat_interleave(t.shape[1] // s.shape[1], 1) for t, s in ((a, a_scales), (b, b_scales))
    )
    return (a @ b.T).bfloat16()


def scaled_product_on(device):
    """Each block is summed by the unit, and the blocks are scaled and added in FP32."""

    product = _remembering(partial(unit_product, device, "fp8"))

    def kernel(a, a_scales, b, b_scales):
        blocks = zip(a.chunk(a_scales.shape[1], 1), a_scales.T, b.chunk(b_scales.shape[1], 1), b_scales.T, strict=True)
        return sum(product(x.float(), w.float().T) * s.float()[:, None] * t.float() for x, s, w, t in blocks).bfloat16()

    return kernel
