"""The one way to watch a step: its patches, its events and its snapshots. Nothing of it outlives an exception."""

import importlib
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from harness import BATCH, Harness, Net, examples, footprint, seeded
from peat_lightning import Fault, Guard, PEATCallback, PlaybackRecorder, attach
from peat_lightning.step import distributed
from peat_lightning.step.events import Listener, listening
from peat_lightning.step.patching import Override, around
from peat_lightning.step.snapshot import Copies, ReachableState


@given(st.permutations(range(4)))
def test_patches_may_end_in_any_order(order):
    owner = SimpleNamespace(function=(plain := lambda: frozenset()))
    scopes = [ExitStack() for _ in order]
    for index, scope in enumerate(scopes):
        scope.enter_context(around(owner, "function", lambda call, index=index: call() | {index}))
    for done, index in enumerate(order):
        assert owner.function() == set(order[done:])
        scopes[index].close()
    assert owner.function is plain


class Diary(Listener):
    def __init__(self):
        self.events = []

    def after_forward(self, module, output):
        self.events.append("forward")

    def before_backward(self, losses):
        self.events.append(("backward", [loss.item() for loss in losses]))

    def after_rescaling(self, rescaling):
        self.events.append(rescaling.kind)

    def before_update(self, optimizer):
        self.events.append("update")


