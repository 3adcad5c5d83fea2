"""`check_kernel` from a reference and example tensors: what it takes, what it says, and what it refuses."""

import copy
import itertools
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from built_in import BUILT_IN, example_of
from harness import NEEDS_TORCH_2_9, same_bits, seeded
from peat_lightning import assert_kernel, check_kernel, write_report
from peat_lightning.support.messages import PeatError
from zoo import parts
from zoo.fused import ATTENTION, math_form
from zoo.parts import DTYPES, in_fp32, on_gradient
from zoo.public_bugs import PUBLIC, adamw, drawn, rope

BF16 = torch.bfloat16


def swiglu(gate, up):
    return F.silu(gate) * up


def quick(kernel, reference, args, **options):
    return check_kernel(kernel, reference=reference, args=args, **{"vary": False} | options)


def wrong(verdict):
    return {(finding.kind, finding.output) for finding in verdict.findings if finding.severity != "note"}


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_carry_the_names_of_the_references_arguments(dtype):
    bug = PUBLIC["the first sample's table for all (Liger-Kernel#477)"]

    def spoils_k(q, k, cos, sin):
        return bug.right(q, on_gradient(k, lambda gradient: gradient.index_fill(2, torch.tensor(15), 0)), cos, sin)

    assert quick(bug.right, rope, bug.plain(), dtype=dtype).status == "pass"
    verdict = quick(spoils_k, rope, bug.plain(), dtype=dtype)
    assert wrong(verdict) == {("mismatch", "grad of k")}
    assert "rows 15, 31 and others that lie a multiple of 16 apart" in str(verdict)
    assert list(verdict.profile["output"]) == ["output[0]", "output[1]", "grad of q", "grad of k"]


def test_nothing_of_the_users_is_changed():
    def overwrites(gate, up):
        torch.rand(1)
        gate.data.zero_()
        return swiglu(gate, up)

    args, state = drawn((8, 8), (8, 8)), torch.get_rng_state()
    before = copy.deepcopy(args)
    assert ("mutation", None) in wrong(quick(overwrites, swiglu, args, vary="sequence"))
    assert all(torch.equal(a, b) and a.grad is None for a, b in zip(args, before, strict=True))
    assert (torch.equal(state, torch.get_rng_state()), torch.are_deterministic_algorithms_enabled()) == (True, False)


def test_the_drawn_gradient_is_none_of_the_users_own_draws():
    for seed in (0, 1, 42):
        torch.manual_seed(seed)
        assert_kernel(F.normalize, reference=F.normalize, args=[torch.randn(16, 64, requires_grad=True)], vary=False)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=2.0):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def test_an_autograd_function_is_a_kernel():
    verdict = assert_kernel(Doubles, reference=lambda x, factor=2.0: x * factor, args=drawn((8, 8)))
    assert "factor=1.2" in verdict.coverage.variations


def test_arguments_and_results_are_pytrees():
    def reference(batch, *, scales):
        logits = batch["x"] * scales[0] + batch["shift"][0]
        return CausalLMOutput(loss=logits.logsumexp(-1).mean(), logits=logits), [logits.argmax(-1), None, 3]

    def off_by_one(batch, *, scales):
        output, (best, *rest) = reference(batch, scales=scales)
        return output, [(best + 1).int(), *rest]

    x, shift, scale = drawn((8, 16), (16,), (16,))
    call = {"args": [{"x": x, "shift": (shift,)}], "kwargs": {"scales": [scale]}}
    verdict = assert_kernel(reference, reference=reference, **call)
    assert {"output[0].loss", "output[1][0]", "grad of batch.shift[0]", "grad of scales[0]"} < {
        *verdict.profile["output"]
    }
    assert wrong(check_kernel(off_by_one, reference=reference, vary=False, **call)) == {("mismatch", "output[1][0]")}


