"""`check_model`: whom it blames, which real models it takes, and what it leaves as it was."""

import copy
import gc
from types import MethodType

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from harness import HAS_TRANSFORMERS_5, footprint, same_bits, seeded
from llamas import BATCH, IDS, SIZES, blamed, llama
from peat_lightning import check_model, write_report
from peat_lightning.budgets import memory_limit
from peat_lightning.checks.model import cases
from peat_lightning.support.flags import read_flags
from peat_lightning.support.messages import PeatError
from zoo import model_changes as zoo
from zoo.parts import on_gradient


def scaled(name, factor=1.05):
    def change(model):
        model.get_submodule(name).register_forward_hook(lambda module, args, output: output * factor)

    return change


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_correct_changes_pass(dtype):
    verdict = check_model(llama(tie_word_embeddings=True).to(dtype), zoo.everything, kwargs=BATCH)
    assert (verdict.status, verdict.coverage.layers) == ("pass", 9), str(verdict)


@pytest.mark.parametrize("name", zoo.BUGS)
def test_a_bug_is_blamed_on_its_module_alone(name):
    module, change = zoo.planted(name, model := llama())
    verdict = check_model(model, change, kwargs=BATCH)
    assert blamed(verdict) == {module}, str(verdict)


def test_a_bug_among_correct_changes_and_its_report(tmp_path):
    def change(model):
        zoo.everything(model)
        zoo.planted("SwiGLU's backward drops its tail", model)[1](model)

    verdict = check_model(llama(), change, kwargs=BATCH)
    title, entry, *_ = str(verdict).splitlines()
    assert (title, blamed(verdict)) == ("FAIL  1 of 9 changed modules", {"model.layers.1.mlp"})
    assert entry.startswith("  model.layers.1.mlp (LlamaMLP), grad of")
    assert "the last 8 of 96 columns" in entry
    assert "Budget used" in write_report(verdict, tmp_path / "r.html").read_text()


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_change_that_writes_over_a_weight_fails_though_both_sides_read_it(phase):
    def change(model):
        def coarsen(module, *_):
            module.weight.data.copy_(module.weight.data.bfloat16())

        layer = model.model.layers[0].mlp.up_proj
        (layer.register_forward_pre_hook if phase == "forward" else layer.register_full_backward_hook)(coarsen)

    before = copy.deepcopy(model := llama())
    verdict = check_model(model, change, kwargs=BATCH)
    assert verdict.status == "fail"
    assert "writes over 'model.layers.0.mlp.up_proj.weight'" in str(verdict)
    assert all(map(torch.equal, model.parameters(), before.parameters()))


def test_a_reference_may_write_over_its_own_weight():
    model = nn.Sequential(nn.Embedding(20, 8, max_norm=100.0), nn.Linear(8, 8), nn.SiLU())
    model[0].register_forward_pre_hook(lambda module, _: module.weight.data.clamp_(-1, 1) is None or None)

    def change(model):
        model[2].forward = lambda x: x / (1 + (-x).exp())

    assert check_model(model, change, args=[torch.arange(12)])


