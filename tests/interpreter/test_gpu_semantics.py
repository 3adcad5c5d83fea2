"""A pass in the interpreter must hold on a GPU: it compiles there, and computes as it would there."""

import inspect
import math
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from peat_lightning import Verdict, check_kernel, interpreted
from zoo.public_bugs import drawn

kernels = pytest.importorskip("gpu_kernels")
pytestmark = pytest.mark.cpu_only
check = partial(check_kernel, vary=False, backward=False)


def check_elementwise(how="", reference=torch.clone, dtype=torch.float32, make=None, **options):
    args = drawn((4, 32), dtype=dtype, grad=False)
    return check(lambda x: kernels.elementwise(x, how, make), reference=reference, args=args, **options)


def check_product(a, b, allow=(), **how):
    def reference(a, b):
        return a.int() @ b.int() if a.dtype == torch.int8 else a.float() @ b.float()

    return check(lambda a, b: kernels.product(a, b, **how), reference=reference, args=(a, b), allow=allow)


def factors(rows, terms, dtype=torch.float32):
    return [(4 * tensor).to(dtype) for tensor in drawn((rows, terms), (terms, rows), grad=False)]


@pytest.mark.parametrize(
    ("how", "reference", "words"),
    [
        ("tanh", torch.tanh, r"bfloat16.*takes no such dtype.*libdevice\.tanh\(values\)"),
        ("a loop that widens", torch.clone, "Loop-carried variable values"),
    ],
)
def test_what_compiles_for_no_gpu_fails_with_the_compilers_message(how, reference, words):
    verdict = check_elementwise(how, reference, torch.bfloat16)
    assert (verdict.status, verdict.reason) == ("fail", "does not compile on the given call")
    assert re.search(words, verdict.findings[0].message), str(verdict)
    in_fp32 = check_elementwise(how, reference)
    assert (in_fp32.status, in_fp32.coverage.compiled_for) == ("pass", ("sm80", "sm90", "gfx90a")), str(in_fp32)


def test_the_assembler_is_asked_too(capfd):
    before = {*psutil.Process().children()}
    verdict = check_elementwise("an unknown instruction")
    assert (verdict.status, verdict.findings[0].kind, "nonsense" in str(verdict)) == ("fail", "compile_error", True)
    assert (capfd.readouterr(), {*psutil.Process().children()} - before) == (("", ""), set())


def test_a_kernels_own_static_assert_is_a_refusal():
    verdict = check_elementwise("an assertion")
    assert (verdict.status, verdict.findings[0].kind, "no such block" in str(verdict)) == (
        "inconclusive",
        "refusal",
        True,
    )


def test_a_count_of_one_becomes_a_constant():
    args = drawn(32, grad=False)
    verdict = check(
        partial(kernels.elementwise, how="a count of one"), reference=lambda x: x + 0, args=args, vary="size"
    )
    assert (verdict.reason, verdict.findings[0].variation_id) == ("does not compile at another size", "size.one[x:0]")


def test_a_product_is_as_short_as_each_gpu_allows():
    assert check_product(*factors(16, 8), precision="ieee")
    verdict = check_product(*factors(16, 16, torch.int8))
    assert verdict.status == "fail"
    assert re.search(r"for sm80 or sm90: .*K >= 32.*it compiles for gfx90a.*amd_only", str(verdict)), str(verdict)
    for_amd = check_product(*factors(16, 16, torch.int8), allow="amd_only")
    assert (for_amd.status, for_amd.coverage.compiled_for) == ("pass", ("gfx90a",))
    assert "sm80 and sm90 (it does not compile there)" in str(for_amd).splitlines()[0]


