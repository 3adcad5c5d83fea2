"""What is said of a run's loss, its accuracy and its drift, and of a step that the guard repaired."""

import json
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from command import peat
from harness import Harness, LightningModel, Net, scalars, seeded, top10
from peat_lightning import (
    Fault,
    Guard,
    PEATCallback,
    PlaybackRecorder,
    Recording,
    Window,
    attach,
    compare,
    write_report,
)
from peat_lightning.profiler.csv_files import read_table, write_csv
from peat_lightning.profiler.profile_files import load_profile, save_profile
from peat_lightning.recording.curves import Curves, read_curves, thinned
from peat_lightning.report.run_curves import accuracy_gap, loss_problem
from peat_lightning.runtime.record import recording_session
from test_summaries import card_in

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def three_layers():
    return seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)))


def train(*callbacks, model=None, steps=12, lr=0.05, folder=None, forward=None):
    """Returns its losses and its accuracies."""
    model, generator, seen = model or three_layers(), torch.Generator().manual_seed(0), []
    optimizer, x = torch.optim.SGD(model.parameters(), lr), torch.randn(64, 8, generator=generator)
    labels = x[:, :4].argmax(1)
    with attach(model, list(callbacks), optimizer=optimizer, total_steps=steps, log_dir=folder) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            logits = forward(model, x) if forward else model(x)
            (loss := nn.functional.cross_entropy(logits, labels)).backward()
            optimizer.step()
            seen.append((loss.item(), (logits.argmax(1) == labels).float().mean().item()))
            run.log(loss=seen[-1][0], acc=seen[-1][1])
    return np.array(seen).T


def summary_of(*command):
    return json.loads(peat(*command, "--json").out)["summary"]


def test_a_diverging_loss_is_a_problem_wherever_the_run_is_shown(tmp_path):
    callback = PEATCallback(log_dir=tmp_path / "logs")
    losses, _ = train(callback, PlaybackRecorder(tmp_path / "recording"), steps=6, lr=6)
    assert np.isfinite(losses).all()
    words = f"the loss has diverged, from {losses.min():.3g} at step {losses.argmin()} to {losses[-1]:.3g} at step 5"
    assert words in card_in(tmp_path / "logs")
    assert scalars(tmp_path / "logs")["0_peat/5_problems"][5] == 1
    assert words in write_report(callback.profile, tmp_path / "report.html").read_text()
    assert words in summary_of("playback", tmp_path / "recording", "--out", tmp_path / "p.csv")
    saved = load_profile(tmp_path / "logs/peat_profile.csv")
    assert words in write_report(saved, tmp_path / "report.html").read_text()


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_a_short_run_that_logs_no_loss_still_shows_its_course(kind, tmp_path, monkeypatch):
    import lightning
    import transformers

    owner, name = (
        (lightning.Trainer, "log_every_n_steps")
        if kind == "lightning"
        else (transformers.TrainingArguments, "logging_steps")
    )
    often = Harness(kind, tmp_path).fit(logged := PEATCallback(), steps=12)
    create = owner.__init__
    monkeypatch.setattr(owner, "__init__", lambda self, **options: create(self, **options | {name: 500}))
    Harness(kind, tmp_path).fit(silent := PEATCallback(), steps=12, folder=often.folder / "silent")
    every, few = (dict(callback.profile.attrs["loss"]) for callback in (logged, silent))
    assert list(few) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]
    assert few == pytest.approx({step: every[step] for step in few}, abs=1e-4)


@pytest.mark.parametrize(
    ("losses", "has_diverged"),
    [
        ([6, 180], True),
        ([6, 40, 300, 90, 180], True),
        ([2.3, 1.5, 1, 0.6, 0.4, 0.3, 0.25, 0.2, 2.3, 2.3, 2.31, 2.3], True),
        ([2.3, 1.5, 90, 0.6, 0.4, 0.3, 0.25, 0.2], False),
        ([2.3, 1.5, 1, 0.6, 0.4, 0.3, 0.25, 90], False),
        ([1e-4, 1e-3, 1e-2, 5e-2], False),
        ([0.01, -0.2, 3, 40], False),
        ([0, 0, 5], False),
        ([6], False),
    ],
)
def test_which_losses_have_diverged(losses, has_diverged):
    assert bool(loss_problem(list(enumerate(losses)))) == has_diverged


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(16, 300), st.floats(0.01, 0.6), st.floats(0.001, 1), st.integers(0, 2**32))
def test_a_noisy_loss_that_does_not_rise_has_not_diverged(count, noise, end, seed):
    losses = np.geomspace(2.3, 2.3 * end, count) * np.random.default_rng(seed).lognormal(0, noise, count)
    assert loss_problem(list(enumerate(losses))) is None


