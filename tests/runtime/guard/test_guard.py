"""`Guard` names each cause in each trainer, repairs or skips the step, and leaves a clean run as it was."""

import copy
import os
import random
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from command import peat
from harness import BATCH, HAS_TRANSFORMERS_5, Harness, Net, cpu_scaler, examples, footprint, same_bits, scalars, seeded
from peat_lightning import Fault, Guard, PEATCallback, PeatError, Swap, Window, attach
from peat_lightning.runtime.guard.session import Counts
from peat_lightning.support.messages import PeatWarning
from peat_lightning.support.tensors import checksum

pytestmark = pytest.mark.filterwarnings("ignore:the loss is nan")
STEPS, BAD = 12, 9


def fit(trainer, *callbacks, data=None, **options):
    """In order, so that a sample lies in the same step under every trainer."""
    if trainer.kind == "transformers" and not HAS_TRANSFORMERS_5:
        pytest.skip("needs the sequential sampler of transformers 5")
    order = {"extra": {"train_sampling_strategy": "sequential"}} if trainer.kind == "transformers" else {}
    return trainer.fit(
        *callbacks, data=data or examples(size=BATCH * STEPS), **{"epochs": 1, "lr": 0.01} | order | options
    )


def with_one(change, step=BAD):
    data = examples(size=BATCH * STEPS)
    change(data[step * BATCH + 2])
    return data


def rows(guard):
    return [(row.step, row.cause, row.layer, row.action) for row in guard.incidents.itertuples()]


def flip(layer, phase="fwd", bit=30, step=BAD):
    error = "bitflip" if bit is not None else lambda tensor, _: tensor * float("nan")
    return PEATCallback(
        Fault(error, layers=layer, phase=phase, operand="output", bit=bit, window=Window.steps(step, step + 1))
    )


def test_a_clean_run_is_bit_identical_and_logs_nothing_twice(any_trainer, tmp_path):
    guard, plain = Guard(tmp_path / "guard", audit_every=2), fit(any_trainer, tensorboard=True)
    guarded = fit(any_trainer, guard, tensorboard=True)
    assert same_bits(guarded.state, plain.state)
    assert (rows(guard), guard.counts) == ([], Counts(steps=STEPS, trips=0, replayed=0, audited=STEPS // 2))
    assert footprint(guarded.net).keys() == footprint(plain.net).keys()
    losses = [{tag: own for tag, own in scalars(run.folder).items() if "loss" in tag} for run in (plain, guarded)]
    assert losses[0] == losses[1] != {}


@pytest.mark.parametrize(("layer", "phase"), [("block.0", "fwd"), ("block.0", "input_grad"), ("head", "weight_grad")])
def test_a_transient_fault_is_repaired_bit_for_bit(any_trainer, guard, layer, phase):
    assert same_bits(fit(any_trainer, guard, flip(layer, phase, bit=None)).state, fit(any_trainer).state)
    assert rows(guard) == [(BAD, "transient", f"net.{layer}", "repaired")]


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.cpu_only)])
def test_with_accumulation_clipping_and_mixed_precision(kind, precision, tmp_path):
    trainer, guard = Harness(kind, tmp_path), Guard(tmp_path / "guard", audit_every=2)
    options = {"accumulate": 2, "precision": precision} | (
        {"extra": {"gradient_clip_val": 0.5}} if kind == "lightning" else {}
    )
    struck = fit(trainer, flip("conv", bit=None, step=4), guard, **options).state
    if precision == "16-mixed":  # the scaler has skipped the step by itself, and only the statistics were left spoilt
        assert rows(guard)[0] == (4, "transient", "net.conv", "skipped")
        assert all(tensor.isfinite().all() for tensor in struck.values())
    else:
        assert rows(guard) == [(4, "transient", "net.conv", "repaired")]
        assert same_bits(struck, fit(trainer, **options).state)


