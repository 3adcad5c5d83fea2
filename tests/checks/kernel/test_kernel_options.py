"""The verdict's contract checks, options, words and reproducer."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from command import peat
from harness import EveryOp, Spy, examples, same_bits, scalars, seeded
from layers import LAYERS
from peat_lightning import (
    PEATCallback,
    PlaybackRecorder,
    Recording,
    Swap,
    Window,
    assert_kernel,
    check_kernel,
    write_report,
)
from peat_lightning.support.messages import PeatError, PeatWarning
from peat_lightning.verdict.crashes import DeviceError
from zoo import faulty, parts
from zoo.parts import in_fp32, on_gradient

linear = in_fp32(F.linear)


def found(verdict, severity=None):
    return {(f.kind, f.phase) for f in verdict.findings if f.severity == (severity or verdict.status)}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_layer_can_be_judged(lightning, tmp_path, name):
    op, build, shape = LAYERS[name]
    lightning.fit(
        PlaybackRecorder(tmp_path / "r"), net=seeded(lambda: Spy(build(), shape)), data=examples(shape), steps=2
    )
    own = {
        "batch_norm": parts.batch_norm_through(parts.two_pass),
        "group_norm": parts.group_norm_through(parts.two_pass),
    }
    right = own.get(op) or in_fp32(getattr(F, op))
    for turn, dtype in enumerate(("float32", "float16", "bfloat16")):
        verdict = assert_kernel(right, tmp_path / "r", op=op, dtype=dtype, vary=turn == list(LAYERS).index(name) % 3)
        assert (verdict.coverage.refused_variations, verdict.coverage.untested) == ((), ())
        assert (
            check_kernel(lambda *args: right(*args) * 1.25, tmp_path / "r", op=op, dtype=dtype, vary=False).status
            == "fail"
        )


def changes_input(x, weight, bias):
    output = linear(x.clone(), weight, bias)
    x.data.zero_()
    return output


def with_nan(x, weight, bias):
    return linear(x, weight, bias).index_fill(-1, torch.tensor(1), torch.nan)


@pytest.mark.parametrize(
    ("kernel", "kind", "phase"),
    [
        (changes_input, "mutation", "fwd"),
        (lambda x, w, b: linear(x.mul_(1), w, b), "mutation", "fwd"),
        (lambda x, w, b: linear(x, w, b).flatten(), "shape", "fwd"),
        (lambda x, w, b: (linear(x, w, b),), "shape", "fwd"),
        (lambda x, w, b: linear(x, w, b).double(), "dtype", "fwd"),
        (lambda x, w, b: linear(x, w, b.detach()), "missing_gradient", "weight_grad"),
        (lambda x, w, b: linear(x.detach(), w, b), "missing_gradient", "input_grad"),
        (with_nan, "nonfinite", "fwd"),
    ],
)
def test_a_broken_contract_fails(every_op, kernel, kind, phase):
    verdict = check_kernel(kernel, every_op, op="linear")
    assert verdict.status == "fail"
    assert (kind, phase) in found(verdict)


def test_a_forward_only_kernel(every_op):
    def forward_only(*args):
        return linear(*args).detach()

    assert "backward=False" in str(check_kernel(forward_only, every_op, op="linear"))
    coverage = assert_kernel(forward_only, every_op, op="linear", backward=False).coverage
    assert (coverage.phases, coverage.untested) == (("fwd",), ("input_grad", "weight_grad"))


def test_refusing_a_variation_is_no_failure_and_refusing_a_recorded_call_is_no_pass(every_op):
    def picky(x, weight, bias):
        assert x.is_contiguous()
        return linear(x, weight, bias)

    def wide_only(x, weight, bias):
        assert len(weight) % 8 == 0, "needs a multiple of 8"
        return linear(x, weight, bias)

    assert "a sliced input" in assert_kernel(picky, every_op, op="linear").coverage.refused_variations
    verdict = check_kernel(wide_only, every_op, op="linear")
    assert (verdict.status, verdict.coverage.judged, verdict.coverage.refused) == ("inconclusive", 4, 4)
    assert verdict.findings[0].layer == "net.head"
    assert "weight (3, 96)" in verdict.findings[0].message
    assert check_kernel(wide_only, every_op, op="linear", allow="refusal").status == "pass"
    assert check_kernel(wide_only, every_op, op="linear", layers="head", allow="refusal").status == "inconclusive"
    with pytest.raises(AssertionError, match="needs a multiple of 8"):
        assert_kernel(wide_only, every_op, op="linear")


def test_a_device_error_is_not_a_refusal(every_op):
    def crashes(x, weight, bias):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(DeviceError):
        check_kernel(crashes, every_op, op="linear")


def test_differences_inside_the_budget_are_a_note(every_op):
    generator = torch.Generator().manual_seed(0)

    def atomics(x, weight, bias):
        order = torch.randperm(x.shape[-1], generator=generator)
        return F.linear(x[..., order], weight[:, order], bias)

    assert ("nondeterminism", "fwd") in found(assert_kernel(atomics, every_op, op="linear"), "note")


def flushes(x, weight, bias):
    def flush(tensor):
        return tensor * (tensor.abs() >= torch.finfo(tensor.dtype).smallest_normal)

    output = linear(x, on_gradient(weight, flush), bias)
    return output + (flush(output) - output).detach()


@pytest.mark.parametrize(
    ("kernel", "op", "allow", "too_little"),
    [
        (faulty.overwrites_grad_output, "rms_norm", "mutation", "refusal"),
        (parts.linear_through(faulty.tf32_matmul), "linear", "tf32", "mutation"),
        (faulty.in_half, "linear", "fp16", "flush_denormals"),
        (lambda *args: linear(*(None if a is None else a.bfloat16() for a in args)).float(), "linear", "bf16", "tf32"),
    ],
)
def test_allow_waives_what_it_names(every_op, kernel, op, allow, too_little):
    assert check_kernel(kernel, every_op, op=op, allow=[too_little], vary=False).status != "pass"
    assert assert_kernel(kernel, every_op, op=op, allow=[allow]).coverage.allowed == (allow,)


def record_linear(harness, folder, gain=1.0, loss_weight=1.0, **options):
    net = seeded(lambda: Spy(nn.Linear(32, 24, bias=False), (32,)))
    net.gain.data *= gain
    net.register_forward_hook(lambda module, inputs, output: output * loss_weight)
    harness.fit(PlaybackRecorder(folder), net=net, data=examples((32,)), steps=2, lr=0.0, **options)
    return folder


def test_flushed_denormals_can_be_allowed(lightning, tmp_path):
    recording = record_linear(lightning, tmp_path / "r", gain=2e-4)
    assert check_kernel(flushes, recording, op="linear", dtype="fp16").status != "pass"
    assert_kernel(flushes, recording, op="linear", dtype="fp16", allow="flush_denormals")


@pytest.mark.parametrize(
    ("options", "words"), [({"gain": 1e6}, "overflows float16"), ({"loss_weight": 0.0}, "all zeros")]
)
def test_what_cannot_be_judged_is_inconclusive(lightning, tmp_path, options, words):
    verdict = check_kernel(
        linear, record_linear(lightning, tmp_path / "r", **options), op="linear", dtype=torch.float16
    )
    assert verdict.status == "inconclusive"
    assert words in str(verdict)


def test_fp16_gradients_are_loss_scaled(lightning, tmp_path):
    recording = record_linear(lightning, tmp_path / "r", loss_weight=1e-9)
    assert_kernel(linear, recording, op="linear", dtype="float16")
    assert check_kernel(faulty.zero_weight_gradient, recording, op="linear", dtype="float16").status == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("power", [-20, -7, 0, 9, 20])
def test_scaling_the_gradient_changes_no_verdict(lightning, tmp_path, every_op, power):
    net = seeded(EveryOp)
    net.head.register_forward_hook(lambda module, inputs, output: on_gradient(output, lambda grad: grad * 2.0**power))
    for name, model in (("scaled", net), ("plain", seeded(EveryOp))):
        lightning.fit(PlaybackRecorder(tmp_path / name), net=model, data=examples((4, 12, 12)), steps=1)
    kernels = [(linear, "linear"), (faulty.rounded_split_k, "linear"), (parts.hugging_face_rms_norm, "rms_norm")]
    for kernel, op in [*kernels, (parts.layer_norm_through(faulty.mean_without_gradient), "layer_norm")]:
        for dtype in ("float32", "bfloat16"):
            scaled, plain = (
                check_kernel(kernel, tmp_path / name, op=op, dtype=dtype, vary=power == -20 and kernel is linear)
                for name in ("scaled", "plain")
            )
            assert scaled.findings == plain.findings
            assert scaled.coverage.budget_used == pytest.approx(plain.coverage.budget_used)


@pytest.mark.slow
def test_the_default_dtype_is_what_the_layer_ran_in(lightning, tmp_path):
    options = {"net": seeded(EveryOp), "data": examples((4, 12, 12)), "steps": 1, "precision": "bf16-mixed"}
    lightning.fit(PlaybackRecorder(tmp_path / "r"), **options)
    assert assert_kernel(linear, tmp_path / "r", op="linear").coverage.dtypes == ("bfloat16",)
    norm = assert_kernel(in_fp32(F.layer_norm), tmp_path / "r", op="layer_norm")
    assert norm.coverage.dtypes == ("bfloat16", "float32")  # the CPU's autocast leaves norms alone
    mixed = assert_kernel(parts.hugging_face_rms_norm, tmp_path / "r", op="rms_norm", dtype="bf16", param_dtype="fp32")
    assert mixed.coverage.dtypes == ("bfloat16", "float32")


def spoiled(index):
    def kernel(x, weight, bias):
        output = linear(x, weight, bias)
        factor = torch.ones_like(output).reshape(-1, output.shape[-1])
        factor[index] = 1.5
        return output + (output * (factor.view_as(output) - 1)).detach()

    return kernel


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ((5, 7), "in one element (row 5, column 7)"),
        ((9,), "only in row 9"),
        ((slice(None), -1), "only in the last column"),
        ((slice(None), slice(64, None)), "the last 32 of 96 columns (perhaps the tail after blocks of 64)"),
        ((slice(15, None, 16),), "rows 15, 31 and others that lie a multiple of 16 apart"),
        ((slice(None),), "the result is 1.5 times the reference"),
    ],
    ids=str,
)
def test_the_diagnosis_says_where(every_op, index, words):
    verdict = check_kernel(spoiled(index), every_op, op="linear", layers="tokens", vary=False)
    assert (verdict.status, found(verdict)) == ("fail", {("mismatch", "fwd")})
    assert words in verdict.findings[0].message


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 8), (torch.float16, 11)])
def test_the_diagnosis_counts_the_bits_that_are_left(every_op, dtype, bits):
    verdict = check_kernel(lambda *args: linear(*args).to(dtype).float(), every_op, op="linear", backward=False)
    assert verdict.status == "imprecise"
    assert float(verdict.findings[0].message.split("about ")[1].split()[0]) == pytest.approx(bits, abs=1)
    assert "FP16-like" in str(verdict)


@settings(max_examples=15)
@given(st.integers(0, 99), st.sampled_from([300, 5000]), st.sampled_from(["normal", "positive", "heavy", "sparse"]))
def test_the_budget_admits_a_serial_sum(seed, length, kind):
    from peat_lightning.budgets.budget import FP32_UNIT
    from peat_lightning.budgets.derived.rounding import Rounding

    terms = torch.randn(length, 200, generator=torch.Generator().manual_seed(seed))
    terms = {"normal": terms, "positive": terms.abs(), "heavy": terms**7, "sparse": terms * (terms.abs() > 2.5)}[kind]
    wide = terms.double()
    limit = Rounding(FP32_UNIT, 0).fp32_sum(length, wide.sum(0), wide.abs().sum(0), wide.norm(dim=0))
    assert ((torch.from_numpy(terms.numpy().cumsum(0)[-1]) - wide.sum(0)).abs() <= limit).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "conv3d"}, "holds no op='conv3d'"),
        ({"op": "liner"}, "'liner' is not known"),
        ({"op": "conv2d"}, r"cannot be called as conv2d\(input, weight, bias, stride"),
        ({"op": "linear", "dtype": "int8"}, "'int8'"),
        ({"op": "linear", "allow": ["everything"]}, "'everything'"),
        ({"op": "linear", "steps": 1}, "0, 2, 4, 6"),
    ],
)
def test_bad_arguments(every_op, options, message):
    with pytest.raises(PeatError, match=message):
        check_kernel(changes_input, every_op, **options)


KERNEL_FILE = """
import torch
import torch.nn.functional as F

