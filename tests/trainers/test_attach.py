"""`attach`, in plain loops and under Accelerate and Fabric."""

import copy
import json

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader

from harness import BATCH, Net, cpu_scaler, examples, footprint, same_bits, scalars, seeded
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Swap, Window, attach, compare
from peat_lightning.support.messages import PeatError, PeatWarning
from promises import assert_replays_to, check_promises

BATCHES = list(DataLoader(examples(), BATCH)) * 2


@pytest.fixture(autouse=True)
def fresh_accelerate(in_tmp_path):
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def loss_of(model, batch):
    return F.cross_entropy(model(batch["x"]).float(), batch["labels"])


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)


def plain(net, callbacks, model=None, **options):
    model, optimizer = net if model is None else model, sgd(net)
    with attach(model, callbacks, optimizer=optimizer, **options) as run:
        for batch in BATCHES:
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)


def accumulating(net, callbacks):
    optimizer = sgd(net)
    with attach(net, callbacks, optimizer=optimizer):
        for index, batch in enumerate(BATCHES):
            loss_of(net, batch).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()


def scaled(net, callbacks, tell=True):
    optimizer, scaler = sgd(net), cpu_scaler()
    with attach(net, callbacks, optimizer=optimizer, scaler=scaler if tell else None):
        for batch in BATCHES:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(net, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert "update" not in vars(scaler)


def compiled(net, callbacks):
    plain(net, callbacks, torch.compile(net, backend="aot_eager"))


def by_parts(net, callbacks):
    """The model itself is never called."""
    optimizer = sgd(net)
    with attach(net, callbacks, optimizer=optimizer):
        for batch in BATCHES:
            F.cross_entropy(net.head(net.block(net.features(batch["x"])).flatten(1)), batch["labels"]).backward()
            optimizer.step()
            optimizer.zero_grad()


def in_eval_mode(net, callbacks):
    plain(net.eval(), callbacks)


def under_accelerate(net, callbacks):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    model, optimizer = accelerator.prepare(net, sgd(net))
    with attach(model, callbacks, optimizer=optimizer):
        for batch in BATCHES:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()


def under_fabric(net, callbacks, **options):
    fabric = L.Fabric(accelerator="cpu", **options)
    model, optimizer = fabric.setup(net, sgd(net))
    with attach(model, callbacks, optimizer=optimizer):
        for batch in BATCHES:
            fabric.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()


def under_fabrics_scaler(net, callbacks):
    under_fabric(net, callbacks, plugins=[L.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler=cpu_scaler())])


class Trained:
    def __init__(self, loop, net, *callbacks):
        torch.manual_seed(2)
        loop(net, list(callbacks))
        self.state = net.state_dict()


LOOPS = [
    plain,
    accumulating,
    scaled,
    compiled,
    by_parts,
    in_eval_mode,
    under_accelerate,
    under_fabric,
    under_fabrics_scaler,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_promises_hold(loop, tmp_path):
    overflows = loop in (scaled, under_fabrics_scaler)
    samples, seen = check_promises(
        lambda net, *callbacks: Trained(loop, net, *callbacks),
        lambda: seeded(Net),
        tmp_path / "r",
        struck="block.0",
        scored_step=int(overflows),
    )
    assert [(sample.layer, sample.call) for sample in samples] == [
        (n, 0) for n in ("conv", "bn", "block.0", "block.3", "head")
    ]
    assert_replays_to(samples[-1:], seen["head.weight"][overflows] / (2**10 if overflows else 1), tolerance=1e-2)
    steps = [0, 2] if loop in (accumulating, under_accelerate) else [int(overflows), 2, 4, 6]
    assert Recording(tmp_path / "r").steps == steps


def test_every_micro_batch_is_struck_in_other_elements():
    net, struck = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 64, bias=False))), []
    net.register_forward_hook(
        lambda _, x, y: struck.append((y != F.linear(x[0].flatten(1), net[1].weight)).any(0).nonzero().item())
    )
    optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
    with attach(net, PEATCallback(Fault("rz")), optimizer=optimizer):
        for _ in range(4):
            loss_of(net, BATCHES[0]).backward()
        optimizer.step()
    assert len(struck) == 4 < 2 * len(set(struck))


