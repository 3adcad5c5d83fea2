"""A run that would have survived is bit for bit the same under the guard, and its code runs once in each step."""

import copy
import random
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness import BATCH, LightningModel, Net, examples, same_bits, seeded
from peat_lightning import Guard, attach
from test_guard import STEPS, fit, rows

pytestmark = pytest.mark.filterwarnings("ignore:the loss is nan")


class Stateful(nn.Module):
    """Each method named in `effects` changes some state, and returns what that state makes of the activations."""

    def __init__(self, effects):
        super().__init__()
        self.first, self.head, self.effects = nn.Linear(32, 8), nn.Linear(8, 3), effects
        self.teacher = copy.deepcopy(self.first).requires_grad_(False)
        self.router_bias, self.lazy_norm = nn.Parameter(torch.zeros(8), requires_grad=False), nn.LazyBatchNorm1d()
        self.register_buffer("codebook", torch.randn(2**17 // 8, 8))
        self.register_buffer("running_min", torch.full((8,), torch.inf))
        self.calls, self.carried, self.queue = 0, (torch.zeros(8),), deque(maxlen=3)
        self.noise, self.stream = torch.Generator().manual_seed(3), iter(range(10**6))
        self.hidden = type("Opaque", (), {"count": 0})()

    def forward(self, x):
        self.calls += 1
        self.x, hidden = x.flatten(1), self.first(x.flatten(1))
        for effect in self.effects:
            hidden = getattr(self, effect)(hidden)
        return self.head(hidden)

    def write_through_data(self, hidden):
        self.codebook.data[:4].lerp_(hidden.detach()[:4], 0.1)
        return hidden + self.codebook[:4].mean(0)

    def move_the_teacher(self, hidden):
        for ours, theirs in zip(self.first.parameters(), self.teacher.parameters(), strict=True):
            theirs.data = theirs.data * 0.9 + ours.data * 0.1
        return hidden + self.teacher(self.x)

    def move_the_bias(self, hidden):
        self.router_bias.data.sub_(0.01 * hidden.detach().mean(0).sign())
        return hidden + self.router_bias

    def carry_a_state(self, hidden):
        hidden = hidden + self.carried[0]
        self.carried = (hidden.detach().mean(0).tanh(),)
        return hidden

    def fill_a_queue(self, hidden):
        self.queue.append(hidden.detach().mean(0))
        return hidden - 0.1 * sum(self.queue)

    def keep_a_minimum(self, hidden):
        self.running_min[:4] = self.running_min[:4].minimum(hidden.detach().amin(0)[:4])
        return hidden

    def normalise_lazily(self, hidden):
        return self.lazy_norm(hidden)

    def draw_from_every_generator(self, hidden):
        own = torch.randn(8, generator=self.noise, device="cpu").to(hidden.device)
        return F.dropout(hidden, 0.2) + 0.1 * own * random.random() * np.random.rand()

    def take_from_an_iterator(self, hidden):
        return hidden * (1 + next(self.stream) % 3 / 10)

    def count_out_of_sight(self, hidden):
        self.hidden.count += 1
        return hidden * (1 + self.hidden.count % 2 / 10)

    def spike_now_and_then(self, hidden):
        return hidden * (30 if self.calls % 7 == 6 else 1)

    def take_a_running_product(self, hidden):
        """Under a dispatch mode, torch would take another formula for its gradient."""
        return hidden.sigmoid().cumprod(1)


EFFECTS = [name for name in vars(Stateful) if name[0] != "_" and name != "forward"]


def built(effects):
    random.seed(0)
    np.random.seed(0)
    net = seeded(lambda: Stateful(effects))
    if "normalise_lazily" not in effects:
        del net.lazy_norm
    return net


def everything(net):
    generators = random.random(), np.random.rand(), torch.rand(()).item(), net.noise.get_state().tolist()
    return net.calls, net.hidden.count, next(net.stream), net.carried[0].tolist(), len(net.queue), generators


@given(st.lists(st.sampled_from(EFFECTS), unique=True), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_random_side_effects_happen_once(tmp_path_factory, effects, micro_batches, clips, seed):
    def train(*callbacks):
        net, weights, calls = built(effects), {"loss": 1.0}, []
        optimizer = torch.optim.Adam([p for p in net.parameters() if p.requires_grad], lr=0.01)
        data = torch.randn(8, micro_batches, BATCH, 32, generator=torch.Generator().manual_seed(seed), device="cpu")

        def micro_batch(x):
            calls.append(None)
            (net(x).square().mean() * weights["loss"]).backward()

        with attach(net, list(callbacks), optimizer=optimizer) if callbacks else nullcontext() as run:
            for window in data.to(net.head.weight.device):
                for x in window:
                    run.call(micro_batch, x) if run else micro_batch(x)
                    weights["loss"] *= 0.95
                nn.utils.clip_grad_norm_(net.parameters(), 0.5) if clips else None
                optimizer.step()
                optimizer.zero_grad()
        return net.state_dict(), (len(calls), everything(net))

    guard = Guard(tmp_path_factory.mktemp("guard"), audit_every=1)
    (state, rest), (plain_state, plain_rest) = train(guard), train()
    assert (same_bits(state, plain_state), rest, rest[0]) == (True, plain_rest, 8 * micro_batches)
    assert (guard.counts.audited, guard.counts.replayed) == (8, 0)
    assert {row[1] for row in rows(guard)} <= {"data", "diverged"}


def test_every_side_effect_at_once_in_each_trainer(any_trainer, tmp_path):
    effects = [effect for effect in EFFECTS if effect != "normalise_lazily" or any_trainer.kind != "transformers"]
    guard, found = Guard(tmp_path / "guard", audit_every=1), []
    for callbacks in ([guard], []):
        fitted = fit(any_trainer, *callbacks, net=built(effects))
        found.append((fitted.state, everything(fitted.net)))
    assert (same_bits(found[0][0], found[1][0]), found[0][1]) == (True, found[1][1])
    assert (found[0][1][0], guard.counts.replayed) == (STEPS, 0)


class Annealed(LightningModel):
    weight = 1.0

    def on_train_batch_end(self, *_):
        self.weight *= 0.9
        self.net.teacher.weight.data.lerp_(self.net.first.weight.data, 0.1)

    def training_step(self, batch, index):
        return super().training_step(batch, index) * self.weight


class TakesItsOwnBatches(LightningModel):
    def training_step(self, dataloader_iter):
        batch, *_ = next(dataloader_iter)
        return self.loss(self.net(batch["x"]), batch["labels"])


@pytest.mark.parametrize(("module", "accumulate"), [(Annealed, 3), (TakesItsOwnBatches, 1)])
def test_lightnings_hooks_and_its_iterator(lightning, tmp_path, module, accumulate):
    guard, options = Guard(tmp_path / "guard", audit_every=1), {"module": module, "accumulate": accumulate}
    guarded, plain = (fit(lightning, *own, net=built(["move_the_teacher"]), **options) for own in ([guard], []))
    assert (same_bits(guarded.state, plain.state), guarded.net.calls, rows(guard)) == (True, STEPS, [])


def test_a_nan_loss_with_finite_gradients_is_only_a_note(any_trainer, guard, caplog):
    data = examples(size=BATCH * STEPS)
    for sample in data[BATCH:]:
        sample["labels"] = torch.tensor(-100)
    assert same_bits(fit(any_trainer, guard, data=data).state, fit(any_trainer, data=data).state)
    assert (rows(guard), guard.counts.replayed, caplog.text.count("the loss is not finite")) == ([], 0, 1)


@pytest.mark.cpu_only
def test_a_bert_tagger_whose_rows_often_have_no_label(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config, ids = (
        transformers.BertConfig(vocab_size=50, num_labels=3, **sizes),
        seeded(lambda: torch.randint(50, (192, 6))),
    )
    data = [{"input_ids": row, "labels": row % 3 if i % 7 else torch.full_like(row, -100)} for i, row in enumerate(ids)]

    def train(*callbacks):
        model = seeded(lambda: transformers.BertForTokenClassification(config))
        batches = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "num_train_epochs": 1}
        settings = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", **batches)
        transformers.Trainer(model, settings, train_dataset=data, callbacks=list(callbacks)).train()
        return model.state_dict()

    guard = Guard(tmp_path / "guard", audit_every=1)
    assert (same_bits(train(guard), train()), rows(guard), guard.counts.steps) == (True, [], 12)


def scrub(parameters):
    for parameter in parameters:
        parameter.grad.data.nan_to_num_(0, 0, 0)


class ScrubsFirst(torch.optim.SGD):
    def step(self, closure=None):
        scrub(self.param_groups[0]["params"])
        return super().step(closure)


class WrapsAndScrubs(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters := list(parameters), lr=0.01)
        super().__init__(parameters, {})

    def step(self):
        scrub(self.param_groups[0]["params"])
        self.inner.step()


def spoil_every_gradient(net):
    net.head.weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor(0), torch.nan))
    return net


@pytest.mark.parametrize("where", ["loop", "after the clip", "optimizer's hook", "subclass", "wrapper"])
def test_gradients_that_the_user_scrubs_are_sound(guard, where):
    def train(*callbacks):
        net = spoil_every_gradient(seeded(Net))
        optimizer = {"subclass": ScrubsFirst, "wrapper": WrapsAndScrubs}.get(where, torch.optim.SGD)(net.parameters())
        with attach(net, list(callbacks), optimizer=optimizer) as run:
            if where == "optimizer's hook":
                optimizer.register_step_pre_hook(lambda *_: scrub(net.parameters()))
            for x in torch.randn(STEPS, BATCH, 2, 4, 4):
                run.call(lambda x: net(x).square().mean().backward(), x)
                nn.utils.clip_grad_norm_(net.head.parameters(), 1.0) if where == "after the clip" else None
                scrub(net.parameters()) if where in ("loop", "after the clip") else None
                optimizer.step()
                optimizer.zero_grad()
        return net.state_dict()

    assert (same_bits(train(guard), train()), rows(guard), guard.counts.steps) == (True, [], STEPS)


class ScrubbingCallback(L.Callback):
    def __getattr__(self, name):
        if name.startswith("on_"):
            return lambda *_, **__: None
        raise AttributeError(name)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        scrub(module.parameters())

    def on_pre_optimizer_step(self, *_, model, **__):
        scrub(model.parameters())

    def on_train_end(self, *_, **__):
        pass


def test_a_later_callback_that_scrubs(either, guard):
    guarded, plain = (
        fit(either, *own, ScrubbingCallback(), net=spoil_every_gradient(seeded(Net))).state for own in ([guard], [])
    )
    assert (same_bits(guarded, plain), rows(guard)) == (True, [])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.cpu_only
@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflow_in_a_correct_custom_function(guard, fused):
    def train(*callbacks):
        net, scaler, calls = seeded(Net), torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=2), []
        optimizer = torch.optim.AdamW(net.parameters(), fused=fused)

        def micro_batch(x):
            calls.append(None)
            with torch.autocast("cpu", torch.float16):
                loss = Square.apply(net(x) * 8).float().mean()
            scaler.scale(loss).backward()

        with attach(net, list(callbacks), optimizer=optimizer, scaler=scaler) as run:
            for x in torch.randn(40, BATCH, 2, 4, 4):
                run.call(micro_batch, x)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert (len(calls), scaler.get_scale() < 2**14) == (40, True)
        return net.state_dict()

    assert (same_bits(train(guard), train()), rows(guard)) == (True, [])


