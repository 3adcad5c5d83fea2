"""`check_model` against another implementation, whose names, layouts and algebra are its own."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from peat_lightning import PeatError, assert_model, check_model, write_report
from peat_lightning.checks.model.port.weights import match, sketch_of

pytestmark = pytest.mark.cpu_only
IDS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0), device="cpu")


def original(*, is_new=False, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=96, initializer_range=0.1, **sizes, **options)
    )
    for name, weight in model.named_parameters() if not is_new else ():
        weight.data += torch.randn_like(weight) / 10 * ("norm" in name)
    return model


class Block(nn.Module):
    """Its projections are fused and transposed, and its RoPE is interleaved."""

    base, eps, detaches, scale = 10_000, 1e-6, False, None

    def __init__(self, layer):
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        q, k = (
            own.weight.view(4, 2, 4, 32).transpose(1, 2).reshape(32, 32) for own in (attention.q_proj, attention.k_proj)
        )
        weights = {"qkv": torch.cat([q, k, attention.v_proj.weight]).T, "out": attention.o_proj.weight.T}
        weights |= {"up": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).T, "down": mlp.down_proj.weight.T}
        weights |= {"first": layer.input_layernorm.weight, "second": layer.post_attention_layernorm.weight}
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight.detach().clone()))

    def forward(self, x):
        q, k, v = (
            (F.rms_norm(x, (32,), self.first, self.eps) @ self.qkv).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        )
        angles = torch.arange(x.shape[1])[:, None] / self.base ** (torch.arange(4) / 4)
        turn = torch.polar(torch.ones_like(angles), angles)
        q, k = (
            torch.view_as_real(torch.view_as_complex(own.float().unflatten(-1, (4, 2)).contiguous()) * turn)
            .flatten(-2)
            .to(x)
            for own in (q, k)
        )
        heads = F.scaled_dot_product_attention(
            q, k, v.detach() if self.detaches else v, is_causal=True, scale=self.scale
        )
        x = x + heads.transpose(1, 2).flatten(2) @ self.out
        gate, up = (F.rms_norm(x, (32,), self.second, self.eps) @ self.up).chunk(2, -1)
        return x + (F.silu(gate) * up) @ self.down


class Port(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.wte, self.h = copy.deepcopy(model.model.embed_tokens), nn.Sequential(*map(Block, model.model.layers))
        self.gain = nn.Parameter(model.model.norm.weight.detach().clone())
        self.head = nn.Parameter(F.pad(model.lm_head.weight.detach(), (0, 0, 0, 32)))  # a padded vocabulary

    def forward(self, ids):
        return F.rms_norm(self.h(self.wte(ids)), (32,), self.gain, 1e-6) @ self.head.T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_new", [False, True])
def test_a_right_port_passes_with_every_gradient(dtype, is_new):
    verdict = assert_model(model := original(is_new=is_new).to(dtype), Port(model), args=(IDS,))
    assert (verdict.findings, "the gradients of 30 of 30 parameters" in str(verdict)) == ([], True), str(verdict)


@pytest.mark.parametrize(
    ("change", "module"),
    [({"base": 9000}, "self_attn"), ({"scale": 0.35}, "self_attn"), ({"eps": 1e-4}, "input_layernorm")],
)
def test_a_mistake_in_one_block_is_placed_on_both_sides(change, module, tmp_path):
    vars((port := Port(model := original())).h[1]).update(change)
    verdict = check_model(model, port, args=(IDS,))
    assert (verdict.status, verdict.findings[0].layer) == ("fail", f"model.layers.1.{module}"), str(verdict)
    assert re.search(r"part in \S+ \((modeling_llama|sdpa_attention).py:\d+\)", verdict.title)
    assert "which is h.1 (test_model_ports.py:" in verdict.title
    write_report(verdict, tmp_path / "report.html")
    assert "Matches along the model" in (tmp_path / "report.html").read_text()


def test_a_weight_that_never_arrived():
    nn.init.normal_((port := Port(model := original())).h[2].out, std=0.1)
    assert "'model.layers.2.self_attn.o_proj.weight' never arrived" in str(check_model(model, port, args=(IDS,)))


def test_a_stray_detach():
    (port := Port(model := original())).h[1].detaches = True
    verdict = check_model(model, port, args=(IDS,))
    assert (verdict.findings[0].phase, "which is h.1 " in verdict.title, "detaches a tensor" in str(verdict)) == (
        "weight_grad",
        True,
        True,
    )


@pytest.mark.parametrize("name", ["gain", "h.0.qkv"])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_hook_that_doubles_a_gradient(name, is_new):
    (port := Port(model := original(is_new=is_new))).get_parameter(name).register_hook(lambda gradient: 2 * gradient)
    assert "the gradients part" in check_model(model, port, args=(IDS,)).title


def test_such_a_hook_in_a_changed_copy():
    def change(model):
        model.model.norm.weight.register_hook(lambda gradient: 2 * gradient)

    assert check_model(original(), change, args=(IDS,)).findings[0].layer == "model.norm"


def test_a_pass_is_not_about_every_result_if_a_weight_was_not_compared():
    class Renamed(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.matrix = nn.Parameter(layer.weight.detach().clone())

        def forward(self, x):
            return F.linear(x, self.matrix.detach())

    verdict = check_model(original(), lambda model: setattr(model, "lm_head", Renamed(model.lm_head)), args=(IDS,))
    assert "every result" not in str(verdict)


def test_a_port_whose_insides_cannot_be_seen():
    class Runtime(nn.Module):
        def __init__(self, run):
            super().__init__()
            self.run, self.lock = run, threading.Lock()

        def forward(self, ids):
            with ThreadPoolExecutor() as other:
                return torch.from_numpy(other.submit(lambda: self.run(ids).detach().numpy()).result())

    port = Port(model := original())
    assert "the port shows no weights that train" in str(
        assert_model(model, runtime := Runtime(port.forward), args=(IDS,))
    )
    port.h[0].base = 9000
    assert (check_model(model, runtime, args=(IDS,)).title, runtime.training) == (
        "the outputs differ, and the port's insides cannot be seen",
        True,
    )


def test_weights_that_only_the_original_ties():
    verdict = assert_model(model := original(tie_word_embeddings=True), Port(model), args=(IDS,))
    assert [finding.kind for finding in verdict.findings] == ["tie"], str(verdict)


def test_what_cannot_be_compared():
    with pytest.raises(PeatError, match="does not take the original's arguments"):
        check_model(model := original(), Port(model), kwargs={"input_ids": IDS})
    assert check_model(model, nn.Embedding(96, 7), args=(IDS,)).findings[0].kind == "shape"


@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_gradients_are_compared_through_any_layout(seed, transposes, rounds):
    generator = torch.Generator().manual_seed(seed)
    weights, gradients = torch.randn(2, 3, 8, 12, generator=generator)
    weights, order = weights.bfloat16().float() if rounds else weights, torch.randperm(24, generator=generator)

    def fused(parts):
        return parts.flatten(0, 1)[order].T if transposes else parts.flatten(0, 1)[order]

    found = match(dict(zip("qkv", weights, strict=True)), {"qkv": fused(weights)})
    assert (found.groups, found.lone) == ([[(0, "k"), (0, "q"), (0, "v"), (1, "qkv")]], [])
    ours = sum(sketch_of(*pair, None) for pair in zip(gradients, weights, strict=True))
    torch.testing.assert_close(sketch_of(fused(gradients), fused(weights), found.masks[1, "qkv"]), ours)
    assert (sketch_of(fused(gradients.roll(1, 0)), fused(weights), None) - ours).norm() > ours.norm() / 2


class Heads(nn.Module):
    def __init__(self, names=("mean", "spread")):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.layer, self.names = nn.BatchNorm1d(8), nn.Linear(8, 6), names
        self.norm.running_mean.normal_()

    def forward(self, x):
        return dict(zip(self.names, self.layer(self.norm(x)).chunk(2, -1), strict=True))


def test_outputs_with_one_name_must_agree():
    assert not check_model(Heads(), Heads(("spread", "mean")), args=(torch.randn(4, 8),))
    assert_model(Heads(), Heads().half(), args=(torch.randn(4, 8),))


def test_the_gradient_of_an_input():
    class Doubling(Heads):
        def forward(self, x):
            return super().forward(2 * x - x.detach())

    assert "input 0" in str(check_model(Heads(), Doubling(), args=(torch.randn(4, 8, requires_grad=True),)))


def test_a_compiled_port_is_run_compiled():
    def doubling(graph, _):
        return lambda *given: [2 * own for own in graph(*given)]

    assert "again compiled" in str(
        assert_model(Heads(), torch.compile(Heads(), backend="eager"), args=(torch.randn(4, 8),))
    )
    assert not check_model(Heads(), torch.compile(Heads(), backend=doubling), args=(torch.randn(4, 8),))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_script_is_judged_and_left_alone():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 8)
    script = torch.jit.script(copy.deepcopy(model))
    assert "the gradients of 4 of 4" in str(assert_model(model, script, args=(x,)))
    assert_model(script, args=(x,))
    assert [own.grad for own in script.parameters()] == [None] * 4
