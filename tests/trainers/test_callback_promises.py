"""What both callbacks promise, in every trainer."""

import copy
import pickle

import pytest
import torch
from torch import nn

from harness import NET_LAYERS, Net, Spy, examples, footprint, replay_gradients, same_bits, seeded, top10
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Window

SITES = [
    ("fwd", "weight", "O"),
    ("fwd", "activation", "O"),
    ("input_grad", "weight", "dA"),
    ("input_grad", "grad_output", "dA"),
    ("weight_grad", "activation", "dW"),
    ("weight_grad", "grad_output", "dW"),
]


def spy_on_linear(trainer, *callbacks, **options):
    net = seeded(lambda: Spy(nn.Linear(6, 5), (6,)))
    trainer.fit(*callbacks, net=net, data=examples((6,)), **{"steps": 1} | options)
    return {name: tensors[0] for name, tensors in net.seen.items()}


def add_three(tensor, generator):
    tensor[1, 2] += 3
    return tensor


def test_observing_and_recording_leave_training_bit_identical(trainer, tmp_path):
    clean = trainer.fit(validate=True).state
    rng_after_clean = torch.get_rng_state()
    for callback in (PlaybackRecorder(tmp_path / "recording", every=1), PEATCallback(every=1)):
        assert same_bits(trainer.fit(callback, validate=True).state, clean)
        assert torch.equal(torch.get_rng_state(), rng_after_clean)


class Diary(Net):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def forward(self, x):
        self.outputs.append((output := super().forward(x)).detach().clone())
        return output


@pytest.mark.parametrize("window", [Window.epochs(1, 2), Window.steps(4, None), Window.fraction(0.5, 1)], ids=repr)
def test_training_is_bit_identical_until_the_window_opens(trainer, window):
    clean = trainer.fit(net=seeded(Diary)).net.outputs
    faulty = trainer.fit(PEATCallback(Fault("rz", num_pos=2, window=window)), net=seeded(Diary)).net.outputs
    assert [torch.equal(a, b) for a, b in zip(clean, faulty, strict=True)] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(("phase", "operand", "output"), SITES)
def test_a_fault_changes_one_result_by_the_hand_computed_amount(trainer, phase, operand, output):
    clean = spy_on_linear(trainer)
    faulty = spy_on_linear(trainer, PEATCallback(Fault(add_three, phase=phase, operand=operand)))
    change = torch.zeros_like(clean[output])
    match phase, operand:
        case "fwd", "weight":
            change[:, 1] = 3 * clean["A"][:, 2]
        case "fwd", "activation":
            change[1] = 3 * clean["W"][:, 2]
        case "input_grad", "weight":
            change[:, 2] = 3 * clean["dO"][:, 1]
        case "input_grad", "grad_output":
            change[1] = 3 * clean["W"][2]
        case "weight_grad", "activation":
            change[:, 2] = 3 * clean["dO"][1]
        case "weight_grad", "grad_output":
            change[2] = 3 * clean["A"][1]
    torch.testing.assert_close(faulty[output] - clean[output], change)
    assert [name for name in clean if not torch.equal(clean[name], faulty[name])] == [output]


@pytest.mark.parametrize(("phase", "operand", "output"), SITES)
def test_the_logged_error_is_the_injected_one(trainer, phase, operand, output):
    peat = PEATCallback(Fault("rv", phase=phase, operand=operand, num_pos=3))
    error = (spy_on_linear(trainer, peat)[output].double() - spy_on_linear(trainer)[output]).abs()
    (row,) = peat.profile.query("error == 'rv'").itertuples()
    assert (row.phase, row.operand, row.output, row.num_pos) == (phase, operand, output, 3)
    expected = [error.max().item(), error.mean().item(), top10(error), error.var(correction=0).item()]
    assert error.max() > 0
    assert [row.max, row.mean, row.top10, row.variance] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("phase", [None, "fwd", "input_grad", "weight_grad"])
def test_a_precision_fault_rounds_operands_and_result(trainer, phase):
    peat = PEATCallback(Fault("bf16", phase=phase))
    clean, faulty = spy_on_linear(trainer), spy_on_linear(trainer, peat)
    a, w, grad = (clean[name].bfloat16().float() for name in ("A", "W", "dO"))
    bias = seeded(lambda: nn.Linear(6, 5)).bias.detach().bfloat16().float()
    rounded = {"fwd": ("O", a @ w.T + bias), "input_grad": ("dA", grad @ w), "weight_grad": ("dW", grad.T @ a)}
    expected = clean | {
        name: value.bfloat16().float() for key, (name, value) in rounded.items() if phase in (None, key)
    }
    assert same_bits(faulty, expected)
    for row in peat.profile.query("error == 'bf16'").itertuples():
        assert row.top10 == pytest.approx(top10(faulty[row.output] - clean[row.output]))


