"""Registered functions and whole modules: calls that are pytrees, with several outputs."""

import json
import logging
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import tiny
from command import peat
from harness import Spy, examples, same_bits, seeded, top10
from peat_lightning import (
    Fault,
    PEATCallback,
    PlaybackRecorder,
    Recording,
    Swap,
    assert_kernel,
    attach,
    check_kernel,
    check_recording,
    playback,
    register_op,
)
from peat_lightning.recording import settings
from peat_lightning.support.messages import PeatError, PeatWarning

pytestmark = pytest.mark.usefixtures("restored_registry", "in_tmp_path")
TOKENS = torch.randint(32, (2, 9), generator=torch.Generator().manual_seed(0))
ATTENTION = [f"model.layers.{index}.self_attn" for index in range(2)]
TARGETS = {
    "apply_rotary_pos_emb": (modeling_llama.apply_rotary_pos_emb, ATTENTION),
    "LlamaMLP": (modeling_llama.LlamaMLP, [f"model.layers.{index}.mlp" for index in range(2)]),
    "cross_entropy": (F.cross_entropy, ["LlamaForCausalLM"]),
}


def llama():
    config = tiny.CONFIGS["llama"]()
    config.initializer_range = 0.3
    return seeded(lambda: transformers.LlamaForCausalLM(config))


def step(model, *callbacks, **inputs):
    """The loss, and every gradient."""
    with attach(model, list(callbacks)):
        (loss := model(TOKENS, labels=TOKENS, **inputs).loss).backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", TARGETS)
def test_one_line_records_strikes_plays_back_and_judges(name):
    target, layers = TARGETS[name]
    assert register_op(target) == name
    clean = step(llama())
    assert same_bits(step(llama(), PlaybackRecorder("r", op=name, results=True), PEATCallback(op=name)), clean)
    assert Recording("r").layers == layers
    for sample in Recording("r").samples():
        repeated = (target.forward if name == "LlamaMLP" else target)(*sample.args, **sample.kwargs)
        torch.testing.assert_close(
            torch.stack(repeated[:1])[0] if name[0] == "a" else repeated, next(iter(sample.results.values()))
        )
    assert check_recording("r").status == "pass"
    profile = playback("r", errors=["fp64", "bf16", "nan"]).groupby("error")["top10"]
    assert 0 < profile.max()["fp64"] < 1e-4 < profile.max()["bf16"]
    for phase in ("fwd", "input_grad", *["weight_grad"] * (name == "LlamaMLP")):
        faulty = step(llama(), PEATCallback(Fault(lambda tensor, _: tensor * 1.5, op=name, phase=phase)))
        changed = {key for key in clean if not torch.equal(clean[key], faulty[key])}
        assert ("loss" in changed, bool(changed)) == (phase == "fwd", True)
        assert phase != "weight_grad" or all(".mlp." in key for key in changed)
    assert modeling_llama.apply_rotary_pos_emb is TARGETS["apply_rotary_pos_emb"][0]
    assert F.cross_entropy is TARGETS["cross_entropy"][0]


def test_a_module_can_be_a_layer_of_several_ops():
    for target, _ in TARGETS.values():
        register_op(target)
    assert same_bits(step(llama(), PlaybackRecorder("r", op="all", results=True)), step(llama()))
    ops = [sample.op for sample in Recording("r").samples(ATTENTION[0]) if sample.layer == ATTENTION[0]]
    assert ops == ["apply_rotary_pos_emb", "scaled_dot_product_attention"]
    assert check_recording("r").coverage.judged == len(list(Recording("r").samples())) == 27
    callback = PEATCallback(op="all", golden="r")
    step(llama(), callback)
    assert callback.profile.query("error == 'drift'").groupby("op")["max"].max().tolist() == [0] * 6


def test_a_function_is_chosen_by_its_caller_and_each_output_has_its_gradient():
    register_op(modeling_llama.apply_rotary_pos_emb, name="rope")
    clean = step(llama(), PlaybackRecorder("r", op="rope", layers="layers.1"))
    (sample,) = Recording("r").samples()
    assert (sample.layer, list(sample.grad_outputs)) == (ATTENTION[1], ["O[0]", "O[1]"])
    for operand, reached, spared in (("grad_output", "q_proj", "k_proj"), ("grad_output[1]", "k_proj", "q_proj")):
        faulty = step(
            llama(),
            PEATCallback(Fault("rz", op="rope", layers="layers.1", phase="input_grad", operand=operand, num_pos=9)),
        )
        same = [
            torch.equal(clean[key], faulty[key]) for key in (f"{ATTENTION[1]}.{p}.weight" for p in (reached, spared))
        ]
        assert same == [False, True]
    for operand, message in (("query", "choose from 'q', 'k'"), ("grad_output[2]", "does not read")):
        with pytest.raises(PeatError, match=message):
            step(llama(), PEATCallback(Fault("rz", op="rope", phase="input_grad", operand=operand)))


