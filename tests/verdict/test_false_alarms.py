"""A correct kernel is not accused, and a verdict says nothing that is untrue."""

from functools import partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness import seeded
from llamas import BATCH, llama
from peat_lightning import check_kernel, check_model
from peat_lightning.verdict.explain import explain
from peat_lightning.verdict.judge import measure
from tiled import drawn
from zoo import model_changes
from zoo.parts import on_gradient


class SavesLogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        total = logits.logsumexp(1, keepdim=True)
        ctx.save_for_backward(logits, target, total)
        return (total - logits.gather(1, target[:, None]))[:, 0]

    @staticmethod
    def backward(ctx, gradient):
        logits, target, total = ctx.saved_tensors
        return ((logits - total).exp() - F.one_hot(target, logits.shape[1])) * gradient[:, None], None


@pytest.mark.parametrize("size", [1, 100, 3000])
@pytest.mark.parametrize("seed", range(3))
def test_a_cross_entropy_may_save_its_log_sum_exp(size, seed):
    def reference(logits, target):
        return F.cross_entropy(logits, target, reduction="none")

    torch.manual_seed(seed)
    args = (size * torch.randn(64, 200)).requires_grad_(), torch.randint(200, (64,))
    check = partial(check_kernel, reference=reference, args=args, vary=False)
    assert (verdict := check(SavesLogSumExp)), verdict
    assert not check(lambda logits, target: SavesLogSumExp.apply(on_gradient(logits, lambda g: 1.002 * g), target))


def off_by(budgets, when):
    """`exp`, with its first element so many of its budgets off in the calls that `when` picks."""
    (x,) = drawn((16, 16))

    def kernel(given, step=0.0):
        result = given.double().exp()
        result[0, 0] *= 1 + step * when(given, x)
        return result.float()

    check = partial(check_kernel, reference=torch.exp, args=[x], backward=False, vary=False)
    used = check(lambda given: given.exp().index_put((torch.tensor(0),) * 2, given[0, 0].exp() * 1.001)).coverage
    return check(partial(kernel, step=budgets * 0.001 / used.budget_used))


def test_a_narrow_excess_that_does_not_come_back_on_fresh_data_is_a_note():
    verdict = off_by(1.7, when=torch.equal)
    assert (verdict.status, verdict.findings[0].kind) == ("pass", "unconfirmed"), verdict


def test_a_narrow_excess_that_comes_back_stands():
    assert not off_by(1.7, when=lambda given, x: True)


def test_a_wide_excess_is_not_asked_about_again():
    assert not off_by(6, when=torch.equal)


def test_a_narrow_excess_of_a_race_stands():
    calls = count()
    assert not off_by(1.7, when=lambda given, x: next(calls) == 0)


@pytest.mark.parametrize(("width", "block", "guess"), [(258, 4, "4 to 256"), (14, 4, "4"), (200, 64, "16 to 64")])
def test_a_guess_at_the_block_is_a_guess_and_holds_the_truth(width, block, guess):
    def kernel(x):
        return x.exp() * (torch.arange(width) < width // block * block)

    verdict = check_kernel(kernel, reference=torch.exp, args=drawn((8, width)), backward=False, vary=False)
    assert f"(perhaps the tail after blocks of {guess})" in str(verdict)


def untie(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())


def tie(model):
    model.lm_head.weight = model.model.embed_tokens.weight


@pytest.mark.parametrize(("change", "words"), [(untie, "broke the tie between"), (tie, "tied the weights")])
def test_a_broken_tie_is_called_that(change, words):
    verdict = check_model(llama(tie_word_embeddings=change is untie), change, kwargs=BATCH)
    assert (verdict.status, verdict.findings[0].kind) == ("fail", "tie")
    assert words in str(verdict)
    assert "'model.embed_tokens.weight' and 'lm_head.weight'" in str(verdict)


class Sine(nn.Module):
    def forward(self, x):
        return (4 * x).sin()


@pytest.mark.parametrize(("depth", "dtype"), [(2, torch.float32), (24, torch.bfloat16)])
def test_the_whole_is_never_both_judged_and_not(depth, dtype):
    def change(model):
        model[1].forward = lambda x: (2 * (2 * x.float()).sin() * (2 * x.float()).cos()).to(dtype)

    model = seeded(lambda: nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(16, 16), Sine()))))
    text = str(check_model(model.to(dtype), change, args=drawn((32, 16), dtype=dtype)))
    says_not = "the whole was not judged" in text or "too deep" in text
    assert says_not == (depth == 24), text
    assert not (says_not and "the whole was judged" in text), text


def test_a_model_with_a_blamed_module_does_not_claim_the_whole():
    model = llama()
    text = str(check_model(model, model_changes.planted(next(iter(model_changes.BUGS)), model)[1], kwargs=BATCH))
    assert "the whole was not judged" in text


@pytest.mark.parametrize("truth", [{"op": "linear"}, {"reference": F.linear}], ids=["op", "reference"])
def test_garbage_in_dw_for_an_empty_batch_fails(truth):
    def kernel(x, weight, bias=None):
        return F.linear(x, on_gradient(weight, lambda gradient: gradient if len(x) else gradient + 7), bias)

    verdict = check_kernel(kernel, args=drawn((8, 16), (4, 16)), vary="size", **truth)
    assert (verdict.status, verdict.findings[0].variation_id) == ("fail", "size.empty")
    assert "could not be looked into" not in str(verdict)


@pytest.mark.parametrize(
    ("module", "name"), [(explain, "diagnose"), (explain, "_plausible_waivers"), (measure, "excess_of")]
)
def test_an_error_of_ours_while_explaining_loses_no_verdict(module, name, monkeypatch):
    monkeypatch.setattr(module, name, lambda *args: 1 / 0)
    verdict = check_kernel(torch.sin, reference=torch.cos, args=drawn((8, 16)), vary=False)
    assert (verdict.status, verdict.findings[0].output) == ("fail", "output")
    assert "the rounding budget" in str(verdict)