@pytest.mark.parametrize("has_closure", [False, True])
def test_the_update_is_told_after_the_closure_and_the_users_hooks(has_closure):
    model, diary = nn.Linear(2, 1), Diary()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: diary.events.append("hook"))

    def closure():
        (model(torch.ones(2)).sum() * 0 + 3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    with listening(diary):
        optimizer.step(closure if has_closure else closure())
    passes = ["forward", ("backward", [3]), "clip by norm"]
    assert diary.events == (["hook", *passes, "update"] if has_closure else [*passes, "hook", "update"])


EDITS = {
    "a buffer through .data": lambda net: net.bn.running_mean.data.add_(1),
    "a new buffer": lambda net: setattr(net.bn, "running_var", net.bn.running_var * 2),
    "a resized buffer": lambda net: setattr(net.bn.running_mean, "data", torch.ones(9)),
    "a counter": lambda net: setattr(net, "count", net.count + 1),
    "a new attribute": lambda net: setattr(net, "extra", 1),
    "a list": lambda net: net.held["list"].append(0),
    "a nested tensor": lambda net: net.held["pair"][1].mul_(2),
    "a record": lambda net: setattr(net.held["record"], "rate", 0),
    "the mode": lambda net: net.block.eval(),
}


@given(st.lists(st.sampled_from(sorted(EDITS))))
def test_a_snapshot_undoes_any_edits(edits):
    def described():
        return repr((net.state_dict(), net.count, net.held, hasattr(net, "extra"), net.block[2].training))

    net = seeded(Net)
    net.count, net.held = 0, {"list": [1], "pair": ("x", torch.ones(2)), "record": SimpleNamespace(rate=1)}
    reach, before = ReachableState(net, [], has_shards=False), described()
    contents, copies = reach.read(), Copies(reach.state, 2**20)
    for edit in edits:
        EDITS[edit](net)
    assert (described() != before) == bool(edits)
    reach.put_back(contents)
    copies.put_back()
    assert described() == before


@pytest.mark.cpu_only
@pytest.mark.parametrize(("config", "device"), [("cuda:nccl", "cuda:1"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_weights_that_are_offloaded_are_not_sent_over_nccl(monkeypatch, config, device):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert distributed.communication_device(nn.Linear(1, 1)) == torch.device(device)


def test_objects_are_gathered_on_the_models_device_in_a_loop_that_never_set_one(monkeypatch):
    current = [0]

    @contextmanager
    def on_device(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(distributed, "gathered", lambda action, group: [action()])
    assert (distributed.on_every_rank(lambda: current[-1], torch.device("cuda:1")), current) == ([1], [0])


def process_footprint():
    optimizers = importlib.import_module("torch.optim.optimizer")
    owners = (torch, torch.autograd, nn.Module, nn.functional, nn.utils, nn.utils.clip_grad, torch.amp.GradScaler)
    functions = {(owner, name): v for owner in (*owners, _BaseDataLoaderIter) for name, v in vars(owner).items()}
    hooks = {
        name: dict(v)
        for m in (nn.modules.module, optimizers)
        for name, v in vars(m).items()
        if "_hooks" in name and isinstance(v, dict)
    }
    ours = {key for key, value in functions.items() if callable(value) and _is_ours(value)}
    return ours, hooks, torch._C._dispatch_dump("aten::mm"), torch._C._len_torch_dispatch_stack()


def _is_ours(value):
    return "peat_lightning" in getattr(getattr(value, "__code__", None), "co_filename", "")


class Bang(BaseException):
    """As a KeyboardInterrupt is, it is caught by no `except Exception`."""


class Mine:
    """Raises at the nth time that `event` happens."""

    def __init__(self, event, nth=2):
        self.event, self.left = event, nth

    def __call__(self, event):
        self.left -= event == self.event
        if not self.left:
            self.left = -1
            raise Bang(event)

    def in_a_net(self):
        net = seeded(Net)
        net.head.register_forward_hook(lambda layer, *_: self("forward" if layer.training else "evaluation"))
        net.conv.weight.register_hook(lambda _: self("backward"))
        return net

    def in_the_data(mine):
        class Data(Dataset):
            def __len__(self):
                return 4 * BATCH

            def __getitem__(self, index):
                mine("loading") if index == 2 * BATCH else None
                return examples()[index]

        return Data()

    def in_a_callback(self, base):
        return type("Raises", (base,), {self.event: lambda *_, **__: self(self.event)})()


ONCE = ("setup", "on_fit_start", "on_fit_end", "on_train_start", "on_train_begin", "on_train_end", "teardown")
INSIDE = ["forward", "backward", "loading", "update"]
EVENTS = {
    "lightning": [
        *ONCE[:4],
        *ONCE[5:],
        *(f"on_{part}_{end}" for part in ("train_batch", "train_epoch", "validation") for end in ("start", "end")),
        *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
        *("on_save_checkpoint", "evaluation", *INSIDE),
    ],
    "transformers": [
        *ONCE[4:6],
        *(f"on_{part}_{end}" for part in ("step", "epoch") for end in ("begin", "end")),
        *("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_log", "on_evaluate", "on_save"),
        *("evaluation", *INSIDE),
    ],
    "loop": ["evaluation", *INSIDE],
}


def ours(folder):
    return [PEATCallback(Fault("rv"), every=1), PlaybackRecorder(folder / "recording"), Guard(folder, audit_every=1)]


@pytest.mark.cpu_only
@pytest.mark.parametrize(("kind", "event"), [(kind, event) for kind, events in EVENTS.items() for event in events])
def test_nothing_outlives_an_exception(kind, event, tmp_path, monkeypatch):
    base = {"lightning": L.Callback, "transformers": transformers.TrainerCallback}.get(kind)
    options = {"validate": True} | ({"accumulate": 2, "save_every": 1} if base else {})
    for comes_first in (True, False) if base and event not in (*INSIDE, "evaluation") else (False,):
        mine, made = Mine(event, 1 if event in ONCE else 2), []
        net, callbacks = mine.in_a_net(), ours(tmp_path / f"{comes_first}")
        if base:
            callbacks.insert(0 if comes_first else 3, mine.in_a_callback(base))
        with monkeypatch.context() as patch:
            _note_instances(patch, made, torch.optim.SGD, L.Trainer, transformers.Trainer)
            patch.setattr(importlib.import_module("torch.optim.sgd"), "sgd", lambda *_, mine=mine, **__: mine("update"))
            before = process_footprint(), footprint(net)
            with pytest.raises(Bang):
                Harness(kind, tmp_path).fit(*callbacks, net=net, data=mine.in_the_data(), **options)
        assert (process_footprint(), footprint(net)) == before
        assert [left for owner in made for left in _left_on(owner)] == []


def _note_instances(patch, made, *kinds):
    for kind in kinds:

        def noting(self, *args, init=kind.__init__, **kwargs):
            made.append(self)
            init(self, *args, **kwargs)

        patch.setattr(kind, "__init__", noting)


def _left_on(owner):
    parts = [owner, *(getattr(owner, name, None) for name in ("callback_handler", "accelerator", "optimizer"))]
    if isinstance(owner, L.Trainer):
        parts += [owner.fit_loop.epoch_loop.automatic_optimization]
    values = [value for part in parts for value in getattr(part, "__dict__", {}).values()]
    hooks = [*getattr(owner, "_optimizer_step_pre_hooks", ()), *getattr(owner, "_optimizer_step_post_hooks", ())]
    return hooks + [value for value in values if isinstance(value, Override)]


def test_the_footprint_sees_what_a_run_puts_there(tmp_path):
    net, before, seen = seeded(Net), process_footprint(), []
    with attach(net, Guard(tmp_path, audit_every=1), optimizer=(optimizer := torch.optim.SGD(net.parameters()))) as run:
        run.call(lambda: seen.extend([*process_footprint()[:3], _left_on(optimizer)]))
        optimizer.step()
    assert all(now != earlier for now, earlier in zip(seen, (*before[:3], []), strict=True))