def test_stored_curves_keep_their_end_and_their_first_nan(tmp_path):
    losses = [(step, math.nan if step == 1001 else math.inf if step == 2999 else 1.0) for step in range(3000)]
    (tmp_path / "peat_curves.json").write_bytes(Curves(losses).encoded())
    read = read_curves(tmp_path).loss
    assert len(read) == len(thinned(losses)) < 510
    assert loss_problem(read) == "the loss is nan at step 1001"
    assert read[-1] == (2999, math.inf)


def test_a_recording_beside_the_users_files_leaves_their_curves_alone(tmp_path):
    (tmp_path / "curves.json").write_text("mine")
    losses, _ = train(PlaybackRecorder(tmp_path, overwrite=True))
    assert (tmp_path / "curves.json").read_text() == "mine"
    assert read_curves(tmp_path).loss == list(enumerate(losses))


def test_the_golden_runs_curves_are_drawn_beside_this_runs(tmp_path):
    clean = train(PlaybackRecorder(tmp_path / "clean"))
    fault = Fault(lambda weight, _: -weight, layers="2", window=Window.steps(4, 12))
    callback = PEATCallback(fault, golden=tmp_path / "clean", log_dir=tmp_path / "logs")
    struck = train(callback, PlaybackRecorder(tmp_path / "struck"))
    drawn = scalars(tmp_path / "logs/golden")
    for chart, values in zip(("1_loss", "1_model_accuracy"), clean, strict=True):
        assert drawn[f"0_peat/{chart}"] == pytest.approx(dict(enumerate(values)))
    gap = f"{struck[1, -1]:.3g} at step 11, {clean[1, -1] - struck[1, -1]:.3g} below the clean run"
    assert gap in card_in(tmp_path / "logs")
    assert gap in summary_of("compare", tmp_path / "clean", tmp_path / "struck", "--out", tmp_path / "p.csv")
    assert gap in write_report(load_profile(tmp_path / "logs/peat_profile.csv"), tmp_path / "r.html").read_text()


def test_a_validations_accuracy_takes_over_from_the_trainings(tmp_path):
    model = three_layers()
    optimizer, callback = torch.optim.SGD(model.parameters(), 0.1), PEATCallback(every=1)
    with attach(model, callback, optimizer=optimizer, log_dir=tmp_path) as run:
        for step in range(6):
            model(torch.ones(8)).sum().backward()
            optimizer.step()
            run.log(train_acc=0.9, **({"val_acc": step / 10} if step % 2 else {}))
    saved = load_profile(tmp_path / "peat_profile.csv").attrs["accuracy"]
    assert saved == callback.profile.attrs["accuracy"] == [[1, 0.1], [3, 0.3], [5, 0.5]]


def test_an_epochs_accuracy_lies_at_its_end_and_a_logged_loss_stands_for_a_returned_one(lightning):
    class Manual(LightningModel):
        def __init__(self, *args):
            super().__init__(*args)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()
            self.log("train_acc", self.current_epoch / 4, on_step=False, on_epoch=True)

    fitted = lightning.fit(callback := PEATCallback(), module=Manual, epochs=3, tensorboard=True)
    assert callback.profile.attrs["accuracy"] == [[3, 0], [7, 0.25], [11, 0.5]]
    assert dict(callback.profile.attrs["loss"]) == pytest.approx(scalars(fitted.folder)["train_loss"])


def test_a_second_fit_of_a_fresh_model_has_not_diverged(tmp_path, caplog):
    callbacks = PEATCallback(log_dir=tmp_path / "logs"), PlaybackRecorder(tmp_path / "recording")
    first, _ = train(*callbacks, steps=100, lr=0.3)
    second, _ = train(*callbacks, steps=12, lr=0.01)
    assert loss_problem(list(enumerate([*first, *second])))
    words = f"The loss went from {second[0]:.3g} at step 100 to"
    assert words in card_in(tmp_path / "logs")
    assert words in write_report(load_profile(tmp_path / "logs/peat_profile.csv"), tmp_path / "r.html").read_text()
    assert words in summary_of("playback", tmp_path / "recording", "--errors", "fp16", "--out", tmp_path / "p.csv")


