"""A resumed run equals an uninterrupted one."""

import shutil

import pandas as pd
import pytest

from harness import Net, examples, same_bits, seeded
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Window
from peat_lightning.profiler.profile_files import load_profile
from peat_lightning.support.messages import PeatError, PeatWarning


class Interruptible(Net):
    def __init__(self, stop_at=None):
        super().__init__()
        self.block[2].p = 0.0  # Lightning does not restore the RNG
        self.stop_at, self.calls = stop_at, 0

    def forward(self, x):
        if self.calls == self.stop_at:
            raise TimeoutError
        self.calls += 1
        return super().forward(x)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "manifest.json")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("checkpoint", [4, 6])
@pytest.mark.parametrize("tensorboard", [True, False])
def test_a_resumed_run_equals_an_uninterrupted_one(either, tmp_path, checkpoint, tensorboard):
    def fit(name, stop_at=None, resume=None):
        faults = [
            Fault("rv", window=Window.epochs(1, 3), every=3),
            Fault("bf16", layers="head", window=Window.fraction(0.25, 0.75)),
        ]
        peat, recorder = PEATCallback(faults), PlaybackRecorder(tmp_path / f"{name}-recording", overwrite=True)
        # One batch over and over, since Lightning starts an epoch's data again on a resume.
        options = {"data": examples(size=4) * 4 if either.kind == "lightning" else None, "epochs": 3, "save_every": 2}
        net = seeded(lambda: Interruptible(stop_at))
        return either.fit(
            peat, recorder, net=net, folder=tmp_path / name, resume=resume, tensorboard=tensorboard, **options
        ), peat

    whole, whole_peat = fit("whole")
    with pytest.raises(TimeoutError):
        fit("cut", stop_at=9)
    resumed, peat = fit("cut", resume=str(next((tmp_path / "cut").rglob(f"checkpoint-{checkpoint}*"))))
    assert same_bits(resumed.state, whole.state)
    pd.testing.assert_frame_equal(peat.profile, whole_peat.profile)
    latest = max((tmp_path / "cut").rglob("peat_profile.csv"), key=lambda path: path.stat().st_mtime_ns)
    pd.testing.assert_frame_equal(load_profile(latest), whole_peat.profile)
    assert contents(tmp_path / "cut-recording") == contents(tmp_path / "whole-recording")


def test_a_resumed_run_never_continues_another_models_recording(either, every_op, tmp_path):
    checkpoint = either.fit(save_every=4).checkpoint(4)
    shutil.copytree(every_op, tmp_path / "other")
    with pytest.raises(PeatError, match="other layers"):
        either.fit(PlaybackRecorder(tmp_path / "other", overwrite=True), resume=checkpoint)
    assert contents(tmp_path / "other") == contents(every_op)


def test_a_torn_step_never_costs_the_resumed_run(either, tmp_path):
    whole = either.fit(PlaybackRecorder(tmp_path / "r"), save_every=4)
    (tmp_path / "r/steps/step00000007-rank0.json").write_bytes(b"")
    either.fit(PlaybackRecorder(tmp_path / "r"), resume=whole.checkpoint(4))
    assert Recording(tmp_path / "r").steps == list(range(8))
    (tmp_path / "r/steps/step00000001-rank0.json").write_bytes(b"")
    with pytest.warns(PeatWarning, match="is damaged.*Training goes on"):
        either.fit(PlaybackRecorder(tmp_path / "r"), resume=whole.checkpoint(4))
