"""A step that the run would not survive: what is put back, what is proven, and what is said."""

import itertools
import json
import weakref
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from command import peat
from harness import BATCH, Net, examples, same_bits, seeded
from paths import FIXTURES
from peat_lightning import Guard, PeatError, attach
from peat_lightning.runtime.guard.history import GradientHistory, LossTrend
from peat_lightning.runtime.guard.readings import StepReading
from test_guard import BAD, STEPS, Trap, fit, flip, rows, with_one
from test_guard_no_harm import Annealed, TakesItsOwnBatches, built, everything

pytestmark = pytest.mark.filterwarnings("ignore:the loss is nan")


def message(guard, row=0):
    return guard.incidents["message"][row]


def spoilt():
    return with_one(lambda sample: sample["x"].fill_(torch.nan))


def train(net, callbacks, micro_batch, batches, between=lambda: None, keeps=False):
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.05)
    with attach(net, callbacks, optimizer=optimizer) as run:
        for batch in batches:
            run.call(micro_batch, batch)
            between()
            optimizer.step()
            optimizer.zero_grad(set_to_none=not keeps)
    return net.state_dict()


SAVED = ["write_through_data", "move_the_teacher", "move_the_bias", "carry_a_state", "fill_a_queue", "keep_a_minimum"]
SAVED += ["count_out_of_sight"]


def test_a_repair_leaves_each_saved_state_as_in_a_clean_run(any_trainer, guard):
    repaired = fit(any_trainer, guard, flip("first", bit=None), net=built(SAVED))
    after_repair, clean = everything(repaired.net), fit(any_trainer, net=built(SAVED))
    assert rows(guard) == [(BAD, "transient", "net.first", "repaired")]
    assert (same_bits(repaired.state, clean.state), after_repair) == (True, everything(clean.net))


def test_a_skip_leaves_no_nan_in_any_state(any_trainer, guard):
    fitted = fit(any_trainer, guard, net=built(SAVED), data=spoilt())
    assert (rows(guard), fitted.net.calls) == ([(BAD, "input", "net.first", "skipped")], STEPS)
    assert not any(tensor.isnan().any() for tensor in (*fitted.state.values(), *fitted.net.carried, *fitted.net.queue))


@pytest.mark.parametrize("effect", ["draw_from_every_generator", "take_from_an_iterator"])
def test_a_repeat_that_may_have_begun_elsewhere_is_not_kept_and_blames_no_device(lightning, guard, effect):
    fitted = fit(lightning, guard, flip("first", bit=None), net=built([effect]))
    assert [row[:2] + row[3:] for row in rows(guard)] == [(BAD, "unknown", "skipped")]
    assert ("shows no cause" in message(guard), all(t.isfinite().all() for t in fitted.net.parameters())) == (
        True,
        True,
    )
    assert torch.equal(fitted.net.noise.get_state(), fit(lightning, net=built([effect])).net.noise.get_state())


def test_a_loss_weight_that_a_hook_changes_between_micro_batches_is_repeated_truly(lightning, guard):
    class Weighted(Annealed):
        def on_train_batch_end(self, *_):
            self.weight *= 0.9

    options = {"module": Weighted, "accumulate": 3}
    repaired = fit(lightning, guard, flip("first", bit=None, step=2), net=built([]), **options)
    assert rows(guard) == [(2, "transient", "net.first", "repaired")]
    assert same_bits(repaired.state, fit(lightning, net=built([]), **options).state)


def test_a_teacher_that_a_hook_moves_between_micro_batches_stops_a_repair(lightning, guard):
    fit(
        lightning,
        guard,
        flip("first", bit=None, step=3),
        net=built(["move_the_teacher"]),
        module=Annealed,
        accumulate=3,
    )
    assert ([row[1::2] for row in rows(guard)], "between the micro-batches" in message(guard)) == (
        [("unknown", "skipped")],
        True,
    )


