"""Run `pytest` in this folder. With no GPU, set TRITON_INTERPRET=1."""

import pytest
import torch
import torch.nn.functional as F
from swiglu import swiglu

from peat_lightning import assert_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter's own bf16 arithmetic is wrong.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_swiglu(dtype):
    gate, up = (torch.randn(16, 384, dtype=dtype, device=DEVICE, requires_grad=True) for _ in range(2))
    assert_kernel(swiglu, reference=lambda gate, up: F.silu(gate) * up, args=(gate, up))
