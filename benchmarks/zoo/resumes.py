"""Runs that resume, in a loop, Accelerate, Lightning and Hugging Face. Each loses only what it is told to.

They import their trainers inside, so that a new process imports only what it needs.
"""

import os
import random
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from zoo.resume_reports import REPORTS

SAMPLES, BATCH, EPOCHS = 48, 4, 3
_SOURCE = torch.Generator().manual_seed(0)
X, Y = torch.randn(4096, 8, generator=_SOURCE, device="cpu"), torch.randint(5, (4096,), generator=_SOURCE, device="cpu")


class Rows(Dataset):
    """`noise` gets a sample's index, and gives what is added to it."""

    def __init__(self, count=SAMPLES, noise=None):
        self.count, self.noise = count, noise

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return X[index] + (self.noise(index) if self.noise else 0), Y[index]


class Stream(IterableDataset):
    def __init__(self, order, *, shares=True):
        self.order, self.shares = order, shares

    def __iter__(self):
        worker, order = get_worker_info(), list(self.order)
        own = order[worker.id :: worker.num_workers] if worker and self.shares else order
        return ((X[index], Y[index]) for index in own)


class Net(nn.Module):
    def __init__(self, *, dropout=0.2, keeps_buffer=True):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 5)
        )
        self.register_buffer("centre", torch.zeros(8), persistent=keeps_buffer)
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.centre.lerp_(x.detach().mean(0).to(self.centre), 0.1)
        return self.layers(x - self.centre) * min(0.5 + self.calls / 100, 1)


def _wrapped(model, ranks):
    if ranks == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model)
    return nn.parallel.DistributedDataParallel(model) if ranks else model


def loop(
    folder,
    *,
    lose=(),
    seed=0,
    every=2,
    parts=1,
    workers=0,
    scales=False,
    streams=False,
    ranks=None,
    noise=None,
    wobble=0,
    more=None,
):
    """`lose` names what is saved and not loaded. `wobble` makes each gradient so much off, anew in each run."""
    if ranks:
        dist.init_process_group("gloo")
    rank, size = (dist.get_rank(), dist.get_world_size()) if ranks else (0, 1)
    if seed is not None:
        torch.manual_seed(seed + rank)
    net = Net(keeps_buffer="buffers" not in lose)
    model = _wrapped(net, ranks)
    average = None if ranks == "fsdp" else AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 20))
    scaler = torch.amp.GradScaler("cpu", 2.0**16, growth_interval=3, enabled=scales)
    kept = {"weights": net, "optimizer": optimizer, "schedule": schedule, "scale": scaler, "average": average}
    for parameter in model.parameters() if wobble else ():
        parameter.register_hook(lambda own: own * (1 + wobble * _entropy(own)))
    step, saved, path = 0, None, Path(folder, f"rank-{rank}.pt")
    if path.exists() and "everything" not in lose:
        saved = torch.load(path, weights_only=False)
        if ranks == "fsdp":
            _sharded(folder, net, optimizer, lose, "load")
            net.load_state_dict(saved["buffers"], strict=False)  # the sharded checkpoint has only one rank's
        for name in saved.keys() & kept.keys() - {*lose}:
            kept[name].load_state_dict(saved[name])
        step, net.calls = saved["step"], 0 if "counter" in lose else saved["calls"]
    first, length = step, SAMPLES // (BATCH * parts * size)
    for epoch in range(step // length, EPOCHS):
        sampler = DistributedSampler(
            Rows(), size * ("share" not in lose) or 1, rank * ("share" not in lose), seed=seed or 0
        )
        sampler.set_epoch(0 if "shuffle" in lose else epoch - first // length * ("order" in lose))
        source = (
            {"dataset": Stream(sampler, shares="workers" not in lose)}
            if streams
            else {"dataset": Rows(noise=noise), "sampler": sampler}
        )
        batches = iter(
            DataLoader(**source, batch_size=BATCH, num_workers=workers, generator=torch.Generator().manual_seed(epoch))
        )
        for _ in islice(batches, step % length * parts * ("place" not in lose)):
            pass
        if saved and "random" not in lose:
            torch.set_rng_state(saved["random"])
        saved = None
        for _ in range(step % length, length):
            for x, y in islice(batches, parts):
                with torch.autocast("cpu", torch.float16, enabled=scales):
                    loss = F.cross_entropy(model(x), y) / parts
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
            average and average.update_parameters(net)
            step += 1
            more and more(locals())
            if step % every == 0:
                if ranks == "fsdp":
                    _sharded(folder, net, optimizer, lose, "save")
                whole = kept.keys() - ({"weights", "optimizer", "average"} if ranks == "fsdp" else set())
                state = {"step": step - first * ("second" in lose), "calls": net.calls, "random": torch.get_rng_state()}
                state["buffers"] = dict(net.named_buffers())
                torch.save({name: kept[name].state_dict() for name in whole} | state, path)


def _entropy(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big")))


def _sharded(folder, model, optimizer, lose, verb):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    asked = {name: own for name, own in state.items() if verb == "save" or name not in lose}
    getattr(dcp, verb)(asked, checkpoint_id=Path(folder, "shards"))
    if verb == "load":
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class Count:
    def __init__(self, net):
        self.net = net

    def state_dict(self):
        return {"calls": self.net.calls}

    def load_state_dict(self, state):
        self.net.calls = state["calls"]


def accelerating(folder, *, lose=(), seed=0, every=2):
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.utils import set_seed

    set_seed(seed)
    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler="order" not in lose)
    )
    net, loader = (
        Net(),
        DataLoader(
            Rows(), BATCH, shuffle=True, generator=None if "order" in lose else torch.Generator().manual_seed(seed)
        ),
    )
    optimizer = torch.optim.AdamW(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 20))
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    schedule = schedule if "schedule" in lose else accelerator.prepare(schedule)
    if "counter" not in lose:
        accelerator.register_for_checkpointing(Count(net))
    if step := max((int(path.name) for path in Path(folder).iterdir()), default=0):
        accelerator.load_state(Path(folder, str(step)))
    for epoch in range(step // len(loader), EPOCHS):
        loader.set_epoch(epoch)
        for x, y in accelerator.skip_first_batches(loader, step % len(loader)) if step % len(loader) else loader:
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if (step := step + 1) % every == 0:
                accelerator.save_state(Path(folder, str(step)))


def in_lightning(
    folder,
    *,
    lose=(),
    seed=0,
    every=5000,
    count=4096,
    workers=0,
    by_rank=False,
    augments=False,
    more=lambda _: [],
    **options,
):
    """It loses its data unless it has the recipe's loader, so `lose` must say "loader" for Lightning as it comes."""
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(dropout=0.2 * ("no dropout" not in lose))

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["calls"] = self.net.calls

        def on_load_checkpoint(self, checkpoint):
            self.net.calls = checkpoint["calls"] * ("counter" not in lose)

    from peat_lightning.recipes.resumable import KeepPlace, ResumableLoader

    lightning.seed_everything(seed, verbose=False)
    rows, last = (
        Rows(count, (lambda _: random.random() + np.random.rand() + torch.rand(8)) if augments else None),
        Path(folder, "last.ckpt"),
    )
    order = {"sampler": DistributedSampler(rows, 1, 0)} if by_rank else {"shuffle": "no shuffle" not in lose}
    loader = (DataLoader if "loader" in lose else ResumableLoader)(rows, BATCH, num_workers=workers, **order)
    callbacks = [ModelCheckpoint(folder, save_last=True, every_n_train_steps=every), *more(folder)]
    callbacks += [KeepPlace()] * ("loader" not in lose)
    callbacks += [EMAWeightAveraging(decay=0.9)] * options.pop("averages", False)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        **{"accelerator": "cpu", "max_epochs": EPOCHS, "devices": 1} | quiet | options, callbacks=callbacks
    )
    module = Classifier()
    if last.exists() and "ckpt_path" in lose:
        module.load_state_dict(torch.load(last)["state_dict"])
    trainer.fit(
        module, loader, DataLoader(Rows(), BATCH), ckpt_path=last if last.exists() and "ckpt_path" not in lose else None
    )