def right(x, weight, bias):
    print("chatter")
    return F.linear(x.float(), weight.float(), bias.float()).to(x.dtype)

def ignores_strides(x, weight, bias):
    return right(x, weight.as_strided(weight.shape, weight.contiguous().stride()), bias)

def truncates(x, weight, bias):
    exact = F.linear(x.float(), weight.float(), bias.float())
    return (exact + ((exact.view(torch.int32) & -65536).view(torch.float32) - exact).detach()).to(x.dtype)

def refuses(x, weight, bias):
    raise NotImplementedError
"""


@pytest.mark.slow
def test_the_command_and_its_reproducer(every_op, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my kernels").mkdir()
    (tmp_path / "my kernels/ours.py").write_text(KERNEL_FILE)
    shutil.copy("my kernels/ours.py", "ours_here.py")

    def check(kernel, *flags):
        return peat("check", every_op, kernel, "--op", "linear", "--dtype", "bfloat16", *flags)

    document = json.loads((passed := check("ours_here:right", "--json")).out)
    assert (passed.code, document["status"], document["coverage"]["judged"]) == (0, "pass", 8)
    assert not (tmp_path / "peat-repro").exists()
    assert [check(f"ours_here:{name}").code for name in ("refuses", "absent")] == [3, 2]
    for name in ("ignores_strides", "truncates"):
        ran = check(f"my kernels/ours.py:{name}", "--repro", name, "--report", "r.html")
        assert ran.code == 1
        assert f"reproduce: pytest {name}/test_{name}.py" in ran.out
        assert sorted(path.name for path in (tmp_path / name).iterdir()) == [f"test_{name}.py"]
        assert "Map of the error" in (tmp_path / "r.html").read_text()
        assert "import peat" not in (tmp_path / name / f"test_{name}.py").read_text()

    def reproduce():
        command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib", "ignores_strides", "truncates"]
        return subprocess.run(
            command, capture_output=True, text=True, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        ).stdout

    assert "2 failed" in reproduce()
    (tmp_path / "my kernels/ours.py").write_text(KERNEL_FILE + "\nignores_strides = truncates = right\n")
    assert "2 passed" in reproduce()


@pytest.mark.slow
def test_a_layers_name_stays_text_in_the_reproducer_and_the_report(lightning, tmp_path):
    name = '<b>"""\nraise SystemExit #'
    net = Spy(nn.Sequential(), (4,))
    net.layer.add_module(name, nn.Linear(4, 4))
    lightning.fit(PlaybackRecorder(tmp_path / "r"), net=net, data=examples((4,)), steps=1)
    verdict = check_kernel(with_nan, tmp_path / "r", op="linear")
    names = {}
    exec(verdict.write_reproducer(tmp_path / "repro").read_text(), names)
    assert name in names["CASE"]["finding"]
    assert "<b>" not in write_report({"ours": verdict, "again": verdict}, tmp_path / "r.html").read_text()