def test_resnet_18_gives_the_same_recording_as_under_lightning(lightning, tmp_path):
    from peat_lightning.recipes import cnns

    from harness import Harness

    data = examples((3, 32, 32), size=8)
    for name, harness in (("lightning", lightning), ("loop", Harness("loop", tmp_path))):
        harness.fit(
            PlaybackRecorder(tmp_path / name, results=True),
            net=seeded(lambda: cnns.build("resnet18", 3)),
            data=data,
            steps=2,
        )
    for step in ("steps/step00000000-rank0.json", "steps/step00000001-rank0.json"):
        ours, theirs = (json.loads((tmp_path / name / step).read_text()) for name in ("loop", "lightning"))
        assert len(ours["samples"]) == 41
        assert ours["samples"] == theirs["samples"]  # each tensor is named by its checksum
    assert compare(tmp_path / "lightning", tmp_path / "loop", layers="layer4")["max"].max() == 0


def test_faults_swaps_drift_and_the_loss_share_one_tensorboard_run(tmp_path):
    Trained(
        lambda net, callbacks: plain(net, callbacks, log_dir="clean"), seeded(Net), PlaybackRecorder("golden", every=1)
    )
    faults = [Fault("rz", layers="head", window=Window.epochs(1, 2)), Swap(F.linear, op="linear", layers="block")]
    callback, options = PEATCallback(faults, golden="golden", every=1), {"steps_per_epoch": 4, "total_steps": 8}
    Trained(lambda net, callbacks: plain(net, callbacks, log_dir="faulty", **options), seeded(Net), callback)
    logged, clean = scalars(tmp_path / "faulty"), scalars(tmp_path / "clean")
    assert [logged["loss"][step] == clean["loss"][step] for step in range(8)] == [True] * 4 + [False] * 4
    assert [logged["peat/fault_active"][step] for step in range(8)] == [1] * 8  # the swap's window is the whole run
    assert [logged["peat_drift/head/drift/O/top10"][step] > 0 for step in range(8)] == [False] * 4 + [True] * 4
    assert set(logged["peat_verdict/swap-linear/status"].values()) == {0}
    assert (tmp_path / "faulty/peat_profile.csv").is_file()


def test_a_value_that_is_logged_before_the_step_ends_belongs_to_that_step(tmp_path):
    net = seeded(Net)
    optimizer = sgd(net)
    with attach(net, PEATCallback(every=4), optimizer=optimizer) as run:
        for index, batch in enumerate(BATCHES):
            loss_of(net, batch).backward()
            run.log(before=index)
            optimizer.step()
            run.log(after=index)
    logged = scalars(tmp_path / "peat_logs")
    assert logged["before"] == logged["after"] == {step: step for step in range(8)}


def test_an_idle_step_attaches_nothing():
    net = seeded(Net)
    before, optimizer, attached = footprint(net), sgd(net), []
    with attach(net, PEATCallback(Fault("rz", window=Window.steps(5, 6)), every=100), optimizer=optimizer):
        for batch in BATCHES:
            loss_of(net, batch).backward()
            attached.append(footprint(net) != before)
            optimizer.step()
    assert attached == [step in (0, 5) for step in range(8)]
    assert not optimizer._optimizer_step_post_hooks


def test_without_an_optimizer_each_block_is_one_step():
    layer, x = seeded(lambda: nn.Linear(4, 3)), torch.randn(2, 4)
    recorder = PlaybackRecorder("r")
    for _ in range(3):
        with attach(layer, recorder):
            layer(x).sum().backward()
    assert [(sample.layer, sample.step) for sample in Recording("r").samples()] == [
        ("Linear", step) for step in range(3)
    ]
    with attach(layer, PEATCallback(Fault("rz", num_pos=12))), torch.no_grad():
        assert torch.equal(layer(x), layer.bias.expand(2, 3))


