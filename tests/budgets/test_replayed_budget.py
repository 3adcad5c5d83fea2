"""The replayed budget: its answer against independent ones, each known trap, and what it lets through."""

import math
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from judging import Judge, judge, tampered
from peat_lightning.budgets.budget import Budget, swamped
from peat_lightning.budgets.replayed.draws import Replayed, exact_results
from peat_lightning.budgets.replayed.formats import Formats
from peat_lightning.budgets.taped.tape import Unreplayable
from peat_lightning.verdict.judge.aggregates import is_blind, lean, slope_excess
from zoo.fused_ops import FUSED_OPS, random_tensors
from zoo.fused_ops_parts import in_fp32, through, truncated
from zoo.fused_ops_traps import TRAPS, trap_tensors

BF16, UNIT = torch.bfloat16, 2.0**-8


def drawn(*shapes, dtype=BF16, grad=True, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes]


def swiglu(gate, up):
    return F.silu(gate) * up


def scaled(kernel, name, factor):
    return tampered(kernel, name, lambda x: (x.double() * factor).to(x.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
@pytest.mark.parametrize("name", [*FUSED_OPS, *TRAPS])
def test_correct_kernels_pass_and_in_fp32_every_planted_bug_fails(name, dtype):
    op = (FUSED_OPS | TRAPS)[name]
    examine = Judge(op.reference, *op.example(zoo_tensors(), dtype))
    assert {kernel: examine(op.correct[kernel])[:2] for kernel in op.correct} == dict.fromkeys(op.correct, ({}, []))
    if dtype == torch.float32:
        assert [bug for bug, kernel in op.faulty.items() if not examine(kernel).faults] == []


@cache
def zoo_tensors():
    return random_tensors() | trap_tensors(shrink=10)


def test_the_answer_is_fp64_whatever_the_reference_casts_to():
    x, weight = drawn((8, 32), (32,), grad=False)
    wide = x.double().numpy()
    expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True)) * weight.double().numpy() + np.arange(32) / 3

    def run():
        return {"y": (x.float() * x.float().pow(2).mean(-1, True).rsqrt()).to(BF16) * weight + torch.arange(32) / 3}

    replayed = Replayed(run, Formats(BF16))
    np.testing.assert_allclose(replayed.answers["y"], expected, rtol=1e-12)
    np.testing.assert_allclose(exact_results(run)["y"], expected, rtol=1e-12)
    assert torch.equal(replayed.nominal["y"], run()["y"])


def writes_through_views(x):
    y = x.clone()
    y[1:, ::2].mul_(x[:-1, 1::2])
    y.T[0] = y.as_strided((8,), (2,), 1).exp()
    torch._foreach_add_([y[2], y[3]], [x[0], x[1].expand(8)], alpha=0.3)
    return y + x.unfold(1, 4, 1).sum((1, 2))[:, None]


def masks(x):
    y = x * 1.7
    y[x > 0] = y[x > 0].sqrt()
    return torch.cat([y.masked_select(x < 1), y[y.argmax(0)[0]], x[:0].sum(0)])


def complex_steps(x):
    turned = torch.view_as_complex(x.view(8, 4, 2)) * torch.polar(torch.ones_like(x[0, :4]), x[1, :4]).conj()
    return torch.fft.irfft(torch.fft.rfft(torch.view_as_real(turned).flatten(1)) ** 2)


def fused_natives(x):
    normed = F.batch_norm(F.layer_norm(x, (8,)), torch.zeros_like(x[0]), torch.ones_like(x[0]), training=True)
    weights = [x.repeat(4, 1) / 4, x.repeat(4, 1).cos(), x[:4].flatten(), x[4:].flatten()]
    state = [torch.zeros_like(x[None, :1])] * 2
    return torch.lstm(normed[:, None], state, weights, True, 1, 0.0, True, False, False)[0]


def gradient_of_a_zero_tensor(x):
    return torch.sgn(x) + x.sin()