def test_an_fp8_result():
    def quantise(x, factor=448.0):
        scale = x.float().abs().amax(-1, True) / factor
        return (x.float() / scale).to(torch.float8_e4m3fn), scale

    def by_inverse(x, factor=448.0):
        largest = x.float().abs().amax(-1, True)
        return (x.float() * (factor / largest)).to(torch.float8_e4m3fn), largest / factor

    args = drawn((32, 64), dtype=BF16, grad=False)
    assert quick(by_inverse, quantise, args, backward=False, vary=True).status == "pass"
    assert ("mismatch", "output[0]") in wrong(quick(lambda x: by_inverse(x, 400.0), quantise, args, backward=False))


def test_an_optimizer_step_needs_no_option():
    def with_torch(params, grads):
        for parameter, gradient in zip(params, grads, strict=True):
            parameter.grad = gradient
        torch.optim.SGD(params, lr=0.1).step()

    def fused(params, grads, lr=0.1):
        with torch.no_grad():
            torch._foreach_add_(params, grads, alpha=-lr)

    args = [nn.Parameter(x) for x in drawn((8, 8), (8,), grad=False)], drawn((8, 8), (8,), grad=False)
    assert_kernel(fused, reference=with_torch, args=args)
    assert wrong(quick(lambda *a: fused(*a, lr=0.101), with_torch, args)) == {
        ("mismatch", f"params[{i}]") for i in (0, 1)
    }
    assert {kind for kind, _ in wrong(quick(lambda *a: None, with_torch, args))} == {"mismatch"}
    bug = PUBLIC["one tensor's step count for all (DeepSpeed#8471)"]
    assert wrong(quick(lambda p, g, *a: (bug.right(p, g, *a), g[0].zero_())[0], adamw, bug.plain())) == {
        ("mutation", None)
    }


class Block(nn.Module):
    def __init__(self, width=16, scale=1.0):
        super().__init__()
        self.up, self.norm, self.scale = nn.Linear(8, width), nn.BatchNorm1d(width), scale

    def forward(self, x):
        return self.norm(self.up(x).tanh()) * self.scale


def test_two_modules_are_matched_by_their_parameters_names():
    reference, kernel = seeded(Block), seeded(Block, seed=1)
    before = copy.deepcopy([reference.state_dict(), kernel.state_dict()])
    verdict = assert_kernel(kernel, reference=reference, args=drawn((32, 8)))
    assert {"grad of up.weight", "norm.running_var", "grad of x"} < set(verdict.profile["output"])
    assert "the module in eval mode" in verdict.coverage.variations
    assert all(same_bits(a, b.state_dict()) for a, b in zip(before, (reference, kernel), strict=True))
    assert ("mismatch", "output") in wrong(quick(Block(scale=1.001), reference, drawn((32, 8))))


