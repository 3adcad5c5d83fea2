"""Large calls are judged in tiles. With tiny tiles, small calls show that tiling changes no answer and no verdict."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from judging import tampered
from peat_lightning import check_kernel
from peat_lightning.budgets import memory_limit, tiles
from peat_lightning.budgets.derived import attention, products
from peat_lightning.ops.running import run
from peat_lightning.support.messages import PeatError
from sizes import FusedLinearCrossEntropy, linear_cross_entropy
from tiled import ATTENTION, drawn, expected_of, tiles_of
from zoo.parts import in_fp32

CALLS = {
    "linear": lambda: ("linear", drawn((3, 21, 17), (45, 17), (45,))),
    "conv": lambda: ("conv2d", [*drawn((7, 3, 6, 6), (10, 3, 3, 3), (10,)), 1, 1]),
    "depthwise": lambda: ("conv1d", [*drawn((5, 12, 30), (12, 1, 3), (12,)), 1, 0, 1, 12]),
    "layer norm": lambda: ("layer_norm", [*drawn((5, 13, 24)), (24,), *drawn((24,), (24,))]),
    "rms norm": lambda: ("rms_norm", [*drawn((70, 24)), (24,), *drawn((24,)), 1e-5]),
    "group norm": lambda: ("group_norm", [*drawn((9, 6, 20)), 2, *drawn((6,), (6,))]),
    "batch norm": lambda: (
        "batch_norm",
        [*drawn((8, 11, 14)), torch.zeros(11), torch.ones(11), *drawn((11,), (11,)), True],
    ),
    "grouped heads": lambda: (
        ATTENTION,
        drawn((3, 4, 20, 8), *[(3, 2, 20, 8)] * 2),
        {"is_causal": True, "enable_gqa": True},
    ),
    "masked": lambda: (ATTENTION, [*drawn(*[(3, 4, 20, 8)] * 3), drawn((3, 1, 20, 20))[0] > -1]),
}


@given(st.lists(st.integers(1, 6), max_size=4), st.integers(1, 40))
def test_blocks_cover_each_element_once_and_in_order(shape, most):
    numbers = torch.arange(torch.Size(shape).numel()).view(shape)
    parts = [(where, numbers[where].flatten()) for where in tiles.blocks(shape, most)]
    assert torch.equal(torch.cat([part for _, part in parts]), numbers.flatten())
    assert all(len(part) <= most for _, part in parts)
    assert all(torch.equal(tiles.flat_positions(torch.arange(len(part)), where, shape), part) for where, part in parts)


@pytest.mark.parametrize("settings", [{}, {"allow": ("tf32", "flush_denormals")}], ids=["plain", "waived"])
@pytest.mark.parametrize("name", CALLS)
def test_a_derived_budget_is_the_same_in_tiles(name, settings):
    whole = expected_of(*CALLS[name](), **settings)
    with tiles_of(200):
        tiled = expected_of(*CALLS[name](), **settings)
        assert tiled.is_streamed
        assert max(tile.answer.numel() for tile in tiled.tiles(["O"])) < tiled.forms["O"].numel() / 4
        rough = tiled.budgets
        tiled.make_firm(tiled.forms)
        answers, budgets = tiled.answers, tiled.budgets
    for result, expected in run(whole.call.to(torch.float64)).items():
        torch.testing.assert_close(answers[result], expected, rtol=1e-9, atol=1e-12)
    for result, budget in whole.budgets.items():
        torch.testing.assert_close(budgets[result].limit, budget.limit, rtol=1e-3, atol=0)
        assert budgets[result].statistics == budget.statistics
        assert (rough[result].limit <= 1.001 * budget.limit).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spread", [1, 40], ids=["mild", "beyond FP32's range"])
def test_a_budget_in_fp32_is_that_in_fp64(spread, dtype, monkeypatch):
    query, key, value = drawn(*[(1, 2, 40, 16)] * 3, dtype=dtype)
    rows = (value[0, 0] * torch.logspace(0, -spread * 0.7, 40)[:, None]).to(dtype).detach().requires_grad_()
    calls = [
        (ATTENTION, [(query * spread).detach().requires_grad_(), key, value]),
        ("linear", [rows, *drawn((9, 16), dtype=dtype)]),
    ]
    monkeypatch.setattr(attention, "_LEAST_FOR_FP32", 0)
    narrow = [expected_of(*call).budgets for call in calls]
    monkeypatch.setattr(attention, "_LEAST_FOR_FP32", 2**62)
    monkeypatch.setattr(products, "held_by_fp32", lambda *_: False)
    for ours, call in zip(narrow, calls, strict=True):
        for result, budget in expected_of(*call).budgets.items():
            torch.testing.assert_close(ours[result].limit, budget.limit, rtol=0.02, atol=1e-39)


def in_place_steps(x, weight, labels):
    hidden = F.embedding(labels, weight) + x.flip(0)
    hidden[:, :5] *= 2
    shifted = hidden.float() - hidden.float().mean(0)
    return (shifted.exp() * shifted).cumsum(1).to(x.dtype), linear_cross_entropy(hidden, weight, labels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", [linear_cross_entropy, in_place_steps])
def test_a_replay_is_the_same_in_pieces_and_with_draws_in_fp32(function, dtype):
    x, weight = drawn((40, 24), (70, 24), dtype=dtype)
    args = [x, (weight / 4).detach().requires_grad_(), torch.arange(40) * 7 % 70]
    whole = expected_of(function, args)
    with tiles_of(256):
        tiled = expected_of(function, args)
        limits = [dict(tiled.budgets)]
        while any(map(tiled.is_provisional, tiled.forms)):
            tiled.firm_up(tiled.forms)
            limits.append(dict(tiled.budgets))
        surest = {name: tiled.surest_budget(name).limit for name in tiled.forms}
    torch.testing.assert_close(tiled.answers, whole.answers, rtol=1e-9, atol=1e-12)
    for name in ("grad of x" if function is in_place_steps else "grad of hidden", "grad of weight"):
        fewest, more, all_first = (budgets[name].limit for budgets in limits)
        assert (fewest <= more).all()
        assert (more <= all_first).all()
        assert float((surest[name] / whole.surest_budget(name).limit).median()) == pytest.approx(1, abs=0.1)


def one_wrong(values):
    wrong = values.clone()
    wrong[37, 11] += 0.3 * values.abs().max()
    return wrong


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "truth", [{"op": "linear"}, {"reference": lambda x, w, b: F.linear(x, w, b)}], ids=["op", "reference"]
)
def test_a_verdict_in_tiles_finds_one_element_and_a_slope(truth, dtype):
    def verdict(result=None, change=None):
        kernel = in_fp32(F.linear)
        changed = (lambda *args: tampered(kernel, result, change)(*args)[0]) if result else kernel
        return check_kernel(changed, args=drawn((60, 32), (90, 32), (90,), dtype=dtype), vary=False, **truth)

    whole = verdict().profile
    with tiles_of(512):
        clean, element, slope = verdict(), verdict("grad 1", one_wrong), verdict("output 0", lambda y: y * 1.012)
    assert clean.status == "pass"
    for score in ("max", "mean", "variance", "top10"):
        assert [*clean.profile[score][:3]] == pytest.approx([*whole[score][:3]], rel=0.1 if score == "top10" else 1e-5)
    assert element.status == slope.status == "fail"
    assert [" 37, " in finding.message and " 11)" in finding.message for finding in element.findings] == [True]
    assert "1.01" in slope.findings[0].message


def test_a_fused_loss_passes_after_few_draws_and_says_so():
    hidden, weight = drawn((300, 32), (200, 32))
    with tiles_of(4096):
        args = hidden, (weight / 5).detach().requires_grad_(), torch.arange(300) % 200
        verdict = check_kernel(FusedLinearCrossEntropy, reference=linear_cross_entropy, args=args, vary=False)
    title = "PASS  FusedLinearCrossEntropy against linear_cross_entropy float32: the worst element uses at most"
    assert str(verdict).startswith(title)


def test_a_call_that_overflows_is_inconclusive_in_tiles_too():
    args = [torch.full(shape, 200.0, dtype=torch.float16, requires_grad=True) for shape in ((40, 8), (50, 8))]
    with tiles_of(128):
        verdict = check_kernel(in_fp32(F.linear), op="linear", args=args)
    assert [(finding.kind, finding.severity) for finding in verdict.findings] == [("unjudged", "inconclusive")]


@pytest.mark.parametrize(
    ("truth", "shapes"),
    [({"op": "linear"}, [(10**6, 8), (10**6, 8)]), ({"reference": torch.mul}, [(10**6, 10**6), (1,)])],
    ids=["a large output", "a large argument"],
)
def test_a_call_that_cannot_fit_is_refused_before_anything_runs(truth, shapes):
    args = [torch.ones(1, requires_grad=True).expand(shape) for shape in shapes]
    with pytest.raises(
        PeatError, match=r"takes about .* TiB, and cpu has .* free; a call of .*% of its size would fit"
    ):
        check_kernel(lambda *args: pytest.fail("it ran"), args=args, **truth)


def test_a_reference_that_makes_too_much_is_refused_before_its_replay(monkeypatch):
    monkeypatch.setattr(memory_limit, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(memory_limit, "free_bytes", lambda device: 2**20)
    with pytest.raises(PeatError, match="1 MiB free"):
        check_kernel(torch.sum, reference=lambda x: (x[:, None] * x).exp().sum(), args=drawn((600,)))


@pytest.mark.parametrize("width", [100, 400])
def test_a_kernel_that_changes_a_global_of_the_reference_does_not_widen_its_budget(width):
    table = torch.randn(width, width)

    def kernel(x):
        return x @ table.mul_(1.0001)

    args = (torch.randn(8, width),)
    verdict = check_kernel(kernel, reference=lambda x: x @ table, args=args, vary=False, backward=False)
    assert verdict.status in ("fail", "imprecise")
