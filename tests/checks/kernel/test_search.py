"""The search for a trigger: pairs, shrinking, replay, the time limit, and what it says that it left out."""

from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from peat_lightning import PeatError, check_kernel
from peat_lightning.checks.kernel.pairs import covering
from peat_lightning.verdict.variations.variation import Pairing, Variation
from zoo.further_reports import FURTHER, causal_conv
from zoo.parts import on_gradient
from zoo.public_bugs import drawn, gated, labels
from zoo.triggers import SEARCHED

#: An empty list of axes is not tried, since torch itself means to change what it stands for.
BUGS = {name: bug for name, bug in (SEARCHED | FURTHER).items() if "FlagGems#301" not in name}
EVERY = [pytest.param(name, marks=[] if "FlagGems#5" in name else [pytest.mark.slow]) for name in BUGS]


@pytest.mark.parametrize("name", EVERY)
def test_a_bug_is_found_from_plain_inputs_and_its_twin_passes(name):
    bug = BUGS[name]
    assert check_kernel(bug.wrong, reference=bug.reference, args=bug.plain(), seconds=300).status == "fail"
    twins = [check_kernel(bug.right, reference=bug.reference, args=bug.plain())]
    twins += [check_kernel(bug.right, reference=bug.reference, args=bug.trigger(), vary=False)] if bug.trigger else []
    assert all(twins), "\n".join(map(str, twins))


def scaled(x, double=False):
    return x.tanh() * (2 if double else 1)


def wrong_when_both(x, double=False):
    return scaled(x, (double and x.shape[-1] % 2 == 0) or (double and x.shape[-1] < 8))


def test_a_pair_is_shrunk_to_its_two_changes_and_replays_from_its_id():
    verdict = check_kernel(wrong_when_both, reference=scaled, args=drawn((4, 300)), seconds=300)
    case = verdict.findings[0].variation_id
    assert case == "option.double=True+size.odd[x:1]"
    again = check_kernel(wrong_when_both, reference=scaled, args=drawn((4, 300)), vary=case)
    assert {finding.variation_id for finding in again.findings} == {case}
    assert len(again.coverage.variations) < 5


def test_an_id_that_names_no_case_is_no_pass():
    verdict = check_kernel(scaled, reference=scaled, args=drawn((4, 16)), vary="size.odd[y:1]")
    assert verdict.status == "inconclusive"
    assert "is not a case of this call" in str(verdict)


@given(st.lists(st.tuples(st.sampled_from([Pairing.LEAD, Pairing.PARTNER]), st.integers(0, 5)), max_size=14))
def test_every_lead_meets_every_change_of_another_kind(kinds):
    pool = [Variation(f"size.{i}", "", None, pairing=own, factor=str(factor)) for i, (own, factor) in enumerate(kinds)]
    rows = [{variation.id: variation.factor for variation in row} for row in covering(pool)]
    assert all(len({*row.values()}) == len(row) for row in rows)
    for first, second in combinations(pool, 2):
        if first.factor != second.factor and Pairing.LEAD in (first.pairing, second.pairing):
            assert any({first.id, second.id} <= row.keys() for row in rows)


def test_with_no_time_the_given_call_is_still_judged_and_a_pass_says_what_is_left():
    args = drawn((4, 16))
    assert check_kernel(lambda x: scaled(x, True), reference=lambda x: scaled(x), args=args, seconds=0).status == "fail"
    verdict = check_kernel(scaled, reference=scaled, args=args, seconds=0)
    assert verdict
    assert "out of time; give more seconds" in str(verdict).splitlines()[0]
    with pytest.raises(PeatError, match="seconds=-1"):
        check_kernel(scaled, reference=scaled, args=args, seconds=-1)


def has_a_rare_path(x):
    if len(x) == 77:
        return x
    return x.tanh()


def test_a_line_that_never_ran_is_named_until_an_example_gets_there():
    verdict = check_kernel(has_a_rare_path, reference=torch.tanh, args=drawn((4, 16)), vary="size")
    assert verdict.coverage.never_run == (
        f"test_search.py:{has_a_rare_path.__code__.co_firstlineno + 2} (has_a_rare_path)",
    )
    examples = [tuple(drawn((4, 16))), tuple(drawn((77, 16)))]
    verdict = check_kernel(has_a_rare_path, reference=torch.tanh, args=examples, vary=False)
    assert (verdict.status, verdict.coverage.never_run, verdict.findings[0].call) == ("fail", (), 1)


@pytest.mark.parametrize(("batch", "width"), [(2, 6), (2, 4), (2, 3), (5, 4)])
def test_a_state_keeps_its_tie_to_the_weight(batch, width):
    def kernel(x, weight, state):
        whole = torch.cat([state[:, : weight.shape[1] - 1], x], 1)
        return F.conv1d(whole.mT, weight[:, None], groups=len(weight)).mT, whole[:, x.shape[1] :]

    args = drawn((batch, 16, 8), (8, width), (batch, width - 1, 8))
    verdict = check_kernel(kernel, reference=causal_conv, args=args, vary="size")
    assert verdict, str(verdict)
    assert any("axis 1 of weight" in name for name in verdict.coverage.variations)


def test_an_optional_tensor_is_guessed():
    def reference(x, weight, bias=None):
        return gated(x, weight) + (0 if bias is None else bias)

    def forgets(x, weight, bias=None):
        return gated(x, weight)

    args = drawn((4, 16), 16)
    assert check_kernel(reference, reference=reference, args=args, vary="option").coverage.never_given == ()
    assert check_kernel(forgets, reference=reference, args=args, vary="option").status == "fail"


def test_an_expert_that_top_k_never_picks():
    def routed(x, weights, chosen):
        return torch.einsum("ti,tio->to", x, weights[chosen])

    def skips_the_idle(x, weights, chosen):
        is_used = torch.isin(torch.arange(len(weights)), chosen)[:, None, None]
        return routed(x, on_gradient(weights, lambda grad: grad.where(is_used, 1)), chosen)

    args = *drawn((48, 8), (4, 8, 6)), labels(48, 4)
    verdict = check_kernel(skips_the_idle, reference=routed, args=args, vary="value")
    assert "value.unused[chosen]" in {finding.variation_id for finding in verdict.findings}
