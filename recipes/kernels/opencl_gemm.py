"""The paper's racy GEMM in OpenCL. It needs `pyopencl` and a driver, such as PoCL on a CPU.

peat check RECORDING peat_lightning.recipes.kernels.opencl_gemm:racy_linear --op linear
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import torch
from peat_lightning.recipes.kernels.gemm import TILE, linear_through
from torch import Tensor


@cache
def _build(racy: bool) -> tuple[Any, Any]:
    context = cl.create_some_context(interactive=False)
    program = cl.Program(context, Path(__file__).with_name("gemm.cl").read_text()).build(["-DRACY"] if racy else [])
    return cl.CommandQueue(context), program.gemm


def gemm(a: Tensor, b: Tensor, racy: bool = False) -> Tensor:
    queue, kernel = _build(racy)
    (m, k), n = a.shape, b.shape[1]
    left, right = (cl.array.to_device(queue, matrix.detach().cpu().contiguous().numpy()) for matrix in (a, b))
    product = cl.array.empty(queue, (m, n), np.float32)
    grid = [-(-size // TILE) * TILE for size in (n, m)]
    kernel(queue, grid, (TILE, TILE), *map(np.int32, (m, n, k)), left.data, right.data, product.data)
    return torch.from_numpy(product.get()).to(a.device)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_through(gemm, x, weight, bias)


def racy_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_through(partial(gemm, racy=True), x, weight, bias)
