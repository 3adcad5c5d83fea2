"""When steps are observed, and when faults strike."""

import pytest
import torch

from harness import Net, Stream, examples, seeded
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Window


@pytest.mark.parametrize(
    ("every", "options", "steps"),
    [
        (None, {"epochs": 10}, list(range(0, 40, 4))),
        (None, {"epochs": 5}, list(range(0, 20, 2))),
        (None, {"steps": 3}, [0, 1, 2]),
        (None, {"steps": 15, "data": Stream(examples())}, [0, 1, 3, 4, 6, 7, 9, 10, 12, 13]),
        ("epoch", {"epochs": 3}, [0, 4, 8]),
        ("epoch", {"steps": 10, "data": Stream(examples())}, [0, 4, 8]),
        ("epoch", {"epochs": 3, "accumulate": 3}, [0, 2, 4]),
        (3, {"epochs": 2}, [0, 3, 6]),
    ],
)
def test_both_callbacks_observe_the_same_steps(either, tmp_path, every, options, steps):
    peat = PEATCallback(layers="head", every=every)
    either.fit(peat, PlaybackRecorder(tmp_path / "recording", layers="head", every=every), **options)
    assert list(peat.profile["step"].unique()) == Recording(tmp_path / "recording").steps == steps


def test_an_unknown_total_is_observed_at_powers_of_two(lightning):
    peat = PEATCallback(layers="head")
    lightning.fit(peat, data=Stream(examples()), epochs=5)
    assert list(peat.profile["step"].unique()) == [0, 1, 2, 4, 8, 16]


class NotesStrikes(Net):
    def __init__(self):
        super().__init__()
        self.struck = []

    def forward(self, x):
        output = super().forward(x)
        self.struck.append(torch.equal(output[0], output[1]))
        return output


@pytest.mark.parametrize(
    ("window", "every", "accumulate", "batches"),
    [
        (None, 5, 1, [0, 5, 10, 15]),
        (Window.epochs(1, 3), 3, 1, [4, 7, 10]),
        (Window.steps(5, 6), 1, 1, [5]),
        (Window.fraction(0.3, 0.45), 1, 1, [6, 7, 8]),
        (Window.steps(3, 6), 2, 2, [6, 7, 10, 11]),
    ],
    ids=str,
)
def test_a_fault_strikes_in_its_window_and_its_first_strike_is_scored(either, window, every, accumulate, batches):
    peat = PEATCallback(Fault("rz", layers="head", num_pos=144, window=window, every=every), every=100)
    net = either.fit(peat, net=seeded(NotesStrikes), epochs=5, accumulate=accumulate).net
    assert [index for index, struck in enumerate(net.struck) if struck] == batches
    assert list(peat.profile.query("error == 'rz'")["step"]) == [batches[0] // accumulate]


def test_several_faults_strike_at_once_and_are_scored_apart(either):
    faults = [Fault("rz", layers="head"), Fault("rz", layers="head"), Fault("tf32", layers="conv", phase="fwd")]
    together, alone = PEATCallback(faults), PEATCallback(faults[0])
    either.fit(together, steps=1)
    either.fit(alone, steps=1)
    rows = together.profile.dropna(subset="fault").set_index("fault")
    assert list(rows.index) == ["tf32-fwd", "rz-fwd-weight", "rz-fwd-weight-2"]
    assert rows["max"].nunique() == 3
    assert rows.loc["rz-fwd-weight", "max"] == pytest.approx(
        alone.profile.query("error == 'rz'")["max"].item(), rel=0.02
    )