@pytest.mark.parametrize("through_data", [False, True])
def test_gradients_that_the_loop_edits_are_not_replaced(guard, through_data):
    net = seeded(Net)

    def halve():
        for parameter in net.parameters():
            (parameter.grad.data if through_data else parameter.grad).div_(2)

    callbacks = [guard, flip("conv", bit=None)]
    train(net, callbacks, lambda x: net(x).square().mean().backward(), torch.randn(STEPS, BATCH, 2, 4, 4), halve)
    assert (rows(guard), "not repaired" in message(guard)) == ([(BAD, "transient", "conv", "skipped")], True)


def test_a_tensor_outside_the_model_is_written_once(guard):
    net, seen = seeded(Net), torch.zeros(())

    def micro_batch(x):
        seen.add_(1)
        net(x).square().mean().backward()

    train(net, [guard, flip("conv", bit=None)], micro_batch, torch.randn(STEPS, BATCH, 2, 4, 4))
    assert (seen.item(), [row[1::2] for row in rows(guard)]) == (STEPS, [("unknown", "skipped")])


def test_an_iterator_is_never_asked_again(lightning, guard):
    fitted = fit(lightning, guard, net=built([]), data=spoilt(), module=TakesItsOwnBatches)
    assert (fitted.net.calls, [row[::3] for row in rows(guard)]) == (STEPS, [(BAD, "skipped")])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.state = nn.LSTM(4, 4), None

    def loss(self, x, state):
        output, state = self.lstm(x, state)
        output.square().mean().backward()
        return tuple(part.detach() for part in state)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("where", "step"), [("attribute", 0), ("attribute", 5), ("variable", 5), ("returned", 5)])
def test_a_carried_state_does_not_stay_nan(guard, where, step):
    net, state, data = seeded(Recurrent), None, torch.randn(STEPS, 3, 2, 4)
    optimizer = torch.optim.SGD(net.parameters())
    data[step, 1] = torch.nan

    def in_an_attribute(x):
        net.state = net.loss(x, net.state)

    def in_a_variable(x):
        nonlocal state
        state = net.loss(x, state)

    with attach(net, guard, optimizer=optimizer) as run:
        for x in data:
            if where == "returned":
                state = run.call(net.loss, x, state)
            else:
                run.call(in_an_attribute if where == "attribute" else in_a_variable, x)
            optimizer.step()
            optimizer.zero_grad()
    assert rows(guard) == [(step, "input", "lstm", "skipped")]


@pytest.mark.cpu_only
def test_a_state_that_was_nan_before_is_not_called_an_overflow(guard):
    net = seeded(Recurrent)
    net.state = torch.full((1, 2, 4), torch.nan), torch.zeros(1, 2, 4)
    train(net, [guard], lambda x: net.loss(x, net.state), torch.randn(1, 3, 2, 4))
    assert (guard.incidents["cause"][0], "state held NaN before the step" in message(guard)) == ("input", True)


def test_a_function_that_indexes_the_data_set_saves_its_index(guard):
    net, data = seeded(Net), torch.randn(STEPS, BATCH, 2, 4, 4)
    data[BAD, 1] = torch.nan
    train(net, [guard], lambda index: net(data[index]).square().mean().backward(), range(STEPS))
    saved = load_file(Path(guard.incidents["folder"][0], "batch.safetensors"))
    assert ({name: tensor.tolist() for name, tensor in saved.items()}, rows(guard)[0][1]) == ({"0/index": BAD}, "input")
    assert "data held NaN" in message(guard)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.cpu_only)])
def test_an_incident_names_the_sample_under_shuffling(guard, workers):
    net, data = seeded(Net), torch.randn(48, 2, 4, 4)
    data[37, 0] = torch.nan
    loader = DataLoader(TensorDataset(data), BATCH, sampler=torch.randperm(48).tolist(), num_workers=workers)
    train(net, [guard], lambda batch: net(batch[0]).square().mean().backward(), loader)
    assert (guard.incidents["samples"].tolist(), "sample 37 of the data set" in message(guard)) == ([[37]], True)


