"""A check of a training set-up changes no file that was there before it, and uses up no stream."""

import copy
import os
import shutil
import sqlite3
import subprocess
import threading
import time
from contextlib import closing
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import safetensors
import tokenizers
import torch
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import save_file

from peat_lightning import assert_training, check_training
from peat_lightning.step.files.overlay import Overlay
from peat_lightning.step.files.protecting import protecting
from small_training import Classifier, X, Y, fit, loader, looping
from zoo.hugging_face import padded, samples, trainer_of

pytestmark = pytest.mark.cpu_only
LLAMA = "LlamaForCausalLM"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_finished_runs_only_checkpoint_outlives_save_total_limit(tmp_path):
    def train(**options):
        trainer_of(LLAMA, folder=tmp_path, save_total_limit=1, **options).train()

    train(max_steps=2, save_steps=2)
    before = contents(tmp_path)
    assert "checkpoint-2/model.safetensors" in before
    assert_training(lambda: train(max_steps=4, save_steps=1), reference=lambda: train(max_steps=4, save_steps=1))
    assert contents(tmp_path) == before


def test_our_stop_saves_nothing_over_last_ckpt(tmp_path):
    def train(**options):
        saving = ModelCheckpoint(tmp_path, save_last=True, save_on_exception=True, enable_version_counter=False)
        fit(Classifier(), callbacks=[saving], enable_checkpointing=True, **options)

    train(max_epochs=5)
    before = contents(tmp_path)
    assert_training(lambda: train(accumulate_grad_batches=2))
    assert (contents(tmp_path), torch.load(tmp_path / "last.ckpt")["global_step"]) == (before, 40)


def in_a_thread(path):
    threading.Thread(target=lambda: (time.sleep(0.2), path.write_text("late"))).start()


def in_a_database(path):
    with closing(sqlite3.connect(path.with_name("runs.db"))) as database, database:
        database.execute("insert into runs values (1)")


def mkdir(path):
    path.mkdir()
    return path


def atomically(path):
    path.with_suffix(".part").write_text("new")
    path.with_suffix(".part").replace(path)


HARMS = {
    "torch.save": lambda path: torch.save({}, path),
    "safetensors": lambda path: save_file({"a": torch.ones(1)}, path),
    "numpy": lambda path: np.save(path, np.ones(3)),
    "appending": lambda path: path.open("a").close() or path.write_text(path.read_text() + "more"),
    "rmtree": lambda path: shutil.rmtree(path.parent) or path.parent.mkdir(),
    "a renamed folder": lambda path: path.parent.rename(path.parent.with_name("old")),
    "a shell": lambda path: subprocess.run(f"rm -rf {path.parent}/*", shell=True, check=True),
    "a rename over it": atomically,
    "a thread": in_a_thread,
    "a database": in_a_database,
    "a rename over one that was removed": lambda path: path.unlink() or atomically(path),
    "savetxt": lambda path: np.savetxt(path, [1.0]),
    "a fast tokenizer": lambda path: tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(path)),
    "parquet": lambda path: pd.DataFrame({"a": [1]}).to_parquet(path),
    "a script": lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(str(path)),
    "a picture": lambda path: torchvision.io.write_png(torch.zeros(3, 2, 2, dtype=torch.uint8), str(path)),
}


@pytest.mark.parametrize("harm", HARMS)
def test_whatever_a_finally_block_does(harm, tmp_path):
    (path := tmp_path / "run/last.npy").parent.mkdir()
    path.write_text("step 40")
    with closing(sqlite3.connect(path.with_name("runs.db"))) as database:
        database.execute("create table runs (step)")
    before = contents(tmp_path)

    def train():
        try:
            looping()()
        finally:
            HARMS[harm](path)

    assert_training(train, reference=train)
    assert contents(tmp_path) == before


NAMES = st.sampled_from(["a", "b", "d", "d/a", "d/c", "e", "e/a"])
ACTIONS = {
    "write": lambda first, _: first.write_text("written"),
    "append": lambda first, _: first.write_text(first.read_text() + "+"),
    "unlink": lambda first, _: first.unlink(),
    "rmtree": lambda first, _: shutil.rmtree(first),
    "copy": shutil.copyfile,
    "move": lambda first, second: first.is_file() and not second.is_dir() and first.replace(second),
}


