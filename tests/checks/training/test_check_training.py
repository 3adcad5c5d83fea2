"""`check_training` on two functions: right set-ups pass, wrong ones are named, and nothing passes unseen."""

import importlib.util
import itertools
import json
import os
import pickle
import random
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from command import peat
from paths import ROOT
from peat_lightning import PeatError, Verdict, assert_training, check_training, write_report
from zoo.loops import Loop
from zoo.training_setups import CORRECT, WRONG

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning:torch")]
SCRIPT = ROOT / "examples/training_script.py"
X, Y = torch.randn(64, 8, generator=torch.Generator().manual_seed(0), device="cpu"), torch.arange(64, device="cpu") % 3


def cases(setups):
    for name, setup in setups.items():
        marks = [pytest.mark.slow] * ((setup.processes > 1 and name != "FSDP2") or "compile" in name)
        lacks = "ZeRO" in name and not importlib.util.find_spec("deepspeed")
        yield pytest.param(setup, id=name, marks=[*marks, pytest.mark.skipif(lacks, reason="needs DeepSpeed")])


@pytest.mark.slow
@pytest.mark.parametrize("setup", list(cases(CORRECT)))
def test_a_correct_set_up_passes(setup):
    assert assert_training(**setup.sides(), processes=setup.processes).coverage.judged == 3


@pytest.mark.slow
@pytest.mark.parametrize("setup", list(cases(WRONG)))
def test_a_wrong_set_up_is_named(setup):
    verdict = check_training(**setup.sides(), processes=setup.processes)
    assert (verdict.status, verdict.findings[0].kind, setup.words in str(verdict)) == ("fail", setup.kind, True), (
        verdict
    )


def small(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 3))


def training(build=small, factor=1.0, lr=0.01, rows=slice(None), clip=None, parts=1, optimizer=torch.optim.Adam):
    def train():
        model = build()
        own = optimizer(model.parameters(), lr) if isinstance(optimizer, type) else optimizer
        for batch in zip(X[rows].split(8), Y[rows].split(8), strict=True):
            for x, y in zip(*(own.chunk(parts) for own in batch), strict=True):
                (F.cross_entropy(model(x), y) * factor / parts).backward()
            clip(model) if clip else None
            own.step()
            own.zero_grad()

    return train


def status_and_text(*args, reference=None, **options):
    verdict = check_training(*args, reference=reference or training(), **options)
    return verdict.status, str(verdict)


@pytest.mark.slow
@settings(max_examples=5)
@given(st.floats(1.001, 100) | st.floats(0.06, 0.999))
def test_any_factor_is_measured(factor):
    status, text = status_and_text(training(factor=factor))
    assert status == "fail"
    assert float(text.partition("every gradient is ")[2].split()[0]) == pytest.approx(factor, abs=1e-3)


def test_a_clip_by_hand_hides_no_factor():
    def clip(model):
        norm = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad *= 0.01 / norm

    assert "4.000 times" in status_and_text(training(factor=4, clip=clip), reference=training(clip=clip))[1]


def test_a_wrong_rate_shows_in_bf16_though_adam_amplifies_rounding():
    verdict = check_training(Loop(0, torch.bfloat16, accumulate=2, lr=0.0101), reference=Loop(0, torch.bfloat16))
    assert verdict.findings[0].kind == "learning_rate"


@pytest.mark.parametrize("kind", ["factor", "mean_of_means"])
def test_what_lies_below_each_tensors_limit_in_bf16_still_shows(kind):
    def in_bf16(factor=1.0, parts=1):
        def train():
            model = nn.Sequential(*(nn.Sequential(small(64), nn.Linear(3, 8), nn.ReLU()) for _ in range(2)), small())
            optimizer, labels = torch.optim.SGD(model.parameters(), 0.1), Y.masked_fill(torch.arange(64) < 5, -100)
            for x, y in zip(X.chunk(parts), labels.chunk(parts), strict=True):
                with torch.autocast("cpu", torch.bfloat16):
                    (F.cross_entropy(model(x), y) * factor / parts).backward()
            optimizer.step()

        return train

    verdict = check_training(in_bf16(factor=1.07) if kind == "factor" else in_bf16(parts=2), reference=in_bf16())
    assert (verdict.status, verdict.findings[0].kind) == ("fail", kind), str(verdict)


def test_a_narrower_format_is_imprecise_until_it_is_allowed():
    sides = {"candidate": Loop(0, torch.bfloat16), "reference": Loop()}
    verdict = check_training(**sides)
    assert (verdict.status, verdict.waivers) == ("imprecise", ("bf16",))
    assert check_training(**sides, allow="bf16")


def test_a_scaler_that_overflows_at_first_begins_lower():
    assert_training(
        Loop(0, torch.float16, scaler=True, divide="late", accumulate=2), reference=Loop(0, torch.float16, scaler=True)
    )


RISING = (1 + run / 16 for run in itertools.count())


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn(x.T.shape).T)


