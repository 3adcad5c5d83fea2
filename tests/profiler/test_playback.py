import math

import pandas as pd
import pytest
import torch
from torch import nn

from harness import Spy, examples, seeded, top10
from layers import LAYERS
from literal import literal_playback
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Window, compare, playback
from peat_lightning.faults.strike import ERRORS
from peat_lightning.support.messages import PeatError, PeatWarning


def assert_agrees_with_algorithm_1(path, errors, **options):
    profile = playback(path, errors=errors, **options)
    expected = literal_playback(Recording(path).samples(), errors, **options)
    floors = {
        (layer, step, phase): row[0] for (layer, step, error, phase, *_), row in expected.items() if error == "fp64"
    }
    assert len(profile) == len(expected)
    for row in profile.itertuples():
        wanted = expected[row.layer, row.step, row.error, row.phase, row.operand, row.trial]
        # A slice of a result is summed in another order than the whole, which moves it by FP32's rounding.
        noise = 0 if row.operand is None else 4 * floors[row.layer, row.step, row.phase]
        if not all(map(math.isfinite, wanted[:3])):
            assert not any(map(math.isfinite, (row.max, row.mean, row.top10, row.variance))), row
            continue
        assert row.max == 0 or wanted[0] > 0, row  # a masked fault is masked exactly
        assert [row.max, row.mean, row.top10] == pytest.approx(wanted[:3], rel=1e-4, abs=noise), row
        assert math.sqrt(row.variance) == pytest.approx(math.sqrt(wanted[3]), rel=1e-4, abs=noise), row


def test_playback_agrees_with_algorithm_1(golden):
    assert_agrees_with_algorithm_1(golden, ["fp64", "fp16", "rv", "rz"], seed=7)


@pytest.mark.parametrize("name", LAYERS)
def test_playback_of_each_kind_of_layer_agrees_with_algorithm_1(lightning, tmp_path, name):
    _, build, shape = LAYERS[name]
    lightning.fit(
        PlaybackRecorder(tmp_path / "r"), net=seeded(lambda: Spy(build(), shape)), data=examples(shape), steps=2
    )
    assert_agrees_with_algorithm_1(tmp_path / "r", ["fp64", "fp16", "rv", "rz", "nan"], trials=3)
    assert_agrees_with_algorithm_1(tmp_path / "r", ["fp64", "rz", "rv_stealthy"], num_pos=3)


def test_every_error_model_plays_back(golden):
    profile = playback(golden, errors=[*ERRORS, lambda tensor, generator: 2 * tensor], layers="head")
    assert profile.groupby("error").size().to_dict() == {
        error: 8 * (6 if error in ("rv", "rz", "rv_stealthy", "bitflip", "nan", "custom") else 3)
        for error in (*ERRORS, "custom")
    }
    forward = profile.query("phase == 'fwd'").groupby("error")["top10"].median()
    assert forward["fp64"] < forward["fp16"] < forward["bf16"] < forward["fp8_e4m3"] < forward["fp8_e5m2"]
    assert math.isnan(forward["nan"])


def test_a_layers_rows_do_not_depend_on_the_other_choices(golden, profile):
    alone = playback(golden, layers="block.0", errors="rz", trials=2).query("trial == 0").reset_index(drop=True)
    among = profile.query("layer == 'net.block.0' and error == 'rz'").reset_index(drop=True)
    pd.testing.assert_frame_equal(alone, among, rtol=1e-4)


def test_playback_draws_what_a_live_fault_draws(lightning, golden):
    peat = PEATCallback(Fault("rv", layers="conv"), seed=5)
    lightning.fit(peat, steps=1)
    played = playback(golden, layers="conv", seed=5).query("step == 0 and phase == 'fwd' and operand == 'weight'")
    assert played.query("error == 'rv'")["top10"].item() == pytest.approx(
        peat.profile.query("error == 'rv'")["top10"].item()
    )


def test_a_zero_floor_leaves_relative_undefined(lightning, tmp_path):
    net = Spy(nn.Linear(4, 2), (4,))
    nn.init.zeros_(net.layer.weight)
    lightning.fit(PlaybackRecorder(tmp_path / "r"), net=net, data=examples((4,)), steps=1)
    assert playback(tmp_path / "r").query("phase == 'input_grad'")["relative"].isna().all()


