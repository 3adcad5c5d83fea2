"""What a GPU meets first, as far as a CPU can show it: matrix units, FP8, narrow partial sums and global flags."""

import math
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from peat_lightning import (
    Fault,
    PEATCallback,
    PlaybackRecorder,
    assert_kernel,
    attach,
    check_kernel,
    check_model,
    check_recording,
    playback,
)
from peat_lightning.support.flags import narrowing_flags, read_flags, write_flags
from peat_lightning.support.messages import PeatError
from tiled import ATTENTION, drawn, expected_of, tiles_of
from zoo import matrix_units as units
from zoo.parts import Product, in_fp32, linear_through, split_k, truncated

BF16 = torch.bfloat16
TRUTHS = pytest.mark.parametrize(
    "truth", [{"op": "linear"}, {"reference": lambda x, w, b=None: F.linear(x, w, b)}], ids=["op", "reference"]
)


@pytest.fixture
def own_flags():
    before = read_flags()
    yield
    write_flags(before)


@pytest.mark.parametrize(
    ("device", "operands", "data", "waiver"),
    [
        ("V100", "fp16", "positive", None),
        ("H100", "bf16", "positive", None),
        ("MI300", "fp8", "normal", None),
        ("MI250", "fp16", "small", "flush_denormals"),
        ("A100", "tf32", "positive", "tf32"),
        ("H100", "3xtf32", "positive", "tf32"),
    ],
)
def test_a_matrix_unit_passes_or_names_its_waiver(device, operands, data, waiver):
    pytest.importorskip("mmasim")
    import matrix_units

    torch.manual_seed(0)
    for check in matrix_units.checks(device, operands, 1024, data):
        status, waivers, used = matrix_units.outcome(check)
        assert used is not None
        assert waivers in ((), (waiver,))
        assert status in {None: ["pass"], "tf32": ["pass", "imprecise"]}.get(waiver, ["imprecise", "fail"])


def serial_split_k(a, b):
    total = 0
    for left, right in zip(a.chunk(16, 1), b.chunk(16), strict=False):
        total = (total + split_k(left, right, BF16, splits=1)).to(BF16).float()
    return total


def test_allow_bf16_admits_bf16_partial_sums_and_no_wrong_scale():
    args, kernel = drawn((32, 2048), (48, 2048), dtype=BF16), linear_through(serial_split_k)
    for truth in ({"op": "linear"}, {"reference": lambda x, w, b: F.linear(x, w, b)}):
        check = partial(check_kernel, args=[*args, None], vary=False, **truth)
        assert "it would pass with allow='bf16'" in str(check(kernel))
        assert check(kernel, allow="bf16").status == "pass"
        assert check(lambda *args: kernel(*args) * 1.03, allow="bf16").status in ("fail", "imprecise")


def test_allow_bf16_admits_a_prescaled_key():
    def tutorial(query, key, value, *settings, scale, enable_gqa):
        scaled = (key.float() * math.log2(math.e) / 8).to(BF16).float()
        return ((query.float() @ scaled.mT * math.log(2)).softmax(-1) @ value.float()).to(BF16)

    query, key, value = drawn(*[(1, 2, 64, 64)] * 3, dtype=BF16)
    check = partial(
        check_kernel, tutorial, op=ATTENTION, args=[(6 * query).detach().requires_grad_(), key, value], vary=False
    )
    assert check().status == "imprecise"
    assert check(allow="bf16").status == "pass"


def test_the_flags_of_a_gpu_are_named(own_flags):
    cuda = torch.device("cuda")
    assert narrowing_flags(cuda, torch.float32) == {"torch.backends.cudnn.allow_tf32": "tf32"}
    assert narrowing_flags(cuda, BF16) == {"torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction": "bf16"}
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    assert narrowing_flags(cuda, torch.float32) == narrowing_flags(cuda, BF16) == {}


