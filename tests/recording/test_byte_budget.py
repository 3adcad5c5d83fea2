import logging
import re

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import Spy, examples, same_bits, seeded
from peat_lightning import PEATCallback, PlaybackRecorder, Recording
from peat_lightning.recording import budget
from peat_lightning.runtime.intercept.layers import ModelLayers
from peat_lightning.support.messages import PeatError, PeatWarning, format_bytes


def deep():
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(16)]
    return seeded(lambda: Spy(nn.Sequential(*blocks), (8, 64)))


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_size_is_announced_after_the_first_step(either, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        either.fit(PlaybackRecorder(tmp_path / "r"), net=deep(), data=examples((8, 64)), lr=1e-4)
    announced = budget.parse_bytes(re.search(r"will take up to about (.*) of 8 GiB, in 8 steps", caplog.text)[1])
    assert announced == pytest.approx(on_disk(tmp_path / "r"), rel=0.05)


@pytest.mark.parametrize("max_bytes", [2_000_000, 600_000])
def test_layers_are_thinned_and_never_steps(either, tmp_path, max_bytes):
    net, peaks = deep(), []
    net.register_forward_hook(lambda *_: peaks.append(on_disk(tmp_path / "r")))
    with pytest.warns(PeatWarning, match="of 32 layers are left out") as caught:
        either.fit(
            PlaybackRecorder(tmp_path / "r", layers=["layer", "13.1"], max_bytes=max_bytes),
            net=net,
            data=examples((8, 64)),
            lr=1e-4,
        )
    recording = Recording(tmp_path / "r")
    assert len([warning for warning in caught if warning.category is PeatWarning]) == 1
    assert max_bytes / 2 < on_disk(tmp_path / "r") <= max_bytes >= max(peaks)
    assert len(list(recording.samples())) == 8 * len(recording.layers)
    assert "net.layer.13.1" in recording.layers
    assert {sample.op for sample in recording.samples()} == {"linear", "layer_norm"}
    assert {*recording.layers, *recording._archive.manifest.left_out} == set(recording._archive.manifest.layers)


class Grows(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.calls = nn.Sequential(*(nn.Linear(16, 16) for _ in range(8))), 0

    def forward(self, x):
        self.calls += 1
        return self.layers(torch.cat([x * (1 + copy) for copy in range(self.calls**2)], 1)).mean(1)


def test_the_limit_holds_when_batches_grow(lightning, tmp_path):
    def fit(*callbacks):
        return lightning.fit(
            *callbacks, net=seeded(lambda: Spy(Grows(), (2, 16))), data=examples((2, 16)), lr=1e-4
        ).state

    with pytest.warns(PeatWarning, match="left out"):
        assert same_bits(fit(PlaybackRecorder(tmp_path / "r", max_bytes="800KB")), fit())
    assert on_disk(tmp_path / "r") <= 800_000
    assert Recording(tmp_path / "r").steps == list(range(8))


def test_a_limit_with_room_for_nothing_is_refused(either, tmp_path):
    with pytest.raises(PeatError, match="no room for any layer"):
        either.fit(PlaybackRecorder(tmp_path / "r", max_bytes=100))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60))
def test_one_layer_of_each_kind_comes_first(kinds):
    order = budget.priorities({str(index): kind for index, kind in enumerate(kinds)}, named=())
    assert sorted(map(int, order)) == list(range(len(kinds)))
    assert {kinds[int(name)] for name in order[: len(set(kinds))]} == set(kinds)


def test_llama_1b_fits_the_default_with_every_kind_of_layer():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        layers = ModelLayers(transformers.LlamaForTokenClassification(transformers.LlamaConfig(**sizes))).choose(
            None, None
        )
    kinds = {layer.name: (layer.op.name, layer.weight.shape) for layer in layers}
    tokens = 8 * 128
    elements = {name: shape.numel() + tokens * (shape[0] + shape[-1]) for name, (_, shape) in kinds.items()}
    costs = {name: {name: 10 * 4 * count} for name, count in elements.items()}
    kept = budget.thin(budget.priorities(kinds, ()), costs, budget.parse_bytes("8GiB"))
    assert budget.total(costs, kept) < 8 * 2**30 < budget.total(costs, kinds)
    assert {kinds[name] for name in kept} == set(kinds.values())
    assert {int(name.split(".")[2]) // 4 for name in kept if ".layers." in name} == {0, 1, 2, 3}  # each quarter


def test_scores_are_the_same_when_a_step_does_not_fit_in_memory(lightning, monkeypatch):
    held, spilled = PEATCallback(), PEATCallback()
    lightning.fit(held)
    monkeypatch.setattr("peat_lightning.recording.spool.MEMORY_BYTES", 2000)
    lightning.fit(spilled)
    assert spilled.profile.equals(held.profile)


@pytest.mark.parametrize(
    ("text", "size"),
    {
        "8GiB": 2**33,
        "2 gibibytes": 2**31,
        "500MB": 5e8,
        "1.5 g": 1.5e9,
        "3 kilobytes": 3000,
        " 7 bytes": 7,
        "42": 42,
    }.items(),
)
def test_sizes_are_read_in_each_spelling(text, size):
    assert budget.parse_bytes(text) == size


def test_sizes_are_written_in_binary_units():
    assert [format_bytes(size) for size in (0, 1023, 1536, 2**33)] == [
        "0 bytes",
        "1023 bytes",
        "1.5 KiB",
        "8 GiB",
    ]