@pytest.mark.parametrize(
    "reference", [writes_through_views, masks, complex_steps, fused_natives, gradient_of_a_zero_tensor]
)
def test_an_awkward_reference_has_the_answer_that_it_gives_in_fp64(reference):
    args = drawn((8, 8), dtype=torch.float32)
    examine = Judge(reference, args)
    x = args[0].detach().double().requires_grad_()
    y = reference(x)
    expected = {
        "output 0": y.detach(),
        "grad 0": torch.autograd.grad(y, x, examine.expected.call.grad_output.double())[0],
    }
    torch.testing.assert_close(examine.answers, expected, rtol=1e-9, atol=1e-9)
    assert examine(reference).passed
    assert examine(scaled(reference, "grad 0", 1.001)).faults.keys() == {"grad 0"}


def test_a_call_that_loses_nothing_gets_no_noise():
    (x,) = drawn((64, 8), grad=False)
    budget = Replayed(lambda: {"y": (x.flip(0)[torch.arange(9)].float() * 2).to(BF16)}, Formats(BF16)).budgets()["y"]
    assert not budget.draws.deviations.any()


def test_a_cast_is_a_place_to_round_and_strict_takes_that_away():
    args, once = drawn((64, 64), (64, 64)), in_fp32(swiglu)
    assert judge(swiglu, swiglu, args).passed
    assert judge(swiglu, swiglu, args, strict=True).faults
    assert judge(once, swiglu, args, strict=True).passed
    rounded = in_fp32(lambda gate, up: through(F.silu(gate), BF16) * up)
    assert judge(rounded, lambda gate, up: F.silu(gate.float()).to(BF16) * up, args).passed


def test_a_reference_in_fp64_asks_no_more_than_fp32():
    args = drawn((64, 300), (300, 16), dtype=torch.float32)
    assert judge(torch.matmul, lambda a, b: (a.double() @ b.double()).float(), args).passed


def test_a_number_from_item_is_taken_as_rounded():
    def reference(x):
        return x.float() / math.sqrt((x * x).sum().item())

    for seed in range(4):
        examine = Judge(reference, drawn((32, 32), grad=False, seed=seed))
        assert examine(lambda x: x.float() / x.float().norm()).passed
        assert examine(lambda x: 1.1 * x.float() / x.float().norm()).faults


def test_a_flipped_route_through_nonzero_is_no_fault():
    def experts(x, router, weights):
        chosen, output = (x @ router).argmax(-1), torch.zeros_like(x)
        for expert, weight in enumerate(weights):
            (tokens,) = torch.where(chosen == expert)
            output.index_add_(0, tokens, x[tokens] @ weight)
        return output

    x, router, weights = drawn((1024, 16), (16, 4), (4, 16, 16), grad=False)
    assert ((x @ router).argmax(-1) != (x.float() @ router.float()).argmax(-1)).any()
    examine = Judge(experts, [x, router, weights])
    assert examine(in_fp32(experts)).passed
    assert examine(lambda x, router, weights: experts(x, router, weights.flip(0))).faults


def test_integer_results_must_be_equal_but_for_ties():
    x = torch.tensor([[1.0, 3.0, 3.0, 0.0], [4.0, 1.0, 2.0, 0.0]])
    examine = Judge(lambda x: x.topk(1).indices, [x])
    assert all(examine(lambda x, tie=tie: torch.tensor([[tie], [0]])).faults == {} for tie in (1, 2))
    assert examine(lambda x: torch.tensor([[1], [1]])).faults


def test_a_kernel_that_skips_a_quantisation_fails():
    assert judge(torch.clone, lambda x: x.to(torch.float8_e4m3fn).to(x.dtype), drawn((32, 32), grad=False)).faults


def test_infinite_nan_and_empty_results():
    def reference(x):
        return x.masked_fill(x < 0, -math.inf) * 1.1, x.log(), x[:0] * 2

    examine = Judge(reference, drawn((16, 16), grad=False))
    assert examine(reference).passed
    assert examine(tampered(reference, "output 0", torch.nan_to_num)).faults


@torch.library.custom_op("peat_tests::only_fp32", mutates_args=())
def only_fp32(x: torch.Tensor) -> torch.Tensor:
    return x.float().exp()