def doubled(x, weight, bias):
    return 2 * F.linear(x, weight, bias)


def test_a_swap_trains_through_the_kernel_inside_its_window(either):
    net, peat_callback = (
        seeded(lambda: Spy(nn.Linear(6, 5, bias=False), (6,))),
        PEATCallback(Swap(doubled, op="linear", window=Window.steps(2, 4))),
    )
    with pytest.warns(PeatWarning, match="at step 2: FAIL"):
        fitted = either.fit(peat_callback, net=net, data=examples((6,)))
    for step, factor in enumerate([1, 1, 2, 2, 1, 1, 1, 1]):
        seen = {name: tensors[step] for name, tensors in net.seen.items()}
        torch.testing.assert_close(seen["O"], factor * seen["A"] @ seen["W"].T)
        torch.testing.assert_close(seen["dW"], factor * seen["dO"].T @ seen["A"])
    assert list(scalars(fitted.folder)["peat_verdict/swap-linear/status"].values()) == [3, 3]
    assert {step: verdict.status for step, verdict in peat_callback.verdicts["swap-linear"].items()} == {
        2: "fail",
        3: "fail",
    }


@pytest.mark.parametrize("status", ["pass", "fail", "inconclusive"])
@pytest.mark.filterwarnings("ignore:Swap.*(FAIL|INCONCLUSIVE)")
def test_a_swap_in_shadow_leaves_training_untouched(either, tmp_path, status):
    def kernel(x, weight, bias):
        torch.rand(3)
        assert status != "inconclusive"
        return changes_input(x, weight, bias) if status == "fail" else F.linear(x, weight, bias)

    callback = PEATCallback(Swap(kernel, op="linear", shadow=True))
    assert same_bits(either.fit(callback, PlaybackRecorder(tmp_path / "r")).state, either.fit().state)
    assert {verdict.status for verdict in callback.verdicts["swap-linear"].values()} == {status}
    assert Recording(tmp_path / "r")._archive.manifest.faults == []


