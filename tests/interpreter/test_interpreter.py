"""Triton kernels get their verdict as they were written, with no GPU."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peat_lightning import check_kernel, interpreted
from zoo.public_bugs import drawn

kernels = pytest.importorskip("triton_kernels")
pytestmark = pytest.mark.cpu_only


def check_tanh(bug=None, dtype=torch.float32, **options):
    args, options = drawn((4, 32), dtype=dtype, grad=False), {"vary": False, "backward": False} | options
    return check_kernel(lambda x: kernels.tanh(x, bug), reference=torch.tanh, args=args, **options)


@given(st.integers(0, 2**31))
def test_bf16_is_torchs_own_bit_for_bit(seed):
    generator = torch.Generator().manual_seed(seed)
    any_bits = torch.randint(-(2**15), 2**15, (2, 512), generator=generator, dtype=torch.int16).view(torch.bfloat16)
    a, b = torch.cat([any_bits, torch.randn(2, 512, generator=generator).bfloat16()], 1)
    results = torch.empty(6, 1024, dtype=torch.bfloat16)
    with interpreted():
        kernels.arithmetic[(1,)](a, b, results, 1024)
    torchs = torch.stack([a + b, a - b, a * b, a / b, torch.where(a < b, -a, b), (a.float() * 1.001).bfloat16()])
    torch.testing.assert_close(results, torchs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_for_a_gpu_passes_unedited(dtype):
    verdict = check_tanh(dtype=dtype, vary="layout")
    assert verdict, str(verdict)
    assert "in Triton's interpreter" in str(verdict).splitlines()[0]
    assert {"the autotuner's BLOCK=32", "the autotuner's BLOCK=64"} < {*verdict.coverage.variations}


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton would find a driver")
def test_an_old_triton_is_told_to_upgrade(monkeypatch):
    monkeypatch.delattr("triton.runtime.interpreter._LangPatchScope")

    def kernel(x):
        results = x.new_empty(6, 32)
        kernels.arithmetic[(1,)](x, x, results, 32)
        return results[0]

    verdict = check_kernel(kernel, reference=lambda x: x + x, args=[torch.randn(32)], vary=False, backward=False)
    assert (verdict.status, "no triton.runtime.interpreter._LangPatchScope; install one from 3.6" in str(verdict)) == (
        "inconclusive",
        True,
    ), str(verdict)


def test_each_configuration_is_a_case():
    verdict = check_tanh("one block size")
    assert (verdict.status, verdict.reason) == ("fail", "wrong under another autotune configuration")
    assert {finding.variation_id for finding in verdict.findings} == {"launch.config=1", "launch.config=2"}


def test_a_missing_reset_to_zero_fails_every_time():
    def checked(kernel):
        return check_kernel(kernel, reference=torch.sum, args=drawn(100, grad=False), vary=False, backward=False)

    forgetful = kernels.summing()
    for verdict in (checked(forgetful), checked(forgetful)):
        assert (verdict.status, verdict.findings[0].variation_id) == ("fail", "launch.tuning")
        assert "reset_to_zero" in str(verdict)
    assert checked(kernels.summing(reset_to_zero=["total"]))


@pytest.mark.slow
def test_a_stray_read_is_a_finding_with_its_line():
    source, first = inspect.getsourcelines(kernels)
    line = next(number for number, text in enumerate(source, max(first, 1)) if text.endswith("tl.load(x + at)\n"))
    finding = check_tanh("unmasked load", vary="size").findings[0]
    assert (finding.kind, finding.severity) == ("out_of_bounds", "fail")
    assert f"triton_kernels.py:{line} reads outside its tensors, probably past the end of x" in finding.message
    with pytest.raises(IndexError, match="reads outside"), interpreted():
        kernels.tanh(torch.ones(5), "unmasked load")


def test_a_pass_names_the_kernels_lines_that_never_ran():
    assert [place.rpartition(" ")[2] for place in check_tanh().coverage.never_run] == ["(_tanh)"]


@pytest.mark.slow
def test_no_stand_in_outlives_the_check():
    import triton.language as tl
    from triton.runtime import autotuner, interpreter, jit

    def state():
        owners = (
            torch.Tensor,
            torch.nn.Module,
            tl,
            tl.core,
            tl.tensor,
            interpreter,
            jit.JITFunction,
            autotuner.Autotuner,
        )
        return [dict(vars(owner)) for owner in owners], type(torch), type(torch.cuda), dict(kernels._tanh.cache)

    check_tanh()  # it may import modules
    before = state()
    assert not check_tanh("unmasked load", vary="size")
    assert state() == before
    assert not torch.ones(1).is_cuda
