"""A baseline holds wherever the same steps are taken, and names what differs where they are not."""

import subprocess
import sys
import zlib
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from paths import FIXTURES
from peat_lightning import PeatError, assert_training, check_training, save_baseline
from small_training import X, Y, looping, small
from zoo.hugging_face import padded, samples

pytestmark = pytest.mark.filterwarnings("ignore")
cpu_only = pytest.mark.cpu_only
STORED = FIXTURES / "baseline-v1.peat"


def llama(parts=2, by_tokens=True, patch=None, seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=97, **sizes, **settings)).train()
    patch and patch(model)
    optimizer, rows = torch.optim.AdamW(model.parameters(), 1e-3), samples("LlamaForCausalLM", 24)
    for step in (rows[start : start + 8] for start in (0, 8, 16)):
        batches = [
            padded(sorted(step, key=lambda row: len(row["labels"]))[i * 8 // parts :][: 8 // parts])
            for i in range(parts)
        ]
        counts = [int((batch["labels"][:, 1:] >= 0).sum()) for batch in batches]
        for batch, count in zip(batches, counts, strict=True):
            (model(**batch).loss * (count / sum(counts) if by_tokens else 1 / parts)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def of_llama(tmp_path_factory):
    return save_baseline(llama, tmp_path_factory.mktemp("baseline") / "llama.peat")


@cpu_only
@pytest.mark.parametrize("change", [{"attn_implementation": "eager"}, {"parts": 1}, {"seed": 5}], ids=str)
def test_the_same_steps_pass(of_llama, change):
    assert_training(partial(llama, **change), reference=of_llama)


def other_scaling(model):
    model.model.layers[1].self_attn.scaling *= 4


def other_positions(model):
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(
        lambda _, args, given: (args, given | {"position_embeddings": given["position_embeddings"][::-1]}),
        with_kwargs=True,
    )


def other_activation(model):
    model.model.layers[0].mlp.act_fn = nn.GELU()


@cpu_only
@pytest.mark.parametrize(
    ("change", "kind", "layer", "words"),
    [
        ({"rms_norm_eps": 1e-5}, "module", "model.layers.0.input_layernorm", "1e-05 here and 1e-06 in the baseline"),
        ({"patch": other_scaling}, "module", "model.layers.1.self_attn", "its scaling is 1 here and 0.25"),
        (
            {"patch": other_positions},
            "module",
            "model.layers.1.self_attn",
            "before it calls model.layers.1.self_attn.o_",
        ),
        ({"patch": other_activation}, "module", "model.layers.0.mlp.act_fn", "(GELU) is the first module"),
        ({"initializer_range": 0.04}, "first_values", "model.embed_tokens.weight", "drawn at another scale"),
        ({"by_tokens": False}, "mean_of_means", None, "the loss is probably a mean of means"),
    ],
    ids=["epsilon", "scaling", "positions", "activation", "initial scale", "mean of means"],
)
def test_a_difference_is_named(of_llama, change, kind, layer, words):
    verdict = check_training(partial(llama, **change), reference=of_llama)
    first = verdict.findings[0]
    assert (first.kind, first.layer if layer else None, words in first.message) == (kind, layer, True), str(verdict)


@cpu_only
def test_an_upgrade_that_mends_a_mean_of_means_is_named_with_its_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(np, "__version__", "1.0")
        save_baseline(partial(llama, by_tokens=False), tmp_path / "old.peat")
    verdict = check_training(llama, reference=tmp_path / "old.peat")
    assert "the baseline's loss is a mean of means" in verdict.findings[0].message
    assert f"changed since the baseline: numpy from 1.0 to {np.__version__}" in verdict.hints


@cpu_only
def test_it_is_small_and_holds_no_tokens(of_llama):
    stored = zlib.decompress(of_llama.read_bytes().partition(b"\n")[2])
    rows = [np.array(row["input_ids"][:4]) for row in samples("LlamaForCausalLM", 24)]
    assert (of_llama.stat().st_size < 2**18, [row for row in rows if row.tobytes() in stored]) == (True, [])


def starting(change=lambda model: None, clip=5.0):
    """As under LoRA and in a warm-up, its first step leaves some weights as they are."""
    model = small()
    with torch.no_grad():
        model[2].weight.zero_()
        change(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
    for x, y in zip(X.split(16), Y.split(16), strict=True):
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


@pytest.mark.slow
@cpu_only
def test_weights_that_stand_still_pass_and_what_three_steps_do_not_show_fails(tmp_path):
    assert_training(starting, reference=(path := save_baseline(starting, tmp_path / "a.peat")))
    changes = {
        "begins at 1.05 times": {"change": lambda model: model[0].weight.mul_(1.05)},
        "'2.bias' begins at -4.6": {"change": lambda model: model[2].bias.normal_(-4.6, 0.001)},
        "is 50 here and 5 in the baseline": {"clip": 50.0},
    }
    for words, change in changes.items():
        assert words in str(check_training(partial(starting, **change), reference=path))
    assert "1.05 times" in str(check_training(partial(starting, **changes["begins at 1.05 times"]), reference=starting))


def stored_loop(device="cpu", lr=0.01, decay=0.01, dtype=torch.float32, shift=0):
    """The fixture of format 1 is this run's, so it never changes."""
    model = small(nn.BatchNorm1d(16)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay)
    for x, y in zip(X.roll(shift, 0).split(16), Y.split(16), strict=True):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(x.to(device)).float(), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_stored_baseline_from_a_cpu_holds_on_this_device(device):
    assert assert_training(partial(stored_loop, device), reference=STORED).coverage.device == device


@pytest.mark.parametrize(
    ("change", "status", "kind"),
    [
        ({"lr": 0.0101}, "fail", "learning_rate"),
        ({"decay": 0.0}, "fail", "weight_decay"),
        ({"shift": 1}, "inconclusive", "unjudged"),
        pytest.param({"dtype": torch.bfloat16}, "imprecise", "imprecise", marks=cpu_only),
    ],
    ids=str,
)
def test_a_stored_baseline_still_tells(change, status, kind, device):
    verdict = check_training(partial(stored_loop, device, **change), reference=STORED)
    assert (verdict.status, verdict.findings[0].kind) == (status, kind), str(verdict)


@cpu_only
def test_a_model_that_the_function_closes_over_is_put_back(tmp_path):
    model = small()
    before = {name: own.clone() for name, own in model.state_dict().items()}
    assert_training(train := looping(lambda: model), reference=save_baseline(train, tmp_path / "a.peat"))
    assert all(torch.equal(own, before[name]) for name, own in model.state_dict().items())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "is not a file; save it"),
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:-9], "is cut off"),
        (lambda whole: whole[:40] + b"\xff" * 9 + whole[49:], "is damaged"),
        (lambda whole: whole.replace(b"baseline 1", b"baseline 2"), "has format 2, .* upgrade"),
        (lambda whole: b"PK\3\4 a checkpoint", "is no baseline"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda whole: whole.partition(b"\n")[0] + b"\n" + zlib.compress(b"\x81\xa1a\x01"), "is damaged"),
    ],
)
def test_a_bad_file_gets_a_clear_error(content, words, tmp_path):
    content and (tmp_path / "a.peat").write_bytes(content(STORED.read_bytes()))
    with pytest.raises(PeatError, match=words):
        check_training(stored_loop, reference=tmp_path / "a.peat")