def test_a_recorded_sample_replays_to_the_gradients_of_training(trainer, tmp_path):
    net = seeded(lambda: Spy(nn.Conv2d(2, 3, 3), (2, 4, 4)))
    trainer.fit(PlaybackRecorder(tmp_path / "recording", every=1), net=net)
    samples = list(Recording(tmp_path / "recording").samples())
    assert [(sample.step, sample.epoch) for sample in samples] == [(step, step // 4) for step in range(8)]
    for sample in samples:
        for name, replayed in zip(("O", "dA", "dW"), replay_gradients(sample), strict=True):
            assert torch.equal(replayed, net.seen[name][sample.step].cpu())


def test_master_weights_are_never_written_and_statistics_update_once(trainer):
    faults = [
        Fault("rv", layers=["bn", "head"], num_pos=2),
        Fault("fp16", layers="bn"),
        Fault("rz", phase="weight_grad"),
    ]
    clean, faulty = trainer.fit(lr=0.0).state, trainer.fit(PEATCallback(faults), lr=0.0).state
    assert same_bits(faulty, clean)
    assert faulty["bn.num_batches_tracked"] == 8


def test_validation_is_never_struck(trainer):
    clean = trainer.fit(net=seeded(Diary), lr=0.0, validate=True).net.outputs
    peat = PEATCallback(Fault("rz", layers="head", num_pos=144))
    faulty = trainer.fit(peat, net=seeded(Diary), lr=0.0, validate=True).net.outputs
    struck = [not torch.equal(a, b) for a, b in zip(clean, faulty, strict=True)]
    assert sum(struck) == 8
    assert len(struck) > 8
    assert not struck[-1]


class Explodes(Net):
    def __init__(self, where, error):
        super().__init__()
        self.where, self.error, self.calls = where, error, 0

    def explode(self, *_):
        raise self.error("boom")

    def forward(self, x):
        self.calls += 1
        output = super().forward(x)
        if self.calls == 3 and self.where == "forward":
            self.explode()
        if self.calls == 3 and self.where == "backward":
            output.register_hook(self.explode)
        return output


def test_the_model_is_as_it_was_after_training(trainer, tmp_path):
    net = seeded(Net)
    before = footprint(net)
    fitted = trainer.fit(PEATCallback(Fault("fp16")), PlaybackRecorder(tmp_path / "recording"), net=net)
    assert footprint(net) == before
    assert "training_step" not in vars(fitted.trainer)


@pytest.mark.parametrize(
    ("where", "error"), [("forward", RuntimeError), ("backward", RuntimeError), ("forward", KeyboardInterrupt)]
)
def test_the_model_is_as_it_was_after_an_exception(trainer, tmp_path, where, error, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore SIGINT from then on
    net = seeded(lambda: Explodes(where, error))
    before = footprint(net)
    with pytest.raises((error, SystemExit)):
        trainer.fit(PEATCallback(Fault("fp16")), PlaybackRecorder(tmp_path / "recording", every=1), net=net)
    assert footprint(net) == before
    assert Recording(tmp_path / "recording").steps == [0, 1]


def test_both_callbacks_work_on_one_layer_in_either_order(trainer, tmp_path):
    def faults():
        return PEATCallback([Fault("rv", num_pos=2), Fault("rz", phase="weight_grad")], every=1)

    alone = faults()
    expected = trainer.fit(alone).state
    stored = []
    for order in (1, -1):
        peat, recorder = faults(), PlaybackRecorder(tmp_path / f"recording{order}", every=1)
        assert same_bits(trainer.fit(*[peat, recorder][::order]).state, expected)
        assert peat.profile.equals(alone.profile)
        assert Recording(recorder.path).layers == NET_LAYERS
        stored.append({path.name: path.read_bytes() for path in (recorder.path / "steps").iterdir()})
    assert stored[0] == stored[1]


def test_a_faulty_run_records_clean_operands(trainer, tmp_path):
    seen = spy_on_linear(trainer, PEATCallback(Fault("rz", num_pos=30)), PlaybackRecorder(tmp_path / "recording"))
    (sample,) = Recording(tmp_path / "recording").samples()
    assert torch.equal(sample.args[1], seen["W"].cpu())
    assert torch.equal(seen["O"].cpu(), sample.args[2].expand(4, 5))


def test_the_same_seed_gives_the_same_run(trainer):
    first, again, other = (trainer.fit(PEATCallback(Fault("rv"), seed=seed)).state for seed in (3, 3, 4))
    assert same_bits(first, again)
    assert not same_bits(first, other)


class CopiesItself(Net):
    def forward(self, x):
        self.__dict__.pop("copies", None)
        self.__dict__["copies"] = (copy.deepcopy(self), pickle.loads(pickle.dumps(self)))
        return super().forward(x)


def test_a_copy_made_in_mid_step_is_a_plain_model(trainer):
    net = trainer.fit(PEATCallback(Fault("rz", layers="head", num_pos=144)), net=seeded(CopiesItself), steps=1).net
    x = torch.randn(2, 48)
    for twin in net.copies:
        assert torch.equal(twin.head(x), nn.functional.linear(x, twin.head.weight, twin.head.bias))
        assert not torch.equal(twin.head(x), net.head(x))