def test_a_nan_in_the_batch_is_skipped_with_its_row(any_trainer, guard, caplog):
    fitted = fit(
        any_trainer, guard, data=with_one(lambda sample: sample["x"][1, 1].fill_(float("nan"))), tensorboard=True
    )
    assert rows(guard) == [(BAD, "input", "net.conv", "skipped")]
    assert (f"step {BAD} skipped: " in caplog.text, "x holds NaN, in row 2" in caplog.text) == (True, True)
    assert all(tensor.isfinite().all() for tensor in fitted.state.values())
    assert fitted.state["bn.num_batches_tracked"] == STEPS - 1
    assert len(scalars(fitted.folder)["guard/input"]) == 1
    assert any(own.isnan().any() for own in load_file(Path(guard.incidents["folder"][0], "batch.safetensors")).values())


class Trap(nn.Module):
    """Goes wrong on a sample that begins with 77."""

    def __init__(self, wrong):
        super().__init__()
        self.first, self.inner, self.head, self.wrong = nn.Linear(32, 8), Inner(), nn.Linear(8, 3), wrong

    def forward(self, x):
        is_marked = x.flatten(1)[:, :1] == 77
        return self.head(self.inner(self.wrong, self.first(x.flatten(1).masked_fill(is_marked, 0)), is_marked))


class Inner(nn.Module):
    def forward(self, wrong, x, is_marked):
        return wrong(x, is_marked)


class NaiveSoftplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x)

    @staticmethod
    def backward(ctx, grad):
        grown = ctx.saved_tensors[0].exp()
        return grad * grown / (1 + grown)


def softplus(x):
    return F.softplus(x)


naive_softplus = NaiveSoftplus.apply
TRAPS = {
    "a fully masked row": (
        lambda x, marked: x.masked_fill(marked, -torch.inf).softmax(1),
        "math",
        "(forward, softmax)",
    ),
    "the root of a zero distance": (lambda x, marked: (x * ~marked).square().sqrt(), "math", "(backward, sqrt)"),
    "FP16": (lambda x, marked: (x.tanh() + 2 + 81_000 * marked).half().float() - 2, "overflow", "is over 65,504"),
    "a kernel": (lambda x, marked: naive_softplus(x + 200 * marked).tanh(), "kernel", "(backward, NaiveSoftplus)"),
}


@pytest.mark.parametrize("name", TRAPS)
def test_the_op_that_makes_the_first_nan_is_named(any_trainer, guard, name):
    wrong, cause, words = TRAPS[name]
    fit(any_trainer, guard, net=seeded(lambda: Trap(wrong)), data=with_one(lambda sample: sample["x"].fill_(77)))
    message = guard.incidents["message"][0]
    assert (rows(guard), words in message) == ([(BAD, cause, "net.inner", "skipped")], True), message
    assert cause == "overflow" or "test_guard.py:" in message


@pytest.mark.cpu_only
def test_peat_check_reads_the_guilty_call(lightning, guard, in_tmp_path):
    fit(lightning, guard, net=seeded(lambda: Trap(TRAPS["a kernel"][0])), data=with_one(lambda own: own["x"].fill_(77)))
    call, reference = (
        Path(guard.incidents["folder"][0], "call"),
        ["--reference", f"{__name__}:softplus", "--vary", "none"],
    )
    ran = peat("check", call, f"{__name__}:NaiveSoftplus", *reference)
    assert (ran.code, "nonfinite in input_grad" in ran.out) == (1, True), ran
    assert peat("check", call, f"{__name__}:softplus", *reference).code == 0


