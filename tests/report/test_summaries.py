"""What the commands and TensorBoard say first is plain, and true of the run."""

import json
import re
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from command import peat
from harness import scalars
from peat_lightning import Fault, Guard, PEATCallback, PlaybackRecorder, Window, attach, check_kernel, correlations
from peat_lightning.profiler.profile import blank_row, to_frame
from peat_lightning.report.first_screen import FirstScreen


def opening(ran):
    paragraph = " ".join(ran.out.partition("\n\n")[0].split())
    assert 3 <= len(re.findall(r"\.( |$)", paragraph)) <= 5, paragraph
    assert max(len(line) for line in ran.out.splitlines() if "/" not in line) <= 120
    return paragraph


def card_in(folder):
    events = EventAccumulator(str(min(folder.rglob("events.*"), key=lambda path: len(path.parts)).parent)).Reload()
    return " ".join(events.Tensors("0_peat/how_to_read/text_summary")[-1].tensor_proto.string_val[0].decode().split())


def test_playback_says_that_its_errors_are_simulated(golden, tmp_path):
    ran = peat("playback", golden, "--out", path := tmp_path / "p.csv")
    means = pd.read_csv(path).query("phase == 'fwd'").groupby(["error", "layer"])["relative"].mean()
    assert "none of them happened in your run" in opening(ran)
    assert "would be {} in {!r}".format(*means.idxmax()) in opening(ran)
    assert all(f"  {word}" in ran.out for word in ("xmin, xmax:", "rmin, rmax:", "masked:", "decades:"))
    assert "nan would give NaN or infinity" in opening(peat("playback", golden, "--errors", "nan", "--out", path))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Fault("rz", layers="head", window=Window.steps(3, 4)), "The runs first differ at step 3, in "),
        (Fault("rz", layers="head", window=Window.steps(1, 2)), "lies between two recorded steps: the runs are iden"),
        (Fault("rz", layers="head", window=Window.steps(7, 8)), "identical at every recorded step"),
        (Fault("nan", layers="head", window=Window.steps(3, 4)), "From step 3 on, some results are NaN or infinite"),
    ],
)
def test_compare_says_where_the_runs_part(fault, words, lightning, tmp_path):
    clean, faulty = tmp_path / "clean", tmp_path / "faulty"
    lightning.fit(PlaybackRecorder(clean, every=3))
    lightning.fit(PlaybackRecorder(faulty, every=3), PEATCallback(fault))
    ran = peat("compare", clean, faulty, "--out", tmp_path / "p.csv")
    assert words in opening(ran)
    drift = json.loads(peat("compare", clean, faulty, "--json").out)["drift"]
    assert (drift[-1]["O"] == "NaN") == bool(re.search(r"False +NaN +NaN", ran.out)) == (fault.error == "nan")
    assert "No fault was injected" in opening(peat("info", clean))
    assert "not a clean baseline" in opening(peat("info", faulty))


def test_the_card_says_what_it_saw_of_a_clean_run_and_gives_the_step_offset(trainer, tmp_path):
    trainer.fit(PEATCallback(log_dir=tmp_path / "clean"))
    assert "No NaN or infinity was seen in its logged loss or its 8 observed steps. The loss went from" in card_in(
        tmp_path / "clean"
    )
    assert set(scalars(tmp_path / "clean")["0_peat/5_problems"].values()) == {0}

    callback = PEATCallback(Fault("rz", layers="head", window=Window.steps(3, 4)), log_dir=tmp_path / "faulty")
    trainer.fit(callback)
    card, (drawn_at,) = card_in(tmp_path / "faulty"), scalars(tmp_path / "faulty")["0_peat/3_injected_error"]
    assert list(callback.strikes["step"]) == [3]
    assert ("is step 1 in these charts" if drawn_at == 4 else "the same number in these charts") in card
    assert "A fault was injected on purpose, and first seen at step 3" in card