def test_a_tenth_too_much_is_beyond_rounding_in_bf16(tmp_path):
    def in_bf16(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    fault = PEATCallback(Fault(lambda output, _: 1.1 * output, layers="1", operand="output"))
    for name, more in (("clean", []), ("struck", [fault])):
        train(PlaybackRecorder(tmp_path / name), *more, steps=1, forward=in_bf16)
    assert "That is beyond rounding" in summary_of("compare", tmp_path / "clean", tmp_path / "struck")


def test_a_longer_golden_run_is_taken_where_this_one_ended():
    assert (
        accuracy_gap([(9, 0.5)], [(4, 0.3), (9, 0.5), (19, 0.9)])
        == "This run's accuracy is 0.5 at step 9, the same as the clean run's 0.5."
    )
    assert accuracy_gap([(9, 0.5)], [(19, 0.9)]) is None


def in_one_checkpoint_each(model, x):
    x = x.clone().requires_grad_()
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=True)
    return x


@pytest.mark.parametrize("forward", [None, in_one_checkpoint_each])
@pytest.mark.parametrize(
    ("phase", "result"), [("fwd", "output"), ("input_grad", "input's gradient"), ("weight_grad", "weight's gradient")]
)
def test_the_first_difference_is_where_the_fault_struck(phase, result, forward, tmp_path):
    fault = Fault("rv", layers="1", phase=phase, window=Window.steps(2, 3))
    for name, more in (("clean", []), ("struck", [PEATCallback(fault)])):
        train(PlaybackRecorder(tmp_path / name, every=1), *more, steps=4, folder=tmp_path / "logs", forward=forward)
    summary = summary_of("compare", tmp_path / "clean", tmp_path / "struck", "--out", tmp_path / "p.csv")
    assert f"The runs first differ at step 2, in '1' (its {result}). That is beyond rounding" in summary


def test_drift_is_given_as_a_share_of_the_tensor(tmp_path):
    outputs, doubled = [], Fault(lambda output, _: 1.25 * output, layers="1", operand="output")
    (model := three_layers())[1].register_forward_hook(lambda *hooked: outputs.append(hooked[2].detach()))
    train(PlaybackRecorder(tmp_path / "clean"), model=model, steps=1)
    train(callback := PEATCallback(doubled, golden=tmp_path / "clean", log_dir=tmp_path / "logs"), steps=1)
    (row,) = callback.profile.query("error == 'drift' and phase == 'fwd'").itertuples()
    assert (row.relative_to_size, row.top10) == pytest.approx((0.25, 0.25 * top10(outputs[0].double())), rel=1e-5)
    assert scalars(tmp_path / "logs")["0_peat/4_drift"][0] == pytest.approx(0.25, rel=1e-5)


def test_sums_in_another_order_are_within_rounding(tmp_path):
    def in_halves(layer, inputs, output):
        return sum(inputs[0][:, part] @ layer.weight[:, part].T for part in (slice(3), slice(3, 8))) + layer.bias

    (other := three_layers())[0].register_forward_hook(in_halves)
    for name, model in (("clean", three_layers()), ("other", other)):
        train(PlaybackRecorder(tmp_path / name, every=1), model=model, steps=4)
    assert compare(tmp_path / "clean", tmp_path / "other")["top10"].max() > 0
    summary = summary_of("compare", tmp_path / "clean", tmp_path / "other", "--out", tmp_path / "p.csv")
    assert "No difference is beyond rounding" in summary


def test_a_short_run_of_a_large_model_records_fewer_steps(tmp_path, monkeypatch, caplog):
    train(PlaybackRecorder(tmp_path / "small"))
    monkeypatch.setattr(recording_session, "_SMALL_BYTES", 1000)
    with caplog.at_level("INFO", "peat_lightning"):
        train(PlaybackRecorder(tmp_path / "large"))
    assert re.search(r"will take up to about .* in 3 steps", caplog.text)
    train(PlaybackRecorder(tmp_path / "chosen", every=2))
    train(PlaybackRecorder(tmp_path / "long"), steps=100)
    steps = {name: Recording(tmp_path / name).steps for name in ("small", "large", "chosen", "long")}
    assert [len(each) for each in steps.values()] == [10, 3, 6, 10]
    assert list(steps["large"]) == [0, 4, 10]
    train(callback := PEATCallback(golden=tmp_path / "large", log_dir=tmp_path / "logs"))  # with no warning
    assert set(callback.profile.query("error == 'drift'")["step"]) == {0, 4, 10}

    Harness("lightning", tmp_path).fit(PlaybackRecorder(tmp_path / "epochs"), epochs=10)
    assert list(Recording(tmp_path / "epochs").steps) == [0, 12, 24, 36]