@pytest.mark.cpu_only
def test_an_incident_names_the_sample_under_a_trainer_that_reads_ahead(either, guard):
    data = examples(size=BATCH * STEPS)
    data[5]["x"][0] = torch.nan
    either.fit(
        guard, data=data, accumulate=3, extra={"dataloader_num_workers": 1} if either.kind == "transformers" else {}
    )
    assert guard.incidents["samples"].tolist() == [[5], [5]]


def test_the_first_gradients_are_freed_before_a_repeat_and_a_failed_one_is_told(guard):
    net, data, first = seeded(Net), torch.randn(STEPS, BATCH, 2, 4, 4), []
    data[BAD, 1] = torch.nan

    def micro_batch(x):
        if x.isnan().any() and hasattr(micro_batch, "has_run"):
            micro_batch.was_freed = micro_batch.has_run() is None
            raise torch.OutOfMemoryError("out of memory")
        net(x).square().mean().backward()
        if x.isnan().any():
            micro_batch.has_run = weakref.ref(net.head.weight.grad)
        first.append(None)

    state = train(net, [guard], micro_batch, data)
    assert (micro_batch.was_freed, len(first), [row[::3] for row in rows(guard)]) == (True, STEPS, [(BAD, "skipped")])
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_gradients_that_live_in_fixed_memory_stay_there(guard):
    """As under CUDA graphs."""
    net, data, addresses = seeded(Net), torch.randn(STEPS, BATCH, 2, 4, 4), set()
    data[BAD, 1] = torch.nan
    held = []

    def note():
        held.append(net.head.weight.grad)
        addresses.add(held[-1].data_ptr())

    train(net, [guard], lambda x: net(x).square().mean().backward(), data, note, keeps=True)
    assert (len(addresses), len(rows(guard))) == (1, 1)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_far_out_gradient_that_comes_back_is_put_back_as_it_was(guard, keeps):
    def trained(*callbacks):
        net, data = seeded(Net), torch.randn(STEPS, BATCH, 2, 4, 4)
        batches = zip(data, [1.0] * (STEPS - 1) + [1e7], strict=True)
        return train(
            net, list(callbacks), lambda b: (net(b[0]).square().mean() * b[1]).backward(), batches, keeps=keeps
        )

    assert (same_bits(trained(guard), trained()), guard.counts.replayed) == (True, 1)
    assert [row[1::2] for row in rows(guard)] == [("data", "kept")]


@pytest.mark.accelerator
def test_a_recurrent_layers_dropout_is_not_taken_for_a_faulty_device(guard, device):
    net = seeded(Net).to(device)
    net.unused = nn.LSTM(2, 2, 2, dropout=0.5).requires_grad_(False)
    data = torch.randn(STEPS, BATCH, 2, 4, 4).to(device)
    train(net, [guard, flip("conv", bit=None)], lambda x: net(x).square().mean().backward(), data)
    assert (rows(guard)[0][1], "recurrent" in message(guard)) == ("unknown", True)