@pytest.mark.parametrize(("free", "words"), [(2**16, "fewer blocks"), (2**21, "fewer or shorter rows")])
def test_a_model_that_cannot_fit_is_refused_before_the_change_runs(free, words, monkeypatch):
    monkeypatch.setattr(memory_limit, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(memory_limit, "free_bytes", lambda device: free)
    ids = IDS.repeat(16, 1)
    with pytest.raises(PeatError, match=f"takes about .* free; .* would fit, so .*{words}"):
        check_model(llama(), lambda model: pytest.fail("it ran"), kwargs={"input_ids": ids, "labels": ids})


def test_a_kernel_with_no_backward_pass_gets_nothing_after_it_blamed():
    def change(model):
        model.model.layers[0].input_layernorm.register_forward_hook(lambda module, args, output: output.detach())

    verdict = check_model(llama(), change, kwargs=BATCH)
    assert {(f.layer, f.kind) for f in verdict.findings} == {("model.layers.0.input_layernorm", "missing_gradient")}


def test_the_same_fault_in_every_block_is_one_entry_and_the_patch_is_undone():
    plain = modeling_llama.apply_rotary_pos_emb

    def change(model):
        modeling_llama.apply_rotary_pos_emb = lambda q, k, cos, sin: plain(q, k, cos, -sin)

    verdict = check_model(llama(), change, kwargs=BATCH)
    assert blamed(verdict) == {"model.layers.0.self_attn", "model.layers.1.self_attn"}
    assert str(verdict).count("(LlamaAttention)") == 1
    assert modeling_llama.apply_rotary_pos_emb is plain


def test_nothing_of_the_users_is_changed():
    model = llama(attention_dropout=0.5)
    model(**BATCH).loss.backward()
    weights, gradients = copy.deepcopy(model.state_dict()), {n: p.grad.clone() for n, p in model.named_parameters()}
    marks, state, forward = footprint(model), torch.get_rng_state(), modeling_llama.LlamaRMSNorm.forward

    def change(copy):
        modeling_llama.LlamaRMSNorm.forward = zoo._fused_rms_norm
        nn.init.normal_(copy.lm_head.weight)

    verdict = check_model(model, change, kwargs=BATCH)
    assert "dropout was turned off in 2 modules" in str(verdict)
    assert verdict.status == "fail"
    assert same_bits(weights, model.state_dict())
    assert same_bits(gradients, {name: parameter.grad for name, parameter in model.named_parameters()})
    assert (footprint(model), modeling_llama.LlamaRMSNorm.forward) == (marks, forward)
    assert (torch.equal(state, torch.get_rng_state()), all(part.training for part in model.modules())) == (True, True)


def test_a_flag_that_the_change_sets_holds_only_for_the_changed_model():
    class Obedient(nn.Linear):
        def forward(self, x):
            return super().forward(x if torch.get_float32_matmul_precision() == "highest" else x.half().float())

    before = read_flags()
    verdict = check_model(Obedient(8, 8), lambda _: torch.set_float32_matmul_precision("high"), args=IMAGES)
    assert (verdict.status, "allow='tf32'" in str(verdict)) == ("imprecise", True), str(verdict)
    assert "while this flag is on: torch." in str(verdict)
    assert (torch.get_float32_matmul_precision(), read_flags()) == ("highest", before)


def test_no_copy_of_the_model_outlives_the_check():
    def tensors():
        return sum(type(value) in (torch.Tensor, nn.Parameter) for value in gc.get_objects())

    model, counts = llama(), []
    for _ in range(2):
        check_model(model, zoo.everything, kwargs=BATCH)
        counts.append(tensors())
    assert counts[0] == counts[1]


def test_a_module_that_stays_bit_identical_costs_no_budget(monkeypatch):
    replayed, plain = [], cases.expect
    monkeypatch.setattr(cases, "expect", lambda call, *rest: replayed.append(call.op.name) or plain(call, *rest))
    check_model(llama(), scaled("model.norm"), kwargs=BATCH)
    assert set(replayed) == {"LlamaRMSNorm"}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "vocab_size": 99}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, attn_implementation="eager")
    return seeded(lambda: transformers.T5ForConditionalGeneration(config))


def mixtral(experts):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, experts_implementation=experts)
    return seeded(lambda: transformers.MixtralForCausalLM(config))


def checkpointed(reentrant):
    (model := llama(use_cache=False)).gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def lora():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False)
    return seeded(lambda: peft.get_peft_model(llama(), config))


REAL = {
    "T5": (t5, "decoder.block.0.layer.1.layer_norm"),
    "MoE": (lambda: mixtral("eager"), "model.layers.0.mlp.experts"),
    "grouped MoE": (lambda: mixtral("grouped_mm"), "model.layers.0.mlp.experts"),
    "LoRA": (lora, "base_model.model.model.layers.1.self_attn.q_proj.lora_B.default"),
    "checkpointing": (lambda: checkpointed(False), "model.layers.0.mlp"),
    "reentrant checkpointing": (lambda: checkpointed(True), "model.layers.0.mlp"),
    "autocast": (llama, "model.layers.1.mlp.up_proj"),
    "padding": (llama, "model.layers.1.self_attn.o_proj"),
}


@pytest.mark.parametrize("name", REAL)
def test_real_models(name, device):
    if name == "grouped MoE" and device != "cpu":
        pytest.skip("there Mixtral counts with an op that the CPU has no kernel for")
    if "MoE" in name and not HAS_TRANSFORMERS_5:
        pytest.skip("needs transformers 5")
    build, module = REAL[name]
    kept = torch.arange(24) >= torch.tensor([[0], [9]])
    labels = IDS.where(kept.roll(1, 1) & kept, -100)
    batch = BATCH | ({"attention_mask": kept.long(), "labels": labels} if name == "padding" else {})

    def right(model):
        zoo.sdpa(model)
        zoo.fused_norms(model)

    def wrong(model):
        right(model)
        scaled(module)(model)

    with torch.autocast("cpu", torch.bfloat16, enabled=name == "autocast"):
        passed, failed = (check_model(build(), change, kwargs=batch) for change in (right, wrong))
    assert passed.status == "pass", str(passed)
    assert blamed(failed) == {module}, str(failed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.skipif(not HAS_TRANSFORMERS_5, reason="needs transformers 5")
@pytest.mark.cpu_only  # on any other device, Mixtral counts with an op that the CPU has no kernel for
def test_grouped_experts_against_a_loop(dtype, order):
    first, second = ("eager", "grouped_mm")[::order]
    verdict = check_model(
        mixtral(first).to(dtype), lambda model: model.set_experts_implementation(second), kwargs=BATCH
    )
    assert (verdict.status, verdict.coverage.layers) == ("pass", 2), str(verdict)


def cnn():
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.3))

    return seeded(lambda: nn.Sequential(block(), block(), nn.Flatten(), nn.Linear(256, 3)))