def trainer_of(folder, *, seed=0, count=1024, streams=False, callbacks=(), **options):
    import transformers

    transformers.set_seed(seed)
    sizes = {
        "vocab_size": 64,
        "n_embd": 16,
        "n_layer": 1,
        "n_head": 2,
        "n_positions": 16,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (count, 8)).tolist()]
    if streams:
        import datasets

        rows = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4)
    usual = {
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": EPOCHS,
        "save_steps": 5000,
        "learning_rate": 0.01,
    }
    settings = transformers.TrainingArguments(
        str(folder), **usual | options, seed=seed, use_cpu=True, report_to=[], disable_tqdm=True
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    return transformers.Trainer(
        model, settings, transformers.default_data_collator, rows, rows, callbacks=list(callbacks)
    )


def in_hugging_face(folder, more=lambda _: [], **options):
    from transformers.trainer_utils import get_last_checkpoint

    trainer_of(folder, callbacks=more(folder), **options).train(resume_from_checkpoint=get_last_checkpoint(folder))


def _emulated(folder, bug, *, is_fixed):
    """Four bugs of trainers that need a cluster, each in a few lines."""
    torch.manual_seed(0)
    net, path, step = Net().to(torch.bfloat16 if bug == "dtype" else torch.float32), Path(folder, "last.pt"), 0
    optimizer = WideAdam(net.parameters()) if bug == "dtype" else torch.optim.AdamW(net.parameters(), 0.01)
    if path.exists():
        saved = torch.load(path)
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        step, net.calls = saved["step"], saved["step"]
        torch.set_rng_state(saved["random"])
        for index, parameter in enumerate(net.parameters() if bug == "dtype" and is_fixed else ()):
            optimizer.state[parameter] = saved["optimizer"]["state"][index]
        if bug == "stale decay" and not is_fixed:
            optimizer.param_groups[0]["weight_decay"] = 0.01
        if bug == "seeded again" and not is_fixed:
            torch.manual_seed(0)
    first = place = saved["place"] if step else 0
    while step < 12:
        F.cross_entropy(net(X[place : place + BATCH].to(net.centre)), Y[place : place + BATCH]).backward()
        optimizer.step()
        optimizer.zero_grad()
        step, place = step + 1, place + BATCH
        optimizer.param_groups[0]["weight_decay"] = 0.01 + step / 1000
        if step % 3 == 0:
            state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
            torch.save(state | {"step": step, "place": place - first * (bug == "second resume" and not is_fixed)}, path)


class WideAdam(torch.optim.Optimizer):
    """It keeps its moments in FP32, whatever the weights are kept in."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad.float()
            state["mean"] = state.get("mean", 0) * 0.9 + gradient * 0.1
            state["square"] = state.get("square", 0) * 0.99 + gradient.square() * 0.01
            parameter -= 0.01 * state["mean"] / (state["square"].sqrt() + 1e-8)


#: With the report that each follows, and the finding that names it.
EMULATED = {
    "second resume": ("datasets#8295", "data_place"),
    "dtype": ("torchtitan#4615", "optimizer_dtype"),
    "stale decay": ("Megatron-LM#7468", "optimizer_settings"),
    "seeded again": ("ms-swift#9935", "random_state"),
}


def emulated(bug, *, is_fixed):
    return partial(_emulated, bug=bug, is_fixed=is_fixed)


#: Each with the findings that name all that it loses.
WRONG = {
    **{
        f"a loop loses its {name}": (partial(loop, lose=[name], scales=name == "scale"), {*kinds.split()})
        for name, kinds in {
            "everything": "restart",
            "weights": "weights buffers",
            "optimizer": "optimizer_state schedule",
            "schedule": "schedule",
            "scale": "loss_scale",
            "buffers": "buffers average",
            "average": "average",
            "counter": "counter",
            "random": "random_state",
            "order": "data_order",
            "place": "data_place",
        }.items()
    },
    "a loop loses four things": (
        partial(loop, lose=["optimizer", "average", "place", "random"]),
        {"optimizer_state", "schedule", "average", "data_place", "random_state"},
    ),
    "a counter behind the random state": (partial(loop, lose=["counter", "random"]), {"counter", "random_state"}),
    "Accelerate without its scheduler": (partial(accelerating, lose=["schedule"]), {"schedule"}),
    "Accelerate without a counter": (partial(accelerating, lose=["counter"]), {"counter"}),
    "Lightning, shuffled": (partial(in_lightning, lose=["loader", "no dropout"], every=None), {"data_order"}),
    "Lightning, inside an epoch": (partial(in_lightning, lose=["loader", "no dropout", "no shuffle"]), {"data_place"}),
    "Lightning, with a sampler and a worker": (
        partial(in_lightning, lose=["loader", "no dropout"], every=None, by_rank=True, workers=1),
        {"data_order"},
    ),
    "Lightning, with dropout": (partial(in_lightning, lose=["loader", "no shuffle"], every=None), {"random_state"}),
    "Lightning without a counter": (partial(in_lightning, lose=["counter"]), {"counter"}),
    "Hugging Face, save_only_model": (
        partial(in_hugging_face, save_only_model=True),
        {"optimizer_state", "schedule", "random_state"},
    ),
    "Hugging Face, evaluating by epochs": (partial(in_hugging_face, eval_strategy="epoch"), {"random_state"}),
    "Hugging Face, augmenting": (REPORTS["transformers#39215"][0], {"random_state"}),
    "Hugging Face, ignore_data_skip": (partial(in_hugging_face, ignore_data_skip=True), {"data_place", "random_state"}),
}
CORRECT = {
    "a loop": loop,
    "a loop with workers that augment": partial(loop, workers=2, noise=lambda _: torch.rand(8)),
    "a loop that accumulates": partial(loop, parts=2),
    "a loop with an FP16 scaler": partial(loop, scales=True),
    "a loop on a stream": partial(loop, streams=True, workers=2),
    "DDP": partial(loop, ranks="ddp"),
    "FSDP2 with a sharded checkpoint": partial(loop, ranks="fsdp"),
    "Accelerate": accelerating,
    "Lightning": partial(in_lightning, augments=True, averages=True),
    "Lightning, by epochs, with a worker": partial(in_lightning, every=None, by_rank=True, workers=1, augments=True),
    "Lightning, accumulating": partial(in_lightning, accumulate_grad_batches=3),
    "Lightning with DDP": partial(in_lightning, devices=2, strategy="ddp"),
    "Hugging Face": in_hugging_face,
    "Hugging Face, accumulating": partial(in_hugging_face, gradient_accumulation_steps=3, count=1021),
    "Hugging Face, all by epochs": partial(in_hugging_face, eval_strategy="epoch", save_strategy="epoch"),
    "Hugging Face on a stream": partial(in_hugging_face, streams=True, max_steps=100),
}


def processes_of(train):
    return 2 if getattr(train, "keywords", {}).get("ranks") else 1