@contextmanager
def kernel_of(op, kernel):
    """Takes the place of the CPU's own, as a faulty or a different device would."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, "CPU")
        yield


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
class TestWithAnotherKernel:
    def test_attentions_padded_log_sum_exp_is_no_origin(self, lightning, guard):
        def padded(query, key, value, *_, **__):
            return (query @ key.mT).softmax(-1) @ value, torch.full(query.shape[:-1], torch.inf).mT.contiguous().mT

        def wrong(x, marked):
            x = x[:, None, None]
            return (F.scaled_dot_product_attention(x, x, x)[:, 0, 0] * ~marked).square().sqrt()

        with kernel_of("_scaled_dot_product_flash_attention_for_cpu", padded):
            fit(lightning, guard, net=seeded(lambda: Trap(wrong)), data=with_one(lambda own: own["x"].fill_(77)))
        assert (guard.incidents["cause"].tolist(), "(backward, sqrt)" in message(guard)) == (["math"], True)

    @pytest.mark.parametrize(
        ("op", "shape", "layer", "phase"),
        [("addmm", (BATCH, 3), "net.head", "forward"), ("mm", (12, 16), "net.block.0", "backward")],
    )
    def test_an_audit_names_the_op_whose_lowest_bit_flipped(self, any_trainer, tmp_path, op, shape, layer, phase):
        def trained(*callbacks):
            seen = []

            def faulty(*args, **kwargs):
                result = getattr(torch, op)(*args, **kwargs, out=torch.empty(0))
                seen.extend([None] * (result.shape == shape))
                if result.shape == shape and len(seen) == BAD + 1:
                    result.view(torch.int32)[0, 0] ^= 1
                return result

            with kernel_of(op, faulty):
                return fit(any_trainer, *callbacks).state

        guard = Guard(tmp_path / "guard", audit_every=BAD + 1)
        assert same_bits(trained(guard), trained())
        assert rows(guard) == [(BAD, "transient", layer, "kept")]
        assert (f"({phase}, {op})" in message(guard), guard.counts.replayed) == (True, 0)

    def test_an_op_that_sums_in_any_order_is_not_blamed_and_hides_no_other(self, lightning, tmp_path):
        noise, seen = torch.Generator().manual_seed(0), []

        def unsteady(*args):
            result = torch.mm(*args, out=torch.empty(0))
            return result + 1e-7 * torch.randn(result.shape, generator=noise)

        def faulty(*args, **kwargs):
            seen.append(None)
            return torch.addmm(*args, **kwargs, out=torch.empty(0)) + 1e-6 * (len(seen) == 21)

        with kernel_of("mm", unsteady), kernel_of("addmm", faulty):
            fit(lightning, guard := Guard(tmp_path / "guard", audit_every=1))
        assert guard.incidents["op"].tolist() == ["addmm"]


def test_a_rate_far_too_high_is_reported_once_as_a_divergence(any_trainer, guard):
    def trained(*callbacks):
        net = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 30)))
        return fit(any_trainer, *callbacks, net=net, data=examples(size=BATCH * 60), lr=60).state

    assert (same_bits(trained(guard), trained()), guard.counts.replayed) == (True, 0)
    assert [row[1::2] for row in rows(guard)] == [("diverged", "kept")]
    assert ("The learning rate is 60" in message(guard), "so lower the rate" in message(guard)) == (True, True)


def test_a_divergence_that_ends_in_nan_is_named_before_the_run_is_stopped(guard):
    net = seeded(lambda: nn.Linear(8, 8))
    with pytest.raises(PeatError, match="10 steps in a row"):
        train(net, [guard], lambda x: net(x).square().sum().backward(), torch.randn(60, 64, 8))
    assert [row[1] for row in rows(guard)][:2] == ["diverged", "overflow"]


def diverges(losses):
    trend = LossTrend()
    return any(trend.learn(loss) or trend.has_diverged() for loss in losses)


def test_which_curves_have_diverged():
    falling = [10 * 0.98**step + 2 for step in range(300)]
    assert (diverges([5] + [190] * 20), diverges(falling + [9.0] * 120)) == (True, True)
    assert not diverges(falling + [30.0] * 5 + falling[100:])  # it recovers
    assert not diverges([1.0] * 5 + [1e-6] * 200 + [0.05] * 200)  # it wobbles near zero
    assert not diverges([1e-8, -1e-8] + [0.5] * 200)  # a policy's loss
    noise = torch.randn(200, 300, generator=torch.Generator().manual_seed(0), device="cpu").square()
    assert sum(map(diverges, noise.tolist())) == 0  # batches of one


def test_a_hard_sample_after_a_long_calm_is_no_lost_step():
    history = GradientHistory()
    for size in [0.5] * 10 + [1e-9] * 200:
        history.learn(StepReading(1, size, size, 0))
    assert [history.is_lost(StepReading(1, size, size, 0)) for size in (3.0, 1e5, torch.nan)] == [False, True, True]


@pytest.mark.cpu_only
def test_a_scaler_that_finds_no_scale_is_explained_and_stopped(guard):
    net, scaler = seeded(lambda: nn.Linear(4, 4)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(net.parameters())

    def loop():
        with attach(net, guard, optimizer=optimizer, scaler=scaler) as run:
            for x in torch.randn(60, 2, 4):
                run.call(lambda x: scaler.scale((net(x) * 1e6).half().float().square().sum()).backward(), x)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    with pytest.raises(PeatError, match="overflow: float16 overflowed"):
        loop()


@pytest.mark.parametrize(
    ("wrong", "advises"), [(lambda x, m: (x.abs() + 1 - 9 * m).log(), False), (lambda x, m: (x.abs() * ~m).log(), True)]
)
def test_advice_needs_its_cause_in_the_operands(lightning, guard, wrong, advises):
    fit(lightning, guard, net=seeded(lambda: Trap(wrong)), data=with_one(lambda sample: sample["x"].fill_(77)))
    assert (guard.incidents["cause"][0], "small eps" in message(guard)) == ("math", advises)


def test_a_folder_from_before_incidents_had_samples_opens():
    folder = FIXTURES / "guard-v1"
    (row,) = Guard(folder).incidents.itertuples()
    assert (row.step, row.cause, row.action, row.samples) == (0, "math", "skipped", None)
    assert list(load_file(Path(row.folder, "batch.safetensors"))) == ["0/x"]
    assert json.loads(peat("info", folder, "--json").out)["incidents"][0]["op"] == "log"
    assert peat("info", Path(row.folder, "call")).code == 0


def batches(spoilt_at=BAD):
    data = seeded(lambda: torch.randn(STEPS, BATCH, 32))
    data[spoilt_at, 1] = torch.nan
    return data


class EveryEighth:
    calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls % 8 == 0


@pytest.mark.parametrize("what", ["object", "generator", "iterator"])
def test_a_rare_branch_is_not_taken_for_a_faulty_device(guard, what):
    net, counter, rng, stream = (
        seeded(lambda: nn.Linear(32, 3)),
        EveryEighth(),
        np.random.default_rng(1),
        itertools.count(1),
    )
    is_due = {"object": counter, "generator": lambda: rng.random() < 0.2, "iterator": lambda: next(stream) % 8 == 0}[
        what
    ]

    def micro_batch(x):
        y = net(x)
        (y.sum() + ((y - y).square().sqrt().sum() if is_due() else 0)).backward()

    train(net, [guard], micro_batch, torch.randn(STEPS, BATCH, 32))
    assert set(guard.incidents["cause"]) == {"unknown" if what == "iterator" else "math"}


class Counting(torch.optim.Optimizer):
    """As D-Adaptation does, it counts each step, and divides by a sum over the gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0})

    def step(self, closure=None):
        loss = closure() if closure else None
        (group,) = self.param_groups
        group["count"] += 1
        size = 1 / sum(p.grad.abs().sum().item() for p in group["params"] if p.grad is not None)
        for parameter in group["params"]:
            parameter.data -= size * parameter.grad
        return loss