@pytest.mark.slow
def test_shared_memory_is_held_to_each_gpus():
    operands = factors(64, 256, torch.float16)  # 64 KiB for each stage
    some, none = (check_product(*operands, num_stages=stages) for stages in (3, 6))
    assert (some.status, some.coverage.compiled_for) == ("pass", ("sm80", "sm90")), str(some)
    assert "for gfx90a: it needs 128 KiB of shared memory, and that GPU has 64 KiB" in str(some)
    assert Verdict.from_dict(some.to_dict()).coverage == some.coverage
    assert (none.status, none.findings[0].kind) == ("fail", "compile_error")
    tuned = check_product(*operands, kernel=kernels.tuned_product(6, 3))
    assert (tuned.status, tuned.coverage.compiled_for) == ("pass", ("sm80", "sm90")), str(tuned)


@pytest.mark.parametrize("seconds", [30, 0])
def test_an_autotuner_raises_on_a_configuration_that_is_wrong(seconds):
    verdict = check(kernels.copy_with_a_bad_config, reference=torch.clone, args=drawn(32, grad=False), seconds=seconds)
    if seconds:
        assert (verdict.status, "power of 2" in str(verdict)) == ("fail", True)
    else:
        assert "whether 1 more launch setting would compile (out of time" in str(verdict).splitlines()[0]


@pytest.mark.slow
def test_kernels_that_were_defined_for_tritons_own_interpreter_are_compiled(tmp_path):
    program = """from test_gpu_semantics import *
print(check_elementwise("tanh", torch.tanh, torch.bfloat16).reason)
print(check(partial(kernels.row_sums, how="other"), reference=lambda x: x.sum(1), args=[torch.rand(2, 8)]).coverage)"""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert re.match(r"does not compile on the given call\n.*compiled for sm80, sm90, gfx90a", ran.stdout), ran.stdout


@pytest.mark.parametrize(
    ("make", "status"),
    [
        (lambda x: torch.empty(x.shape), "fail"),
        (lambda x: torch.empty_like(torch.zeros(x.shape, dtype=torch.half).to(x.dtype)).view(x.shape), "fail"),
        (lambda x: torch.ones(x.shape, dtype=torch.int32).cumsum(0).float() - 1, "fail"),
        (lambda x: (y := torch.empty(x.shape), y.to(x.device))[0], "fail"),
        (lambda x: torch.from_numpy(np.zeros(x.shape, np.float32)), "fail"),
        (lambda x: torch.empty(x.shape).to(x.device), "pass"),
        (lambda x: (torch.zeros(x.shape).double() + 1).to(x.device, x.dtype) * 2, "pass"),
        (lambda x: torch.tensor(2.0) * x, "pass"),
        (lambda x: torch.empty(x.shape).type_as(x), "pass"),
        (lambda x: torch.as_tensor(torch.empty(x.shape), device="cuda"), "pass"),
        (lambda x: y if (y := torch.empty(x.shape)).is_cuda else y.cuda(), "pass"),
        (lambda x: torch.empty(x.shape, device="cpu"), "pass"),  # as a device that was chosen on import reads
    ],
)
def test_an_output_with_no_device_lies_on_the_cpu(make, status):
    verdict = check_elementwise(make=make)
    assert (verdict.status, "made with no device=" in str(verdict)) == (status, status == "fail"), str(verdict)


def test_a_product_is_cut_to_tf32_as_the_matrix_unit_cuts_it():
    a, b = factors(16, 16)
    cut_a, cut_b = (torch.ldexp((m * 2**11).trunc(), e - 11).double() for m, e in map(torch.frexp, (a, b)))
    with interpreted():
        results = {name: kernels.product(a, b, name).double() for name in (None, "ieee", "tf32x3", "bf16x3", "bf16x6")}
    torch.testing.assert_close(results[None], cut_a @ cut_b, rtol=0, atol=1e-4)
    errors = {name: float((result - a.double() @ b.double()).abs().max()) for name, result in results.items()}
    assert max(errors["ieee"], errors["tf32x3"], errors["bf16x6"]) < 1e-4 < errors["bf16x3"] < 1e-2 < errors[None]