@given(st.lists(st.tuples(st.sampled_from(list(ACTIONS)), NAMES, NAMES), max_size=6))
def test_a_side_sees_its_own_changes_and_the_user_sees_none(tmp_path_factory, actions):
    def acted(root):
        outcomes = []
        for action, first, second in actions:
            try:
                outcomes.append(ACTIONS[action](root / first, root / second) and None)
            except OSError:
                outcomes.append("refused")
        return outcomes, contents(root)

    real, protected = (tmp_path_factory.mktemp("files") for _ in range(2))
    for root in (real, protected):
        (root / "d").mkdir()
        for name in ("a", "d/a", "d/c"):
            (root / name).write_text(name)
    before, overlay = contents(protected), Overlay(tmp_path_factory.mktemp("ours") / "files")
    with protecting(overlay):
        seen = acted(protected)
    assert seen == acted(real)
    assert before.items() <= contents(protected).items()


def test_nothing_stays_patched():
    functions = open, os.remove, torch.load, Path.open, lightning.Trainer.fit, transformers.Trainer.train
    assert_training(lambda: fit(Classifier(), accumulate_grad_batches=2))
    assert functions == (open, os.remove, torch.load, Path.open, lightning.Trainer.fit, transformers.Trainer.train)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


def test_a_trainers_one_pass_stream_is_not_used_up():
    built, stream = trainer_of(LLAMA, max_steps=5), Stream(samples(LLAMA))
    assert_training(transformers.Trainer(built.model, built.args, padded, stream))
    assert list(stream) == samples(LLAMA)


def test_nor_is_lightnings():
    stream = Stream(loader().dataset)
    assert_training(lambda: fit(Classifier(), torch.utils.data.DataLoader(stream, 4), accumulate_grad_batches=2))
    assert len(list(stream)) == 64


def test_what_is_written_before_training_stays_only_if_it_is_large(tmp_path):
    """A script may refuse a folder that holds its configuration already."""
    downloads = []

    def train():
        os.chdir(tmp_path)
        Path("config.yaml").open("x").close()
        if not Path("data").exists():
            downloads.append((mkdir(Path("data")) / "part").write_bytes(bytes(2**20)))
            Path("data/labels").write_text("cat")
        looping()()

    folder = Path.cwd()
    assert_training(train, reference=train)
    assert ({*contents(tmp_path)}, len(downloads), Path.cwd()) == ({"data", "data/part", "data/labels"}, 1, folder)


def test_weights_that_are_saved_over_old_ones_are_read_back(tmp_path):
    save_file({"a": torch.zeros(1)}, path := tmp_path / "model.safetensors")
    with protecting(Overlay(mkdir(tmp_path / "own") / "files")):
        save_file({"a": torch.ones(1)}, path)
        assert safetensors.safe_open(path, "pt").get_tensor("a") == 1
    assert safetensors.safe_open(path, "pt").get_tensor("a") == 0


def test_the_real_run_finds_its_model_callbacks_and_logger_as_they_were(tmp_path):
    class Freezing(lightning.Callback):
        def setup(self, trainer, module, stage):
            module.net[0].requires_grad_(False)
            module.net.append(torch.nn.Identity())

    module, saving, logger = Classifier(), ModelCheckpoint(tmp_path / "best", monitor="val_loss"), CSVLogger(tmp_path)
    data, weights = loader(shuffle=True, generator=torch.Generator()), copy.deepcopy(module.state_dict())

    def train():
        options = {"callbacks": [saving, Freezing()], "logger": logger, "enable_checkpointing": True}
        fit(module, data, precision="bf16-true", max_epochs=1, log_every_n_steps=1, **options)

    assert "crash" not in [finding.kind for finding in check_training(train, reference=train).findings]
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert (len(module.net), module.net[0].weight.requires_grad, contents(tmp_path)) == (3, True, {})
    assert data.generator.get_state().equal(torch.Generator().get_state())
    train()
    assert Path(saving.best_model_path).exists()


def test_a_text_file_whose_header_was_skipped_loses_no_row(tmp_path):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((X[int(line) % 64], Y[int(line) % 64]) for line in self.file)

    (path := tmp_path / "rows").write_text("\n".join(map(str, range(500))))
    with path.open() as file:
        (rows := Rows()).file = file
        next(file)
        assert_training(lambda: fit(Classifier(), torch.utils.data.DataLoader(rows, 4), max_steps=5))
        assert len(list(rows)) == 499


def test_a_tokenizers_vocabulary_is_neither_left_nor_written_over(tmp_path):
    from tokenizers.models import BPE

    (tmp_path / "vocab.json").write_text("old")

    def saving():
        (tmp_path / "checkpoint").mkdir()
        for folder in (tmp_path, tmp_path / "checkpoint"):
            vocabulary, _ = BPE({"a": 0}, []).save(str(folder))
            assert Path(vocabulary).read_text() == '{"a":0}'
        looping()()

    assert check_training(saving, reference=looping())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"vocab.json": "old"}
