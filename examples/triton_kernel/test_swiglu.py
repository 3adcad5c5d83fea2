"""Run `pytest` in this folder. With no GPU the kernel runs in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from swiglu import swiglu

from peat_lightning import assert_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_swiglu(dtype):
    gate, up = (torch.randn(16, 384, dtype=dtype, device=DEVICE, requires_grad=True) for _ in range(2))
    assert_kernel(swiglu, reference=lambda gate, up: F.silu(gate) * up, args=(gate, up))