def test_a_verdict_names_the_flag_beside_the_waiver(own_flags):
    kernel = linear_through(lambda a, b: a.bfloat16().double().mm(b.bfloat16().double()).float())
    check = partial(check_kernel, kernel, op="linear", args=drawn((16, 64), (24, 64)), vary=False)
    assert "while this is on" not in str(check())
    torch.set_float32_matmul_precision("medium")
    (flag,) = narrowing_flags(torch.device("cpu"), torch.float32)
    assert f"allow='bf16'\n  PyTorch's own kernels may use that precision while this flag is on: {flag}" in str(check())


@contextmanager
def every_flag():
    torch.set_float32_matmul_precision("medium")
    torch.set_flush_denormal(True)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autograd.set_detect_anomaly(True, check_nan=False), torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_flush_denormal(False)


@pytest.mark.filterwarnings("ignore:Anomaly")
@pytest.mark.parametrize("size", [2**20, 256], ids=["whole", "in tiles"])
@pytest.mark.parametrize("truth", ["linear", lambda x, w: F.linear(x, w).softmax(-1)], ids=["op", "reference"])
def test_no_global_flag_changes_the_reference(truth, size, own_flags):
    args, found = drawn((40, 64), (48, 64)), []
    args[0].data[0] *= 1e-40
    for flags in (nullcontext, every_flag):
        with tiles_of(size), flags():
            reference = expected_of(truth, args)
            found.append((reference.answers, {name: budget.limit for name, budget in reference.budgets.items()}))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.slow
def test_another_default_device_changes_nothing(tmp_path):
    """Nothing can be read from `meta`, so a tensor of ours that follows the default would raise."""
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 6, 3), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 5))
    x, weight, mask, labels = *drawn((3, 4, 8), (5, 8)), torch.ones(3, 4, dtype=torch.bool), torch.arange(12) % 5
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(x, weight, mask, labels, reduction="mean"):
        return F.cross_entropy(((x * mask[..., None]) @ weight.T).flatten(0, 1), labels, reduction=reduction)

    with torch.device("meta"):
        assert_kernel(loss, reference=loss, args=(x, weight, mask, labels))
        assert_kernel(in_fp32(F.scaled_dot_product_attention), op=ATTENTION, args=[x[None]] * 3)
        wrong = check_kernel(lambda x, w, b: F.linear(x, w.roll(1, 0), b), op="linear", args=(x, weight))
        assert wrong.status == "fail"
        assert wrong.write_reproducer(tmp_path, kernel="kernels:linear").exists()
        assert check_model(model, lambda m: setattr(m[1], "eps", 0.1), args=[x]).status == "fail"
        faults = [Fault(error, num_pos=2) for error in ("rv", "bitflip")]
        for callback in (PlaybackRecorder(tmp_path / "r", results=True), PEATCallback(faults, golden=tmp_path / "r")):
            with attach(model, [callback], optimizer=optimizer, log_dir=tmp_path):
                model(x).square().mean().backward()
                optimizer.step()
        assert check_recording(tmp_path / "r").status == "pass"
        assert len(playback(tmp_path / "r"))


def test_a_devices_clean_refusal_of_a_variation_is_only_counted():
    def kernel(x, weight, bias):
        if not x.is_contiguous():
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return F.linear(x, weight, bias)

    verdict = assert_kernel(kernel, op="linear", args=drawn((8, 16), (4, 16)), vary="layout")
    assert verdict.coverage.refused_variations


@pytest.mark.parametrize("block", [256, 32])
@pytest.mark.parametrize("size", [1, 1e-5])
def test_a_scaled_product_is_judged_from_its_quantised_operands(block, size):
    args = [part for values in drawn((24, 256), (16, 256)) for part in units.quantised(values.detach() * size, block)]
    check = partial(check_kernel, reference=units.scaled_product, args=args, backward=False, vary=["layout", "value"])

    def dequantising(a, a_scales, b, b_scales):
        a, b = (
            (t.float().unflatten(1, (s.shape[1], -1)) * s[..., None]).flatten(1).to(BF16)
            for t, s in ((a, a_scales), (b, b_scales))
        )
        return in_fp32(F.linear)(a, b)

    def drops_a_term(a, *rest):
        return units.scaled_product(a.float().index_fill(1, torch.tensor(9), 0), *rest)

    assert check(dequantising).status == "pass"
    assert check(drops_a_term).status == check(lambda *args: dequantising(*args) * 1.012).status == "fail"


