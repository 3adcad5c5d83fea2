"""Kills, full disks, damaged files and our own errors never cost the run or its finished steps."""

import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from harness import Net, same_bits, seeded
from paths import FIXTURES, HELPERS
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, compare, playback
from peat_lightning.recording.format import MAX_JSON_BYTES
from peat_lightning.support.messages import PeatError, PeatWarning

FIXTURE = FIXTURES / "recording-v1"
STEP = "steps/step00000001-rank0.json"


def unlucky(scenario, folder):
    command = [sys.executable, HELPERS / "unlucky_runs.py", scenario, folder]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=420)
    assert ran.returncode == 0, ran.stderr[-4000:]
    return json.loads(ran.stdout.splitlines()[-1])


@pytest.mark.slow
def test_fifty_kills_lose_no_finished_step(tmp_path):
    outcomes = unlucky("kills", tmp_path)
    assert len(outcomes) == 50
    for outcome in outcomes:
        assert outcome["steps"] == list(range(len(outcome["steps"])))
        assert len(outcome["steps"]) >= outcome["finished"] >= 1
        assert outcome["samples"] == 5 * len(outcome["steps"])


@pytest.mark.slow
def test_a_full_disk_gives_one_warning_each_and_changes_no_weight(tmp_path):
    for outcome in unlucky("full_disk", tmp_path).values():
        recorder, logs = outcome.pop("warnings")
        assert "could not be added to the recording" in recorder
        assert "logs could not be written" in logs
        assert outcome == {"identical": True, "steps": [0, 1, 2], "scored": 24, "stray": 0}


def only_warning(caught):
    (warning,) = [warning for warning in caught if warning.category is PeatWarning]
    return str(warning.message)


def test_a_folder_that_stops_being_writable(either, tmp_path):
    net, folder = seeded(Net), tmp_path / "r"

    def sabotage(*_):
        if len(Recording(folder).steps) == 2 and (folder / "tensors").is_dir():
            (folder / "tensors").rename(tmp_path / "moved")
            (folder / "tensors").touch()

    net.register_forward_pre_hook(sabotage)
    with pytest.warns(PeatWarning) as caught:
        assert same_bits(either.fit(PlaybackRecorder(folder), net=net).state, either.fit().state)
    assert "Training goes on" in only_warning(caught)


@pytest.mark.parametrize(
    "broken",
    [
        "profiler.replay.score",
        "report.dashboard.spearman",
        "runtime.intercept.capture.checksum",
        "runtime.live.logs.SummaryWriter",
    ],
)
def test_an_error_of_ours_gives_one_warning(either, monkeypatch, broken):
    expected = either.fit(PEATCallback(Fault("rv"))).state
    monkeypatch.setattr(f"peat_lightning.{broken}", lambda *args, **kwargs: 1 / 0)
    with pytest.warns(PeatWarning) as caught:
        assert same_bits(either.fit(PEATCallback(Fault("rv"))).state, expected)
    assert "ZeroDivisionError" in only_warning(caught)


def test_a_damaged_tensor_is_named_and_the_rest_opens(golden, tmp_path):
    folder = shutil.copytree(golden, tmp_path / "r")
    weight = json.loads((folder / STEP).read_text())["samples"][-1]["tensors"]["weight"]
    content = bytearray((path := folder / weight["file"]).read_bytes())
    content[content.index(load_file(path)[weight["key"]].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(PeatError, match=f"{path.name}.*checksum.*'net.head' at step 1"):
        playback(folder)
    assert len(playback(folder, layers="block", errors="fp16")) == 2 * 8 * 3
    assert len(playback(folder, steps=[0, 2], errors="fp16")) == 5 * 2 * 3


def test_huge_claims_are_refused_at_once(golden, tmp_path):
    folder = shutil.copytree(golden, tmp_path / "r")
    original = (folder / STEP).read_text()
    for old, new in (
        ('"shape":[3,48]', '"shape":[3000000,4800000]'),
        ('"strides":[48,1]', '"strides":[48000000000,1]'),
    ):
        (folder / STEP).write_text(original.replace(old, new))
        with pytest.raises(PeatError, match="too large to be true"):
            Recording(folder)
    with (folder / "manifest.json").open("a") as manifest:
        manifest.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(PeatError, match="over the limit"):
        Recording(folder)


def places(node, path=()):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [path, *(place for key, child in children for place in places(child, (*path, key)))]


JUNK = [None, True, -1, 0, 3, 2**70, 1.5, "", "../x", "linear", "bfloat16", "int64", [], [0], [1, 1], {}, "delete"]


@pytest.fixture(scope="module")
def mutable(tmp_path_factory):
    return shutil.copytree(FIXTURE, tmp_path_factory.mktemp("mutable") / "r")


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data())
@pytest.mark.filterwarnings("ignore::peat_lightning.support.messages.PeatWarning")
def test_a_mutated_manifest_opens_or_gets_a_clear_error(mutable, data):
    file = data.draw(st.sampled_from([STEP, STEP, STEP, "manifest.json"]))
    root = {"document": json.loads((FIXTURE / file).read_text())}
    *parents, last = data.draw(st.sampled_from(places(root)[1:]))
    node = root
    for key in parents:
        node = node[key]
    node[last] = data.draw(st.sampled_from(JUNK))
    if node[last] == "delete":
        del node[last]
    (mutable / file).write_text(json.dumps(root.get("document")))
    try:
        assert len(compare(mutable, mutable)) > 0
        assert len(playback(mutable, errors="rz", steps=1)) > 0
    except PeatError as error:
        assert "\n" not in str(error)  # noqa: PT017
    finally:
        shutil.copy(FIXTURE / file, mutable / file)
