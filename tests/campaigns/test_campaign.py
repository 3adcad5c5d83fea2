import itertools
import json
import random
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch

import tiny_campaign
from harness import Net, seeded
from peat_lightning import Fault, Window, campaign, random_faults
from peat_lightning.campaigns import report
from peat_lightning.campaigns.outcomes import CleanRuns
from peat_lightning.campaigns.store import Record
from peat_lightning.support.messages import PeatError, PeatWarning
from tiny_campaign import once, train

SCRIPT = [sys.executable, tiny_campaign.__file__]


def push(size, step=60):
    """Through the momentum, the head's weights move by a hundredth of `size` over the next twenty steps."""
    direction = torch.randn(4, 24, generator=torch.Generator().manual_seed(0))
    return once(lambda gradient, _: size * direction, step, layers="3", phase="weight_grad")


def raising(tensor, generator):
    raise RuntimeError("the <b>device</b> fell over")


BUILT = {
    "masked": once(lambda output, _: output.where(output > 0, output - 1), layers="1"),
    "benign": once("bitflip", layers="3", phase="weight_grad", bit=22),
    "immediate_nonfinite": once("nan", layers="0"),
    "short_term_nonfinite": once(lambda gradient, _: gradient.sign() * 1e38, 30, layers="1", phase="weight_grad"),
    "slow_degrade": push(60),
    "sharp_slow_degrade": push(600),
    "sharp_degrade": Fault(lambda x, _: x.roll(1, 0), layers="0", operand="output", window=Window.steps(60)),
    "low_test_accuracy": once(lambda output, _: output * 1e12, layers="0"),
    "not_fired": once("nan", layers="0", phase="input_grad"),
    "crashed": once(raising, layers="3"),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign")
    return folder, campaign(train, BUILT, folder, seeds=2, clean_runs=5)


def test_each_outcome_is_given_to_the_fault_that_was_built_for_it(built):
    folder, table = built
    assert [*zip(table["name"], table["seed"], strict=True)] == [*itertools.product(BUILT, (0, 1))]
    assert list(table["outcome"]) == list(table["name"])
    assert list(pd.read_csv(folder / "campaign.csv")["outcome"]) == list(table["name"])
    flip = table.set_index("name").loc["benign"].iloc[0]
    assert (flip["step"], flip["layer"], flip["bit"], len(flip["index"])) == (60, "3", 22, 2)


def test_the_report_has_rates_curves_and_how_the_signs_did(built):
    page = (built[0] / "report.html").read_text()
    assert page.count("<img") == 2
    assert "2: 11.1% (3.1% to 32.8%)" in page  # Wilson's interval for 2 of the 18 that fired, by hand
    assert "&lt;b&gt;device" in page
    clean = CleanRuns([Record(**json.loads(path.read_text())) for path in built[0].glob("*/golden/run.json")])
    shown = report.predictions(built[1], clean.sign_limits()).set_index("sign")
    assert list(shown.loc["running_variance"])[1:] == ["2 of 8", "0 of 4"]
    assert list(shown.loc["either"])[1:] == ["6 of 8", "0 of 4"]


@pytest.mark.filterwarnings("ignore:.*left their clean run")
def test_of_twenty_further_clean_seeds_at_most_one_is_called_harmed(tmp_path):
    seeds = itertools.count()
    nothing = once(lambda output, _: output, 0, layers="3")
    table = campaign(lambda callbacks, _: train(callbacks, next(seeds), 40), [nothing] * 20, tmp_path, seeds=1)
    assert (table["outcome"] == "benign").sum() >= 19


@pytest.mark.parametrize(
    ("name", "clean", "worse", "fine"),
    [
        ("val_accuracy", [0.975] * 3, 0.5, 0.97),
        ("eval_loss", [0.31, 0.33, 0.32], 0.9, 0.01),
        ("f1", [0.81234, 0.81567, 0.80911], float("nan"), 0.99),
        ("temperature", [1.01234, 1.0345, 0.99871], 0.2, 1.05),
    ],
)
def test_a_metric_is_judged_in_its_own_direction(name, clean, worse, fine):
    def record(value, weights):
        return Record(
            "",
            [0, 1],
            [2, 1 + weights / 100],
            fired_at=0,
            weights=str(weights),
            metrics={name: value, "eval_runtime": weights**9},
        )

    band = CleanRuns([record(value, index) for index, value in enumerate(clean)])
    assert [band.outcome(record(value, 1.5), band.records[0]) for value in (worse, fine)] == [
        "low_test_accuracy",
        "benign",
    ]


def test_any_trainer_runs_a_campaign_and_a_second_call_trains_only_what_is_new(trainer, tmp_path):
    trained = []

    def fit(callbacks, seed):
        trained.append(seed)
        trainer.fit(*callbacks, net=seeded(Net, seed))

    faults = [once("nan", 3, layers="head"), once(lambda output, _: output, 3, layers="head")]
    first = campaign(fit, faults, tmp_path / "c", seeds=[7])
    assert (trained, list(first["outcome"])) == ([7, 0, 1, 7, 7], ["immediate_nonfinite", "masked"])
    record = json.loads((tmp_path / "c/seed7/golden/run.json").read_text())
    assert (record["steps"], all(0 < loss < 5 for loss in record["loss"])) == (list(range(8)), True)
    again = campaign(fit, [once("rz", 3, layers="head"), *faults], tmp_path / "c", seeds=[7])
    assert (len(trained), list(again["name"][1:])) == (6, list(first["name"]))
    assert torch.autograd.backward.__module__ == "torch.autograd"


def test_a_run_that_is_not_repeatable_gets_a_warning(tmp_path):
    seeds = itertools.count()
    with pytest.warns(PeatWarning, match="left their clean run before the fault fired"):
        campaign(lambda callbacks, _: train(callbacks, next(seeds), 8), once("rz", 4, layers="3"), tmp_path, seeds=1)


@pytest.mark.parametrize(
    ("run", "faults", "message"),
    [
        (train, [once("rz", layers="3"), once("rz", layers="heda")], "heda"),
        (train, [once("rz", 500)], "past the end"),
        (train, ["rv"], "one Fault or more"),
        (train, {"golden": once("rz")}, "names the clean runs"),
        (lambda callbacks, seed: None, [once("rz")], "took no step with the callbacks"),
        (lambda *args: train(*args, 3)["accuracy"], [once("rz", 1)], "return a dict"),
    ],
)
def test_bad_input_is_refused_before_any_run_is_kept(run, faults, message, tmp_path):
    with pytest.raises(PeatError, match=message):
        campaign(run, faults, tmp_path)
    assert not list(tmp_path.rglob("run.json"))


def test_nothing_of_anothers_is_overwritten(built, tmp_path):
    (tmp_path / "seed0/golden").mkdir(parents=True)
    with pytest.raises(PeatError, match="no campaign made"):
        campaign(train, once("rz"), tmp_path)
    with pytest.raises(PeatError, match="holds a run of Fault"):
        campaign(train, {"masked": once("rz")}, built[0])


def test_random_faults_are_single_transient_and_spread_out():
    model = tiny_campaign.network()
    model[3].requires_grad_(False)
    faults = random_faults(model, 400, steps=range(5, 9), seed=3)
    assert (
        faults[:10]
        == random_faults(model, 10, steps=range(5, 9), seed=3)
        != random_faults(model, 10, steps=range(5, 9))
    )
    assert {(fault.window.start, fault.window.stop) for fault in faults} == {(step, step + 1) for step in range(5, 9)}
    assert {fault.bit for fault in faults} == set(range(32))
    everywhere = set(itertools.product("013", ("fwd", "input_grad", "weight_grad")))
    assert {(fault.layers, fault.phase) for fault in faults} == everywhere - {("3", "weight_grad")}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    tiny_campaign.short_campaign(folder := tmp_path_factory.mktemp("undisturbed"))
    return (folder / "campaign.csv").read_text()


@pytest.mark.slow
def test_kills_at_random_times_lose_no_finished_run(undisturbed, tmp_path):
    def finished():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("run.json")}

    kept, delays = {}, random.Random(0)
    for _ in range(2):
        with subprocess.Popen([*SCRIPT, tmp_path], stderr=subprocess.DEVNULL) as process:
            while len(finished()) < len(kept) + 3 and process.poll() is None:
                time.sleep(0.005)
            time.sleep(delays.uniform(0, 0.1))
            process.kill()
        assert kept.items() < finished().items()
        kept = finished()
    tiny_campaign.short_campaign(tmp_path)
    assert kept.items() <= finished().items()
    assert (tmp_path / "campaign.csv").read_text() == undisturbed


