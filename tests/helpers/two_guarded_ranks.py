"""The guard on two gloo ranks. `test_distributed.py` runs this file, and an assertion here fails that test."""

import itertools
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness import Harness, Net, same_bits, seeded
from peat_lightning import Fault, Guard, PEATCallback, PeatError, Window, attach


def wrapped(kind, net):
    if kind == "fsdp2":
        mesh = dist.init_device_mesh("cpu", (2,))
        return [fully_shard(module, mesh=mesh) for module in (net.conv, net.block, net)][-1]
    if kind == "unwrapped":
        return net
    model = DistributedDataParallel(net, gradient_as_bucket_view=kind == "bucket views")
    if kind == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def with_a_spike(kind, *callbacks):
    """Ranks that need not be in step get another number of batches."""
    model = wrapped(kind, net := seeded(Net))
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(2, 16, 4, 2, 4, 4)[dist.get_rank()]
    count = 16 if kind == "powersgd" or dist.get_rank() else 5
    joined = model.join() if kind == "join" else nullcontext()
    with attach(model, list(callbacks), optimizer=optimizer) as run, joined:
        for step, x in enumerate(data[:count]):
            run.call(lambda x, weight: (model(x).square().mean() * weight).backward(), x, 50 if step == 12 else 1)
            optimizer.step()
            optimizer.zero_grad()
    return net.state_dict()


def out_of_memory_in_the_repeat(kind, guard):
    model, calls = wrapped(kind, seeded(Net)), itertools.count()

    def micro_batch(x):
        loss = model(x).square().mean()
        if next(calls):
            raise torch.OutOfMemoryError("out of memory")
        loss.backward()

    optimizer = torch.optim.SGD(model.parameters())
    with attach(model, guard, optimizer=optimizer) as run:
        run.call(micro_batch, torch.full((4, 2, 4, 4), torch.nan))
        with pytest.raises(PeatError, match=r"out of memory.*stops the run"):
            optimizer.step()


def in_a_loop(kind, *callbacks, spoilt=False):
    model = wrapped(kind, net := seeded(Net))
    optimizer, data = torch.optim.AdamW(model.parameters()), torch.randn(2, 6, 2, 4, 2, 4, 4)[dist.get_rank()]
    if spoilt and dist.get_rank():
        data[3, 0, 1] = float("nan")
    with attach(model, list(callbacks), optimizer=optimizer, log_dir=FOLDER / "logs") as run:
        for window in data:
            for index, x in enumerate(window):
                model.set_requires_gradient_sync(index == 1) if kind == "fsdp2" else None
                with model.no_sync() if kind != "fsdp2" and not index else nullcontext():
                    run.call(lambda x: model(x).square().mean().backward(), x)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return {name: own.full_tensor() if hasattr(own, "full_tensor") else own for name, own in net.state_dict().items()}


def in_a_trainer(kind, *callbacks):
    extra = {"strategy": "ddp", "devices": 2} if kind == "lightning" else {"ddp_backend": "gloo"}
    return Harness(kind, FOLDER / kind).fit(*callbacks, extra=extra, epochs=5, accumulate=2).state


def rows(guard):
    dist.barrier()
    table = guard.incidents
    return [(row.step, row.cause, row.layer.removeprefix("net."), row.action, row.rank) for row in table.itertuples()]


FOLDER = Path(sys.argv[1])
dist.init_process_group("gloo")
for kind in ("ddp", "bucket views", "fsdp2", "lightning", "transformers"):
    train = in_a_trainer if kind in ("lightning", "transformers") else in_a_loop
    clean = train(kind, *([] if train is in_a_trainer else [PEATCallback(every=99)]))
    for phase in ("fwd", "weight_grad"):
        guard, where = Guard(FOLDER / kind / phase, audit_every=2), {"layers": "block.0", "phase": phase, "ranks": 1}
        fault = Fault(lambda x, _: x / 0, operand="output", window=Window.steps(2, 3), **where)
        assert same_bits(train(kind, PEATCallback(fault, every=99), guard), clean), (kind, phase)
        assert rows(guard) == [(2, "transient", "block.0", "repaired", 1)], (kind, phase, rows(guard))
    if train is in_a_loop:
        skipped = train(kind, guard := Guard(FOLDER / kind), spoilt=True)
        assert all(own.isfinite().all() for own in skipped.values())
        assert rows(guard) == [(3, "input", "conv", "skipped", 1)], (kind, rows(guard))
for kind in ("join", "unwrapped", "powersgd"):
    guard = Guard(FOLDER / kind, audit_every=1)
    assert (same_bits(with_a_spike(kind, guard), with_a_spike(kind)), guard.counts.replayed) == (True, 0), kind
    dist.barrier()
    assert set(guard.incidents["cause"]) == {"data"}, kind
for kind in ("ddp", "fsdp2"):
    out_of_memory_in_the_repeat(kind, Guard(FOLDER / kind / "memory"))
print("all hold")
dist.destroy_process_group()