def test_a_swapped_batch_norm_updates_the_statistics_once(lightning):
    swapped = lightning.fit(PEATCallback(Swap(F.batch_norm, op="batch_norm")))
    assert same_bits(swapped.state, lightning.fit().state)


def test_a_strict_check_gives_a_norm_no_allowance_for_held_terms(every_op):
    def one_channel_off(x, shape, weight, eps):
        def nudge(gradient):
            return gradient.index_add(0, gradient.abs().argmin()[None], gradient.std()[None] * 2**-7)

        return F.rms_norm(x.float(), shape, on_gradient(weight.float(), nudge), eps).to(x.dtype)

    verdict = check_kernel(one_channel_off, every_op, op="rms_norm", dtype="bfloat16", strict=True)
    assert {finding.output for finding in verdict.findings} == {"dW"}


right_batch_norm = parts.batch_norm_through(parts.two_pass)


def recomputes_in_backward(*args):
    def recompute(gradient):
        right_batch_norm(*args)

    return on_gradient(right_batch_norm(*args), recompute)


def fails_on_a_repeat():
    seen = set()

    def kernel(x, weight, bias):
        key = (x.sum().item(), x.stride())
        assert key not in seen
        seen.add(key)
        return linear(x, weight, bias)

    return kernel


@pytest.mark.parametrize(
    ("kernel", "op", "status", "words"),
    [
        (
            lambda x, w, b, stride, padding, dilation, groups: F.conv2d(x, w, b, stride, padding),
            "conv2d",
            "fail",
            "another dilation",
        ),
        (lambda *args: right_batch_norm(*args[:6], 0.1, args[7]), "batch_norm", "fail", "another momentum"),
        (
            recomputes_in_backward,
            "batch_norm",
            "fail",
            "again",
        ),
        (fails_on_a_repeat(), "linear", "inconclusive", "a repeated call"),
    ],
)
def test_ignored_arguments_and_misplaced_state(every_op, kernel, op, status, words):
    verdict = check_kernel(kernel, every_op, op=op)
    assert (verdict.status, words in str(verdict)) == (status, True)


