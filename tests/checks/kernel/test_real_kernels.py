"""The example kernels, each right and with a bug, through the `peat` command's own loader."""

import importlib.metadata
import os
import shutil

import pytest

from command import peat
from peat_lightning import check_kernel
from peat_lightning.cli.user_code import load_function

KERNELS = "peat_lightning.recipes.kernels"
IN_TRITON = [
    ("triton_rms_norm:rms_norm", "rms_norm", "pass", None),
    ("triton_rms_norm:rms_norm_assuming_dense_gradient", "rms_norm", "fail", "a sliced dO"),
    ("liger:rms_norm", "rms_norm", "pass", None),
    ("liger:rms_norm_in_place", "rms_norm", "fail", "changed dO in place"),
    ("liger:layer_norm", "layer_norm", "pass", None),
    ("liger:layer_norm_with_fixed_eps", "layer_norm", "fail", "another eps"),
]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("source", "op", "status", "words"), IN_TRITON)
def test_triton_and_liger(every_op, device, source, op, status, words):
    pytest.importorskip("liger_kernel")
    # In the interpreter, which is slow, a kernel meets only the family that its fault needs.
    vary = device != "cpu" or {"a sliced dO": "layout", "another eps": "option"}.get(words, False)
    for dtype in ["bfloat16"] if device == "cpu" else ["float32", "float16", "bfloat16"]:
        kernel = load_function(f"{KERNELS}.{source}")
        verdict = check_kernel(kernel, every_op, op=op, dtype=dtype, device=device, steps=6, vary=vary, seconds=300)
        assert (verdict.status, (words or "") in str(verdict)) == (status, True), str(verdict)


def exit_codes(recording, module, op, tmp_path, *flags):
    def check(name):
        return peat("check", recording, f"{KERNELS}.{module}:{name}", "--op", op, "--repro", tmp_path, *flags).code

    return check(op), check(f"racy_{op}")


@pytest.mark.slow
@pytest.mark.parametrize("op", ["linear", "conv2d"])
def test_the_emulated_race(every_op, op, tmp_path):
    assert exit_codes(every_op, "gemm", op, tmp_path) == (0, 1)


@pytest.mark.slow
def test_the_opencl_race(every_op, tmp_path):
    cl = pytest.importorskip("pyopencl")
    try:
        cl.get_platforms()
    except cl.Error:
        if os.environ.get("CI"):
            raise
        pytest.skip("needs an OpenCL driver, such as PoCL")
    assert exit_codes(every_op, "opencl_gemm", "linear", tmp_path) == (0, 1)


needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@needs_nvcc
@pytest.mark.parametrize("racy", [False, True])
def test_the_cuda_gemm_compiles(racy):
    from peat_lightning.recipes.kernels.cuda_gemm import build

    assert callable(build(racy).launch)


@needs_nvcc
@pytest.mark.gpu
def test_the_cuda_race(every_op, tmp_path):
    assert exit_codes(every_op, "cuda_gemm", "linear", tmp_path, "--device", "cuda") == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "words"),
    [
        ("Liger cross-entropy", "layout", "a transposed input"),
        ("Liger linear cross-entropy", "sequence", "(grad of weight), with a frozen input"),
        ("fla recurrent HGRN", "sequence", "PASS"),
    ],
)
def test_kernels_that_others_wrote(name, family, words):
    """The two faults are Liger 0.8.7's."""
    pytest.importorskip("fla")
    if importlib.metadata.version("liger_kernel") != "0.8.7":
        pytest.skip("needs Liger 0.8.7")
    from real_kernels import verdict_on
    from zoo.real import REAL

    assert words in str(verdict_on(REAL[name], "bfloat16", "cpu", vary=family, seconds=300))
