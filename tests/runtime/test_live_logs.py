"""Live scores, drift, and where they are logged."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from scipy.stats import spearmanr
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn

from harness import NET_LAYERS, TRAINERS, Net, Spy, examples, scalars, seeded, top10
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Window
from peat_lightning.profiler.profile_files import load_profile
from peat_lightning.support.messages import PeatError, PeatWarning


def test_precision_scores_agree_with_a_separate_calculation(lightning):
    peat, net = PEATCallback(), seeded(lambda: Spy(nn.Linear(64, 32, bias=False), (64,)))
    lightning.fit(peat, net=net, data=examples((64,)), steps=1)
    a, w, output = (net.seen[name][0] for name in ("A", "W", "O"))
    rows = peat.profile.query("output == 'O'").set_index("error")
    floor = top10(a.double() @ w.double().T - output)
    half = top10((a.half().double() @ w.half().double().T).half().double() - output)
    assert list(rows["top10"]) == pytest.approx([floor, half], rel=1e-3)
    assert list(rows["relative"]) == pytest.approx([1, half / floor], rel=1e-3)
    statistics = [w.mean(), w.var(correction=0), a.mean(), a.var(correction=0)]
    logged = rows.loc["fp16", ["weight_mean", "weight_var", "activation_mean", "activation_var"]]
    assert list(logged) == pytest.approx([value.item() for value in statistics], rel=1e-4)


@pytest.mark.parametrize("tensorboard", [True, False])
@pytest.mark.parametrize("trainer", [kind for kind in TRAINERS if kind != "loop"], indirect=True)
def test_scores_share_the_run_and_the_axis_of_the_loss(trainer, tensorboard, caplog):
    peat = PEATCallback(Fault("rv", layers="head", window=Window.steps(2, 5)), every=1)
    fitted = trainer.fit(peat, tensorboard=tensorboard, accumulate=2, epochs=4, validate=True)
    logged = scalars(fitted.folder)
    loss, validation = ("train/loss", "eval/loss") if trainer.kind == "transformers" else ("train_loss", "val_loss")
    axis = list(logged[loss])
    assert len(axis) == 8
    assert list(logged[validation]) == axis[1::2]
    assert logged["peat/fault_active"] == dict(zip(axis, [0, 0, 1, 1, 1, 0, 0, 0], strict=True))
    injected = logged["peat_fault/net.head/fault_rv-fwd-weight/O/top10"]
    assert list(injected) == axis[2:5]
    assert list(injected.values()) == pytest.approx(list(peat.profile.query("error == 'rv'")["top10"]))
    (saved,) = fitted.folder.rglob("peat_profile.csv")
    assert any(saved.parent.glob("events.*"))
    pd.testing.assert_frame_equal(load_profile(saved), peat.profile)
    assert ("tensorboard --logdir" in caplog.text) == (not tensorboard)


def test_spearman_is_logged_once_there_are_enough_observations(lightning):
    peat = PEATCallback(layers="head", every=1)
    curve = scalars(lightning.fit(peat).folder)["peat_spearman/net.head/fp16/O/activation_var"]
    rows = peat.profile.query("error == 'fp16' and output == 'O'")
    expected = {n - 1: spearmanr(rows["top10"][:n], rows["activation_var"][:n]).statistic for n in range(5, 9)}
    assert curve == pytest.approx(expected)


def test_other_loggers_get_the_scalars(lightning, tmp_path):
    lightning.fit(PEATCallback(Fault("rz", layers="head")), extra={"logger": CSVLogger(tmp_path / "csv")})
    metrics = pd.read_csv(next(tmp_path.rglob("metrics.csv")))
    assert metrics["peat_fault/net.head/fault_rz-fwd-weight/O/top10"].count() == metrics["train_loss"].count() == 8


def test_log_dir_gets_a_run_with_the_loss(either, tmp_path):
    either.fit(PEATCallback(log_dir=tmp_path / "mine"), tensorboard=True)
    owners = {tag.removeprefix("0_").split("/")[0].split("_")[0] for tag in scalars(tmp_path / "mine")}
    assert owners == {"peat", "train"}


def test_the_page_stays_small_with_311_layers(lightning):
    def tags(depth):
        net = Spy(nn.Sequential(*(nn.LayerNorm(4) for _ in range(depth))), (4,))
        peat = PEATCallback(Fault("rz", layers="layer.17"), layers="*")
        folder = lightning.fit(peat, net=net, data=examples((4,)), steps=1).folder
        assert peat.profile["layer"].nunique() == depth
        return list(scalars(folder))

    many = tags(311)
    assert len(many) == len(tags(20)) < 150
    assert "peat_fault/net.layer.17/fault_rz-fwd-weight/O/top10" in many


def test_every_chart_of_the_layout_has_a_curve(lightning, tmp_path):
    lightning.fit(PlaybackRecorder(tmp_path / "golden"))
    folder = lightning.fit(PEATCallback(Fault("rv"), golden=tmp_path / "golden")).folder
    events = EventAccumulator(str(next(folder.rglob("events.*")))).Reload()
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    charts = {chart.title: chart.multiline.tag[0] for category in layout.category for chart in category.chart}
    empty = [title for title, pattern in charts.items() if not any(re.match(pattern, tag) for tag in scalars(folder))]
    assert next(iter(charts)) == "Fault active"
    assert empty == ["Accuracy"]


def test_drift_is_the_distance_from_the_golden_run(either, tmp_path):
    def spy(*callbacks):
        net = seeded(lambda: Spy(nn.Linear(6, 5), (6,)))
        return either.fit(*callbacks, net=net, data=examples((6,))).net.seen

    clean = spy(PlaybackRecorder(tmp_path / "golden"))
    peat = PEATCallback(Fault("fp8_e5m2", window=Window.steps(2, 4)), golden=tmp_path / "golden")
    faulty = spy(peat)
    for output in ("O", "dA", "dW"):
        drift = list(peat.profile.query("error == 'drift' and output == @output")["top10"])
        assert drift == pytest.approx(
            [top10(a - b) for a, b in zip(clean[output], faulty[output], strict=True)], rel=1e-4
        )
        assert [value > 0 for value in drift] == [False] * 2 + [True] * 6


def test_a_golden_run_that_does_not_line_up_is_reported(either, tmp_path):
    either.fit(PlaybackRecorder(tmp_path / "golden", every=2))
    peat = PEATCallback(golden=tmp_path / "golden", every=2)
    with pytest.warns(PeatWarning, match="different batches at step 0"):
        either.fit(peat, data=examples(seed=9))
    assert "drift" not in set(peat.profile["error"])
    with pytest.warns(PeatWarning, match="does not hold steps 1, 3, 5, 7"):
        either.fit(PEATCallback(golden=tmp_path / "golden"))
    wider = seeded(Net)
    wider.head = nn.Linear(48, 7)
    with pytest.raises(PeatError, match=r"'net.head'.*\(3, 48\).*\(7, 48\)"):
        either.fit(PEATCallback(golden=tmp_path / "golden"), net=wider)


@pytest.mark.filterwarnings("ignore:the loss is nan")
def test_a_nan_shows_in_the_scores_and_the_logs(either):
    peat = PEATCallback(Fault("nan", layers="head", window=Window.steps(1, 2)), layers="*")
    logged = scalars(either.fit(peat, steps=3).folder)
    assert peat.profile.query("error == 'nan'")[["max", "mean", "top10", "variance"]].isna().all(axis=None)
    assert list(peat.profile["layer"].unique()) == NET_LAYERS
    assert np.isnan(list(logged["peat_ops/linear/fault_nan-fwd-weight/O/top10_worst"].values())).all()
    if either.kind == "transformers":
        assert list(logged["peat/nonfinite_loss"]) == [2, 3]


def test_two_peat_callbacks_keep_their_logs_apart(lightning):
    first, second = PEATCallback(Fault("rz", layers="head")), PEATCallback(Fault("rz", layers="head"))
    fitted = lightning.fit(first, second, tensorboard=True, steps=1)
    tables = {f"{owner}_{table}.csv" for owner in ("peat", "peat2") for table in ("profile", "loss", "strikes")}
    assert {path.name for path in fitted.folder.rglob("*.csv")} == tables
    both = lightning.fit(PEATCallback([Fault("rz", layers="head")] * 2), steps=1)
    assert torch.equal(fitted.net.head.weight, both.net.head.weight)