def test_playback_leaves_the_callers_state_alone(golden, profile):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        pd.testing.assert_frame_equal(playback(golden), profile)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"errors": "fp17"}, "'fp17'"),
        ({"layers": "haed"}, "'head'"),
        ({"num_pos": 5}, "4 elements"),
        ({"trials": 0}, "trials=0"),
        ({"device": "cuda:99"}, "cannot be used"),
        ({"bit": 3}, "bitflip"),
    ],
)
def test_bad_options_are_refused(golden, options, message):
    with pytest.raises(PeatError, match=message):
        playback(golden, **options)


def double_first(tensor, generator):
    tensor.view(-1)[int(torch.randint(tensor.numel(), (), generator=generator))] *= 2
    return tensor


@pytest.mark.parametrize(
    "fault",
    [Fault("rv", num_pos=2), Fault("bf16"), Fault(double_first, phase="weight_grad", operand="grad_output")],
    ids=repr,
)
def test_compare_gives_the_difference_that_training_saw(lightning, tmp_path, fault):
    def spy(*callbacks):
        return lightning.fit(*callbacks, net=seeded(lambda: Spy(nn.Linear(6, 5), (6,))), data=examples((6,))).net.seen

    clean = spy(PlaybackRecorder(tmp_path / "golden"))
    peat = PEATCallback(fault, golden=tmp_path / "golden")
    faulty = spy(PlaybackRecorder(tmp_path / "faulty"), peat)
    drift = compare(tmp_path / "golden", tmp_path / "faulty")
    assert len(drift) == 24
    for row in drift.itertuples():
        assert row.top10 == pytest.approx(top10(faulty[row.output][row.step] - clean[row.output][row.step]), abs=1e-6)
    pd.testing.assert_frame_equal(drift, peat.profile.query("error == 'drift'").reset_index(drop=True))
    with pytest.warns(PeatWarning, match="not a clean baseline"):
        playback(tmp_path / "faulty")


def test_compare_reaches_unstruck_layers_and_says_what_it_left_out(lightning, golden, tmp_path):
    recorder = PlaybackRecorder(tmp_path / "faulty", layers=["conv", "head"], every=2)
    lightning.fit(recorder, PEATCallback(Fault("rz", layers="bn", window=Window.steps(2, 3))))
    with pytest.warns(PeatWarning, match=r"layers 'net.bn'.*steps 1, 3, 5, 7, which only the golden"):
        drift = compare(golden, recorder.path)
    moved = drift.query("output == 'O'").pivot_table("top10", "step", "layer") > 0
    assert moved.to_dict("list") == {"net.conv": [False, False, True, True], "net.head": [False, True, True, True]}


def test_runs_that_do_not_line_up_are_refused(lightning, golden, tmp_path):
    lightning.fit(PlaybackRecorder(tmp_path / "batches"), data=examples(seed=3))
    with pytest.raises(PeatError, match="different batches at step 0"):
        compare(golden, tmp_path / "batches")
    lightning.fit(PlaybackRecorder(tmp_path / "model"), net=Spy(nn.Linear(6, 5), (6,)), data=examples((6,)))
    with pytest.raises(PeatError, match="share no layer"):
        compare(golden, tmp_path / "model")
    lightning.fit(PlaybackRecorder(tmp_path / "wider"), net=Spy(nn.Linear(6, 7), (6,)), data=examples((6,)))
    with pytest.raises(PeatError, match=r"\(5, 6\).*\(7, 6\).*same model"):
        compare(tmp_path / "model", tmp_path / "wider")


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.expert = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        x = self.router(x)
        return x + self.expert(x[x[..., 0] > 0]).sum(0)


def test_a_call_whose_shape_the_fault_changed_is_left_out(lightning, tmp_path):
    for name, faults in (("golden", []), ("faulty", Fault("rz", layers="router", num_pos=36))):
        lightning.fit(
            PlaybackRecorder(tmp_path / name),
            PEATCallback(faults),
            net=seeded(lambda: Spy(Routed(), (5, 6))),
            data=examples((5, 6)),
            steps=1,
        )
    with pytest.warns(PeatWarning, match="net.layer.expert"):
        assert set(compare(tmp_path / "golden", tmp_path / "faulty")["layer"]) == {"net.layer.router"}
