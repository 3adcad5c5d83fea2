"""The paper's racy GEMM in CUDA. It needs `nvcc` and a GPU.

peat check RECORDING peat_lightning.recipes.kernels.cuda_gemm:racy_linear --op linear --device cuda
"""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from peat_lightning.recipes.kernels.gemm import linear_through
from torch import Tensor


@cache
def build(racy: bool) -> ctypes.CDLL:
    flags = ["-O2", "-shared", "-Xcompiler", "-fPIC", *(["-DRACY"] if racy else [])]
    flags += ["-arch=native"] if torch.cuda.is_available() else []
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["nvcc", *flags, Path(__file__).with_name("gemm.cu"), "-o", f"{folder}/gemm.so"], check=True)
        return ctypes.CDLL(f"{folder}/gemm.so")


def gemm(a: Tensor, b: Tensor, racy: bool = False) -> Tensor:
    if not a.is_cuda:
        raise NotImplementedError("this kernel needs tensors on a GPU")
    a, b, product = a.contiguous(), b.contiguous(), a.new_empty(len(a), b.shape[1])
    pointers = [*(matrix.data_ptr() for matrix in (a, b, product)), torch.cuda.current_stream().cuda_stream]
    if status := build(racy).launch(*product.shape, len(b), *map(ctypes.c_void_p, pointers)):
        raise RuntimeError(f"CUDA error {status} in the launch")
    return product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_through(gemm, x, weight, bias)


def racy_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_through(partial(gemm, racy=True), x, weight, bias)
