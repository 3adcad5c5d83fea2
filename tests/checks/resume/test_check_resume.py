"""`check_resume`: what it names, that its remedies work, and that it leaves nothing behind."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from command import peat
from paths import ROOT
from peat_lightning import PeatError, Verdict, assert_resume, check_resume, write_report
from zoo import resumes
from zoo.resumes import CORRECT, EMULATED, WRONG, X, Y, in_hugging_face, in_lightning, loop, processes_of

pytestmark = [pytest.mark.cpu_only]
QUICK = ("a loop loses four things", "Lightning, shuffled", "a loop with an FP16 scaler", "Lightning")
#: Other cases take the same paths. `benchmarks/resumes.py` runs them all.
COVERED = (
    *(f"a loop loses its {name}" for name in ("everything", "optimizer", "average", "place", "random", "counter")),
    *("a counter behind the random state", "a loop", "Lightning, accumulating", "Hugging Face", "Lightning with DDP"),
)
slow = pytest.mark.slow


def named(table):
    return [pytest.param(name, marks=[] if name in QUICK else [slow]) for name in table if name not in COVERED]


def kinds(verdict):
    return {finding.kind for finding in verdict.findings if finding.severity != "note"}


@pytest.mark.slow
@pytest.mark.parametrize("name", named(WRONG))
def test_all_that_is_lost_is_named(name, tmp_path):
    """Each is a correct run with its remedy taken away."""
    train, expected = WRONG[name]
    verdict = check_resume(train)
    assert (kinds(verdict), verdict.status) == (expected, "imprecise" if expected == {"random_state"} else "fail"), str(
        verdict
    )
    assert "to fix it" in str(verdict)
    assert str(Verdict.from_dict(verdict.to_dict())) == str(verdict)
    if name == "Lightning, shuffled":
        assert "epoch 1 has the order of epoch 0 again, so every restart sees the same batches first" in str(verdict)
    if name == "a loop loses four things":
        assert "8 samples twice and 8 samples never" in str(verdict)
        assert verdict._drawings["samples"]["the whole run"][:48] == [(sample // 4, sample) for sample in range(48)]
        write_report(verdict, tmp_path / "report.html")
        assert "Which samples each step saw" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", named(CORRECT))
def test_a_correct_run_resumes_bit_for_bit(name):
    verdict = assert_resume(CORRECT[name], processes=processes_of(CORRECT[name]))
    assert (verdict.reason, verdict.findings, "twice in a row" in str(verdict)) == (
        "the same steps, bit for bit",
        [],
        True,
    )


@slow
@pytest.mark.parametrize("bug", EMULATED)
def test_a_reported_bug_and_its_fix(bug):
    assert kinds(check_resume(resumes.emulated(bug, is_fixed=False))) == {EMULATED[bug][1]}
    assert_resume(resumes.emulated(bug, is_fixed=True))


@slow
def test_the_waiver_hides_only_the_random_state():
    assert "(allowed)" in str(assert_resume(partial(loop, lose=["random"]), allow="random_state"))
    assert kinds(check_resume(partial(loop, lose=["random", "counter"]), allow="random_state")) == {"counter"}


@slow
def test_a_device_that_does_not_repeat_itself():
    assert "own spread" in str(assert_resume(partial(loop, wobble=1e-6)))
    assert kinds(check_resume(partial(loop, wobble=1e-6, lose=["counter"]))) == {"counter"}
    assert check_resume(partial(loop, wobble=0.5)).status == "inconclusive"


def simple(folder, *, data=lambda: TensorDataset(X[:32], Y[:32]), every=1, epochs=3, seeds=True, after=None, **options):
    """It saves after each epoch, and seeds each from its number."""
    torch.manual_seed(0) if seeds else None
    model, rows, path, first = nn.Linear(8, 5), data(), Path(folder, "last.pt"), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if path.exists():
        first, *states = torch.load(path)
        for owner, state in zip((model, optimizer), states, strict=True):
            owner.load_state_dict(state)
    for epoch in range(first, epochs):
        model.train()
        for x, y in DataLoader(rows, 8, shuffle=True, generator=torch.Generator().manual_seed(epoch), **options):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        after and after(model, folder)
        if (epoch + 1) % every == 0:
            torch.save((epoch + 1, model.state_dict(), optimizer.state_dict()), path)


def test_a_loop_that_saves_too_late_does_not_pass():
    verdict = check_resume(partial(simple, every=1000, epochs=5000))
    assert (verdict.status, "no checkpoint in its first 500 steps" in str(verdict)) == ("inconclusive", True)


@pytest.mark.slow
def test_a_run_with_no_seed_is_seeded():
    def made_up():
        return TensorDataset(
            torch.tensor(np.random.default_rng().normal(size=(32, 8))).float(), torch.randint(5, (32,))
        )

    assert "the check seeded it" in str(assert_resume(partial(simple, seeds=False, data=made_up)))


@slow
def test_a_split_with_no_seed_is_another_in_each_process():
    def split():
        return random_split(TensorDataset(X[:64], Y[:64]), [32, 32])[0]

    verdict = check_resume(partial(simple, seeds=False, data=split))
    assert (verdict.status, "that the whole run never saw" in str(verdict)) == ("fail", True), str(verdict)


@slow
def test_classes_that_are_numbered_from_a_set():
    def numbered(order):
        names = ["cat", "dog", "emu", "fox", "gnu"]
        return TensorDataset(X[:32], torch.tensor([order({*names}).index(names[own]) for own in Y[:32]]))

    assert kinds(check_resume(partial(simple, data=partial(numbered, list)))) == {"data_values"}
    assert_resume(partial(simple, data=partial(numbered, sorted)))


@pytest.mark.slow
def test_it_dies_without_unwinding_and_harms_no_file(tmp_path):
    (kept := tmp_path / "best.pt").write_text("precious")

    def after(model, folder):
        model.eval()(X[:4])  # a validation that leaves autograd on
        torch.save(model.state_dict(), kept)
        (tmp_path / "log.txt").write_text("new")

    def train(folder):
        try:
            simple(folder, after=after, epochs=500)
        finally:
            os.mkfifo(tmp_path / "unwound")

    before = {*psutil.Process().children(recursive=True)}
    assert_resume(train)
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == {"best.pt": "precious"}
    assert not (tmp_path / "unwound").exists()
    started = {*psutil.Process().children(recursive=True)} - before
    assert {own.ppid() for own in started if own.status() != psutil.STATUS_ZOMBIE} <= {
        os.getpid()
    }  # the fixture's servers


@slow
def test_a_resume_that_raises_or_hangs():
    def train(folder, fault):
        fault() if any(folder.iterdir()) else simple(folder)

    assert "the run raised ZeroDivisionError" in str(check_resume(partial(train, fault=lambda: 1 / 0)))
    assert "hangs" in str(check_resume(partial(train, fault=lambda: time.sleep(60)), timeout=4))


@slow
def test_a_trainer_is_resumed_in_its_own_way(tmp_path):
    trainer = resumes.trainer_of(tmp_path)
    assert "Trainer of GPT2" in assert_resume(trainer).op
    assert (trainer.state.global_step, [*tmp_path.iterdir()]) == (0, [])
    assert check_resume(resumes.trainer_of(tmp_path, save_strategy="no")).status == "inconclusive"
    assert_resume(lambda: in_lightning(tmp_path, lose=["ckpt_path"]))
    assert "ckpt_path=" in str(check_resume(partial(in_lightning, lose=["ckpt_path"])))


def counting(folder, *, keeps):
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Counting(transformers.TrainerCallback):
        steps = 0

        def on_train_begin(self, *_, model, **__):
            self.steps = int(Path(last, "steps").read_text()) if keeps and (last := get_last_checkpoint(folder)) else 0
            model.lm_head.register_forward_hook(lambda *call: call[2] * (1 + self.steps / 100))

        def on_step_end(self, *_, **__):
            self.steps += 1

        def on_save(self, _, state, *__, **___):
            Path(folder, f"checkpoint-{state.global_step}", "steps").write_text(str(self.steps))

    return [Counting()]


@slow
def test_the_remedy_for_a_counter_under_hugging_face():
    verdict = check_resume(partial(in_hugging_face, more=partial(counting, keeps=False)))
    assert (kinds(verdict), "on_save" in str(verdict), ".steps is 0" in str(verdict)) == ({"counter"}, True, True), str(
        verdict
    )
    assert_resume(partial(in_hugging_face, more=partial(counting, keeps=True)))


def ours(folder):
    from peat_lightning import Guard, PEATCallback, PlaybackRecorder

    return [PlaybackRecorder(Path(folder, "recording"), every=1), PEATCallback(every=1), Guard(Path(folder, "guard"))]


@slow
@pytest.mark.parametrize(
    "train",
    [in_lightning, in_hugging_face, WRONG["Lightning, shuffled"][0]],
    ids=["Lightning", "Hugging Face", "wrong"],
)
def test_our_callbacks_change_no_verdict(train):
    assert str(check_resume(partial(train, more=ours))) == str(check_resume(train))


@pytest.mark.slow
def test_the_command(tmp_path):
    script = ROOT / "examples/resuming.py"
    ran = peat("check-resume", f"{script} --out {{folder}}", "--again=--resume")
    assert (ran.code, "bit for bit" in ran.out) == (0, True), ran
    ran = peat("check-resume", f"{script} --out {tmp_path}", "--json")
    assert (ran.code, '"kind": "restart"' in ran.out, [*tmp_path.iterdir()]) == (1, True, []), ran


@pytest.mark.parametrize(
    ("train", "options", "words"),
    [
        (nn.Linear(1, 1), {}, "pass a function"),
        (lambda folder, rate: None, {}, "wrap it in a lambda"),
        (simple, {"allow": "random"}, "random_state"),
        (simple, {"processes": 0}, "processes"),
    ],
)
def test_bad_input(train, options, words):
    with pytest.raises(PeatError, match=words):
        check_resume(train, **options)


def two_models(folder, *, loads=4):
    """A GAN, which tries its shapes before it loads."""
    torch.manual_seed(0)
    maker, judge, path, first = nn.Linear(4, 8), nn.Linear(8, 1), Path(folder, "last.pt"), 0
    parts = [judge, *(torch.optim.Adam(own.parameters()) for own in (judge, maker)), maker]
    judge(X[:2])
    if path.exists():
        first, *states = torch.load(path)
        for part, state in zip(parts[:loads], states, strict=False):
            part.load_state_dict(state)
    for turn in range(first, 6):
        noise = X[100 + turn * 8 :][:8, :4]
        with torch.no_grad():
            fakes = maker(noise)
        for optimizer in parts[1:3]:
            optimizer.zero_grad()
            score = judge(X[turn * 8 :][:8]) - judge(fakes) if optimizer is parts[1] else judge(maker(noise))
            F.softplus(-score).mean().backward()
            optimizer.step()
        torch.save((turn + 1, *(part.state_dict() for part in parts)), path)


@pytest.mark.slow
def test_two_models_and_a_pass_before_the_checkpoint_is_loaded():
    assert_resume(two_models)
    assert "weights" in kinds(check_resume(partial(two_models, loads=3)))


@slow
@pytest.mark.parametrize("interval", [1002, 0.3])
def test_a_checkpoint_inside_an_accumulation_window_stays_inside_one(interval):
    train = partial(in_lightning, every=None, accumulate_grad_batches=4, val_check_interval=interval)
    assert "gradients" in kinds(check_resume(train))


@slow
def test_an_epoch_that_is_not_restored_shows_only_at_the_end():
    def train(folder):
        torch.manual_seed(0)
        model, path = nn.Linear(8, 5), Path(folder, "last.pt")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model.load_state_dict(torch.load(path)) if path.exists() else None
        for epoch in range(20):  # noqa: B007
            for x, y in DataLoader(TensorDataset(X[:32], Y[:32]), 8):
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.save(model.state_dict(), path)

    assert kinds(check_resume(train)) == {"length"}


@slow
def test_an_average_that_has_not_begun():
    class LateEMA:
        def __init__(self, model):
            self.weights = [own.detach().clone() for own in model.parameters()]

    kept = []

    def after(model, _):
        kept[:] = [LateEMA(model)]

    def train(folder):
        torch.manual_seed(0)
        kept.append(LateEMA(nn.Linear(8, 5)))
        simple(folder, after=after)

    assert kinds(check_resume(train)) == {"average"}