IMAGES = [torch.randn(8, 4, 8, 8, generator=torch.Generator().manual_seed(0))]


def test_batch_norms_buffers_are_judged():
    def forgetful(model):
        zoo.fused_norms(model)
        model[1][1].momentum = 0.11

    assert check_model(cnn(), zoo.fused_norms, args=IMAGES).status == "pass"
    wrong = check_model(cnn(), forgetful, args=IMAGES)
    assert {(f.layer, f.output) for f in wrong.findings} == {("1.1", "running_mean"), ("1.1", "running_var")}


class FusedGateUp(nn.Module):
    def __init__(self, mlp, swapped):
        super().__init__()
        self.both = nn.Parameter(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        self.down_proj, self.swapped = mlp.down_proj, swapped

    def forward(self, hidden):
        gate, up = F.linear(hidden, self.both).chunk(2, -1)[:: -1 if self.swapped else 1]
        return self.down_proj(gate * gate.sigmoid() * up)


@pytest.mark.slow
@pytest.mark.parametrize("swapped", [False, True])
def test_fused_parameters_are_reported_as_not_compared(swapped):
    def change(model):
        model.model.layers[0].mlp = FusedGateUp(model.model.layers[0].mlp, swapped)

    verdict = check_model(llama(), change, kwargs=BATCH)
    assert blamed(verdict) == ({"model.layers.0.mlp"} if swapped else set()), str(verdict)
    assert "not compared: 'model.layers.0.mlp.gate_proj.weight', 'model.layers.0.mlp.up_proj.weight'" in str(verdict)


def test_a_weight_that_is_folded_into_the_next_layer_accuses_nobody():
    def fold(model):
        model.lm_head.weight.data *= model.model.norm.weight
        model.model.norm.weight.data.fill_(1)

    nn.init.uniform_((model := llama()).model.norm.weight, 1.5, 3)
    assert check_model(model, fold, kwargs=BATCH).status == "pass"


@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_a_change_that_returns_no_logits(factor):
    def forward(self, input_ids, labels):
        hidden = self.model(input_ids=input_ids).last_hidden_state[:, :-1]
        logits = hidden @ on_gradient(self.lm_head.weight, lambda gradient: factor * gradient).T
        loss = (logits.logsumexp(-1) - logits.gather(-1, labels[:, 1:, None])[..., 0]).mean()
        return transformers.modeling_outputs.CausalLMOutputWithPast(loss=loss)

    verdict = check_model(llama(), lambda model: setattr(model, "forward", MethodType(forward, model)), kwargs=BATCH)
    assert "does not return 'output.logits'" in str(verdict)
    assert {(f.layer, f.output) for f in verdict.findings if f.severity != "note"} == (
        {("", "grad of lm_head.weight")} if factor != 1 else set()
    )


class OverwritesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / (1 / 3)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(3)


class Tripled(nn.Module):
    def forward(self, x):
        return 3 * x


class Residual(nn.Module):
    def __init__(self, skip):
        super().__init__()
        self.first, self.triple, self.skip = nn.Linear(8, 8), Tripled(), skip

    def forward(self, x):
        y = self.first(x)
        early = y.tanh()
        return (early + self.triple(y) if self.skip else self.triple(y)).sin()


@pytest.mark.parametrize("skip", [False, True])
def test_an_overwritten_gradient_fails_only_where_another_branch_needs_it(skip):
    def change(model):
        model.triple.forward = OverwritesGradient.apply

    verdict = check_model(seeded(lambda: Residual(skip)), change, args=[IMAGES[0][0, 0]])
    assert (blamed(verdict), verdict.status) == (({"triple"}, "fail") if skip else (set(), "pass"))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_narrowed_down_by_its_blocks(in_place):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is F.gelu or getattr(node.target, "__name__", "") == "gelu":
                node.kwargs = {"approximate": "tanh"}
        graph.recompile()
        return graph

    def block(activation):
        return nn.TransformerEncoderLayer(8, 2, 16, 0.0, activation)

    model = seeded(lambda: nn.Sequential(block("relu"), block("gelu"), block("relu")))
    change = (lambda m: m.compile(backend=backend)) if in_place else (lambda m: torch.compile(m, backend=backend))
    assert blamed(check_model(Stack(model), change, args=[IMAGES[0][0]])) == {"blocks.1"}


class Stack(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, x):
        return self.blocks(x)


def test_a_model_that_is_too_deep_for_its_dtype_says_so():
    def build():
        model = nn.Sequential(*(part for _ in range(24) for part in (nn.Linear(16, 16), Sine())))
        for layer in model[::2]:
            nn.init.normal_(layer.weight)
        return model

    def change(model):
        for sine in model[1::2]:
            sine.forward = lambda x: (x.float() - torch.pi / 2).cos().to(x.dtype)

    verdict = check_model(seeded(build).bfloat16(), change, args=[IMAGES[0].view(-1, 16).bfloat16()])
    assert (verdict.status, "too deep to be judged whole in bfloat16" in str(verdict)) == ("pass", True), str(verdict)


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


TABLE = {"activation": torch.tanh}


class Tabled(nn.Linear):
    def forward(self, x):
        return TABLE["activation"](super().forward(x))


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.rand(1)


@pytest.mark.parametrize(
    ("model", "change", "args", "message"),
    [
        (torch.tanh, torch.compile, IMAGES, "check a function with check_kernel"),
        (nn.Linear(8, 8), "compile", IMAGES, "give a function that changes a model"),
        (nn.Linear(8, 8), torch.compile, IMAGES[0], r"such as \(x,\)"),
        (nn.Linear(7, 8), torch.compile, IMAGES, "the model raises on the batch"),
        (nn.Linear(8, 8), lambda model: 1 / 0, IMAGES, "change raised"),
        (nn.Linear(8, 8), lambda model: 3, IMAGES, "change returned a int"),
        (nn.Linear(8, 8).requires_grad_(False), torch.compile, IMAGES, "unfreeze a parameter"),
        (Noisy(8, 8), torch.compile, IMAGES, "draws random numbers in eval mode too"),
        (Tabled(8, 8), lambda model: TABLE.update(activation=torch.sin), IMAGES, "altered a table"),
    ],
)
def test_bad_input(model, change, args, message):
    with pytest.raises(PeatError, match=message):
        check_model(model, change, args=args)


def test_a_changed_model_that_crashes_fails():
    verdict = check_model(cnn(), lambda model: model.append(nn.Linear(7, 7)), args=IMAGES)
    assert (verdict.status, verdict.findings[0].kind) == ("fail", "crash")


class _ForgetsItsFactor(torch.autograd.Function):
    """`x * (offset + weight)`, whose gradient of x is right only where that factor is what it began as."""

    @staticmethod
    def forward(ctx, x, weight, offset, began_as):
        ctx.save_for_backward(x)
        ctx.began_as = began_as
        return x * (offset + weight)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.began_as, (grad * ctx.saved_tensors[0]).sum(0), None, None


class _Scale(nn.Module):
    def __init__(self, start, offset, is_wrong=False):
        super().__init__()
        self.weight, self.start, self.offset = nn.Parameter(torch.full((8,), start)), start, offset
        self.is_wrong = is_wrong

    def forward(self, x):
        if self.is_wrong:
            return _ForgetsItsFactor.apply(x, self.weight, self.offset, self.start + self.offset)
        return x * self.offset + x * self.weight


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("start", "offset"), [(1.0, 0.0), (0.0, 1.0), (0.0, 0.0)])
def test_a_new_models_ones_and_zeros_hide_no_bug(start, offset, autocast):
    def build(is_wrong):
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 8), _Scale(start, offset, is_wrong), nn.Linear(8, 4)))
        nn.init.zeros_(model[2].weight)
        return model

    wrong, args = build(True), [torch.randn(16, 8)]
    with torch.autocast("cpu", enabled=autocast):
        verdict = check_model(build(False), lambda copy: wrong, args=args)
        assert check_model(build(False), lambda copy: build(False), args=args).findings[0].kind == "unchanged"
    assert (verdict.status, blamed(verdict)) == ("fail", {"1"}), str(verdict)
    assert "2 parameters of all ones or zeros were given random values" in str(verdict)
    assert same_bits(wrong.state_dict(), build(True).state_dict())


def test_a_forward_that_closes_over_its_module_runs_the_copys_weights():
    """Accelerate leaves such a closure on a model that it has trained in mixed precision."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    inner = model.forward
    model.forward = lambda x: inner(x).float()
    assert blamed(check_model(model, scaled("0"), args=(torch.randn(4, 8),))) == {"0"}
