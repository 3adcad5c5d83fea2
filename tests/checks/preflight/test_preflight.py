"""`peat preflight` on unedited scripts, and `--shrink`."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import tiny
from command import peat
from paths import ROOT
from peat_lightning import check_training
from peat_lightning.checks.training.shrinking.configs import shrunk
from small_training import looping

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_tmp_path")]
EXAMPLES = ROOT / "examples"
#: Its attention has no mask, and its ranks load the same batches.
PEEKING = """
import os, torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, ids, targets):
        x = self.tokens(ids)
        return self.head(x + nn.functional.scaled_dot_product_attention(x, x, x))

torch.manual_seed(0)
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters())
for rows in torch.randint(20, (6, 4, 13)):
    ids, targets = rows[:, :-1], rows[:, 1:]
    nn.functional.cross_entropy(model(ids, targets).flatten(0, 1), targets.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
FOR_A_CLUSTER = """
import torch, transformers
settings = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, bf16=True, tf32=True, optim="paged_adamw_8bit"
)
model = transformers.AutoModelForCausalLM.from_pretrained("llama-70b", attn_implementation="flash_attention_2")
rows = torch.randint(500, (32, 8), generator=torch.Generator().manual_seed(0))
transformers.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
"""


@pytest.mark.slow
def test_each_check_has_a_row_and_the_worst_comes_first():
    Path("train.py").write_text(PEEKING)
    ran = peat("preflight", "train.py", "--processes", 2, "--json", "--report", "report.html")
    found = json.loads(ran.out)
    rows = [(name, [own["kind"] for own in verdict["findings"]]) for name, verdict in found["checks"].items()]
    assert (ran.code, rows) == (1, [("data", ["same_samples"]), ("model", ["causality"]), ("steps", [])]), ran
    assert (found["ran"], [*found["not_checked"]]) == (["ran in fp32 on cpu with DDP on 2 ranks"], ["resume"])
    assert "every rank saw the same samples" in Path("report.html").read_text()


@pytest.mark.slow
def test_a_loop_that_was_not_told_how_to_resume_is_not_failed_for_it():
    ran = peat("preflight", command := f"{EXAMPLES / 'resuming.py'} --out {{folder}}")
    assert (ran.code, "give --again" in ran.out, "give --reference" in ran.out) == (0, True, True), ran
    ran = peat("preflight", command, "--again=--resume")
    assert (ran.code, "bit for bit" in ran.out, [*Path().iterdir()]) == (0, True, []), ran


@pytest.mark.slow
@pytest.mark.parametrize(("name", "processes"), [("resnet", 2), ("t5", 1), ("llama", 2)])
def test_each_recipe_passes_and_resumes_exactly(name, processes, tmp_path):
    if name == "resnet":
        images = tiny.write_images(tmp_path / "images", training=8 * processes)
        flags = f"--model mobilenet_v1 --data {images} --observe classifier*"
    else:
        flags = f"--model {tiny.write_model(tmp_path / 'model', name)} --data {tiny.write_conll(tmp_path / 'a.txt')}"
    flags += " --batch-size 2 --epochs 3 --save-every 1000 --resume --out out"
    ran = peat(
        "preflight", f"{sys.executable} -m peat_lightning.recipes.{name} {flags}", "--processes", processes, "--json"
    )
    checks, wanted = json.loads(ran.out)["checks"], {"resume", "data", "model", *["steps"] * (processes > 1)}
    assert (ran.code, {*checks}, Path("out").exists()) == (0, wanted, False), ran.out
    assert checks["resume"]["reason"] == "the same steps, bit for bit"


@pytest.fixture
def cluster(in_tmp_path):
    """A folder with the configuration of a model of 70 billion parameters, and no weights."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(num_hidden_layers=80, vocab_size=500, **sizes).save_pretrained("llama-70b")
    Path("train.py").write_text(FOR_A_CLUSTER)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_clusters_command_is_shrunk_and_says_what_could_not_run():
    ran = peat("check-training", "train.py", "--shrink", "--processes", 8)
    assert (ran.code, "on 2 ranks, shrunk" in ran.out, "was shrunk from 68,4" in ran.out) == (0, True, True), ran
    assert all(own in ran.out for own in ("flash_attention_2 (", "TF32 (", "paged_adamw_8bit (", "8 ranks (2 ran)"))


@pytest.mark.usefixtures("cluster")
def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(monkeypatch):
    Path("train.py").write_text(FOR_A_CLUSTER.replace("bf16=True, tf32=True", "use_cpu=True"))
    transformers.LlamaConfig(hidden_size=2**16, num_hidden_layers=999).save_pretrained("llama-70b")
    ran = peat("preflight", "train.py")
    assert (ran.code, "will not fit" in ran.err, "--shrink" in ran.err) == (2, True, True), ran


@pytest.mark.parametrize(
    "kind", ["llama", "qwen3_moe", "gemma3_text", "gpt2", "t5", "bert", "deepseek_v3", "gpt_oss", "phi3"]
)
def test_a_shrunk_model_is_small_and_takes_the_same_tokens(kind):
    config = shrunk(usual := transformers.AutoConfig.for_model(kind))
    model, ids = transformers.AutoModel.from_config(config), torch.tensor([[1, 2, usual.vocab_size - 1]])
    assert model(input_ids=ids, **{"decoder_input_ids": ids} if kind == "t5" else {})[0].isfinite().all()
    assert model.num_parameters(exclude_embeddings=True) < 3e6
    assert {*(getattr(config, "layer_types", None) or ())} == {*(getattr(usual, "layer_types", None) or ())}


def test_no_run_reaches_a_tracker_that_the_script_names_itself(tmp_path):
    wandb, mlflow, hub = map(pytest.importorskip, ("wandb", "mlflow", "huggingface_hub"))
    (store := tmp_path / "store").mkdir()
    seen = []

    def train():
        with wandb.init(mode="offline", dir=tmp_path) as run:
            hub.HfApi("http://127.0.0.1:9").upload_folder(repo_id="a/b", folder_path=store)
            mlflow.MlflowClient(store.as_uri()).create_run("0")
            seen.append((run.disabled, [*store.iterdir()]))
        looping()()

    assert check_training(train, reference=looping())
    assert (seen, wandb.run, wandb.sdk.wandb_setup.singleton().settings.mode) == ([(True, [])], None, "online")
    wandb.teardown()


SAVES_AND_NEVER_LOADS = """
import numpy, torch
from accelerate import Accelerator

torch.default_generator.manual_seed(0)
model, accelerator = torch.nn.Linear(600, 600), Accelerator()
torch.save(model.state_dict(), "first.pt")
torch.from_file("old.bin", shared=True, size=1).fill_(1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for step in range(5):
    accelerator.backward(model(torch.tensor(numpy.random.rand(4, 600)).float()).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    accelerator.save_state("state")
"""


@pytest.mark.slow
def test_a_loop_under_accelerate_is_not_failed_for_starting_anew_and_leaves_no_first_checkpoint():
    Path("train.py").write_text(SAVES_AND_NEVER_LOADS)
    Path("old.bin").write_bytes(bytes(4))
    ran = peat("preflight", "train.py")
    assert (ran.code, "give --again" in ran.out) == (0, True), ran
    assert ({path.name for path in Path().iterdir()}, Path("old.bin").read_bytes()) == (
        {"train.py", "old.bin"},
        bytes(4),
    )