@pytest.mark.slow
def test_two_processes_share_the_runs_and_give_the_same_table(undisturbed, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    ran = subprocess.run([*torchrun, tiny_campaign.__file__, tmp_path], capture_output=True, text=True, check=True)
    assert ran.stderr.count(" left: ") == 27
    assert (tmp_path / "campaign.csv").read_text() == undisturbed


@pytest.mark.slow
def test_a_run_that_kills_the_process_is_a_row_at_the_next_start(tmp_path):
    assert (
        subprocess.run([*SCRIPT, tmp_path, "segfault"], capture_output=True, check=False).returncode == -signal.SIGSEGV
    )
    table = tiny_campaign.short_campaign(tmp_path, once(tiny_campaign.segfault, 3, layers="3"))
    assert (table["outcome"][0], table["crash"][0]) == ("crashed", "Fatal Python error: Segmentation fault")


@pytest.mark.slow
def test_a_campaign_sets_guarded_runs_beside_the_others(tmp_path):
    faults = {name: BUILT[name] for name in ("immediate_nonfinite", "low_test_accuracy", "masked")}
    table = campaign(train, faults, tmp_path, seeds=1, clean_runs=5, guard=True)
    assert (list(table["outcome"]), set(table["guarded_outcome"])) == (list(faults), {"masked"})
    assert list(table["guard_action"].fillna("")) == ["repaired", "repaired", ""]
    assert "2 were harmed without the guard, and 0 with it" in (tmp_path / "report.html").read_text()
