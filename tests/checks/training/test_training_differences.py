"""`check_training` passes only what it saw to be equal. Each wrong set-up has a right twin that must pass."""

import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EMAWeightAveraging
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, MultiStepLR, StepLR
from torch.utils.checkpoint import checkpoint

from peat_lightning import assert_training, check_training
from peat_lightning.checks.training.watching import tracer
from small_training import Average, Classifier, X, Y, fit, loader, looping, small

pytestmark = pytest.mark.cpu_only
STATE = small().state_dict()


def seeded(seed, build=small):
    return lambda: (torch.manual_seed(seed), build())[1]


def loading(prefix, state=lambda: STATE):
    def build():
        weights, model = state(), small()
        model.load_state_dict({prefix + key: value for key, value in weights.items()}, strict=False)
        return model

    return build


def scaled():
    nn.init.normal_((model := small())[0].weight, std=0.02)
    return model


def with_class_weights(weights, parts=1):
    return lambda: fit(Classifier(class_weights=weights and torch.tensor(weights)), loader(8 // parts))


def averaged(decay, parts=1):
    return lambda: fit(
        Classifier(), loader(8 // parts), accumulate_grad_batches=parts, callbacks=[EMAWeightAveraging(decay=decay)]
    )


class Dropping(nn.Module):
    def __init__(self, *rates, keeps_masks=None):
        super().__init__()
        self.given, self.keeps_masks = rates, keeps_masks

    def block(self, x):
        for rate in self.given:
            x = F.dropout(x.sin(), rate, self.training)
        return x

    def forward(self, x):
        if self.keeps_masks is None:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=False, preserve_rng_state=self.keeps_masks)


def dropping(*rates, parts=1, **options):
    return looping(lambda: small(Dropping(*rates, **options)), parts=parts)


def with_module(rate, parts=1):
    return looping(lambda: small(nn.Dropout(rate)), parts=parts)


def optimizing(kind, parts=1, **options):
    return looping(optimizer=partial(kind, **{"lr": 2e-5} | options), parts=parts)


def scheduled(kind, *args, parts=1):
    return looping(schedule=lambda optimizer: kind(optimizer, *args), parts=parts, steps=10**4)


def averaging(decay, kind=Average, parts=1, eager=False, lr=0.01, **options):
    return looping(
        average=lambda model: kind(model, decay, **options), parts=parts, eager=eager, optimizer=partial(AdamW, lr=lr)
    )


class LateEma(ModelEmaV3):
    def update(self, model):
        super().update(model, step=0)


def normed(dtype):
    return looping(lambda: small(nn.LayerNorm(16)).to(dtype), optimizer=partial(AdamW, lr=1e-4))


#: The wrong candidate, the right one, the reference, and the kind and the words of the finding.
CASES = {
    "class weights": (
        with_class_weights([1.0, 1, 1]),
        *[with_class_weights([1.0, 5, 2])] * 2,
        "first_values",
        "loss.weight",
    ),
    "no class weights": (with_class_weights(None), *[with_class_weights([1.0, 5, 2])] * 2, "buffer", "loss.weight"),
    "a prefix": (looping(loading("module.")), *[looping(loading(""))] * 2, "first_values", "did not load"),
    "a prefix, and a checkpoint made on the spot": (
        looping(loading("module.", lambda: small().state_dict())),
        *[looping(loading("", lambda: small().state_dict()))] * 2,
        "first_values",
        "did not load",
    ),
    "no checkpoint": (looping(seeded(3)), *[looping(loading(""))] * 2, "first_values", "only the candidate draws"),
    "another scale": (looping(scaled), looping(seeded(3)), looping(), "first_values", "another scale"),
    "an EMA's decay": (averaging(0.99), averaging(0.999, parts=2), averaging(0.999), "average", "0.01 here and 0.001"),
    "at a low rate": (*(averaging(d, lr=2e-5) for d in (0.9999, 0.999, 0.999)), "average", "0.999 in the reference"),
    "an EMA by micro-batch": (
        averaging(0.9, parts=2, eager=True),
        averaging(0.9, parts=2),
        averaging(0.9),
        "average",
        "",
    ),
    "Lightning's EMA": (averaged(0.9), averaged(0.99, 2), averaged(0.99), "average", "0.1 here"),
    "timm's EMA": (
        averaging(0.9, ModelEmaV3),
        averaging(0.99, ModelEmaV3, 2),
        averaging(0.99, ModelEmaV3),
        "average",
        "",
    ),
    "an EMA that has not begun": (
        *(averaging(decay, LateEma) for decay in (0.999, 0.9999, 0.9999)),
        "average",
        "its decay is 0.999 here",
    ),
    "Adam for AdamW": (optimizing(Adam), optimizing(AdamW, 2), optimizing(AdamW), "weight_decay", "0 here and 0.01"),
    "other betas": (optimizing(AdamW, betas=(0.9, 0.9989)), *[optimizing(AdamW)] * 2, "optimizer", "betas"),
    "a dropout rate": (with_module(0.2), with_module(0.1), with_module(0.1), "dropout", "0.2 here and 0.1"),
    "under accumulation": (with_module(0.2, 2), with_module(0.1, 2), with_module(0.1), "dropout", "0.2 here and 0.1"),
    "a rate in a call": (dropping(0.2, parts=2), dropping(0.1, parts=2), dropping(0.1), "dropout", "0.2"),
    "one dropout less": (
        dropping(0.1, 0, parts=2),
        dropping(0.1, 0.1, parts=2),
        dropping(0.1, 0.1),
        "dropout",
        "1 here",
    ),
    "fresh masks": (*(dropping(0.1, keeps_masks=own) for own in (False, True, None)), "dropout", "fresh"),
    "fresh masks under accumulation": (
        *(dropping(0.1, keeps_masks=own, parts=2) for own in (False, True)),
        dropping(0.1),
        "dropout",
        "fresh",
    ),
    "a schedule that parts soon": (
        scheduled(StepLR, 5),
        scheduled(StepLR, 6, parts=2),
        scheduled(StepLR, 6),
        "schedule",
        "step 5",
    ),
    "a schedule that parts late": (
        scheduled(MultiStepLR, [2000]),
        scheduled(LambdaLR, lambda step: 0.1 if step >= 3000 else 1),
        scheduled(MultiStepLR, [3000]),
        "schedule",
        "0.001 here",
    ),
    "a longer cosine": (
        scheduled(CosineAnnealingLR, 9000),
        scheduled(LambdaLR, lambda step: (1 + math.cos(math.pi * min(step / 8000, 1))) / 2),
        scheduled(CosineAnnealingLR, 8000),
        "schedule",
        "",
    ),
    "weights in bf16": (normed(torch.bfloat16), *[normed(torch.float32)] * 2, "lost_update", "'1.weight'"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_difference_that_no_judged_gradient_shows(name):
    wrong, right, reference, kind, words = CASES[name]
    verdict = check_training(wrong, reference=reference)
    assert (verdict.status, verdict.findings[0].kind, words in str(verdict)) == ("fail", kind, True), str(verdict)
    assert_training(right, reference=reference)


def test_lost_updates_on_both_sides_need_a_waiver():
    sides = {"candidate": normed(torch.bfloat16), "reference": normed(torch.bfloat16)}
    verdict = check_training(**sides)
    assert (verdict.status, verdict.waivers) == ("imprecise", ("lost_updates",))
    assert_training(**sides, allow="lost_updates")
    assert check_training(normed(torch.bfloat16), reference=normed(torch.float32), allow="bf16").status == "fail"


def test_weights_in_bf16_are_never_judged_as_fp32():
    verdict = check_training(looping(lambda: small().bfloat16()), reference=looping())
    assert (verdict.status, verdict.waivers) == ("imprecise", ("bf16",))


def test_an_average_or_a_schedule_on_one_side_alone_is_no_pass():
    assert check_training(looping(), reference=averaging(0.9)).status == "inconclusive"
    assert check_training(looping(steps=10**4), reference=scheduled(MultiStepLR, [500])).status == "inconclusive"


def test_sides_that_draw_alike_are_judged_as_written():
    assert "as written" in str(assert_training(with_module(0.3), reference=with_module(0.3)))
    assert "dropout and shuffling off" in str(assert_training(with_module(0.3, 2), reference=with_module(0.3)))

    def around(kind):
        class Shifted(nn.Module):
            def forward(self, x):
                return F.dropout(x + kind, 0.3) - kind

        return looping(lambda: small(Shifted()))

    verdict = check_training(around(1), reference=around(0))
    assert (verdict.status, "with dropout and shuffling off they agree" in str(verdict)) == ("fail", True)


def test_an_fp64_reference():
    assert_training(looping(parts=2), reference=looping(lambda: small().double()))
    wrong = looping(loss=lambda model, x, y: 1.002 * F.cross_entropy(model(x), y))
    assert check_training(wrong, reference=looping(lambda: small().double())).findings[0].kind == "factor"


def test_tf32_is_off_in_convolutions_though_it_is_on_by_default():
    def noting(model, x, y):
        output = model(x)
        flags.append(torch.backends.cudnn.allow_tf32)
        return F.cross_entropy(output, y)

    flags, before = [], torch.backends.cudnn.allow_tf32
    assert_training(looping(loss=noting), reference=looping(loss=noting))
    assert (before, any(flags), torch.backends.cudnn.allow_tf32) == (True, False, True)


def resuming(at, keeps_state):
    def train():
        model = small()
        optimizer = AdamW(model.parameters(), 0.01)
        for step in range(60):
            if step == at:
                torch.save(optimizer.state_dict(), saved := io.BytesIO())
                model.load_state_dict(model.state_dict())
                optimizer = AdamW(model.parameters(), 0.01)
                optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue()))) if keeps_state else None
            F.cross_entropy(model(X[step % 8 * 8 :][:8]), Y[step % 8 * 8 :][:8]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


@pytest.mark.slow
def test_a_resume_after_the_judged_steps():
    verdict = check_training(resuming(6, keeps_state=False), reference=looping(steps=60))
    assert (verdict.findings[0].kind, verdict.findings[0].step) == ("optimizer_state", 6)
    assert assert_training(resuming(6, keeps_state=True), reference=looping(steps=60)).coverage.judged == 7
    late = check_training(resuming(50, keeps_state=False), reference=looping(steps=60))
    assert "what comes after 35 steps, such as a resume" in late.coverage.left_out


def test_a_short_window_after_the_judged_steps():
    verdict = check_training(
        lambda: fit(Classifier(), loader(4, 44), accumulate_grad_batches=2),
        reference=lambda: fit(Classifier(), loader(8, 44)),
    )
    assert (verdict.findings[0].step, "a short window of 1 that is divided by 2" in str(verdict)) == (5, True)


def test_an_error_of_ours_is_not_the_users_failure(monkeypatch):
    def broken(self, optimizer):
        if self.plan.run.side == "candidate":
            raise KeyError("ours")
        return working(self, optimizer)

    working = tracer.TrainingTracer.before_update
    monkeypatch.setattr(tracer.TrainingTracer, "before_update", broken)
    verdict = check_training(looping(), reference=looping())
    assert (verdict.status, "error of ours" in str(verdict)) == ("inconclusive", True)


CHOICES = {
    "parts": [1, 2, 4],
    "optimizer": [
        partial(AdamW, lr=1e-2),
        partial(AdamW, lr=1e-2, foreach=True),
        partial(Adam, lr=1e-2),
        partial(SGD, lr=0.1),
    ],
    "schedule": [None, lambda own: StepLR(own, 6), lambda own: MultiStepLR(own, [6, 12]), lambda own: StepLR(own, 9)],
    "average": [None, partial(Average, decay=0.9), partial(Average, decay=0.95)],
    "build": [loading(""), loading("module."), lambda: nn.Sequential(loading("")(), nn.Dropout(0.0))],
    "loss": [None, lambda model, x, y: F.cross_entropy(model(x), y, label_smoothing=0.001)],
}
SETUPS = st.fixed_dictionaries({name: st.sampled_from(choices) for name, choices in CHOICES.items()})


@pytest.mark.slow
@settings(max_examples=30)
@given(SETUPS, SETUPS, st.sets(st.sampled_from(list(CHOICES)), max_size=2))
def test_a_pass_means_that_plain_runs_end_alike(reference, other, changed):
    def tensors(train):
        torch.manual_seed(0)
        model, average = train()
        return [*model.parameters()], [*average.model.parameters()] if average else None

    sides = [looping(**own, steps=12) for own in (reference | {name: other[name] for name in changed}, reference)]
    (ours, our_average), (theirs, their_average) = map(tensors, sides)
    if their_average:
        ours, theirs = ours + (our_average or [torch.zeros(())] * 4), theirs + their_average
    is_alike = all((a - b).norm() <= 1e-5 * b.norm() for a, b in zip(ours, theirs, strict=True))
    assert bool(check_training(sides[0], reference=sides[1])) == is_alike


def test_runs_of_other_lengths():
    assert check_training(looping(steps=10), reference=looping(steps=20)).status == "inconclusive"
    assert "the reference ends there" in str(assert_training(looping(steps=20), reference=looping(steps=10)))


def test_any_option_of_an_optimizer_is_compared():
    def train(most):
        return looping(optimizer=lambda parameters: torch.optim.Rprop(parameters, step_sizes=(1e-6, most)), steps=30)

    assert "step_sizes" in str(verdict := check_training(train(0.02), reference=train(50)))
    assert verdict.status == "fail"
