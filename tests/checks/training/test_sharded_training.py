"""Sharded runs: sketches of shards, a plainer run on the same ranks, ZeRO 3, pipelines, and a run that will not fit."""

import importlib.util
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from peat_lightning import PeatError, assert_training, check_training, save_baseline
from peat_lightning.checks.training import sizes
from small_training import X, Y, looping, small
from zoo.hugging_face import trainer_of

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return save_baseline(looping(), tmp_path_factory.mktemp("baseline") / "plain.peat")


def sharded(kind, factor=1.0):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, mesh = small(), dist.device_mesh.init_device_mesh("cpu", (2,))
    if kind == "FSDP2":
        fully_shard(model, mesh=mesh)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for batch in zip(X.split(8), Y.split(8), strict=True):
        x, y = (own.chunk(2)[dist.get_rank()] if kind == "FSDP2" else own for own in batch)
        (factor * F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["FSDP2", "tensor parallelism"])
def test_the_sketches_of_shards_add_up_to_the_wholes(kind, baseline):
    assert f"with {kind}" in str(assert_training(partial(sharded, kind), reference=baseline, processes=2))
    wrong = check_training(partial(sharded, kind, 1.01), reference=baseline, processes=2)
    assert "every gradient is 1.010 times" in wrong.findings[0].message


@pytest.mark.slow
def test_a_baseline_from_two_ranks_holds_in_one_process(tmp_path):
    path = save_baseline(partial(sharded, "FSDP2"), tmp_path / "ranks.peat", processes=2)
    assert_training(looping(parts=4), reference=path)


def pipelined(schedule, scales=True, keeps_names=True):
    from torch.distributed import pipelining

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rank, model = dist.get_rank(), small()
    part = model[2:] if rank else model[:2]
    part = part if keeps_names else nn.Sequential(*part)
    stage, optimizer = (
        pipelining.PipelineStage(part, rank, 2, torch.device("cpu")),
        torch.optim.AdamW(part.parameters(), 0.01),
    )
    stages = [stage] if "Interleaved" in schedule else stage
    steps = getattr(pipelining, schedule)(stages, 4, loss_fn=F.cross_entropy, scale_grads=scales)
    for x, y in zip(X.split(8), Y.split(8), strict=True):
        steps.step(target=y) if rank else steps.step(x)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleavedZeroBubble"])
def test_a_pipeline_takes_the_plain_steps(schedule):
    assert "with a pipeline schedule" in str(
        assert_training(partial(pipelined, schedule), reference=looping(), processes=2)
    )


def test_a_pipeline_against_a_baseline_and_one_that_sums_its_micro_batches(baseline):
    assert_training(partial(pipelined, "Schedule1F1B"), reference=baseline, processes=2)
    wrong = check_training(partial(pipelined, "Schedule1F1B", scales=False), reference=looping(), processes=2)
    assert "4.000 times the reference's, which is your accumulation count" in wrong.findings[0].message


def in_zero_3(factor=1.0):
    import deepspeed

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 20}
    config = {
        "train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "zero_optimization": zero,
        "gradient_clipping": 0,
    }
    optimizer = torch.optim.AdamW((model := small()).parameters(), 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for x, y in zip(X.split(2)[dist.get_rank() :: 2], Y.split(2)[dist.get_rank() :: 2], strict=True):
        engine.backward(factor * F.cross_entropy(engine(x), y))
        engine.step()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize("is_stored", [False, True])
def test_zero_3(is_stored, baseline):
    reference = baseline if is_stored else looping()
    assert "ZeRO 3" in str(assert_training(in_zero_3, reference=reference, processes=2))
    assert check_training(partial(in_zero_3, 2.0), reference=reference, processes=2).findings[0].kind == "factor"


@pytest.mark.slow
@pytest.mark.parametrize(("across_ranks", "kinds"), [(True, []), (False, ["mean_of_means"])])
def test_a_model_too_large_for_one_device_has_a_plainer_run_on_its_ranks(across_ranks, kinds, monkeypatch):
    monkeypatch.setattr(sizes, "_SHARE", 0.0)
    verdict = check_training(
        lambda: trainer_of("LlamaForCausalLM", average_tokens_across_devices=across_ranks).train(), processes=2
    )
    assert [own.kind for own in verdict.findings[:1]] == kinds, str(verdict)
    assert "with a plainer run on the same ranks" in str(verdict)


def test_a_run_that_will_not_fit_is_refused_before_its_first_step(monkeypatch):
    monkeypatch.setattr(sizes, "free_bytes", lambda _: 1000)
    with pytest.raises(PeatError, match=r"will not fit: its weights and their gradients alone take .* KiB.*--shrink"):
        check_training(trainer_of("LlamaForCausalLM"))