def test_tf32_is_imprecise_and_names_its_waiver():
    verdict = check_product(*factors(16, 32))
    assert (verdict.status, verdict.waivers) == ("imprecise", ("tf32",)), str(verdict)
    assert 'with input_precision="ieee" it passes' in verdict.findings[0].message
    assert check_product(*factors(16, 32), allow="tf32")
    assert check_product(*factors(16, 32), precision="ieee")


def test_tf32_hides_no_finer_fault():
    verdict = check(lambda a, b: kernels.product(a, b) * 1.0001, reference=torch.mm, args=factors(16, 32))
    assert (verdict.status, "1.0001 times the reference" in str(verdict)) == ("fail", True), str(verdict)


@example(math.nan, torch.int64)
@example(math.nan, torch.int32)
@example(200.0, torch.int8)
@given(st.floats(width=32), st.sampled_from([torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]))
def test_a_cast_to_an_integer_saturates_as_the_instruction_does(number, dtype):
    """Triton's PTX has `cvt.rzi.s16.f32` or `cvt.rzi.u16.f32` for 8 bits, and stores the low byte."""
    limits = torch.iinfo({torch.int8: torch.int16, torch.uint8: torch.uint16}.get(dtype, dtype))
    whole = limits.min * (dtype == torch.int64) if math.isnan(number) else int(max(min(number, limits.max), limits.min))
    with interpreted():
        result = kernels.elementwise(torch.tensor([number, 0]), dtype=dtype)
    assert int(result[0]) == int(torch.tensor(whole).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("how", ["other", "one lane", "where", "block pointer", "neither"])
def test_an_undefined_lane_must_not_reach_a_result(how, dtype):
    def reference(x):
        return x.sum(1).to(dtype)

    checked = partial(check, partial(kernels.row_sums, how=how), reference=reference, args=factors(4, 8, dtype)[:1])
    verdict = checked(vary="size.odd[x:1]")
    assert bool(verdict) == (how != "neither"), str(verdict)
    if how == "neither":
        line = 1 + inspect.getsource(kernels).partition("# undefined")[0].count("\n")
        assert f"gpu_kernels.py:{line} has no other=" in verdict.findings[0].message
        assert checked(vary="size.odd[x:1]", allow=verdict.waivers).status == "pass"


def test_a_launch_has_a_whole_grid_and_at_most_1024_threads():
    def copy(x, grid=1, **options):
        kernels._elementwise[(grid,)](x, y := torch.empty_like(x), len(x), "", 32, **options)
        return y

    checked = partial(check, reference=torch.clone, args=drawn(32, grad=False))
    assert "holds a float" in checked(lambda x: copy(x, 32 / 32)).findings[0].message
    assert checked(lambda x: copy(x, num_warps=32)).coverage.compiled_for == ("sm80", "sm90")
    assert checked(lambda x: copy(x, num_warps=64)).status == "fail"


def test_each_alignment_of_the_given_call_is_compiled():
    def twice(a, b):
        kernels.product(*(torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape) for t in (a, b)), num_stages=6)
        return kernels.product(a, b, num_stages=6)

    verdict = check(twice, reference=lambda a, b: a.float() @ b.float(), args=factors(64, 256, torch.float16))
    assert (verdict.status, "shared memory" in str(verdict)) == ("fail", True)


def test_a_loop_that_never_ends_is_cut_off():
    def kernel(x):
        return kernels.elementwise(x, "halving")

    verdict = check(kernel, reference=lambda x: x + 0, args=drawn((4, 32), grad=False), vary="size", seconds=1)
    assert (verdict.status, verdict.coverage.out_of_time > 0) == ("pass", True), str(verdict)


def test_another_thread_is_shown_no_gpu_and_no_child_needs_a_status():
    seen = []

    def make(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append((x.is_cuda, pool.submit(lambda: x.is_cuda).result()))
        return torch.empty_like(x)

    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert check_elementwise(make=make).coverage.compiled_for == ("sm80", "sm90", "gfx90a")
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert {*seen} == {(True, False)}
