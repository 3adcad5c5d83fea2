"""`check_model` with no twin: each promise is kept by a sound model, and broken in the module that breaks it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import HAS_TRANSFORMERS_5, same_bits
from peat_lightning import PeatError, Verdict, assert_model, check_model, write_report
from zoo.tiny_models import batch_for, build

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]
needs_5 = pytest.mark.skipif(not HAS_TRANSFORMERS_5, reason="needs transformers 5")
IDS = torch.randint(5, 50, (2, 20), generator=torch.Generator().manual_seed(0), device="cpu")


def broken(verdict):
    return {finding.kind: finding.layer for finding in verdict.findings if finding.severity == "fail"}


class Attention(nn.Module):
    def __init__(self, ahead=0, floor=-torch.inf, only=None):
        super().__init__()
        self.qkv, self.out, self.ahead, self.floor, self.only = nn.Linear(16, 48), nn.Linear(16, 16), ahead, floor, only

    def forward(self, x, position_ids):
        q, k, v = self.qkv(x).chunk(3, -1)
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1 + self.ahead)
        if self.only is not None and self.only + 1 < len(hidden):
            hidden[self.only, self.only + 1] = False
        if position_ids is not None:
            documents = (position_ids == 0).cumsum(1)
            hidden = hidden | (documents[:, :, None] != documents[:, None])
        return self.out((q @ k.mT).masked_fill(hidden, self.floor).softmax(-1) @ v)


class Writer(nn.Module):
    """It knows nothing of Hugging Face."""

    def __init__(self, middle=None, *, packs=True, keeps_masks=None):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.first, self.head = nn.Embedding(50, 16), Attention(), nn.Linear(16, 50)
        self.middle, self.packs, self.keeps_masks = middle or Attention(), packs, keeps_masks
        self.block = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.Linear(16, 16))

    def forward(self, ids, position_ids=None):
        x = self.words(ids)
        x = x + self.first(x, position_ids)
        x = x + (
            self.middle(x, position_ids if self.packs else None)
            if isinstance(self.middle, Attention)
            else self.middle(x)
        )
        if self.keeps_masks is None:
            return self.head(self.block(x))
        return self.head(checkpoint(self.block, x, use_reentrant=False, preserve_rng_state=self.keeps_masks))


class Centred(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        return x - x.mean(self.axis, keepdim=True) / 1000


def test_a_plain_module_is_left_as_it_was():
    model, state = Writer(), torch.get_rng_state()
    before = copy.deepcopy(model.state_dict())
    assert assert_model(model, args=(IDS,), causal=True).coverage.stages == ("independence", "causality")
    assert "causality (give causal=True if it is)" in str(assert_model(model, args=(IDS,)))
    assert (model.training, torch.get_rng_state().equal(state)) == (True, True)
    assert same_bits(model.state_dict(), before)


@pytest.mark.parametrize(
    ("middle", "promise"),
    [
        (lambda: Attention(ahead=1), "causality"),
        (lambda: Centred(1), "causality"),
        (lambda: Centred(0), "independence"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_leak_is_placed(middle, promise, dtype):
    verdict = check_model(model := Writer(middle()).to(dtype), args=(IDS,), causal=True)
    assert (broken(verdict), verdict.waivers) == ({promise: "middle"}, (promise,)), str(verdict)
    assert_model(model, args=(IDS[:1],), causal=True, allow=promise)


@settings(max_examples=10)
@given(st.integers(0, 18))
def test_a_leak_of_one_position_into_one_other(position):
    verdict = check_model(Writer(Attention(only=position)), args=(IDS,), causal=True)
    assert (broken(verdict), f"at position {position} " in str(verdict)) == ({"causality": "middle"}, True), str(
        verdict
    )


def test_scores_that_outgrow_a_finite_mask(tmp_path):
    """minGPT#75."""
    assert_model(model := Writer(Attention(floor=-1e4)), args=(IDS,), causal=True)
    model.middle.qkv.weight.data *= 200
    verdict = check_model(model, args=(IDS,), causal=True)
    assert broken(verdict) == {"causality": "middle"}
    assert str(Verdict.from_dict(verdict.to_dict())) == str(verdict)
    write_report(verdict, tmp_path / "report.html")
    assert "Which inputs move which outputs" in (tmp_path / "report.html").read_text()


def test_packed_documents():
    """As in slime#1686, one kind of layer is not told where they begin."""
    batch = {"args": (IDS,), "kwargs": {"position_ids": torch.cat([torch.arange(8), torch.arange(12)]).expand(2, -1)}}
    assert "packing" in assert_model(Writer(), **batch, causal=True).coverage.stages
    assert broken(check_model(Writer(packs=False), **batch, causal=True)) == {"packing": "middle"}


