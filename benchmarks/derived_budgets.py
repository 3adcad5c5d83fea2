"""Could the replayed budget take the place of a derived one? Each correct kernel is judged under both."""

import time
from unittest.mock import patch

import pandas as pd
import torch
import torch.nn.functional as F

from peat_lightning import check_kernel
from tables import show


def with_held_statistics(x, shape, weight, bias, eps):
    """Its mean and `rstd` are rounded to the dtype, as a kernel that saves them so has them."""
    mean, rstd = x.float().mean(-1, True), (x.float().var(-1, False, True) + eps).rsqrt()
    return (x - mean.to(x.dtype)) * rstd.to(x.dtype) * weight + bias


def cases():
    def drawn(*shapes, dtype=torch.float32):
        return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]

    def norm(rows, dtype):
        x, weight, bias = drawn((rows, 1024), 1024, 1024, dtype=dtype)
        return x, (1024,), weight, bias, 1e-5

    yield "layer_norm", "PyTorch's", F.layer_norm, norm(4096, torch.float32)
    yield "layer_norm", "statistics in bf16", with_held_statistics, norm(64, torch.bfloat16)
    yield "linear", "PyTorch's", F.linear, drawn((1024, 576), (4096, 576), 4096)
    yield "conv2d", "PyTorch's", F.conv2d, (*drawn((16, 64, 32, 32), (64, 64, 3, 3), 64), 1, 1, 1, 1)
    attention = "scaled_dot_product_attention"
    yield attention, "PyTorch's", getattr(F, attention), (*drawn(*[(1, 4, 1024, 64)] * 3), None, 0.0, True)


def judged(op, kernel, args):
    start = time.process_time()
    return check_kernel(kernel, op=op, args=args, vary=False).status, time.process_time() - start


def main():
    torch.manual_seed(0)
    rows = []
    for op, name, kernel, args in cases():
        judged(op, kernel, args)  # it imports, and warms up
        derived, seconds = judged(op, kernel, args)
        with patch.dict("peat_lightning.budgets.derived.tiled._DERIVATIONS", clear=True):
            replayed, longer = judged(op, kernel, args)
        rows.append(
            {"op": op, "kernel": name, "derived": derived, "replayed": replayed, "time": f"{longer / seconds:.1f}x"}
        )
    show({"The replay in place of each derived budget": pd.DataFrame(rows)}, as_json=False)


if __name__ == "__main__":
    main()