def test_harm_that_the_loss_does_not_show_is_a_problem(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with attach(model, PEATCallback(layers="0"), optimizer=optimizer, total_steps=20, log_dir=tmp_path) as run:
        for step in range(20):
            model[1].running_var[0] += torch.inf if step == 19 else 0
            (loss := model(torch.randn(8, 4)).square().mean()).backward()
            optimizer.step()
            run.log(loss=loss, accumulated=3.0, val_acc=step / 20)
    logged = scalars(tmp_path)
    assert "problems: a norm's running variance is NaN or infinite at step 19" in card_in(tmp_path)
    assert (logged["0_peat/5_problems"][18], logged["0_peat/5_problems"][19]) == (0, 1)
    assert logged["0_peat/1_model_accuracy"] == logged["val_acc"]


@pytest.mark.parametrize(("factor", "is_problem"), [(1.5, False), (1e4, True)])
def test_a_running_variance_that_jumps_after_a_fault_is_a_problem(factor, is_problem, lightning, caplog):
    fault = Fault(lambda tensor, _: tensor * factor, layers="conv", operand="output", window=Window.steps(5, 6))
    lightning.fit(PEATCallback(fault))
    assert ("running variance jumped from" in caplog.text) == is_problem


def test_info_lists_a_guards_incidents_and_knows_its_saved_call(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with attach(model, guard := Guard(tmp_path / "guard"), optimizer=optimizer) as run:
        run.call(lambda: (model(torch.ones(4)) * 0).log().sum().backward())
        optimizer.step()
    listed = peat("info", tmp_path / "guard")
    assert "It lists 1 incident: 1 skipped." in opening(listed)
    assert re.search(r"0 +math +skipped", listed.out)
    assert "peat check" in opening(peat("info", f"{guard.incidents['folder'][0]}/call"))


def test_a_pass_names_the_families_that_were_left_out():
    args = (torch.randn(4, 4, requires_grad=True),)
    verdict = check_kernel(torch.neg, reference=lambda x: -x, args=args, vary=["layout", "option", "sequence"])
    assert str(verdict).partition("\n")[0].endswith("not judged: size and value variations (left out of vary)")


def test_the_first_screen_has_the_scores_of_the_profile_and_a_short_runs_loss(lightning):
    callback = PEATCallback(every=1)
    seldom = LambdaCallback(on_train_start=lambda trainer, _: setattr(trainer, "log_every_n_steps", 50))
    logged = scalars(lightning.fit(callback, seldom).folder)
    assert len(logged.get("train_loss", ())) < 8
    rows = callback.profile.query("error == 'fp16' and phase == 'fwd'")
    rhos = [stats.spearmanr(own["top10"], own["activation_var"]).statistic for _, own in rows.groupby("layer")]
    assert logged["0_peat/2_error_score"] == pytest.approx(rows.groupby("step")["top10"].median().to_dict())
    assert logged["0_peat/2_error_spearman"][7] == pytest.approx(np.median(rhos), abs=1e-6)
    assert list(logged["0_peat/1_loss"]) == list(range(8))


@pytest.mark.parametrize("is_driven", [False, True])
def test_curves_that_only_move_with_time_are_told_from_one_that_drives_the_other(is_driven):
    noise, steps = np.random.default_rng(0).normal(size=(2, 40)), np.arange(40)
    variance = steps / 4 + noise[0]
    error = variance + 0.2 * noise[1] if is_driven else steps / 4 + noise[1]
    place = {"layer": "a", "op": "linear", "error": "fp16", "phase": "fwd"}
    rows = [
        blank_row(**place, step=t, top10=e, activation_var=v) for t, e, v in zip(steps, error, variance, strict=True)
    ]
    found = correlations(to_frame(rows)).query("metric == 'activation_var'")
    ranks = (stats.rankdata(curve) for curve in (error, variance))
    residuals = [own - np.polyval(np.polyfit(steps, own, 1), steps) for own in ranks]
    assert found["rho"].item() > 0.8
    assert found["rho_beyond_time"].item() == pytest.approx(stats.pearsonr(*residuals).statistic)
    (screen := FirstScreen("peat", None)).scores(rows[-1:], found)
    assert found["only_time"].item() == ("from time alone" in screen.card(0)) == (not is_driven)


def test_the_last_word_reaches_the_trainers_own_tensorboard(either, tmp_path):
    threads = set(threading.enumerate())
    either.fit(PEATCallback(layers="head", every=5), tensorboard=True)
    assert not [thread for thread in set(threading.enumerate()) - threads if "Writer" in type(thread).__name__]
    last_step = 7 + (either.kind == "transformers")
    assert max(scalars(tmp_path)["0_peat/5_problems"]) == last_step
