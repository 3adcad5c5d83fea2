"""What was struck, the choice of the element, and strikes on results."""

import struct
from unittest.mock import patch

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.checkpoint import checkpoint

from command import peat
from harness import Net, Spy, examples, seeded
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Window, attach, compare, write_report
from peat_lightning.runtime.inject import strike_log
from peat_lightning.support.messages import PeatError, PeatWarning

STEP_3 = Window.steps(3, 4)


def flipped(value, bit):
    return struct.unpack("f", struct.pack("I", struct.unpack("I", struct.pack("f", value))[0] ^ 1 << bit))[0]


@pytest.mark.parametrize(("phase", "result"), [("fwd", "O"), ("input_grad", "dA"), ("weight_grad", "dW")])
def test_an_output_fault_changes_the_one_element_that_is_listed(either, phase, result):
    callback = PEATCallback(Fault("bitflip", layers="layer", phase=phase, operand="output", window=STEP_3))
    clean, faulty = (
        either.fit(*callbacks, net=seeded(lambda: Spy(nn.Linear(6, 5), (6,))), data=examples((6,))).net.seen
        for callbacks in ([], [callback])
    )
    (row,) = callback.strikes.to_dict("records")
    assert (row["step"], row["layer"], row["phase"], row["operand"]) == (3, "net.layer", phase, "output")
    expected = clean[result][3].clone()
    assert row["old"] == float(expected[row["index"]])
    expected[row["index"]] = flipped(row["old"], row["bit"])
    assert torch.equal(faulty[result][3], expected)
    assert all(torch.equal(faulty[other][3], clean[other][3]) for other in {"O", "dA", "dW", "dB"} - {result})
    assert list(callback.profile.dropna(subset="fault")["max"]) == [pytest.approx(abs(row["new"] - row["old"]))]


@pytest.mark.parametrize("error", ["bitflip", "rv", "rz"])
@pytest.mark.parametrize(
    ("phase", "operand"), [("fwd", "weight"), ("weight_grad", "activation"), ("input_grad", "output")]
)
def test_the_rows_make_the_same_run_again(lightning, error, phase, operand):
    site = {"layers": "block.0", "phase": phase, "operand": operand, "window": STEP_3}
    first = PEATCallback(Fault(error, num_pos=2, **site))
    state, rows = lightning.fit(first).state, first.strikes
    faults, rounding = Fault(error, index=list(rows["index"]), **site), 0
    if error == "bitflip":
        rounding = 1e-7  # one fault is computed on its slices, and two on the whole tensor
        faults = [
            Fault(error, index=index, bit=bit, **site) for index, bit in zip(rows["index"], rows["bit"], strict=True)
        ]
    torch.testing.assert_close(
        lightning.fit(again := PEATCallback(faults)).state, state, rtol=0, atol=rounding, equal_nan=True
    )
    pd.testing.assert_frame_equal(again.strikes.drop(columns="fault"), rows.drop(columns="fault"))


def test_an_output_fault_matches_pytorchfis(tmp_path):
    core = pytest.importorskip("pytorchfi.core")
    model = seeded(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5), nn.Tanh())
    )
    images, index = torch.randn(2, 3, 8, 8), (1, 2, 3, 0)
    with patch("logging.basicConfig"), patch("logging.info"):  # it would take over the root logger
        injector = core.fault_injection(model, 2, [3, 8, 8])
        value = flipped(float(model[:3](images).detach()[index]), 26)
        where = dict(zip(("batch", "dim1", "dim2", "dim3"), ([place] for place in index), strict=True))
        theirs = injector.declare_neuron_fi(layer_num=[1], value=[value], **where)(images)
    with attach(
        model, PEATCallback(Fault("bitflip", layers="2", operand="output", index=index, bit=26)), log_dir=tmp_path
    ):
        ours = model(images)
    assert torch.equal(ours, theirs)
    assert not torch.equal(ours, model(images))


def test_strikes_are_saved_beside_the_profile_and_survive_a_resume(either):
    fault = Fault("bitflip", layers="head", bit=3, num_pos=2, every=2)
    first = either.fit(whole := PEATCallback(fault), save_every=3)
    (path,) = first.folder.rglob("peat_strikes.csv")
    pd.testing.assert_frame_equal(strike_log.load_strikes(path), whole.strikes)
    assert list(whole.strikes["step"]) == [0, 0, 2, 2, 4, 4, 6, 6]
    either.fit(resumed := PEATCallback(fault), folder=first.folder, resume=first.checkpoint(3))
    pd.testing.assert_frame_equal(resumed.strikes[["step", "index"]], whole.strikes[["step", "index"]])


