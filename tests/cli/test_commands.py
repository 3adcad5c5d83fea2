import csv
import json
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from command import peat
from harness import Spy, examples
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Window, playback, write_report
from peat_lightning.cli import selftest
from peat_lightning.ops.registry import OPS
from peat_lightning.profiler.profile_files import load_profile, save_profile


@pytest.fixture
def recording(golden, tmp_path):
    return shutil.copytree(golden, tmp_path / "recording")


@pytest.mark.slow
def test_help_imports_nothing_heavy_and_commands_import_no_trainer(golden):
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "peat_lightning", *arguments]
        stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return {line.split("|")[-1].strip() for line in stderr.splitlines()}

    assert not imported("--help") & {"torch", "pandas", "numpy"}
    assert not imported("playback", golden, "--layers", "head", "--json") & {"lightning", "transformers"}


def test_info(golden):
    assert re.search(r"net.conv +conv2d +4x2x4x4 +4x2x3x3 +float32", peat("info", golden).out)
    described = json.loads(peat("info", golden, "--json").out)
    assert (described["steps"], len(described["layers"]), described["damaged"]) == (list(range(8)), 5, [])


@pytest.mark.slow
def test_playback_writes_a_profile_a_report_and_figures(recording, profile, tmp_path):
    ran = peat("playback", recording)
    assert (ran.code, ran.err) == (0, "")
    assert "FP16-like" in ran.out
    folder = tmp_path / "recording-playback"
    pd.testing.assert_frame_equal(load_profile(folder / "profile.csv"), profile)
    figures = [tag.split("/")[1][:8] for tag in EventAccumulator(str(folder)).Reload().Tags()["images"]]
    assert figures == ["loss", *(f"figure{number:02d}" for number in (9, 11, 13, 14, 15, 16))]
    page = (folder / "report.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 7


def test_playback_takes_options_and_saves_parquet(golden, tmp_path):
    flags = ["--errors", "bf16,nan", "--op", "linear", "--trials", "2", "--seed", "3", "--by", "layer", "--json"]
    document = json.loads(peat("playback", golden, *flags, "--out", tmp_path / "p.parquet").out)
    expected = playback(golden, errors=["bf16", "nan"], op="linear", trials=2, seed=3)
    pd.testing.assert_frame_equal(load_profile(tmp_path / "p.parquet"), expected)
    assert {row["xmax"] for row in document["ranges"] if row["error"] == "nan"} == {"inf"}


@pytest.mark.slow
def test_compare_and_report(lightning, golden, profile, tmp_path):
    lightning.fit(PlaybackRecorder(tmp_path / "faulty"), PEATCallback(Fault("rz", window=Window.steps(2, 4))))
    drift = json.loads(peat("compare", golden, tmp_path / "faulty", "--json", "-o", tmp_path / "drift.csv").out)[
        "drift"
    ]
    assert [(row["fault_active"], row["O"] > 0) for row in drift[1:5]] == [(0, 0), (1, 1), (1, 1), (0, 1)]
    profile.to_parquet(tmp_path / "cpu.parquet")
    assert peat("report", tmp_path / "drift.csv", tmp_path / "cpu.parquet", "-o", tmp_path / "both.html").code == 0
    page = (tmp_path / "both.html").read_text()
    assert "(figure 10)" in page
    assert "(figure 17)" in page


def test_a_layers_name_stays_text(lightning, tmp_path):
    names = ["<b>/../=x", "=cmd|' /C calc'!A0", "$\\oops{$", "[red]\x1b[2J", "NA"]
    net = Spy(nn.Sequential(), (4,))
    for name in names:
        net.layer._modules[name] = nn.Linear(4, 4)
    callback = PEATCallback(Fault("rz"))
    lightning.fit(PlaybackRecorder(tmp_path / "r"), callback, net=net, data=examples((4,)), steps=2)
    assert callback.profile["layer"].nunique() == 5
    assert not [path for path in tmp_path.rglob("*") if set(path.name) & set("<=$[")]
    assert "[red]\\x1b[2J" in peat("info", tmp_path / "r").out

    profile = callback.profile.assign(layer=callback.profile["layer"].str.removeprefix("net.layer."))
    page = write_report({names[0]: profile}, tmp_path / "r.html", tensorboard=tmp_path / "figures").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;/../=x" in page

    save_profile(profile, tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(newline="") as file:
        assert not [row["layer"] for row in csv.DictReader(file) if row["layer"][0] in "=+-@"]
    assert list(load_profile(tmp_path / "p.csv")["layer"].unique()) == names


def edit(path, old, new):
    assert re.search(old, path.read_text())
    path.write_text(re.sub(old, new, path.read_text(), count=1))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


STEP = "steps/step00000003-rank0.json"
DAMAGE = {
    "not a recording: it holds no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "no such folder": shutil.rmtree,
    "manifest.json' is damaged": lambda folder: truncate(folder / "manifest.json"),
    "rank0.json' is damaged": lambda folder: truncate(folder / STEP),
    "truncated": lambda folder: truncate(next(folder.rglob("*.safetensors"))),
    "is missing": lambda folder: next(folder.rglob("*.safetensors")).unlink(),
    "points outside": lambda folder: edit(folder / STEP, "tensors/rank0", "../elsewhere"),
    "format version 4": lambda folder: edit(folder / "manifest.json", '"version": 3', '"version": 4'),
}


@pytest.mark.parametrize("command", ["info", "playback"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_recording_gets_a_one_line_error(recording, command, cause):
    DAMAGE[cause](recording)
    ran = peat(command, recording, "--json")
    assert ran.code == 2
    assert ran.err.count("\n") == 1
    assert cause in ran.err


def test_a_bad_output_is_refused_before_the_work(golden, tmp_path):
    assert ".csv or .parquet" in peat("playback", golden, "--out", tmp_path / "p.xlsx").err
    (tmp_path / "file").touch()
    assert "cannot be written" in peat("playback", golden, "--out", tmp_path / "file" / "p.csv").err
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    assert "cannot be read as a profile" in peat("report", tmp_path / "other.csv", "-o", tmp_path / "r.html").err


def test_selftest_blames_a_broken_kernel_and_catches_its_controls(monkeypatch):
    monkeypatch.setattr(selftest, "_ARGUMENTS", {op: selftest._ARGUMENTS[op] for op in ("linear", "rms_norm")})
    monkeypatch.setattr(selftest, "DTYPES", ["float32"])
    healthy = peat("selftest", "--device", "cpu")
    assert healthy.code == 0
    assert re.search(r"torch 2\..*\| rms_norm +\| float32 +\| 2 of 2 +\| PASS", healthy.out, re.DOTALL)

    linear = nn.functional.linear

    def stuck_column(x, weight, bias):
        output = linear(x, weight, bias)
        return output if x.itemsize == 8 else output + (torch.arange(output.shape[1]) == 5) * 0.01

    monkeypatch.setattr(OPS["linear"], "function", stuck_column)
    broken = peat("selftest", "--device", "cpu", "--json")
    rows = json.loads(broken.out)["kernels"]
    assert (broken.code, [row["status"] for row in rows]) == (1, ["fail", "pass"])
    assert "column 5" in rows[0]["detail"]