@pytest.mark.parametrize(("wrong", "layer"), [("label", None), ("scale", "net.1")])
def test_a_spike_that_repeats_is_let_through_untouched(any_trainer, guard, wrong, layer):
    data = examples(size=BATCH * 150)
    for sample in data:
        sample["x"] = 0.1 * sample["x"] + F.one_hot(sample["labels"], 4)
    spoilt = data[140 * BATCH]
    spoilt |= {"labels": (spoilt["labels"] + 1) % 3} if wrong == "label" else {"x": -50 * spoilt["x"]}

    def trained(*callbacks):
        net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3)))
        return fit(any_trainer, *callbacks, net=net, data=data, lr=0.2).state

    assert same_bits(trained(guard), trained())
    assert rows(guard)[0] == (140, "data", layer, "kept")
    assert (guard.counts.replayed, len(rows(guard)) <= 4, "label" in guard.incidents["message"][0]) == (0, True, False)
    assert any_trainer.kind != "loop" or guard.incidents["samples"][0] == [560, 561, 562, 563]


def test_ten_skips_in_a_row_stop_the_run_with_the_cause(any_trainer, guard):
    data, net = examples(size=BATCH * STEPS), seeded(Net)
    for sample in data:
        sample["x"][0, 0, 0] = float("inf")
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(PeatError, match=r"10 steps in a row.*input: .*holds an infinity"):
        fit(any_trainer, guard, net=net, data=data)
    assert same_bits(net.state_dict(), before)


def loop(callbacks, *, calls=True, compiled=False, scaler=None, spoilt=None, steps=STEPS, first_step=0, keeps=False):
    """Accumulates twice, checkpoints, draws from Python's generator, and hands over a lambda that binds late."""
    net, scaler = seeded(Net), scaler or torch.amp.GradScaler("cpu", enabled=False)
    model = torch.compile(net, backend="aot_eager") if compiled else net
    optimizer, data = torch.optim.AdamW(net.parameters()), torch.randn(STEPS, 2, BATCH, 2, 4, 4)[:steps]
    random.seed(0)

    def micro_batch(x):
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            loss = (model(x) if compiled else checkpoint(model, x, use_reentrant=False)).float().square().mean()
        scaler.scale(loss * random.uniform(0.9, 1)).backward()

    with attach(model, callbacks, optimizer=optimizer, scaler=scaler, first_step=first_step) as run:
        for step, window in enumerate(data):
            for x in window * (float("nan") if step == spoilt else 1):
                run.call(lambda: micro_batch(x)) if calls else micro_batch(x)  # noqa: B023
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=not keeps)
    return net.state_dict() | {f"{index}": own["exp_avg"] for index, own in enumerate(optimizer.state.values())}


@pytest.mark.parametrize("options", [{}, {"keeps": True}, pytest.param({"compiled": True}, marks=pytest.mark.slow)])
def test_a_plain_loop_is_repaired(options, tmp_path, in_tmp_path):
    guard = Guard(tmp_path / "guard", audit_every=3)
    callbacks = [
        guard,
        PEATCallback(Fault(lambda x, _: x / 0, layers="block.0", window=Window.steps(7, 8)), every=99),
    ]
    repaired = loop(callbacks, **options)
    assert [row[:2] for row in rows(guard)] == [(7, "transient")]
    if "compiled" not in options:  # its observed steps run eagerly
        assert same_bits(repaired, loop([], **options))


@pytest.mark.parametrize("calls", [True, False])
def test_a_skipped_step_moves_no_weight_no_state_and_no_buffer(guard, calls):
    with nullcontext() if calls else pytest.warns(PeatWarning, match="run.call") as said:
        skipped = loop(guard, calls=calls, spoilt=STEPS - 1)
    assert [row[::3] for row in rows(guard)] == [(STEPS - 1, "skipped")]
    assert (guard.incidents["cause"][0], len(said or [None])) == ("input" if calls else "unknown", 1)
    assert same_bits(skipped, loop([], steps=STEPS - 1))


@pytest.mark.cpu_only
def test_an_overflow_that_a_scaler_skips_is_no_incident(guard):
    assert same_bits(loop(guard, scaler=(scaler := cpu_scaler())), loop([], scaler=cpu_scaler()))
    assert (rows(guard), scaler.get_scale() < 2**22) == ([], True)