def test_a_recording_holds_the_chosen_element_and_the_struck_result(lightning, golden, tmp_path):
    fault = Fault("bitflip", layers="head", operand="output", index=(-1, 2), bit=25, window=STEP_3)
    lightning.fit(callback := PEATCallback(fault), PlaybackRecorder(tmp_path / "r"))
    (row,) = callback.strikes.to_dict("records")
    drift = compare(golden, tmp_path / "r", layers="head").query("step == 3 and output == 'O' and error == 'drift'")
    assert (row["index"], list(drift["max"])) == ((3, 2), [pytest.approx(abs(row["new"] - row["old"]))])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_lists_a_strike_once_and_a_function_is_listed_by_what_it_changed(reentrant, tmp_path):
    model, callback = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), PEATCallback(Fault(lambda weight, _: weight.triu(-2)))
    with attach(model, callback, log_dir=tmp_path):
        checkpoint(model, torch.randn(2, 4, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert callback.strikes[["index", "old", "new"]].to_numpy().tolist() == [[(3, 0), model[0].weight[3, 0].item(), 0]]


def test_attention_is_struck_in_the_first_gradient_that_training_asks_for(tmp_path):
    class Attend(nn.Module):
        def forward(self, *tensors):
            return F.scaled_dot_product_attention(*tensors)

    query, key, value = (torch.randn(1, 2, 3, 4, requires_grad=asked) for asked in (False, True, True))
    fault = Fault("nan", op="scaled_dot_product_attention", phase="input_grad", operand="output")
    with attach(model := Attend(), PEATCallback(fault), log_dir=tmp_path):
        model(query, key, value).sum().backward()
    assert (int(key.grad.isnan().sum()), int(value.grad.isnan().sum())) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"index": (3, 0)}, r"index=\(3, 0\) is not in the weight of 'net.head', whose shape is \(3, 48\)"),
        ({"index": (0,), "operand": "output"}, "one number for each dimension"),
        ({"index": (0, 48), "operand": "output", "phase": "weight_grad"}, r"whose shape is \(3, 48\)"),
        ({"index": 5}, "give whole numbers"),
        ({"index": (0, 0), "num_pos": 2}, "drop it"),
        ({"operand": "output", "bit": 32}, "choose a bit from 0 to 31"),
    ],
)
def test_an_element_that_is_not_there_is_refused_before_the_first_step(lightning, settings, message):
    net = seeded(Net)
    with pytest.raises(PeatError, match=message):
        lightning.fit(PEATCallback(Fault("bitflip", layers="head", window=STEP_3, **settings)), net=net)
    assert torch.equal(net.head.weight, seeded(Net).head.weight)


def test_a_batch_that_lacks_the_element_is_left_out_with_a_warning(lightning):
    callback = PEATCallback(Fault("rz", layers="head", operand="output", index=(3, 0), window=Window.steps(2, 4)))
    with pytest.warns(PeatWarning, match=r"no index \(3, 0\): its shape is \(2, 3\)"):
        lightning.fit(callback, data=examples(size=14))
    assert list(callback.strikes["step"]) == [2]


def test_the_list_of_strikes_has_an_end_and_says_so(lightning, monkeypatch, caplog):
    fault = Fault("rv", layers="head")
    whole = lightning.fit(PEATCallback(fault))
    monkeypatch.setattr(strike_log, "MOST_ROWS", 3)
    torch.testing.assert_close(lightning.fit(callback := PEATCallback(fault)).state, whole.state, rtol=0, atol=0)
    assert (len(callback.strikes), caplog.text.count("after step 2 are not listed")) == (3, 1)


def test_tensorboard_opens_on_its_first_screen_and_shows_the_warning_signs(trainer, golden, tmp_path):
    fault = Fault("bitflip", layers="conv", operand="output", index=(0, 0, 0, 0), bit=29, window=STEP_3)
    own = golden if trainer.kind == "lightning" else tmp_path / "golden"
    if own != golden:
        trainer.fit(PlaybackRecorder(own))
    fitted = trainer.fit(PEATCallback(fault, golden=own, log_dir=tmp_path / "logs"))
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    tags = sorted(events.Tags()["scalars"])
    charts = ["1_loss", "2_error_score", "2_error_spearman", "2_error_spearman_beyond_time", "2_fault_window"]
    assert tags[:8] == [f"0_peat/{chart}" for chart in (*charts, "3_injected_error", "4_drift", "5_problems")]
    (theirs,) = {"train_loss", "train/loss", "loss"} & {*tags}
    ours, theirs = ({event.step: event.value for event in events.Scalars(tag)} for tag in (tags[0], theirs))
    assert ours == pytest.approx(theirs)
    assert events.Scalars("peat_signs/running_variance")[-1].value == pytest.approx(
        float(fitted.net.bn.running_var.max())
    )
    assert ("peat_signs/optimizer_history" in tags) == (trainer.kind != "transformers")  # its SGD has no momentum


def test_a_runs_report_shows_its_loss_and_no_lone_dot(lightning, tmp_path):
    callback = PEATCallback(Fault("bitflip", layers="head", bit=22, window=STEP_3))
    (saved,) = lightning.fit(callback).folder.rglob("peat_profile.csv")
    assert peat("report", saved, "--out", tmp_path / "file.html").code == 0
    for path in (tmp_path / "file.html", write_report(callback.profile, tmp_path / "frame.html")):
        page = path.read_text()
        assert 'alt="Loss"' in page
        assert "<h3>Injected errors</h3>" in page
        assert not [figure for figure in ("10", "13", "14") if f"(figure {figure})" in page]


def test_a_reused_log_folder_keeps_no_table_of_the_earlier_run(lightning, tmp_path):
    lightning.fit(PEATCallback(Fault("rz", layers="head"), log_dir=tmp_path))
    assert (tmp_path / "peat_strikes.csv").is_file()
    lightning.fit(PEATCallback(log_dir=tmp_path))
    assert not (tmp_path / "peat_strikes.csv").exists()


def test_a_damaged_loss_table_is_named(lightning, tmp_path):
    lightning.fit(PEATCallback(log_dir=tmp_path))
    (tmp_path / "peat_loss.csv").write_text("step,loss\n0,high\n")
    answer = peat("report", tmp_path / "peat_profile.csv")
    assert answer.code == 2
    assert "peat_loss.csv' cannot be read as the run's loss: column 'loss' holds 'high'" in answer.err
