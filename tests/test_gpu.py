"""Verdicts on a CUDA device: PyTorch's own kernels pass, and the watches on memory work there too."""

import pytest
import torch
import torch.nn.functional as F

from peat_lightning import assert_kernel, check_kernel, check_model
from test_any_function import BUILT_IN, example_of
from test_check_model import BATCH, blamed, llama
from zoo import model_changes
from zoo.public_bugs import KINDS, PUBLIC

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("op", BUILT_IN)
def test_pytorchs_own_fp32_kernels_pass(op):
    allow = ["tf32", "winograd"] if op.startswith("conv") else []  # cuDNN's defaults
    assert_kernel(getattr(F, op), op=op, args=example_of(op, torch.float32), device="cuda", allow=allow)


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
