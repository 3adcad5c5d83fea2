"""What each released format version stored still opens, whole. The fixtures are never made again."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import stored_formats
from harness import replay_gradients
from paths import FIXTURES
from peat_lightning import PlaybackRecorder, Recording, check_kernel, check_recording
from peat_lightning.recording.format import VERSION
from peat_lightning.support.messages import PeatWarning


def assert_replays_what_was_trained(samples, version):
    trained = load_file(FIXTURES / f"recording-v{version}-gradients.safetensors")
    replayed = {f"{sample.step} {sample.layer}": replay_gradients(sample)[2] for sample in samples}
    torch.testing.assert_close(replayed, trained, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_opens_whole(version):
    folder = FIXTURES / f"recording-v{version}"
    assert json.loads((folder / "manifest.json").read_text())["version"] == version
    assert_replays_what_was_trained(Recording(folder).samples(op="linear" if version > 2 else None), version)


def test_version_1_keeps_its_faults():
    recording = Recording(FIXTURES / "recording-v1")
    with pytest.warns(PeatWarning, match="not a clean baseline"):
        assert check_kernel(torch.nn.functional.linear, recording, op="linear").status == "pass"
    errors = [[strike.error for strike in sample._stored.strikes()] for sample in recording.samples()]
    assert errors[-2:] == [[], ["bitflip", "custom"]]


def test_version_2_has_tensors_with_and_without_their_zeros():
    keys = {tuple(sorted(load_file(path))) for path in (FIXTURES / "recording-v2").rglob("*.safetensors")}
    assert keys == {("tensor",), ("mask", "values")}


@pytest.mark.usefixtures("restored_registry")
def test_version_3_keeps_pytrees_modules_and_results():
    stored_formats.register()
    recording = Recording(FIXTURES / "recording-v3")
    gate, rotation, *_ = recording.samples(steps=1)
    torch.testing.assert_close(stored_formats.Gate.forward(*gate.args), gate.results["O"])
    rotated = stored_formats.rotate(*rotation.args, **rotation.kwargs)
    torch.testing.assert_close(rotated, (rotation.results["O[0]"], rotation.results["O[1]"]))
    assert (rotation.kwargs, list(rotation.grad_outputs)) == ({"bounds": (None, float("inf"))}, ["O[0]", "O[1]"])
    verdict = check_recording(recording)
    assert (verdict.status, verdict.coverage.judged) == ("pass", 8)


def test_a_resumed_run_continues_version_1_in_the_newest(lightning, tmp_path):
    folder = shutil.copytree(FIXTURES / "recording-v1", tmp_path / "r")
    lightning.fit(PlaybackRecorder(folder), resume=lightning.fit(save_every=2).checkpoint(2))
    recording = Recording(folder)
    assert recording.steps == list(range(8))
    assert json.loads((folder / "manifest.json").read_text())["version"] == VERSION
    assert_replays_what_was_trained(recording.samples(steps=[0, 1]), version=1)
