"""Verdicts on a CUDA device: PyTorch's own kernels pass, and the watches on memory work there too."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from built_in import BUILT_IN, example_of
from llamas import BATCH, blamed, llama
from peat_lightning import assert_kernel, check_kernel, check_model
from tiled import ATTENTION, drawn
from zoo import model_changes
from zoo.public_bugs import KINDS, PUBLIC

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("op", BUILT_IN)
def test_pytorchs_own_fp32_kernels_pass(op):
    allow = ["tf32", "winograd"] if op.startswith("conv") else []  # cuDNN's defaults
    assert_kernel(getattr(F, op), op=op, args=example_of(op, torch.float32), device="cuda", allow=allow)


def test_cudnns_default_is_named_with_its_waiver():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this device has no TF32")
    verdict = check_kernel(
        F.conv2d, op="conv2d", args=drawn((32, 64, 16, 16), (64, 64, 3, 3)), device="cuda", vary=False
    )
    assert verdict.status == "pass" or ("'tf32'" in str(verdict) and "cudnn.allow_tf32" in str(verdict))


@pytest.mark.parametrize(
    "backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], ids=str
)
def test_fused_attention_passes_at_a_real_size(backend):
    args = drawn(*[(2, 9, 4096, 64)] * 3, dtype=torch.bfloat16)
    with sdpa_kernel(backend):
        assert_kernel(
            F.scaled_dot_product_attention,
            op=ATTENTION,
            args=args,
            kwargs={"is_causal": True},
            device="cuda",
            vary=False,
        )


def test_a_kernel_runs_with_its_tensors_device_current_and_any_default():
    def kernel(x, weight, bias):
        assert torch.cuda.current_device() == x.device.index
        return F.linear(x, weight, bias)

    args = drawn((64, 32), (16, 32))
    with torch.device("cuda"):
        assert_kernel(kernel, op="linear", args=args, device=f"cuda:{torch.cuda.device_count() - 1}")


@pytest.mark.parametrize("name", PUBLIC | KINDS)
def test_a_bug_is_found_and_its_twin_passes(name):
    bug = (PUBLIC | KINDS)[name]
    options = {"op" if isinstance(bug.reference, str) else "reference": bug.reference, "device": "cuda"}
    with torch.backends.cudnn.flags(enabled=False):
        assert_kernel(bug.right, args=bug.plain(), **options)
        assert check_kernel(bug.wrong, args=bug.plain(), **options).status in ("fail", "imprecise")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", [model_changes.everything, model_changes.liger, torch.compile])
def test_correct_changes_of_a_model_pass(change, dtype):
    verdict = check_model(llama(hidden_size=64).to(dtype), change, kwargs=BATCH, device="cuda")
    assert verdict.status == "pass", str(verdict)


@pytest.mark.parametrize("name", model_changes.BUGS)
def test_a_bug_in_a_model_is_blamed_on_its_module(name):
    module, change = model_changes.planted(name, model := llama())
    assert blamed(check_model(model, change, kwargs=BATCH, device="cuda")) == {module}