class FusedMLP(modeling_llama.LlamaMLP):
    factor = 1.0

    def forward(self, x):
        gate, up = F.linear(x, torch.cat([self.gate_proj.weight, self.up_proj.weight])).chunk(2, -1)
        return self.down_proj(gate * gate.sigmoid() * up) * self.factor


@pytest.mark.slow
def test_a_kernel_for_a_whole_module_is_a_module_or_a_forward():
    register_op(modeling_llama.LlamaMLP)
    step(llama(), PlaybackRecorder("r", op="LlamaMLP"))
    kernel = FusedMLP(llama().config)
    assert_kernel(kernel, "r", op="LlamaMLP", vary="sequence")
    assert_kernel(modeling_llama.LlamaMLP.forward, "r", op="LlamaMLP", vary=False, dtype="bf16")
    kernel.factor = 1.01
    assert check_kernel(kernel, "r", op="LlamaMLP", vary=False).status == "fail"
    with pytest.warns(PeatWarning, match="FAIL"):
        assert step(llama(), PEATCallback(Swap(kernel, op="LlamaMLP")))["loss"] != step(llama())["loss"]


def test_a_cache_is_refused_by_name_and_attention_works_without_it():
    register_op(modeling_llama.LlamaAttention)
    with pytest.raises(PeatError, match=r"DynamicCache.*use_cache=False"):
        step(llama(), PlaybackRecorder("refused", op="LlamaAttention"))
    step(llama(), PlaybackRecorder("r", op="LlamaAttention", results=True), use_cache=False)
    assert check_recording("r").status == "pass"


def mix(parts, scales, *, bounds=(None, math.inf)):
    """Lists, a dict, None, an integer result, an output that feeds another, and an input that is passed on."""
    first = (parts[0] * scales["left"]).clamp(*bounds)
    return {"first": first, "rest": [first.tanh() * parts[1], None, first.argmax(-1)], "same": parts[1]}


def mul(a, b):
    return a * b


class Mixes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(6))

    def forward(self, x):
        mixed = mix([x.sin(), x.cos()], {"left": self.scale}, bounds=(None, 1.5))
        return mixed["first"] + mixed["rest"][0] * mixed["same"]


def spy(harness, layer, *callbacks):
    net = seeded(lambda: Spy(layer(), (6,)))
    harness.fit(*callbacks, net=net, data=examples((6,)), steps=1)
    return {name: tensors[0] for name, tensors in net.seen.items()} | net.state_dict()


def test_a_call_is_a_pytree(trainer):
    register_op(mix)
    assert same_bits(spy(trainer, Mixes, PlaybackRecorder("r", op="mix", results=True)), clean := spy(trainer, Mixes))
    (sample,) = Recording("r").samples()
    assert (type(sample.args[0]), list(sample.args[1]), sample.kwargs) == (list, ["left"], {"bounds": (None, 1.5)})
    assert list(sample.results)[:4] == ["O.first", "O.rest[0]", "O.rest[2]", "O.same"]
    assert check_recording("r").status == "pass"
    callback = PEATCallback(Fault("rz", op="mix", operand="parts[1]", num_pos=5))
    assert not torch.equal(spy(trainer, Mixes, callback)["O"], clean["O"])
    assert (callback.profile.query("error == 'rz'").set_index("output")["max"] > 0).to_dict() == {
        "O.first": False,
        "O.rest[0]": True,
        "O.same": True,
    }


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = Mixes(), reentrant

    def forward(self, x):
        return self.inner(x) if self.reentrant is None else checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_that_a_fault_in_a_function_does(lightning, reentrant):
    register_op(mix)

    def fit(mode):
        faults = [Fault("rv", op="mix", phase=phase, num_pos=3) for phase in ("fwd", "input_grad")]
        return spy(lightning, lambda: Recomputed(mode), PEATCallback(faults), PlaybackRecorder(f"{mode}", op="mix"))

    assert same_bits(fit(reentrant), fit(None))
    assert [sample.grad_output is not None for sample in Recording(f"{reentrant}").samples()] == [True]


class Product(nn.Module):
    def forward(self, a, b):
        return a * b


class Squares(nn.Module):
    def __init__(self, by_module):
        super().__init__()
        self.product = Product() if by_module else None

    def forward(self, y):
        return mul(y, y) if self.product is None else self.product(y, y)