class Rotary(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.register_buffer("frequencies", base ** -torch.linspace(0, 1, 8), persistent=False)

    def forward(self, x):
        return (x * self.frequencies).cos()


def test_a_table_that_the_kernel_builds_itself_is_its_own():
    assert_kernel(Rotary(1e4), reference=Rotary(1e4), args=drawn((16, 8)))
    assert_kernel(Rotary(1e4 + 1e-3), reference=Rotary(1e4), args=drawn((16, 8)))
    assert quick(Rotary(10.0), Rotary(1e4), drawn((16, 8))).status == "fail"


def test_an_fp64_kernel_is_held_to_fp64():
    args = drawn((16, 8), dtype=torch.float64)
    assert_kernel(lambda x: (x / math.log(2)).exp2(), reference=torch.exp, args=args)
    assert quick(lambda x: x.float().exp().double(), torch.exp, args).status == "imprecise"


def test_every_bit_of_a_large_integer_counts():
    def hashed(index):
        return index * 6364136223846793005

    statuses = [
        quick(k, hashed, [torch.arange(1, 65)], backward=False).status for k in (hashed, lambda i: hashed(i) ^ 1)
    ]
    assert statuses == ["pass", "fail"]


@pytest.mark.parametrize("inside", [False, True])
def test_a_reference_under_autocast(inside, device):
    def reference(x, weight):
        with torch.autocast(device, BF16, enabled=inside or torch.is_autocast_enabled(device)):
            return F.linear(x, weight).float().softmax(-1)

    def kernel(x, weight, factor=1.0):
        return (x.to(BF16).float() @ weight.to(BF16).float().T * factor).float().softmax(-1)

    with torch.autocast(device, BF16, enabled=not inside):
        assert quick(kernel, reference, drawn((32, 16), (24, 16))).status == "pass"
        assert quick(lambda *args: kernel(*args, 1.1), reference, drawn((32, 16), (24, 16))).status == "fail"


def test_every_mix_of_calls_and_truths(every_op):
    def reference(x, w, b):
        return x @ w.T + b

    sources = [
        {"recording": every_op, "op": "linear", "reference": reference, "steps": 0},
        {"recording": every_op, "layers": "head", "reference": reference, "steps": 0},
        {"args": drawn((8, 8), (4, 8), (4,)), "op": "linear"},
        {"args": drawn((8, 8), (4, 8), (4,)), "op": "linear", "reference": reference},
    ]
    for source in sources:
        assert_kernel(in_fp32(F.linear), vary=False, dtype="bf16", **source)
        spoiled = check_kernel(lambda x, w, b: F.linear(x, on_gradient(w, torch.neg), b), vary=False, **source)
        assert wrong(spoiled) == {("mismatch", "grad of w" if "reference" in source else "dW")}


def changed(op, change):
    """The op in FP32, with `change` applied before its one rounding."""
    function = getattr(F, op)
    return in_fp32(lambda *args, **kwargs: change(function(*args, **kwargs)))


@pytest.mark.parametrize("op", BUILT_IN)
def test_a_result_one_percent_too_large_is_caught_in_bf16(op):
    def check(change):
        return check_kernel(changed(op, change), op=op, args=example_of(op, BF16), vary=False)

    assert check(lambda y: y).status == "pass"
    assert wrong(check(lambda y: y + 0.01 * y.detach())) == {("mismatch", "O")}
    assert check(lambda y: on_gradient(y, lambda gradient: 1.01 * gradient)).status == "fail"


@pytest.mark.parametrize("factor", [0.75, 1.25])
def test_a_waiver_admits_no_wrong_scale(factor):
    kernel = changed("linear", lambda y: factor * y)
    assert (
        check_kernel(kernel, op="linear", args=example_of("linear", BF16), allow="fp8_e4m3", vary=False).status
        == "fail"
    )


@settings(max_examples=30)
@given(
    st.sampled_from(["rms_norm", "layer_norm", "linear", "swiglu"]),
    st.floats(0.2, 3),
    st.floats(0, 1),
    st.integers(0, 3),
)
def test_shrinking_a_kernels_whole_error_never_costs_it_a_pass(op, size, factor, kind):
    args = drawn((64, 96), (64, 96), dtype=BF16) if op == "swiglu" else example_of(op, BF16)
    function, truth = (swiglu, {"reference": swiglu}) if op == "swiglu" else (getattr(F, op), {"op": op})

    def status(share):
        def kernel(*given):
            exact = function(*(x.double() if torch.is_tensor(x) else x for x in given))
            noise = torch.randn(exact.shape, generator=torch.Generator().manual_seed(0)).clamp(-1, 1)
            tail = torch.arange(exact.shape[-1]) >= exact.shape[-1] - 2
            error = 2.0**-8 * size * exact * (noise, 1, noise * tail, -noise.abs())[kind]
            return (exact + share * error).to(BF16)

        return check_kernel(kernel, args=args, vary=False, backward=False, **truth).status

    assert status(factor) == "pass" or status(1.0) != "pass"


@pytest.mark.parametrize(
    "truth", [{"op": "rms_norm"}, {"reference": parts.hugging_face_rms_norm}], ids=["derived", "replayed"]
)
def test_a_strict_kernel_rounds_once_and_a_pass_says_whether_it_did(truth):
    def check(kernel, **options):
        return check_kernel(kernel, args=[*example_of("rms_norm", BF16), 1e-6], vary=False, **truth, **options)

    once, twice = in_fp32(F.rms_norm), parts.hugging_face_rms_norm
    assert [check(kernel, strict=True).status for kernel in (once, twice)] == ["pass", "imprecise"]
    assert [check(kernel).coverage.strict for kernel in (once, twice)] == [True, False]
    assert "would not pass strict=True" in str(check(twice)).splitlines()[0]


def eager_attention(query, key, value, mask):
    return (query @ key.mT * query.shape[-1] ** -0.5 + mask).float().softmax(-1).to(query.dtype) @ value


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("replayed", [False, True])
def test_left_padding_under_finfo_min_gives_no_blind_pass(dtype, replayed):
    hidden = torch.ones(16, 16).triu(1).bool() | (torch.arange(16) < torch.tensor([5, 3]).view(2, 1, 1, 1))
    args = (
        *drawn(*[(2, 2, 16, 8)] * 3, dtype=dtype),
        torch.zeros(2, 1, 16, 16, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min),
    )
    truth, right = (
        ({"reference": eager_attention}, in_fp32(eager_attention)) if replayed else ({"op": ATTENTION}, math_form)
    )

    def no_key_gradient(query, key, *rest, **options):
        return right(query, on_gradient(key, torch.zeros_like), *rest, **options)

    assert "not judged" in str(assert_kernel(right, args=args, vary=False, **truth)).splitlines()[0]
    wrong = check_kernel(no_key_gradient, args=args, vary=False, **truth)
    assert wrong.status == "fail", str(wrong)


def test_flash_attentions_rounded_output_is_allowed():
    """Its backward pass takes sum(dO O) from the rounded O, which shows where the softmax's gradient cancels."""

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            weights = (q.float() @ k.float().mT).softmax(-1)
            ctx.saved = q.float(), k.float(), v.float(), weights, (output := (weights @ v.float()).to(BF16)).float()
            return output

        @staticmethod
        def backward(ctx, grad):
            q, k, v, weights, output = ctx.saved
            scores = weights * (grad.float() @ v.mT - (grad * output).sum(-1, True))
            return (scores @ k).to(BF16), (scores.mT @ q).to(BF16), (weights.mT @ grad.float()).to(BF16)

    q, k, v = (tensor.detach() for tensor in drawn(*[(4, 64, 64)] * 3))
    args = [tensor.to(BF16).requires_grad_() for tensor in (0.1 * q, 0.1 * k, v + 8)]
    assert_kernel(Flash, reference=lambda q, k, v: (q @ k.mT).softmax(-1) @ v, args=args, vary=False)


def test_an_index_that_is_computed_from_sizes_alone_widens_no_budget():
    def bucketed(table):
        return table[(torch.arange(1, 65).log() / math.log(2)).long()]  # a power of two lies on a bucket's edge

    def spoiled(table):
        return bucketed(table) * (1 + 1e-3 * (torch.arange(64) == 7))[:, None]

    assert [quick(kernel, bucketed, drawn((7, 16))).status for kernel in (bucketed, spoiled)] == ["pass", "fail"]


def gated_scan(q, k, decay):
    states = itertools.accumulate(zip(k, decay.exp(), strict=True), lambda h, step: h * step[1] + step[0], initial=0)
    return q * torch.stack(list(states)[1:])


class DecayFromTheOthers(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, decay, factor):
        ctx.saved = q, k, decay, factor
        return gated_scan(q, k, decay)

    @staticmethod
    def backward(ctx, grad):
        q, k, decay, factor = ctx.saved
        dq, dk = torch.autograd.functional.vjp(lambda q, k: gated_scan(q, k, decay.detach()), (q, k), grad)[1]
        return dq, dk, (q * dq - k * dk).flip(0).cumsum(0).flip(0) * factor, None


@pytest.mark.parametrize(("factor", "status"), [(1.0, "pass"), (1.0002, "fail")])
def test_a_decays_gradient_may_be_summed_from_the_other_gradients(factor, status):
    q, k, gate = drawn(*[(64, 16)] * 3)
    args = q, k, F.logsigmoid(gate).detach().requires_grad_()
    verdict = quick(lambda *args: DecayFromTheOthers.apply(*args, factor), gated_scan, args, vary="value")
    assert verdict.status == status, str(verdict)


def test_a_result_that_zeros_would_pass_is_not_judged():
    def cancels(x):
        return (x + 4096) - 4096

    assert (
        quick(torch.zeros_like, cancels, drawn((32, 32), dtype=BF16, grad=False), backward=False).status
        == "inconclusive"
    )


def test_the_diagnosis_and_the_report(tmp_path):
    args = drawn((64, 96), (64, 96))
    narrow = quick(lambda *a: swiglu(*a).half().float(), swiglu, args)
    assert narrow.status == "imprecise"
    assert float(str(narrow).split("about ")[1].split()[0]) == pytest.approx(11, abs=1.5)
    tail = quick(lambda *a: swiglu(*a) * (torch.arange(96) < 64), swiglu, args)
    assert "the last 32 of 96 columns (perhaps the tail after blocks of 64)" in str(tail)
    assert "Map of the error" in write_report(tail, tmp_path / "r.html").read_text()


@pytest.mark.cpu_only
@NEEDS_TORCH_2_9  # an older one decomposes SiLU's backward pass in the dtype
def test_terms_that_are_rounded_before_they_cancel_are_imprecise_and_not_wrong():
    assert quick(lambda x: x * x.sigmoid(), F.silu, drawn((64, 96), dtype=BF16)).status == "imprecise"


def test_a_waiver_that_would_pass_is_named():
    def in_tf32(a, b):
        return parts.Product.apply(a, b, lambda x, y: parts.truncated(x, 10) @ parts.truncated(y, 10))

    args = drawn((32, 64), (48, 64))
    assert "would pass with allow='tf32'" in str(quick(in_tf32, F.linear, args))
    assert quick(in_tf32, F.linear, args, allow="tf32").status == "pass"
    assert "would pass" not in str(quick(lambda a, b: 1.1 * in_tf32(a, b), F.linear, args))


@torch.library.custom_op("peat_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.float().exp()


X = drawn((4, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": lambda x: x @ x[0, :2], "args": X}, r"the reference raises on x \(4, 4\)"),
        ({"reference": F.dropout, "args": X}, "the reference draws random numbers"),
        ({"reference": lambda x: str(x.detach().sum()), "args": X}, "the reference returns no tensor, only a str"),
        (
            {"reference": lambda x: opaque(x.detach()), "args": X, "backward": False},
            "the reference calls peat_tests::opaque",
        ),
        ({"reference": swiglu, "args": X}, "do not fit the reference, swiglu.*'up'"),
        ({"reference": swiglu, "args": X * 2}, r"the kernel, function, cannot be called as swiglu\(gate, up\)"),
        ({"reference": torch.exp, "args": X[0]}, r"a tuple of arguments, such as \(x,\)"),
        ({"reference": torch.exp, "args": [X[0].detach()]}, "no tensor requires a gradient.*backward=False"),
        ({"reference": torch.exp, "args": [2.0]}, "hold no tensor"),
        ({"reference": torch.exp}, "no calls to judge"),
        ({"args": X}, "pass reference="),
        ({"reference": nn.Tanh, "args": X}, "pass an instance"),
        ({"reference": nn.Linear(4, 4), "args": X}, "must be a module"),
    ],
)
def test_bad_input_says_whose_it_is(options, message):
    with pytest.raises(PeatError, match=message):
        check_kernel(lambda x: x, **options)


@pytest.mark.parametrize(
    ("kernel", "message"), [(nn.Linear(8, 16), "the kernel lacks 'norm.bias'"), (Block(4), r"'up.weight' is \(4, 8\)")]
)
def test_modules_whose_parameters_differ_are_refused(kernel, message):
    with pytest.raises(PeatError, match=message):
        quick(kernel, Block(), drawn((4, 8)))


@pytest.mark.slow
def test_a_check_on_example_tensors_imports_nothing_heavy():
    script = (
        "import sys, torch; from peat_lightning import assert_kernel\n"
        "print(assert_kernel(torch.exp, reference=torch.exp, args=[torch.randn(4, 4, requires_grad=True)]))\n"
        "print({'lightning', 'pandas', 'matplotlib', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith("set()\n")