NAN_AT_2 = Fault("nan", layers="block.0", window=Window.steps(2, 3))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_repaired_step_is_scored_and_logged_as_it_was_kept(trainer, accumulate, tmp_path):
    options = {"tensorboard": True} | ({} if trainer.kind == "loop" else {"accumulate": accumulate})
    clean, struck = PEATCallback(every=1), PEATCallback(NAN_AT_2, layers="*", every=1)
    first = trainer.fit(clean, **options)
    second = trainer.fit(guard := Guard(tmp_path / "guard"), struck, **options)
    assert list(guard.incidents["action"]) == ["repaired"]
    ours = struck.profile[struck.profile["fault"].isna()].reset_index(drop=True)
    pd.testing.assert_frame_equal(*(table.drop(columns="fault_active") for table in (ours, clean.profile)))
    assert struck.profile.query("error == 'nan'")["step"].tolist() == [2]
    assert struck.profile.attrs["loss"] == clean.profile.attrs["loss"]
    before, after = scalars(first.folder), scalars(second.folder)
    losses = [tag for tag in before if "loss" in tag or "grad_norm" in tag]
    assert len(losses) > 1
    for tag in (*losses, "0_peat/2_error_score", "0_peat/5_problems"):
        assert after[tag] == pytest.approx(before[tag], rel=1e-6), tag


def test_a_repaired_step_leaves_lightnings_mean_of_the_epoch_whole(lightning, tmp_path):
    class Averaging(LightningModel):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            self.log_dict({"mean": loss, "twice": 2 * loss}, on_step=False, on_epoch=True)
            self.log("worst", loss, on_step=True, on_epoch=True, reduce_fx="max")
            return loss

        def on_after_backward(self):
            self.log("gradient", self.net.head.weight.grad.norm(), on_step=True, on_epoch=True)

    clean = lightning.fit(module=Averaging, epochs=1).trainer.callback_metrics
    for step in (0, 2):
        fault = Fault("nan", layers="block.0", window=Window.steps(step, step + 1))
        struck = lightning.fit(Guard(tmp_path / f"{step}"), PEATCallback(fault), module=Averaging, epochs=1)
        assert struck.trainer.callback_metrics == clean


@pytest.mark.parametrize("inside", [True, False])
def test_a_loop_may_log_before_its_step_is_repaired(inside, tmp_path):
    def fit(folder, *callbacks):
        def micro_batch(x):
            (loss := net(x).square().mean()).backward()
            run.log(loss=loss.item()) if inside else None
            return loss

        net = seeded(Net)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        torch.manual_seed(0)
        with attach(net, list(callbacks), optimizer=optimizer, log_dir=folder) as run:
            for x in torch.randn(4, 4, 2, 4, 4):
                optimizer.zero_grad()
                loss = run.call(micro_batch, x)
                None if inside else run.log(loss=loss)
                optimizer.step()
        return scalars(folder)["loss"]

    kept = fit(tmp_path / "struck", Guard(tmp_path / "guard"), PEATCallback(NAN_AT_2))
    assert kept == fit(tmp_path / "clean", PEATCallback())
    assert list(kept) == [0, 1, 2, 3]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text("=+-@' a\t\xa0", min_size=1, max_size=4))
def test_a_header_is_no_formula_and_a_name_keeps_its_own_spaces(tmp_path_factory, name):
    table, path = (
        pd.DataFrame({"layer": [name], "op": ["linear"], name: [1.5]}),
        tmp_path_factory.getbasetemp() / "t.csv",
    )
    write_csv(table, path)
    assert not any(cell.strip('"').startswith(tuple("=+-@")) for cell in re.split("[,\n]", path.read_text()))
    pd.testing.assert_frame_equal(read_table(path, {"layer": object, "op": object}), table, check_dtype=False)


def test_a_stray_space_in_an_edited_profile_makes_no_other_op(profile, tmp_path):
    save_profile(profile, path := tmp_path / "p.csv")
    path.write_text(path.read_text().replace(",linear,", ",linear ,", 5).replace(",fp16,", ", fp16\xa0,", 3))
    pd.testing.assert_frame_equal(load_profile(path), profile)
    path.write_text(path.read_text().replace(",", "\xa0,", len(profile.columns)))
    pd.testing.assert_frame_equal(load_profile(path), profile)