@pytest.mark.slow
def test_a_transformed_convolution_can_be_allowed(lightning, tmp_path):
    def by_fft(x, weight, bias, stride, padding, dilation, groups):
        assert (stride, padding, dilation, groups) == ((1, 1), (0, 0), (1, 1), 1)
        size = x.shape[2:]
        product = torch.einsum("nchw,ochw->nohw", torch.fft.rfft2(x), torch.fft.rfft2(weight, size).conj())
        return torch.fft.irfft2(product, size)[..., :-2, :-2] + bias[:, None, None]

    net = seeded(lambda: Spy(nn.Conv2d(2, 4, 3), (2, 8, 8)))
    net.gain.data[:, :4] = 0
    net.layer.bias.data.zero_()
    lightning.fit(PlaybackRecorder(tmp_path / "r"), net=net, data=examples((2, 8, 8)), steps=1)
    assert check_kernel(by_fft, tmp_path / "r", op="conv2d").status != "pass"
    assert_kernel(by_fft, tmp_path / "r", op="conv2d", allow="winograd")
    assert check_kernel(lambda *a: 1.001 * by_fft(*a), tmp_path / "r", op="conv2d", allow="winograd").status == "fail"


def test_a_swapped_kernel_returns_the_layers_dtype(lightning):
    net = seeded(lambda: Spy(nn.Sequential(LAYERS["gemma"][1](), nn.Linear(8, 2)), (3, 8)))
    net.register_forward_pre_hook(lambda module, inputs: torch.set_default_dtype(torch.float32))
    callback = PEATCallback(Swap(parts.hugging_face_rms_norm, op="rms_norm"))
    lightning.fit(callback, net=net, data=examples((3, 8)), steps=1, precision="bf16-true")
    assert callback.verdicts["swap-rms_norm"][0].status == "pass"