@pytest.mark.parametrize("target", [(mul,), (Product,), (Product, mul)], ids=["function", "module", "reference"])
@pytest.mark.parametrize("operand", ["a", "b"])
def test_a_tensor_that_is_passed_twice_is_struck_as_either_operand(lightning, target, operand):
    name = register_op(*target)

    def fit(*callbacks):
        return spy(lightning, lambda: Squares(target[0] is Product), *callbacks)

    clean = fit(PlaybackRecorder("r", op=name, results=True))
    callback = PEATCallback(Fault(lambda tensor, _: 3 * tensor, op=name, phase="input_grad", operand=operand))
    torch.testing.assert_close(fit(callback)["dA"], 2 * clean["dA"])  # dO y + dO 3 y, in place of 2 dO y
    assert callback.profile.query("error == 'custom'")["top10"].max() == pytest.approx(top10(clean["dA"]), rel=1e-5)
    assert check_recording("r").status == "pass"


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.ReLU(inplace=True))

    def forward(self, x):
        return self.inner(x)


def test_a_module_with_dropout_and_statistics_is_not_harmed(lightning):
    register_op(Noisy)
    harmless = PEATCallback([Fault(lambda t, _: t, op="Noisy", phase=p) for p in ("fwd", "input_grad", "weight_grad")])
    assert same_bits(
        spy(lightning, Noisy, harmless, PlaybackRecorder("r", op="Noisy", results=True)), spy(lightning, Noisy)
    )
    assert harmless.profile.query("error == 'fp64'")["max"].max() < 1e-4  # both runs drop the same elements
    assert "random numbers" in str(check_recording("r"))


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = lambda x: x.cos()

    def forward(self, x):
        return self.activation(x)


def test_a_layer_that_cannot_be_stored_is_left_out_by_name(lightning):
    register_op(Calls)
    with pytest.warns(PeatWarning, match="'net.layer.1' cannot be recorded.*activation.*with a reference"):
        spy(lightning, lambda: nn.Sequential(nn.Linear(6, 6), Calls()), PlaybackRecorder("r", op="all"))
    assert Recording("r").layers == ["net.layer.0"]
    assert "activation" in json.loads(peat("info", "r", "--json").out)["left_out"]["net.layer.1"]


PLAIN = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(),
    st.sampled_from([torch.bfloat16, torch.float8_e4m3fn, torch.device("cuda", 1), slice(1, None, 2), F.gelu, 2**80]),
)
SETTINGS = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


def with_setting(x, setting):
    return 2 * x


class Holds(nn.Module):
    def forward(self, x, setting):
        return with_setting(x, setting)


@pytest.mark.slow
@given(setting=SETTINGS)
def test_whatever_setting_is_written_reads_back_equal(tmp_path_factory, setting):
    register_op(with_setting)
    folder, model = tmp_path_factory.mktemp("setting") / "r", Holds()
    with attach(model, PlaybackRecorder(folder, op="with_setting")):
        model(torch.ones(2), setting)
    (sample,) = Recording(folder).samples()
    assert repr(sample.args[1]) == repr(setting)


@pytest.mark.parametrize("value", [{1, 2}, b"bytes", "\ud800", print])
def test_a_setting_that_would_not_read_back_is_refused(value):
    with pytest.raises(settings.Unstorable):
        settings.encode((1, [value]))
    assert math.isnan(settings.decode(settings.encode(math.nan)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Linear(2, 2),), "pass the class"),
        ((F.linear,), "no built-in op"),
        ((lambda x: x,), "name="),
        ((3,), "function or"),
    ],
)
def test_a_bad_registration(arguments, message):
    with pytest.raises(PeatError, match=message):
        register_op(*arguments)


def test_what_is_not_covered_is_said(caplog):
    model = nn.ModuleList([nn.Embedding(10, 4), nn.LSTM(4, 2, bias=False), nn.Linear(2, 4)])
    with caplog.at_level(logging.INFO), attach(model, PlaybackRecorder("r", op="all")):
        model[2](model[1](model[0](torch.arange(3)))[0]).sum().backward()
    for text in (caplog.text, peat("info", "r").out):
        assert "hold 12% of the model's parameters; the rest are in 'LSTM', 'Embedding'" in text
    assert register_op(nn.LSTM) == "LSTM"
    with attach(model, PlaybackRecorder("with", op="all", results=True)):
        model[2](model[1](model[0](torch.arange(3)))[0]).sum().backward()
    assert "hold 60%" in peat("info", "with").out
    assert check_recording("with").status == "pass"


def first_half(x):
    return x[:, :4]


def test_a_write_through_a_returned_view_still_reaches_the_argument(tmp_path):
    class Halved(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            first_half(y).mul_(2)
            return y.square().mean()

    model, x = seeded(lambda: Halved(8, 8)), torch.randn(4, 8)
    with attach(model, PlaybackRecorder(tmp_path / "r", op=register_op(first_half))):
        recorded = torch.autograd.grad(model(x), model.weight)[0]
    assert torch.equal(recorded, torch.autograd.grad(model(x), model.weight)[0])
