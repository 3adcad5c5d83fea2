"""Set-ups of two processes on gloo. `test_distributed.py` runs this file, and an assertion here fails that test."""

import os
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from harness import BATCH, Fitted, Harness, LightningModel, Net, cross_entropy, examples, same_bits, seeded
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, attach, check_recording
from peat_lightning.support.messages import PeatError, PeatWarning
from promises import assert_replays_to, check_promises, first_outputs


class Sharded(LightningModel):
    def configure_model(self):
        for module in (self.net.conv, self.net.block, self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def under_torchrun(kind, folder):
    rank, harness = int(os.environ["RANK"]), Harness(kind, folder)

    def ddp(net, *callbacks):
        extra = {"strategy": "ddp", "devices": 2} if kind == "lightning" else {"ddp_backend": "gloo"}
        return harness.fit(*callbacks, net=net, extra=extra, tensorboard=True)

    def fsdp(net, *callbacks):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        return harness.fit(*callbacks, net=net, module=Sharded, extra={"strategy": strategy, "devices": 2})

    def after_both(fit):
        def run(*arguments):
            fitted = fit(*arguments)
            dist.barrier()
            return fitted

        return run

    options = {"struck": "block.0", "ranks": [0, 1], "rank": rank}
    samples, seen = check_promises(after_both(ddp), lambda: seeded(Net), folder / "ddp", **options)
    assert_replays_to(samples[2:3], seen["block.0.weight"][0])
    if kind == "lightning":
        sharded, _ = check_promises(after_both(fsdp), lambda: seeded(Net), folder / "fsdp", gradients=False, **options)
        assert_replays_to(sharded[2:3], seen["block.0.weight"][0])
        backward = [Fault("rv", layers="block", phase=phase) for phase in ("input_grad", "weight_grad")]
        states = [fit(seeded(Net), PEATCallback(backward)).net.block[0].weight for fit in (ddp, fsdp)]
        torch.testing.assert_close(states[1].full_tensor(), states[0])

    # One bad device, while rank 0 alone records, and rank 1 does not even have the recorder.
    outputs = []
    for callbacks in (
        [],
        [PEATCallback(Fault("rz", layers="head", ranks=1)), PlaybackRecorder(folder / "one")][: 2 - rank],
    ):
        net = seeded(Net)
        outputs.append(first_outputs(net.head))
        after_both(ddp)(net, *callbacks)
    assert torch.equal(outputs[0][0], outputs[1][0]) == (rank == 0)
    assert {sample.rank for sample in Recording(folder / "one").samples()} == {0}

    try:
        ddp(seeded(Net), PlaybackRecorder(folder / "one", ranks=[0, 1]))
    except PeatError as error:
        print(f"rank {rank} refused: {error}", flush=True)


def in_plain_loops(folder):
    dist.init_process_group("gloo")
    rank, batches = dist.get_rank(), list(DataLoader(examples(seed=dist.get_rank()), BATCH))

    def fit(net, *callbacks, wrap=DistributedDataParallel):
        torch.manual_seed(2)
        model = wrap(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        with attach(model, list(callbacks), optimizer=optimizer, log_dir=folder / "logs"):
            for batch in batches:
                optimizer.zero_grad()
                cross_entropy(model(batch["x"]), batch["labels"]).backward()
                optimizer.step()
        dist.barrier()
        return Fitted(net, None, folder)

    samples, seen = check_promises(fit, lambda: seeded(Net), folder / "ddp", struck="block.0", ranks=[0, 1], rank=rank)
    assert_replays_to(samples[2:3], seen["block.0.weight"][0])
    fit(seeded(Net), PlaybackRecorder(folder / "results", results=True, ranks=[0, 1]))
    assert check_recording(folder / "results").status == "pass"  # each rank's own dW, before the reduction
    try:
        fit(seeded(Net), PEATCallback(), wrap=partial(FullyShardedDataParallel, device_id=torch.device("cpu")))
    except PeatError as error:
        print(f"rank {rank} refused: {error}", flush=True)


def spawned(folder):
    def fit(*callbacks):
        extra = {"strategy": "ddp_spawn", "devices": 2}
        return Harness("lightning", folder).fit(*callbacks, net=seeded(without_dropout), extra=extra).state

    peat = PEATCallback(Fault(unchanged, layers="head"), ranks=[0, 1])
    assert same_bits(fit(peat, PlaybackRecorder(folder / "spawn")), fit())
    assert peat.profile.query("error == 'custom'").groupby("rank").size().to_dict() == {0: 4, 1: 4}
    assert Recording(folder / "spawn").steps == [0, 1, 2, 3]


def unchanged(tensor, generator):
    return tensor


def without_dropout():
    net = Net()
    net.block[2].p = 0.0  # a spawned process seeds itself
    return net


if __name__ == "__main__":
    warnings.simplefilter("error", PeatWarning)
    torch.set_num_threads(1)
    kind, folder = sys.argv[1], Path(sys.argv[2])
    {"spawn": spawned, "loop": in_plain_loops}.get(kind, partial(under_torchrun, kind))(folder)