def test_a_resumed_loop_continues_the_recording_and_strikes_alike():
    def train(net, optimizer, first, last, folder):
        callbacks = [PEATCallback(Fault("rv", layers="head"), log_dir=f"{folder}-logs"), PlaybackRecorder(folder)]
        with attach(net.eval(), callbacks, optimizer=optimizer, first_step=first, total_steps=8):
            for batch in BATCHES[first:last]:
                optimizer.zero_grad()
                loss_of(net, batch).backward()
                optimizer.step()
        return callbacks[0].profile

    whole, resumed = seeded(Net), seeded(Net)
    expected, optimizer = train(whole, sgd(whole), 0, 8, "whole"), sgd(resumed)
    train(resumed, optimizer, 0, 3, "resumed")
    assert train(resumed, optimizer, 3, 8, "resumed")["top10"].tolist() == pytest.approx(expected["top10"].tolist())
    assert same_bits(resumed.state_dict(), whole.state_dict())
    assert Recording("resumed").steps == list(range(8))


def test_a_batch_that_raises_can_be_skipped():
    net = seeded(Net)
    optimizer = sgd(net)
    with attach(net, PlaybackRecorder("r"), optimizer=optimizer):
        with pytest.raises(RuntimeError):
            net(torch.randn(4, 2, 5, 5))
        loss_of(net, BATCHES[0]).backward()
        twin = copy.deepcopy(net)
        optimizer.step()
    assert [(sample.call, sample.grad_output is None) for sample in Recording("r").samples()] == [(0, False)] * 5
    assert twin(BATCHES[0]["x"]).shape == (BATCH, 3)


@pytest.mark.parametrize(
    ("callback", "options", "message"),
    [
        (PEATCallback(Fault("rv", window=Window.epochs(1))), {}, "steps_per_epoch="),
        (PEATCallback(every="epoch"), {}, "steps_per_epoch="),
        (PEATCallback(Fault("rv", window=Window.fraction(0, 0.5))), {}, "total_steps="),
        (PEATCallback(), {"first_step": 8, "total_steps": 8}, "lies past"),
        (PEATCallback(), {"total_steps": 0}, "total_steps=0"),
        (PEATCallback(), {"scaler": 1024.0}, "GradScaler"),
        (Fault("rv"), {}, "give each PEATCallback"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(callback, options, message):
    net = seeded(Net)
    before = footprint(net)
    with pytest.raises(PeatError, match=message):
        plain(net, [callback], **options)
    assert (footprint(net), same_bits(net.state_dict(), seeded(Net).state_dict())) == (before, True)


def test_a_scaler_that_attach_was_not_told_of_is_refused():
    with pytest.raises(PeatError, match="pass scaler="):
        scaled(seeded(Net), [PlaybackRecorder("r")], tell=False)


def test_a_loop_that_does_not_fit_gets_a_warning():
    net, other = seeded(Net), seeded(Net)
    with pytest.warns(PeatWarning, match="no step ended"), attach(net, PlaybackRecorder("r"), optimizer=sgd(net)):
        loss_of(net, BATCHES[0]).backward()
    with (
        pytest.warns(PeatWarning, match="no training pass"),
        attach(net, PEATCallback(), optimizer=(steps := sgd(other))),
    ):
        steps.step()


@pytest.mark.parametrize("apart", [False, True])
def test_fabric_does_not_take_the_callbacks_itself(apart):
    fabric, net = L.Fabric(accelerator="cpu", callbacks=[PlaybackRecorder("r")]), seeded(Net)
    with pytest.raises(PeatError, match="attach"):
        fabric.setup_optimizers(sgd(net)).step() if apart else fabric.setup(net, sgd(net))