def test_a_tensor_outside_the_model_and_a_second_optimizer(tmp_path):
    def train(*callbacks, spoilt=False):
        net, scale = seeded(Net), torch.ones((), requires_grad=True)
        first, last = torch.optim.Adam(net.conv.parameters()), torch.optim.Adam([*net.head.parameters(), scale])
        data = torch.randn(6, BATCH, 2, 4, 4)[: 5 + spoilt]
        data[5:] = float("nan")
        with attach(net, list(callbacks), optimizer=last) as run:
            for x in data:
                run.call(lambda x: (net(x) * scale).square().mean().backward(), x)
                first.step()
                last.step()
                net.zero_grad()
                last.zero_grad()
        return net.state_dict() | {"scale": scale}

    assert same_bits(train(Guard(tmp_path, audit_every=2), spoilt=True), train())


def test_a_step_waits_for_the_device_at_the_clip_and_at_the_update(guard):
    class Waits(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__")
            return function(*args, **kwargs or {})

    def in_the_last_step(callbacks):
        """The first steps are compared by value too."""
        with Waits() as shorter:
            loop(callbacks, steps=STEPS - 1)
        with Waits() as longer:
            loop(callbacks)
        return longer.count - shorter.count

    assert in_the_last_step([guard]) - in_the_last_step([]) == 2


def test_a_swapped_kernel_stays_for_the_replay(lightning, tmp_path):
    def swap():
        return PEATCallback(Swap(lambda x, weight, bias: x @ weight.T + bias, op="linear", layers="head"), every=99)

    guard = Guard(tmp_path / "guard", audit_every=1)
    assert same_bits(fit(lightning, swap(), guard).state, fit(lightning, swap()).state)
    assert rows(guard) == []


def test_a_model_that_never_repeats_itself_is_not_accused(lightning, tmp_path):
    guard, noise = Guard(tmp_path / "guard", audit_every=1), torch.Generator().manual_seed(0)
    net = Trap(lambda x, _: x + 0.1 * torch.randn(x.shape, generator=noise, device="cpu").to(x.device))
    fit(lightning, guard, net=net)
    assert (rows(guard), guard.counts.audited) == ([], STEPS)


def test_the_folder_has_a_limit(tmp_path):
    with pytest.warns(PeatWarning, match="max_bytes"):
        loop(guard := Guard(tmp_path, max_bytes=100), spoilt=3)
    assert (guard.incidents["folder"].tolist(), [own.name for own in tmp_path.iterdir()]) == ([None], ["incidents"])


def test_an_error_of_ours_gives_one_warning(guard, monkeypatch):
    monkeypatch.setattr("peat_lightning.runtime.guard.attempt.norms", None)
    with pytest.warns(PeatWarning, match="Training goes on") as said:
        assert same_bits(loop(guard), loop([]))
    assert len(said) == 1


@pytest.mark.slow
def test_incidents_survive_a_kill_and_a_resume(guard):
    code = f"""
import os, torch, test_guard
torch.optim.Optimizer.zero_grad = lambda own, **_: len(guard.incidents) and os.kill(os.getpid(), 9)
test_guard.loop(guard := test_guard.Guard({str(guard.path)!r}), spoilt=3)
"""
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | paths).returncode == -signal.SIGKILL
    loop(guard, spoilt=3, first_step=2)
    assert guard.incidents["step"].tolist() == [3, 5]


@given(st.integers(0, 999), st.integers(0, 15), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_flipped_bit_changes_the_checksum(place, bit, dtype):
    values = torch.randn(40, 25, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    flipped = values.clone()
    flipped.view(torch.int16).view(-1)[place] ^= torch.tensor(1 << bit, device="cpu").to(torch.int16)
    assert checksum(values) == checksum(values.T) != checksum(flipped)


@pytest.mark.parametrize(
    ("options", "words"), [({"audit_every": 0}, "audit_every=0"), ({"max_bytes": "x"}, "max_bytes")]
)
def test_bad_input(options, words, tmp_path):
    with pytest.raises(PeatError, match=words):
        Guard(tmp_path, **options)
