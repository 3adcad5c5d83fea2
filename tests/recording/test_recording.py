import json
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from harness import Net, Spy, examples, seeded
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording
from peat_lightning.recording import background, spool
from peat_lightning.recording.spool import Spool
from peat_lightning.support.messages import PeatError


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.k.requires_grad_(False)
        self.v.weight = self.q.weight

    def forward(self, x):
        return self.q(x) * self.k(x) + self.v(x)


def test_tensors_that_repeat_are_stored_once(lightning, tmp_path):
    folder = tmp_path / "recording"
    lightning.fit(PlaybackRecorder(folder), net=seeded(lambda: Spy(Attention(), (8,))), data=examples((8,)), steps=3)
    samples = [sample for path in folder.glob("steps/*.json") for sample in json.loads(path.read_text())["samples"]]
    assert len(samples) == 9
    assert len({sample["tensors"]["input"]["key"] for sample in samples}) == 3
    assert len({sample["tensors"]["weight"]["key"] for sample in samples}) == 3 + 1
    assert len({sample["tensors"]["weight"]["file"] for sample in samples if sample["layer"].endswith("k")}) == 1
    assert Recording(folder).nbytes == sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_documented_format_opens_without_this_package(lightning, tmp_path):
    folder = tmp_path / "recording"
    lightning.fit(PlaybackRecorder(folder, layers="conv"), steps=1)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["version"], manifest["layers"]) == (
        "peat-recording",
        3,
        {"net.conv": "conv2d"},
    )
    (sample,) = json.loads((folder / "steps/step00000000-rank0.json").read_text())["samples"]
    assert sample["settings"] == {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": 1}
    weight = sample["tensors"]["weight"]
    assert torch.equal(load_file(folder / weight["file"])[weight["key"]], seeded(Net).conv.weight)


class ReadsItsRecording(Net):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.found = folder, []

    def forward(self, x):
        output = super().forward(x)
        self.found.append([sample.step for sample in Recording(self.folder).samples() if sample.args][::5])
        return output


def test_a_recording_is_readable_while_training_goes_on(either, tmp_path):
    net = ReadsItsRecording(tmp_path / "recording")
    either.fit(PlaybackRecorder(tmp_path / "recording"), net=net, steps=3)
    assert net.found == [[], [0], [0, 1]]


def test_samples_are_chosen_by_layer_and_op(lightning, tmp_path):
    lightning.fit(PlaybackRecorder(tmp_path / "recording"), steps=1)
    recording = Recording(tmp_path / "recording")
    assert [sample.layer for sample in recording.samples("block")] == ["net.block.0", "net.block.3"]
    assert [sample.layer for sample in recording.samples(op="linear")] == ["net.block.0", "net.head"]
    with pytest.raises(PeatError, match=r"holds no op='conv3d'.*'conv2d'"):
        recording.samples(op="conv3d")


def test_batch_norm_is_recorded_before_its_statistics_update(lightning, tmp_path):
    lightning.fit(PlaybackRecorder(tmp_path / "recording", layers="bn"), steps=2)
    first, second = Recording(tmp_path / "recording").samples()
    assert torch.equal(first.args[1], torch.zeros(4))
    torch.testing.assert_close(second.args[1], 0.1 * first.args[0].mean((0, 2, 3)))
    assert first.args[5:] == (True, 0.1, 1e-5)


VIEWS = {
    "plain": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[:, 1:, ::2],
    "expanded": lambda x: x[:, :1].expand(-1, 6, -1),
    "overlapping": lambda x: x.unfold(2, 3, 1),
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[0, 0, 0],
}


@given(st.sampled_from(list(VIEWS)), st.sampled_from([torch.float32, torch.bfloat16, torch.bool]), st.booleans())
def test_values_dtype_and_strides_survive(view, dtype, on_disk):
    tensor = VIEWS[view](torch.randn(3, 4, 5).to(dtype))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "MEMORY_BYTES", -1 if on_disk else 2**20)
        store = Spool()
        restored = store.get(store.put(tensor), torch.device("cpu"))
        store.clear()
    assert torch.equal(restored, tensor)
    assert (restored.dtype, restored.stride()) == (dtype, tensor.stride())


def test_the_background_writer_gives_the_same_recording(lightning, tmp_path, monkeypatch):
    def record(name):
        peat = PEATCallback(Fault(lambda tensor, generator: 2 * tensor, layers="head"), layers="*")
        lightning.fit(PlaybackRecorder(tmp_path / name), peat, steps=3)
        return {path.name: path.read_bytes() for path in (tmp_path / name).glob("*/**/*.*")}, peat.profile

    monkeypatch.setattr(background, "goes_in_background", lambda tensor, sink: False)
    files, profile = record("direct")
    monkeypatch.setattr(background, "goes_in_background", lambda tensor, sink: tensor.dim() > 1)
    monkeypatch.setattr(background, "QUEUE_BYTES", 3000)
    background_files, background_profile = record("background")
    assert background_files == files
    assert background_profile.equals(profile)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("peat")]
