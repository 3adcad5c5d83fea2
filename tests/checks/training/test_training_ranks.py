"""`check_training` on ranks: what really ran, the launcher, and the advice."""

import hashlib
import importlib.util
import os
import time
from contextlib import closing
from functools import partial

import cloudpickle
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from peat_lightning import assert_training, check_training
from peat_lightning.checks.training.launching import ranks
from peat_lightning.checks.training.launching.hosts import has_ended
from peat_lightning.checks.training.launching.rank_slots import as_torchrun_would
from peat_lightning.checks.training.launching.servers import Servers, read_on_import, slow_imports
from small_training import X, Y, looping, small
from zoo.hugging_face import trainer_of

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]
needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")


def on_ranks(loss, wrap=nn.parallel.DistributedDataParallel):
    def train():
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := wrap(small())).parameters(), 0.01)
        for x, y in zip(X.split(8), Y.split(8), strict=True):
            loss(model, x.chunk(2)[dist.get_rank()], y.chunk(2)[dist.get_rank()]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def plain_loss(model, x, y):
    return F.cross_entropy(model(x), y)


@pytest.mark.slow
def test_an_all_reduce_outside_autograd_and_its_remedy():
    def loss(model, x, y, is_seen):
        from torch.distributed.nn.functional import all_reduce

        own = plain_loss(model, x, y) / 2
        return all_reduce(own) if is_seen else dist.all_reduce(own) or own

    verdict = check_training(on_ranks(partial(loss, is_seen=False)), reference=looping(), processes=2)
    assert (verdict.findings[0].kind, "gather" in str(verdict)) == ("collective", False), str(verdict)
    assert "torch.distributed.nn.functional.all_reduce" in str(verdict)
    assert_training(on_ranks(partial(loss, is_seen=True)), reference=looping(), processes=2)


@pytest.mark.slow
def test_nothing_listens_beyond_loopback():
    def loss(model, x, y):
        family = [psutil.Process(), *psutil.Process().parents()[:2]]
        addresses = {own.laddr.ip for p in family for own in p.net_connections() if own.status == psutil.CONN_LISTEN}
        assert addresses == {"127.0.0.1"}, addresses
        return plain_loss(model, x, y)

    assert_training(on_ranks(loss), reference=looping(), processes=2)


@pytest.mark.slow
def test_a_rank_that_spins_while_it_waits_is_hung(monkeypatch):
    def loss(model, x, y):
        hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1) if dist.get_rank() else None  # busy in one call, as NCCL is
        return plain_loss(model, x, y)

    monkeypatch.setattr(ranks, "IDLE_SECONDS", 8)
    verdict = check_training(on_ranks(loss), reference=looping(), processes=2, timeout=3000)
    assert (verdict.findings[0].kind, "hangs" in str(verdict)) == ("crash", True)


def test_slurms_limit_on_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert as_torchrun_would(os.environ, 0, 2)["OMP_NUM_THREADS"] == "4"


@pytest.mark.slow
def test_fsdp_that_was_asked_for_and_did_not_run():
    verdict = assert_training(lambda: trainer_of("LlamaForCausalLM", fsdp="full_shard").train(), processes=2)
    assert "FSDP (it was asked for, and DDP ran instead)" in verdict.coverage.left_out


@pytest.mark.slow
def test_hugging_faces_trainer_on_ranks_needs_no_reference():
    def train():
        trainer_of("LlamaForCausalLM", average_tokens_across_devices=False, gradient_accumulation_steps=1).train()

    assert check_training(train, processes=2).findings[0].kind == "mean_of_means"


def in_deepspeed(stage, factor=1.0, **config):
    def train():
        import deepspeed

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        own = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": stage}}
        optimizer = torch.optim.AdamW((model := small()).parameters(), 0.01)
        own |= {"bf16": {"enabled": True}, "gradient_clipping": 0} | config
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=own)[0]
        for x, y in zip(X.split(2)[dist.get_rank() :: 2], Y.split(2)[dist.get_rank() :: 2], strict=True):
            engine.backward(factor * F.cross_entropy(engine(x.bfloat16()).float(), y))
            engine.step()

    return train


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize(("stage", "config"), [(0, {}), (1, {"data_types": {"grad_accum_dtype": "fp32"}}), (2, {})])
def test_deepspeed_in_bf16(stage, config, factor):
    verdict = check_training(in_deepspeed(stage, factor, **config), reference=looping(), processes=2, allow="bf16")
    assert [finding.kind for finding in verdict.findings[:1]] == ["factor"] * (factor - 1), str(verdict)
    assert not any("'" in name for name in verdict.profile["layer"])


@pytest.mark.parametrize("has_gpu", [False, True])
def test_no_library_is_imported_before_a_fork_where_that_may_start_a_gpu(has_gpu, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: has_gpu)
    assert ("transformers" in slow_imports(read_on_import())) is not has_gpu


def test_nor_where_the_script_sets_a_variable_that_an_import_reads(monkeypatch):
    variables = read_on_import()
    monkeypatch.setenv("HF_HOME", "elsewhere")
    assert slow_imports(variables) == []


def test_a_run_has_its_own_threads_whatever_ran_before(tmp_path):
    def note(path, rank):
        path.write_text(str(torch.get_num_threads()))

    with closing(Servers()) as servers:
        servers.preload(["torch"])
        for threads in ("1", "2"):
            environment = {**os.environ, "OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "MKL_DYNAMIC": "false"}
            (job := tmp_path / "job").write_bytes(cloudpickle.dumps(partial(note, tmp_path / threads)))
            request = {"job": str(job), "log": str(tmp_path / "log"), "folder": str(tmp_path), "words": [], "rank": 0}
            servers.prepare("the only rank", environment)
            process = servers.start("the only rank", request | {"environment": environment})
            while not has_ended(process):
                time.sleep(0.01)
            assert (tmp_path / threads).read_text() == threads