def filled_out_of_sight(x):
    y = torch.empty_like(x)
    np.exp(x.numpy(), out=y.numpy())
    return y


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (F.dropout, "random numbers.*argument"),
        (only_fp32, "peat_tests::only_fp32.*FP64"),
        (filled_out_of_sight, "empty"),
    ],
)
def test_a_reference_without_an_answer_is_refused(reference, message):
    state = torch.get_rng_state()
    with pytest.raises(Unreplayable, match=message):
        Judge(reference, drawn((8,), dtype=torch.float32, grad=False))
    assert torch.equal(state, torch.get_rng_state())


def attention(mask):
    return lambda q, k, v: (q @ k.mT / 4 + mask.to(q.dtype)).softmax(-1) @ v


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
def test_rows_under_finfo_min_make_their_sample_blind(dtype):
    causal = torch.full((4, 16, 16), torch.finfo(dtype).min).triu(1)
    padded = causal.clone()
    padded[0, :, :6] = torch.finfo(dtype).min
    args = drawn(*[(4, 16, 16)] * 3, dtype=dtype)
    assert judge(attention(causal), attention(causal), args).passed
    examine = Judge(attention(padded), args)
    assert "grad 1" in examine(attention(padded)).blind
    unjudged = examine.first["grad 1"].swamped.float()
    assert unjudged[0].mean() > 0.5 > unjudged[1:].mean()


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_a_sum_that_cancels_is_judged(dtype):
    def reference(x, bias):
        normed = F.batch_norm(x + bias, None, None, training=True)
        return normed, normed.float().mean()

    examine = Judge(reference, drawn((64, 32), (32,), dtype=dtype))
    assert examine.answers["grad 1"].abs().max() < 1e-12
    assert examine(reference).passed
    assert examine(tampered(reference, "grad 1", lambda grad: grad + 4)).faults


def test_a_result_that_the_reference_itself_loses_is_blind():
    assert judge(torch.zeros_like, lambda x: x + 4096 - 4096, drawn((4,), grad=False)).blind == ["output 0"]


@cache
def swiglu_judge():
    return Judge(swiglu, drawn((64, 96), (64, 96)))


def test_aggregates_see_what_no_element_shows():
    assert swiglu_judge()(scaled(in_fp32(swiglu), "grad 0", 1.01)).faults["grad 0"].startswith("slope")
    answer, budget = swiglu_judge().answers["output 0"], swiglu_judge().first["output 0"]
    assert lean(truncated(answer.float(), BF16) - answer, answer, budget, UNIT) == "toward zero"
    assert lean(answer.to(BF16) - answer, answer, budget, UNIT) is None


def test_aggregates_take_a_derived_budget():
    (answer,) = drawn((8, 512), dtype=torch.float64, grad=False)
    budget = Budget(4 * UNIT * answer.abs(), torch.zeros_like(answer), answer.abs())
    assert slope_excess(answer / 100, answer, budget, UNIT) == pytest.approx(0.01)
    assert slope_excess(answer.to(BF16) - answer, answer, budget, UNIT) is None
    assert lean(UNIT * answer.abs(), answer, budget, UNIT) == "upward"
    assert swamped(answer, budget, UNIT) is swamped(answer * 1e-16, budget, UNIT) is None
    blown_up = budget._replace(limit=budget.limit.index_fill(0, torch.tensor(3), 50))
    assert is_blind(swamped(answer, blown_up, UNIT), answer != 0)


@given(st.integers(0, 99), st.floats(0, 1), st.floats(0, 3), st.floats(-2, 2), st.floats(-1, 1), st.floats(0, 9))
def test_a_smaller_error_never_costs_a_pass(seed, factor, noise, slope, shift, spike):
    examine = swiglu_judge()
    answer = examine.answers["output 0"]
    error = UNIT * (
        noise * drawn(answer.shape, grad=False, seed=seed)[0] * answer + slope * answer + shift * answer.abs()
    )
    error[0, seed % 96] = spike * UNIT * answer[0, seed % 96]
    whole, shrunk = (examine(tampered(swiglu, "output 0", lambda _, e=e: answer + e)) for e in (error, factor * error))
    assert shrunk.passed or not whole.passed