def test_scaled_mm_serves_as_a_reference():
    def reference(a, a_scales, b, b_scales):
        return torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=BF16)

    args = [part for values in drawn((16, 64), (32, 64)) for part in units.quantised(values.detach(), 64)]
    args[1::2] = (scales.amax().view(1, 1) for scales in args[1::2])
    try:
        reference(*args)
    except (NotImplementedError, RuntimeError):
        pytest.skip("this torch has no _scaled_mm for the CPU")
    check = partial(check_kernel, reference=reference, args=args, backward=False, vary=False)
    assert check(units.scaled_product).status == "pass"
    assert check(lambda a, s, b, t: units.scaled_product(a, s, b, s)).status == "fail"


def test_an_fp8_weight_adds_no_floor_to_the_budget():
    x, weight = drawn((8, 32), (16, 32), dtype=BF16)
    check = partial(
        check_kernel,
        op="linear",
        args=[(x / 2**20).detach().requires_grad_(), weight.detach().to(units.FP8)],
        vary=False,
    )
    assert check(in_fp32(F.linear)).status == "pass"
    assert check(lambda x, *rest: in_fp32(F.linear)(x.roll(1, 0).detach() + (x - x.detach()), *rest)).status == "fail"
    with pytest.raises(PeatError, match="no place for the scales"):
        check_kernel(F.linear, op="linear", args=[x.detach().to(units.FP8), weight])


@TRUTHS
def test_an_fp8_waiver_admits_what_a_scale_flushes(truth):
    def rounded(values):
        scale = 2 ** (values.abs().max() / 448).log2().ceil()
        return (values / scale).to(units.FP8).float() * scale

    x, weight = drawn((40, 64), (24, 64))
    args = [(x * torch.logspace(0, -7, 40)[:, None]).detach().requires_grad_(), weight, None]
    assert_kernel(
        linear_through(lambda a, b: rounded(a) @ rounded(b)), args=args, allow="fp8_e4m3", vary=False, **truth
    )


def test_a_waiver_that_would_pass_is_named_though_it_takes_more_draws():
    """Triton's `tl.dot` truncates to TF32, and among many elements the first draws underrate some."""

    def kernel(x, weight):
        return Product.apply(x, weight, lambda a, b: truncated(a, 10) @ truncated(b, 10))

    torch.manual_seed(0)
    args = [torch.rand(rows, 512, requires_grad=True) for rows in (1024, 512)]
    verdict = check_kernel(kernel, reference=lambda x, weight: x @ weight.T, args=args, vary=False)
    assert (verdict.status, "it would pass with allow='tf32'" in str(verdict)) == ("imprecise", True), verdict


def test_a_verdict_names_the_kernel_and_its_reference():
    def ref(x):
        return x.float().exp().to(x.dtype)

    def truncating(x):
        return truncated(x.float().exp(), 7).to(x.dtype)

    verdict = check_kernel(truncating, reference=ref, args=[torch.randn(64, 64).bfloat16()], backward=False, vary=False)
    assert (verdict.op, str(verdict).partition(":")[0]) == ("ref", "IMPRECISE  truncating against ref bfloat16")


def test_a_long_sum_that_a_matrix_unit_truncates_is_imprecise_at_worst():
    def matmul(a, b):
        total = 0
        for left, right in zip(a.double().split(4, 1), b.double().split(4), strict=True):
            exact = total + left @ right
            rounded = exact.float()
            total = rounded.where(rounded.abs() <= exact.abs(), rounded.nextafter(torch.zeros(())))
        return total

    torch.manual_seed(0)
    args = torch.randn(20, 16384) * torch.logspace(-6, 0, 20)[:, None], torch.randn(16, 16384)
    verdict = check_kernel(lambda x, w, bias=None: matmul(x, w.T), op="linear", args=args, backward=False, vary=False)
    assert verdict.status == "imprecise", str(verdict)