def test_a_skipped_step_never_enters_the_optimizer(any_trainer, guard, monkeypatch):
    made = []
    monkeypatch.setattr(torch.optim, "SGD", lambda parameters, **_: made.append(Counting(parameters)) or made[0])
    if any_trainer.kind == "transformers":
        monkeypatch.setattr("transformers.Trainer.get_optimizer_cls_and_kwargs", lambda *_: (_counting(made), {}))
    fit(any_trainer, guard, data=spoilt())
    assert (made[0].param_groups[0]["count"], guard.counts.steps, len(rows(guard))) == (STEPS - 1, STEPS, 1)


def test_a_skipped_step_leaves_the_optimizer_around_it_too(guard):
    class Masking(torch.optim.Optimizer):
        def __init__(self, optimizer):
            self.optimizer, self.finished = optimizer, 0
            super().__init__(optimizer.param_groups, {})

        def step(self):
            self.optimizer.step()
            self.finished += 1

    net = seeded(lambda: nn.Linear(32, 3))
    with attach(net, guard, optimizer=(optimizer := Masking(torch.optim.SGD(net.parameters())))) as run:
        for x in batches():
            run.call(lambda x: net(x).sum().backward(), x)
            optimizer.step()
            optimizer.zero_grad()
    assert (optimizer.finished, guard.counts.steps, [row[0] for row in rows(guard)]) == (STEPS - 1, STEPS, [BAD])