def test_more_draws_come_once_and_only_widen():
    examine = Judge(swiglu, drawn((8, 8), (8, 8)))
    surest = examine.expected.surest_budget("grad of args[0]")
    assert torch.equal(examine.expected.surest_budget("grad of args[0]").limit, surest.limit)
    growth = surest.limit / examine.first["grad 0"].limit
    assert growth.min() == 1 < growth.max()


@pytest.mark.parametrize(("wrong", "draws_more"), [(0, False), (3, True), (500, False)])
def test_only_a_few_offenders_get_more_draws(wrong, draws_more):
    examine = Judge(swiglu, drawn((10, 100), (10, 100)))
    examine(tampered(swiglu, "output 0", lambda y: y + (torch.arange(1000).view(y.shape) < wrong)))
    assert (examine.expected.surer_budget("output[0]").limit > examine.first["output 0"].limit).any() == draws_more


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("power", [-40, 30])
def test_a_power_of_two_in_the_upstream_gradient_scales_the_budget(dtype, power):
    args, (upstream,) = drawn((16, 16), (16, 16), dtype=dtype), drawn((16, 16), grad=False, seed=1)
    plain, other = (Judge(lambda a, b: (a @ b).softmax(-1), args, [upstream * s]).first for s in (1, 2.0**power))
    torch.testing.assert_close(other["grad 0"].limit / 2.0**power, plain["grad 0"].limit, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("waiver", "bits"), [("tf32", 10), ("fp8_e4m3", 3)])
def test_a_waiver_admits_truncated_operands_and_no_wrong_scale(waiver, bits):
    def kernel(a, b):
        cut = [(x.detach().view(torch.int32) & -(1 << 23 - bits)).view(torch.float32) for x in (a, b)]
        return (a + (cut[0] - a).detach()) @ (b + (cut[1] - b).detach())

    args = drawn((48, 64), (64, 48), dtype=torch.float32)
    assert judge(kernel, torch.matmul, args).faults
    examine = Judge(torch.matmul, args, allow=(waiver,))
    assert examine(kernel).passed
    assert all(examine(scaled(torch.matmul, name, by)).faults for name in ("output 0", "grad 1") for by in (0.75, 1.25))


def test_flushed_denormals_need_their_waiver():
    def kernel(a, b):
        return F.hardshrink(F.hardshrink(a, 2.0**-14 - 2.0**-24) * b, 2.0**-14 - 2.0**-24)

    a, b = drawn((32, 32), (32, 32), dtype=torch.float16, grad=False)
    assert judge(kernel, torch.mul, [a / 512, b]).faults
    assert judge(kernel, torch.mul, [a / 512, b], allow=("flush_denormals",)).passed


def test_global_state_neither_changes_nor_matters():
    def run():
        with torch.autocast("cpu", BF16):
            return {"y": (a @ b).softmax(-1)}

    (a, b), state = drawn((16, 16), (16, 16), dtype=torch.float32), torch.get_rng_state()
    plain = Replayed(run, Formats(BF16))
    limit = plain.budgets()["y"].limit
    with torch.autocast("cpu", torch.float16), torch.device("meta"):
        disturbed = Replayed(run, Formats(BF16))
        assert torch.equal(disturbed.budgets()["y"].limit, limit)
    torch.testing.assert_close(disturbed.answers["y"], (a.double() @ b.double()).softmax(-1), rtol=1e-12, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert (torch.get_default_dtype(), torch.backends.mkldnn.enabled) == (torch.float32, True)


def test_a_compiled_helper_runs_as_written():
    args = drawn((8, 8), (8, 8))
    compiled = Judge(torch.compile(swiglu, fullgraph=True, backend="aot_eager"), args).answers
    torch.testing.assert_close(compiled, Judge(swiglu, args).answers, rtol=0, atol=0)


@pytest.mark.gpu
def test_on_a_gpu_the_budget_stays_there():
    args = [x.detach().cuda().requires_grad_() for x in drawn((64, 64), (64, 64))]
    examine = Judge(lambda a, b: swiglu(a @ b, b) * torch.tensor(0.3), args)
    assert examine(in_fp32(lambda a, b: swiglu(a @ b, b) * 0.3)).passed
    assert all(budget.limit.is_cuda for budget in examine.first.values())