def test_checkpointing_that_draws_other_masks():
    """OLMo-core#828."""
    assert "checkpointing" in assert_model(Writer(keeps_masks=True), args=(IDS,)).coverage.stages
    assert broken(check_model(Writer(keeps_masks=False), args=(IDS,))) == {"checkpointing": "block.2"}


def test_torchs_own_encoder_and_its_mask():
    class Forgetful(nn.TransformerEncoderLayer):
        def forward(self, src, src_key_padding_mask=None):
            return super().forward(src)

    batch = {"args": (torch.randn(2, 9, 16),), "kwargs": {"src_key_padding_mask": torch.arange(9).expand(2, -1) > 6}}
    assert "padding" in assert_model(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), **batch).coverage.stages
    assert broken(check_model(Forgetful(16, 2, 32, batch_first=True), **batch)) == {"padding": "self_attn"}


@needs_5
@pytest.mark.parametrize(
    ("name", "promises"),
    [
        ("MistralForCausalLM", "independence causality padding cache loss checkpointing"),
        ("BertForMaskedLM", "independence padding loss checkpointing"),
        ("T5ForConditionalGeneration", "independence causality padding cache loss checkpointing"),
    ],
)
def test_sound_models_of_hugging_faces(name, promises):
    batch = batch_for(model := build(name))
    batch["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [20]])).long()
    verdict = assert_model(model, kwargs=batch | {"labels": batch.get("decoder_input_ids", batch["input_ids"]).clone()})
    assert (verdict.coverage.stages, verdict.coverage.left_out) == (
        tuple(promises.split()),
        ("packing (the batch is not packed)",),
    )


@needs_5
def test_a_cache_that_is_wrong_only_for_several_tokens():
    """As in transformers#45513."""

    def forget(_, args, kwargs):
        cache, length = kwargs.get("cache", kwargs.get("past_key_values")), kwargs["hidden_states"].shape[1]
        if cache is not None and cache.get_seq_length(1) and length > 1:
            cache.layers[1].values = cache.layers[1].values * 0

    model = build("LlamaForCausalLM")
    model.model.layers[1].self_attn.register_forward_pre_hook(forget, with_kwargs=True)
    verdict = check_model(model, kwargs=batch_for(model))
    assert (broken(verdict), "tokens come at once" in str(verdict)) == ({"cache": "model.layers.1.self_attn"}, True)


@needs_5
def test_a_loss_that_shifts_twice():
    """As in transformers#46784."""

    def loss(logits, labels, **_):
        return F.cross_entropy(logits[:, :-2].flatten(0, 1), labels[:, 2:].flatten())

    (model := build("LlamaForCausalLM")).loss_function = loss
    assert "it shifts its labels once too often" in str(check_model(model, kwargs=batch_for(model)))


def test_what_cannot_be_judged():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.randn(())

    assert check_model(Noisy(4, 4), args=(torch.randn(3, 4),)).status == "inconclusive"
    with pytest.raises(PeatError, match="raises on the batch"):
        check_model(nn.Linear(4, 4), args=(IDS,))
    with pytest.raises(PeatError, match="causality"):
        check_model(Writer(), args=(IDS,), allow="future")
    with pytest.raises(PeatError, match="checked alone"):
        check_model(Writer(), torch.compile, args=(IDS,), causal=True)


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.words, self.memory = nn.Embedding(50, 8), nn.LSTM(8, 8, 2, **options)

    def forward(self, ids):
        return self.memory(self.words(ids))


def test_two_layers_are_not_two_rows_and_a_leak_may_go_forwards_through_the_batch():
    assert_model(Recurrent(batch_first=True), args=(IDS,), causal=True)
    assert broken(check_model(Recurrent(), args=(IDS,), causal=True)) == {"independence": "memory"}


def test_a_mean_that_counts_its_padding():
    class Pooling(nn.Embedding):
        def forward(self, ids, attention_mask):
            return super().forward(ids).mean(1)

    assert "padding" in broken(check_model(Pooling(50, 8), args=(IDS, torch.ones_like(IDS))))


def test_the_users_optimizer_and_generators_are_left_alone():
    class Drawing(nn.Linear):
        def forward(self, x):
            random.random()
            return super().forward(x)

    model, steps, state = Drawing(4, 4), [], random.getstate()
    model.weight.register_post_accumulate_grad_hook(steps.append)
    assert_model(model, args=(torch.randn(3, 4),))
    assert_model(model, copy.deepcopy(model), args=(torch.randn(3, 4),))
    assert (steps, model.weight.grad, random.getstate()) == ([], None, state)


def test_a_model_that_gives_only_its_last_position_is_not_called_causal():
    class Last(Writer):
        def forward(self, ids):
            return super().forward(ids)[:, -1]

    assert check_model(Last(), args=(IDS,), causal=True).status == "inconclusive"


@needs_5
def test_tables_that_were_rounded_apart_are_no_fault_of_the_cache():
    assert_model(model := build("MiniMaxForCausalLM").bfloat16(), kwargs=batch_for(model))
