"""The example kernels, each right and with a bug, through the `peat` command's own loader."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from command import peat

KERNELS = "peat_lightning.recipes.kernels"
IN_TRITON = [
    ("triton_rms_norm:rms_norm", "rms_norm", "pass", None),
    ("triton_rms_norm:rms_norm_assuming_dense_gradient", "rms_norm", "fail", "a sliced dO"),
    ("liger:rms_norm", "rms_norm", "pass", None),
    ("liger:rms_norm_in_place", "rms_norm", "fail", "changed dO in place"),
    ("liger:layer_norm", "layer_norm", "pass", None),
    ("liger:layer_norm_with_fixed_eps", "layer_norm", "fail", "another eps"),
]
CHECK_ALL = """
import sys
from peat_lightning import check_kernel
from peat_lightning.cli.user_code import load_function

recording, device, *dtypes = sys.argv[1:]
for source, op, status, words in {cases!r}:
    for dtype in dtypes:
        # In the interpreter, which is slow, a kernel meets only the family that its fault needs.
        vary = device != "cpu" or {{"a sliced dO": "layout", "another eps": "option"}}.get(words, False)
        kernel = load_function("{kernels}." + source)
        verdict = check_kernel(kernel, recording, op=op, dtype=dtype, device=device, steps=6, vary=vary)
        assert verdict.status == status and (words or "") in str(verdict), f"{{source}}: {{verdict}}"
        print(source)
"""


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_triton_and_liger(every_op, device):
    pytest.importorskip("liger_kernel")
    # In a process of its own, since Triton reads the variable when it is first imported.
    environment = os.environ | ({"TRITON_INTERPRET": "1"} if device == "cpu" else {})
    dtypes = ["float16"] if device == "cpu" else ["float32", "float16", "bfloat16"]
    command = [sys.executable, "-c", CHECK_ALL.format(cases=IN_TRITON, kernels=KERNELS), every_op, device, *dtypes]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    assert len(ran.stdout.splitlines()) == len(IN_TRITON) * len(dtypes)


def exit_codes(recording, module, op, tmp_path, *flags):
    def check(name):
        return peat("check", recording, f"{KERNELS}.{module}:{name}", "--op", op, "--repro", tmp_path, *flags).code

    return check(op), check(f"racy_{op}")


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


FOUND_IN_LIGER = """
from zoo.interpreter import stand_in
stand_in()
from real_kernels import verdict_on
from zoo.real import REAL
CASES = {"Liger cross-entropy": "layout", "Liger linear cross-entropy": "sequence", "fla recurrent HGRN": "sequence"}
for name, family in CASES.items():
    print(verdict_on(REAL[name], "float32", "cpu", vary=family))
"""


@pytest.mark.slow
def test_kernels_that_others_wrote():
    """The two faults are Liger 0.8.7's."""
    pytest.importorskip("fla")
    if importlib.metadata.version("liger_kernel") != "0.8.7":
        pytest.skip("needs Liger 0.8.7")
    benchmarks = Path(__file__).parents[1] / "benchmarks"
    ran = subprocess.run([sys.executable, "-c", FOUND_IN_LIGER], cwd=benchmarks, capture_output=True, text=True)
    titles = [line.split()[0] for line in ran.stdout.splitlines() if not line.startswith(" ")]
    assert titles == ["FAIL", "FAIL", "PASS"], ran.stdout + ran.stderr[-3000:]
    assert all(words in ran.stdout for words in ("a transposed input", "(grad of weight), with a frozen input"))