@cpu_only
def test_nothing_but_a_baseline_is_replaced_and_only_by_a_run_that_repeats(tmp_path):
    (path := tmp_path / "model.pt").write_text("weights")
    with pytest.raises(PeatError, match="is no baseline"):
        save_baseline(stored_loop, path)
    (old := tmp_path / "old.peat").write_bytes(STORED.read_bytes())
    factors = iter(range(1, 99))
    with pytest.raises(PeatError, match="no baseline was saved"):
        save_baseline(looping(loss=lambda model, x, y: next(factors, 1) * F.cross_entropy(model(x), y)), old)
    assert (path.read_text(), old.read_bytes(), len([*tmp_path.iterdir()])) == ("weights", STORED.read_bytes(), 2)


TEST = """
import torch
from peat_lightning import assert_training

def train():
    optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 2)).parameters(), 0.1)
    for x in torch.arange(48.0).view(3, 4, 4).sin():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

def test_training():
    assert_training(train, reference="train.peat")
"""


@cpu_only
@pytest.mark.slow
@pytest.mark.cpu_only
def test_pytest_writes_it_anew(tmp_path):
    (tmp_path / "test_own.py").write_text(TEST)
    (tmp_path / "train.peat").write_bytes(STORED.read_bytes())
    runs = (subprocess.run([sys.executable, "-m", "pytest", *own], cwd=tmp_path) for own in ([], ["--peat-update"]))
    assert [run.returncode for run in runs] == [1, 0]
    assert (tmp_path / "train.peat").read_bytes() != STORED.read_bytes()
