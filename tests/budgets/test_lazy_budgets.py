"""A large call is spared work where a lower bound of its budget suffices. No such short cut may widen a limit."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from peat_lightning import check_kernel
from peat_lightning.budgets.replayed.draws import Replayed
from peat_lightning.budgets.replayed.formats import Formats
from peat_lightning.budgets.taped import loops, pieces, replay
from peat_lightning.ops.running import run
from peat_lightning.support.allocation import Allocator
from tiled import ATTENTION, CPU, drawn, expected_of, tiles_of

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@settings(max_examples=20)
@given(DTYPES, st.sampled_from(["linear", ATTENTION]), st.sampled_from([1e-3, 1, 6]), st.booleans(), st.booleans())
def test_a_rough_limit_is_never_above_the_firm_one(dtype, op, scale, is_causal, is_waived):
    shapes = [(40, 24), (50, 24)] if op == "linear" else [(2, 2, 40, 8)] * 3
    args = [(scale * tensor).detach().requires_grad_() for tensor in drawn(*shapes, dtype=dtype)]
    with tiles_of(600):
        expected = expected_of(op, args, {"is_causal": is_causal} if op != "linear" else {}, ["bf16"] * is_waived)
        assert all(map(expected.is_provisional, expected.forms))
        rough = expected.budgets
        expected.make_firm(expected.forms)
        for name, firm in expected.budgets.items():
            assert (rough[name].limit <= 1.001 * firm.limit).all()
            torch.testing.assert_close(rough[name].scale, firm.scale, rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize(("share", "status"), [(0.9, "pass"), (1.2, "fail")])
def test_an_element_between_the_rough_limit_and_the_firm_one_is_judged_by_the_firm(share, status):
    args = drawn((60, 32), (90, 32))
    whole = expected_of("linear", args)
    result = whole.answers["O"].clone()
    result[50, 80] += share * whole.budgets["O"].limit[50, 80]

    def kernel(x, weight, bias=None):
        plain = F.linear(x, weight)
        error = (result - whole.answers["O"]).float()
        return (F.linear(x.double(), weight.double()) + error).to(plain.dtype)

    with tiles_of(512):
        verdict = check_kernel(kernel, op="linear", args=args, vary=False)
    assert bool(verdict) == (status == "pass")
    assert verdict.coverage.budget_used == pytest.approx(share, abs=0.05)


def test_a_result_gets_the_same_draws_alone_as_with_the_others():
    def reference(x, weight):
        return F.silu(x @ weight.T).softmax(-1)

    with tiles_of(256):
        together, alone = (expected_of(reference, drawn((40, 24), (70, 24), dtype=torch.bfloat16)) for _ in range(2))
        together.make_firm(together.forms)
        alone.make_firm(["grad of x"])
        assert alone.is_provisional("grad of weight")
        alone.make_firm(alone.forms)
        for name, budget in together.budgets.items():
            assert torch.equal(alone.budgets[name].limit, budget.limit)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["plain", "equal", "tiny row", "exact"])
def test_some_rows_show_the_same_loss_as_all(kind, dtype, monkeypatch):
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).abs().add(1)
    x = {"plain": x, "equal": torch.full_like(x, 1.3), "exact": torch.ones_like(x)}.get(kind, x)
    x[5] *= torch.finfo(dtype).smallest_normal if kind == "tiny row" else 1
    x = x.to(dtype)

    def losses():
        return [call.losses for call in Replayed(lambda: {"y": x * 0.3125}, Formats(dtype)).program.calls]

    sampled = losses()
    monkeypatch.setattr(pieces, "_WORTH_SAMPLING", 2**62)
    assert sampled == losses()


def stacking(x, decay):
    state, states = torch.zeros_like(x[:, 0]), []
    for step in range(x.shape[1]):
        states.append(state := decay[:, step, :] * state + x[:, step : step + 2][:, 0])
    return torch.stack(states, 1) + x


def writing(x, decay):
    state, states = torch.zeros_like(x[:, 0]), torch.zeros_like(x)
    for step in range(x.shape[1]):
        states[:, step] = state = decay[:, step] * state + x[:, step] + states[:, step - 1]
    return states


@pytest.mark.parametrize("reference", [stacking, writing])
def test_a_loop_is_replayed_rightly_with_work_in_proportion_to_its_length(reference, monkeypatch):
    made, batched = [], replay._batched
    monkeypatch.setattr(replay, "_batched", lambda call, x: made.append(call.outputs[0].size) or batched(call, x))
    monkeypatch.setattr(loops, "_LEAST_SLICES", 4)
    work = []
    for length in (20, 80):
        made.clear()
        x, decay = drawn((2, length, 8), (2, length, 8))
        expected = expected_of(reference, [x, (decay / 4).detach().requires_grad_()])
        work.append(sum(made))
        torch.testing.assert_close(expected.answers, run(expected.call.to(torch.float64)), rtol=1e-12, atol=1e-12)
    assert work[1] < 4.4 * work[0]


def test_a_clone_that_takes_over_memory_leaves_its_aliases_alone():
    def reference(x):
        narrow = x * 3
        copy = narrow.float().clone()
        return copy.add_(1), narrow + 0

    expected = expected_of(reference, drawn((4, 4), dtype=torch.bfloat16))
    torch.testing.assert_close(expected.answers["output[0]"], expected.answers["output[1]"] + 1)


def test_memory_is_given_out_again_only_once_it_is_free():
    allocator, shape = Allocator(), (2**11, 2**10)
    first = allocator.empty(shape, torch.float32, CPU).fill_(1)
    address, row = first.data_ptr(), first[0]
    del first
    second = allocator.empty(shape, torch.float32, CPU)
    assert second.data_ptr() != address
    assert row.all()
    del row
    third = allocator.empty(shape, torch.float32, CPU)
    assert third.data_ptr() == address