@pytest.mark.cpu_only
def test_a_frozen_encoder_keeps_torchs_fast_path(tmp_path):
    def train(*callbacks):
        layer = seeded(lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
        net = nn.ModuleDict({"teacher": layer.eval(), "head": nn.Linear(16, 1)})
        optimizer = torch.optim.SGD(net.head.parameters())
        with attach(net, list(callbacks), optimizer=optimizer) as run:
            for x in torch.randn(4, 3, 9, 16):
                run.call(lambda x: net.head(torch.no_grad()(layer)(x)).square().mean().backward(), x)
                optimizer.step()
        return net.state_dict()

    assert same_bits(train(Guard(tmp_path, audit_every=1)), train())


def test_l_bfgs_calls_its_closure_as_often_as_it_likes(lightning, tmp_path):
    class Searching(LightningModel):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    guard = Guard(tmp_path / "guard", audit_every=1)
    guarded, plain = (fit(lightning, *own, module=Searching, net=built([]), steps=4) for own in ([guard], []))
    assert (same_bits(guarded.state, plain.state), guarded.net.calls, guard.counts.replayed) == (
        True,
        plain.net.calls,
        0,
    )


def test_a_healthy_step_never_sets_a_generator(any_trainer, tmp_path, monkeypatch):
    """After that, cuDNN would seed its LSTM's dropout anew."""
    calls = []
    monkeypatch.setattr("peat_lightning.step.state.set_random_state", lambda *given: calls.append(given))
    fit(any_trainer, guard := Guard(tmp_path / "guard", audit_every=1))
    assert (calls, guard.counts.audited) == ([], STEPS)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("what", ["model", "function"])
def test_compiled_code_is_compiled_once_and_keeps_its_bits(tmp_path, what):
    def train(*callbacks):
        torch.compiler.reset()
        net, counter = seeded(Net), SimpleNamespace(graphs=0)

        def backend(graph, inputs):
            counter.graphs += 1
            return torch._inductor.compile(graph, inputs)

        model = torch.compile(net, backend=backend) if what == "model" else net
        forward = model if what == "model" else torch.compile(lambda x: net(x).tanh(), backend=backend, fullgraph=True)
        optimizer = torch.optim.Adam(net.parameters())
        with attach(model, list(callbacks), optimizer=optimizer) as run:
            for x in torch.randn(6, BATCH, 2, 4, 4):
                run.call(lambda x: forward(x).square().mean().backward(), x)
                optimizer.step()
                optimizer.zero_grad()
        return net.state_dict(), counter.graphs

    (guarded, graphs), (plain, plain_graphs) = train(guard := Guard(tmp_path, audit_every=2)), train()
    assert (same_bits(guarded, plain), graphs, rows(guard)) == (True, plain_graphs, [])
