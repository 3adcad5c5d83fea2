"""Bad input gets a clear error before the first step, and nothing is lost."""

import pytest
import torch

from harness import Net, Stream, examples, same_bits, seeded
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Window
from peat_lightning.support.messages import PeatError, PeatWarning


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Fault("rvv"), "'rvv'.*'rv'"),
        (lambda: Fault("rv", phase="backward"), "'backward'.*'input_grad'"),
        (lambda: Fault("rv", operand="grad_output"), "'fwd' does not read operand='grad_output'.*'weight'"),
        (lambda: Fault("rv", phase="input_grad", operand="activation"), "does not read"),
        (lambda: Fault("rv", phase="weight_grad", operand="weight"), "does not read"),
        (lambda: Fault("fp16", operand="weight"), "rounds every operand"),
        (lambda: Fault("fp16", num_pos=3), "num_pos=3"),
        (lambda: Fault("rv", num_pos=0), "num_pos=0"),
        (lambda: Fault("rv", bit=3), "only to 'bitflip'"),
        (lambda: Fault("rv", window=(1, 2)), "Window.epochs"),
        (lambda: Fault("rv", layers=[]), "layers=\\[\\]"),
        (lambda: Window.epochs(3, 3), "empty"),
        (lambda: Window.steps(-1), "start=-1"),
        (lambda: Window.steps(0.5), "start=0.5"),
        (lambda: Window.fraction(0, 25), "stop=25.*0 to 1"),
        (lambda: PEATCallback("rv"), "not a Fault"),
        (lambda: PEATCallback(op="conv"), "'conv'.*'conv2d'"),
        (lambda: PEATCallback(Fault("rv", op="conv")), "'conv'.*'conv2d'"),
        (lambda: PEATCallback(every="step"), "'epoch'"),
        (lambda: PEATCallback(every=0), "every=0"),
        (lambda: PlaybackRecorder("x", max_bytes="lots"), "'lots'.*8GiB"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, message):
    with pytest.raises(PeatError, match=message):
        build()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault("rv", layers="haed"), "'haed' matches no layer.*'head'"),
        (Fault("rv", layers="block.1"), "only 'ReLU'"),
        (Fault("rv", layers="conv", op="linear"), "only 'conv2d'"),
        (Fault("rv", op="linear", operand="query"), "does not read operand='query'"),
        (Fault("rv", window=Window.epochs(2, 5)), "past the end.*2 epochs"),
        (Fault("rv", window=Window.steps(8, None)), "past the end.*8 steps"),
        (Fault("rv", window=Window.fraction(0.01, 0.02)), "holds no step"),
        (Fault("rv", num_pos=5, window=Window.epochs(1)), "num_pos=5.*4 elements.*'net.bn'"),
        (Fault("rv", layers="head", operand="activation", num_pos=193, window=Window.epochs(1)), "192 elements"),
        (Fault("rv", layers="head", phase="input_grad", operand="grad_output", num_pos=13), "12 elements"),
        (Fault("bitflip", bit=32), "0 to 31"),
        (Fault(lambda tensor, generator: None), "returned NoneType"),
        (Fault("rv", ranks=1), "it has 1"),
    ],
    ids=str,
)
def test_a_fault_that_does_not_fit_the_run_stops_it_before_the_first_step(either, fault, message):
    net = seeded(Net)
    with pytest.raises(PeatError, match=message):
        either.fit(PEATCallback(fault), net=net)
    assert all(torch.equal(a, b) for a, b in zip(net.parameters(), seeded(Net).parameters(), strict=True))


def test_a_fraction_needs_a_total(lightning):
    with pytest.raises(PeatError, match="set max_steps"):
        lightning.fit(PEATCallback(Fault("rv", window=Window.fraction(0, 0.5))), data=Stream(examples()))


def test_a_window_that_outlasts_the_run_gets_a_warning(either):
    with pytest.warns(PeatWarning, match="outlasts the run"):
        either.fit(PEATCallback(Fault("rv", window=Window.epochs(1, 9))))


def test_a_recording_is_replaced_only_on_request(trainer, tmp_path):
    folder = tmp_path / "recording"
    trainer.fit(PlaybackRecorder(folder))
    (folder / "notes.txt").write_text("mine")
    (folder / "steps" / "notes.json").write_text("mine")
    with pytest.raises(PeatError, match=r"already holds a recording.*overwrite=True"):
        trainer.fit(PlaybackRecorder(folder))
    with pytest.raises(PeatError, match="matches no layer"):
        trainer.fit(PlaybackRecorder(folder, overwrite=True), PEATCallback(layers="nope"))
    with pytest.raises(PeatError, match="where this run records"):
        trainer.fit(PlaybackRecorder(folder, overwrite=True), PEATCallback(golden=folder))
    assert Recording(folder).steps == list(range(8))
    trainer.fit(PlaybackRecorder(folder, overwrite=True, layers="head"), steps=2)
    assert (Recording(folder).steps, Recording(folder).layers) == ([0, 1], ["net.head"])
    assert len(list(folder.rglob("*.safetensors"))) == 2
    assert (folder / "notes.txt").read_text() == (folder / "steps" / "notes.json").read_text() == "mine"


def test_other_files_are_never_taken_for_a_recording(lightning, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").touch()
    with pytest.raises(PeatError, match=r"not empty.*train\.py"):
        lightning.fit(PlaybackRecorder(folder))
    (folder / "manifest.json").write_text('{"name": "app"}')
    with pytest.raises(PeatError, match="not a recording"):
        lightning.fit(PlaybackRecorder(folder, overwrite=True))
    assert (folder / "manifest.json").read_text() == '{"name": "app"}'


def test_a_fault_that_never_fired_gets_a_warning(trainer):
    with pytest.warns(PeatWarning, match="never fired in 'net.conv': nothing before"):
        trainer.fit(PEATCallback(Fault("rv", phase="input_grad")))

    def frozen_head():
        net = seeded(Net)
        net.head.requires_grad_(False)
        return net

    with pytest.warns(PeatWarning, match="never fired in 'net.head'.*frozen"):
        faulty = trainer.fit(PEATCallback(Fault("rv", layers="head", phase="weight_grad")), net=frozen_head())
    assert same_bits(faulty.state, trainer.fit(net=frozen_head()).state)


def test_a_window_that_was_never_reached_gets_a_warning(lightning):
    with pytest.warns(PeatWarning, match="ended before its window opened"):
        lightning.fit(PEATCallback(Fault("rv", window=Window.steps(50))), data=Stream(examples()))