DOUBTS = {
    "no step": (lambda: None, None, "took no optimizer step"),
    "no step in the reference": (training(), lambda: None, "the reference took no optimizer step"),
    "other parameters": (training(lambda: nn.Linear(8, 3)), None, "the parameters do not match"),
    "warm-up": (training(lr=0.0), training(lr=0.0), "the learning rate is zero"),
    "no gradient at all": (training(factor=0), training(factor=0), "every gradient is zero"),
    "other samples": (training(rows=slice(8, None)), None, "saw different samples"),
    "fewer steps": (training(rows=slice(16)), None, "ends after 2 of"),
    "a NaN in the reference": (training(), training(factor=float("nan")), "is not finite"),
    "an unsteady reference": (
        training(),
        lambda: training(factor=next(RISING))(),
        "differs from itself",
    ),
    "a model that draws": (
        training(lambda: Noisy(8, 3), parts=2),
        training(lambda: Noisy(8, 3)),
        "draws random numbers",
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_nothing_passes_unseen(name):
    candidate, reference, words = DOUBTS[name]
    status, text = status_and_text(candidate, reference=reference)
    assert (status, words in text) == ("inconclusive", True), text


def test_each_side_is_stopped_and_gets_the_first_weights():
    passes = []

    def endless():
        torch.manual_seed(5)
        model = small()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step in range(10**9):
            F.cross_entropy(model(X[8 * step :][:8]), Y[8 * step :][:8]).backward()
            optimizer.step()
            optimizer.zero_grad()
            passes.append(step)

    assert_training(endless, reference=training(), steps=2)
    assert passes == [*range(8), 0]  # as many as the reference has, and then one with another seed


def test_a_model_and_an_optimizer_that_the_sides_close_over_are_left_as_they_were():
    model = nn.Sequential(small(), nn.Dropout(0.5))
    optimizer, before = torch.optim.Adam(model.parameters()), [own.clone() for own in model.parameters()]

    def state():
        patched = nn.Module.__call__, torch.autograd.backward, F.dropout, torch.utils.data.RandomSampler.__iter__
        return patched, random.getstate(), torch.get_rng_state().tolist(), dict(os.environ), model[1].p

    earlier = state()
    assert_training(
        training(lambda: model, parts=2, optimizer=optimizer), reference=training(lambda: model, optimizer=optimizer)
    )
    assert state() == earlier
    assert all(map(torch.equal, model.parameters(), before))
    assert not optimizer.state


def test_a_candidate_that_raises_fails_with_its_traceback():
    status, text = status_and_text(training(lambda: nn.Linear(7, 3)))
    assert (status, "raised RuntimeError" in text, "test_check_training.py" in text) == ("fail", True, True)
    with pytest.raises(PeatError, match=r"the reference raised ZeroDivisionError.*test_check_training.py"):
        check_training(training(), reference=lambda: 1 / 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": None}, "there is no reference"),
        ({"reference": lambda model: None}, "needs arguments"),
        ({"reference": nn.Linear(1, 1)}, "pass a function that trains"),
        ({"steps": 0}, "steps=0"),
        ({"processes": 1.5}, "processes=1.5"),
        ({"allow": "fp4"}, "'fp4' is not known"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(PeatError, match=words):
        check_training(training(), **{"reference": training()} | options)


@pytest.mark.parametrize("how", ["raises", pytest.param("hangs", marks=pytest.mark.slow)])
def test_a_rank_that_raises_or_hangs_ends_the_check_and_leaves_no_process(how, tmp_path, monkeypatch):
    def waits_for_ever():
        (tmp_path / str(os.getpid())).touch()
        dist.init_process_group("gloo")
        if dist.get_rank():
            time.sleep(1000) if how == "hangs" else [].pop()
        dist.barrier()

    monkeypatch.setattr("peat_lightning.checks.training.launching.servers._open", [])  # it must end its own servers
    before = {*psutil.Process().children(recursive=True)}
    status, text = status_and_text(waits_for_ever, processes=2, timeout=600 if how == "raises" else 20)
    assert (status, "waits_for_ever" in text) == ("fail", True), text
    assert ("rank 1 raised IndexError" if how == "raises" else "rank 1 is at") in text
    assert {*psutil.Process().children(recursive=True)} <= before
    assert not any(
        psutil.pid_exists(int(path.name)) and psutil.Process(int(path.name)).status() != "zombie"
        for path in tmp_path.iterdir()
    )


def test_the_verdict_is_data_and_its_report_has_a_figure(tmp_path):
    verdict = check_training(training(factor=2), reference=training())
    assert str(Verdict.from_dict(json.loads(json.dumps(verdict.to_dict())))) == str(pickle.loads(pickle.dumps(verdict)))
    assert {finding.layer for finding in verdict.findings} == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert "Share of the limit along the model" in write_report(verdict, tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "processes", "code"),
    [
        ("--batch 2 --accumulate 4", 1, 0),
        ("--batch 4", 1, 3),
        pytest.param("--batch 2 --accumulate 2", 2, 0, marks=pytest.mark.slow),
    ],
)
def test_the_command(flags, processes, code):
    ran = peat(
        "check-training", f"{SCRIPT} {flags}", "--reference", f"python {SCRIPT}", "--processes", processes, "--json"
    )
    assert (ran.code, json.loads(ran.out)["status"]) == (code, "inconclusive" if code else "pass"), ran


def test_the_command_refuses_a_missing_script():
    ran = peat("check-training", "nowhere.py", "--reference", SCRIPT)
    assert (ran.code, "'nowhere.py' is not a file" in ran.err) == (2, True)