def _counting(made):
    class Flat(Counting):
        def __init__(self, groups):
            super().__init__([p for group in groups for p in group["params"]])
            self.param_groups[0]["lr"] = 1.0
            made.append(self)

    return Flat


@pytest.mark.parametrize("where", ["inside the backward pass", "outside the model"])
def test_no_nan_reaches_another_optimizer(guard, where):
    net, head = seeded(lambda: nn.Linear(32, 3)), nn.Linear(3, 1)
    other = torch.optim.SGD([head.weight])

    def step(*_):
        other.step()
        other.zero_grad()

    head.weight.register_post_accumulate_grad_hook(step) if "inside" in where else None
    train(
        net, [guard], lambda x: head(net(x)).sum().backward(), batches(), step if "outside" in where else lambda: None
    )
    assert (head.weight.isfinite().all(), any(where in text for text in guard.incidents["message"])) == (True, True)


def test_weights_that_a_bad_first_batch_has_set_are_put_back(guard):
    net = seeded(lambda: nn.Linear(32, 3))
    net.register_buffer("is_set", torch.tensor(False))

    def micro_batch(x):
        if not net.is_set:
            net.bias.data = -net(x).detach().mean(0)
            net.is_set.fill_(True)
        net(x).square().mean().backward()

    train(net, [guard], micro_batch, batches(0))
    assert (net.bias.isfinite().all(), len(rows(guard))) == (True, 1)


@pytest.mark.cpu_only
def test_fp64_gradients_beyond_fp32_are_sound(guard):
    net = seeded(lambda: nn.Linear(32, 3)).double()
    with attach(net, guard, optimizer=(optimizer := torch.optim.Adam(net.parameters()))) as run:
        for x in torch.randn(4, BATCH, 32).double():
            run.call(lambda x: (net(x).square().mean() * 1e40).backward(), x)
            optimizer.step()
            optimizer.zero_grad()
    assert rows(guard) == []


@pytest.mark.parametrize(("how", "named"), [("sorted", [12, 13, 14, 15]), ("zipped", [13]), ("masked", [13])])
def test_no_good_sample_is_named_for_a_bad_one(guard, how, named):
    net, x, y = seeded(lambda: nn.Linear(32, 3)), torch.randn(24, 32), torch.randn(24, 3)
    x[13], y[::4, 0] = torch.nan, torch.nan if how == "masked" else 0
    collate = (lambda samples: torch.utils.data.default_collate(samples[::-1])) if how == "sorted" else None
    loader = DataLoader(TensorDataset(y, x), BATCH, collate_fn=collate)
    others = DataLoader(TensorDataset(*torch.randn(3, 48, 5)), BATCH, sampler=range(24, 48))

    def micro_batch(batch):
        labels, inputs = batch[0]
        (net(inputs) - labels)[~labels.isnan()].square().mean().backward()

    train(net, [guard], micro_batch, zip(loader, others if how == "zipped" else range(6), strict=True))
    assert guard.incidents["samples"].tolist() == [named]


def test_a_nan_in_a_complex_input_is_an_input(guard):
    net = seeded(lambda: nn.Linear(16, 3))
    train(
        net,
        [guard],
        lambda x: net(x.abs()).sum().backward(),
        torch.view_as_complex(batches().view(STEPS, BATCH, 16, 2)),
    )
    assert [row[1] for row in rows(guard)] == ["input"]


def test_a_loss_that_is_meant_to_rise_has_not_diverged():
    assert not diverges([1 - step / 40 for step in range(36)] + [0.1 + step / 100 for step in range(800)])
    trend, ramp = LossTrend(), [(1.0, 64)] * 50 + [(4.0, 256)] * 150
    assert not any(trend.learn(*step) or trend.has_diverged() for step in ramp)
