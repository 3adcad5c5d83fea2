"""Ten public reports of a resume that went silently wrong. Each is rebuilt here in a few lines, with a fixed twin."""

import copy
import math
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

_generator = torch.Generator().manual_seed(1)
X, Y = torch.randn(48, 8, generator=_generator), torch.randint(4, (48,), generator=_generator)


def _start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def _step(model, optimizer, x, y):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


def _save(folder, model, optimizer, **more):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **more}, folder / "last.pt")


def _load(folder, model, optimizer):
    if not (folder / "last.pt").exists():
        return {}
    state = torch.load(folder / "last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state


class _Noisy(Dataset):
    def __init__(self, by_index):
        self.by_index = by_index

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index) if self.by_index else None
        return {"x": X[index] + 0.1 * torch.randn(8, generator=generator), "labels": Y[index]}


class _WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = _start()[0]

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.net(x), labels)}


def noise_before_the_generator(folder, fixed):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        str(folder), per_device_train_batch_size=8, num_train_epochs=4, save_steps=4, use_cpu=True, disable_tqdm=True
    )
    trainer = Trainer(_WithLoss(), arguments, train_dataset=_Noisy(fixed))
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return [*trainer.model.parameters()]


def _accelerated(folder, *, seedable, sets_epoch, every):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable))
    model, optimizer, loader = accelerator.prepare(*_start(), DataLoader(TensorDataset(X, Y), 8, shuffle=True))
    step = max((int(own.name) for own in folder.iterdir()), default=0)
    if step:
        accelerator.load_state(folder / str(step))
    for epoch in range(step // len(loader), 4):
        if sets_epoch:
            loader.set_epoch(epoch)
        done = step % len(loader)
        for x, y in accelerator.skip_first_batches(loader, done) if done else loader:
            _step(model, optimizer, x, y)
            step += 1
            if step % every == 0:
                accelerator.save_state(folder / str(step))
    return [*model.parameters()]


def epoch_of_the_sampler(folder, fixed):
    return _accelerated(folder, seedable=True, sets_epoch=fixed, every=6)


def skips_in_a_new_shuffle(folder, fixed):
    return _accelerated(folder, seedable=fixed, sets_epoch=True, every=4)


def cosine_from_last_epoch(folder, fixed):
    model, optimizer = _start()
    cosine = partial(torch.optim.lr_scheduler.CosineAnnealingLR, optimizer, 8)
    scheduler = cosine() if fixed else None
    state = _load(folder, model, optimizer)
    first = state.get("epoch", 0)
    if not fixed:
        scheduler = cosine(last_epoch=first - 1)
        if first:  # torch 2.14 no longer does this by itself
            optimizer.param_groups[0]["lr"] *= (1 + math.cos(math.pi * first / 8)) / (
                1 + math.cos(math.pi * (first - 1) / 8)
            )
    elif state:
        scheduler.load_state_dict(state["scheduler"])
    for epoch in range(first, 5):
        for x, y in DataLoader(TensorDataset(X, Y), 8):
            _step(model, optimizer, x, y)
        scheduler.step()
        _save(folder, model, optimizer, epoch=epoch + 1, scheduler=scheduler.state_dict())
    return [*model.parameters()]


def same_seed_again(folder, fixed):
    model, optimizer = _start()
    state = _load(folder, model, optimizer)
    torch.manual_seed(1337)
    if state and fixed:
        torch.set_rng_state(state["random"])
    for step in range(state.get("step", 0), 30):
        rows = torch.randint(len(X), (8,))
        _step(model, optimizer, X[rows], Y[rows])
        if step % 5 == 4:
            _save(folder, model, optimizer, step=step + 1, random=torch.get_rng_state())
    return [*model.parameters()]


def shuffle_of_a_shuffle(folder, fixed):
    import datasets

    model, optimizer = _start()
    original = data = datasets.Dataset.from_dict({"x": X.tolist(), "y": Y.tolist()}).with_format("torch")
    step = _load(folder, model, optimizer).get("step", 0)
    for epoch in range(step // 6, 5):
        if epoch:
            data = (original if fixed else data).shuffle(seed=42 + epoch)
        for batch in islice(data.iter(8), step % 6, None):
            _step(model, optimizer, batch["x"], batch["y"])
            step += 1
            if step % 4 == 0:
                _save(folder, model, optimizer, step=step)
    return [*model.parameters()]


class _Average(nn.Module):
    def __init__(self, model, keeps_count):
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False)
        if keeps_count:
            self.register_buffer("updates", torch.tensor(0))
        else:
            self.updates = 0

    @torch.no_grad()
    def update(self, model):
        self.updates += 1
        decay = 0.99 * (1 - math.exp(-int(self.updates) / 10))
        for ours, theirs in zip(self.model.parameters(), model.parameters(), strict=True):
            ours.lerp_(theirs, 1 - decay)


def count_of_the_average(folder, fixed):
    model, optimizer = _start()
    average = _Average(model, fixed)
    if state := _load(folder, model, optimizer):
        average.load_state_dict(state["average"])
    for epoch in range(state.get("epoch", 0), 4):
        for x, y in DataLoader(TensorDataset(X, Y), 8):
            _step(model, optimizer, x, y)
            average.update(model)
        _save(folder, model, optimizer, epoch=epoch + 1, average=average.state_dict())
    return [*model.parameters(), *average.parameters()]


def goes_on_from_the_average(folder, fixed):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = _start()[0]

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    def values(module):
        return [own.detach().clone() for own in module.parameters()]

    def put(module, tensors):
        for own, tensor in zip(module.parameters(), tensors, strict=True):
            own.data.copy_(tensor)

    class Swap(lightning.Callback):
        shadow = raw = None

        def on_fit_start(self, trainer, module):
            if fixed and self.raw:
                put(module, self.raw)
            self.shadow, self.raw = self.shadow or values(module), values(module)

        def on_train_epoch_start(self, trainer, module):
            put(module, self.raw)

        def on_train_batch_end(self, trainer, module, *_):
            for own, weight in zip(self.shadow, values(module), strict=True):
                own.lerp_(weight, 0.1)

        def on_validation_epoch_start(self, trainer, module):
            self.raw = values(module)
            put(module, self.shadow)

        def state_dict(self):
            return {"shadow": self.shadow, "raw": self.raw}

        def load_state_dict(self, state):
            vars(self).update(state)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=4, callbacks=[Swap(), saving], logger=False, enable_progress_bar=False, num_sanity_val_steps=0
    )
    module, data = Module(), TensorDataset(X, Y)
    trainer.fit(module, DataLoader(data, 8), DataLoader(data, 8), ckpt_path="last")
    return [*module.parameters()]


def second_resume_in_an_epoch(folder, fixed):
    model, optimizer = _start()
    state = _load(folder, model, optimizer)
    skip, step = state.get("yielded", 0), state.get("step", 0)
    for epoch in range(state.get("epoch", 0), 3):
        order = torch.randperm(len(X), generator=torch.Generator().manual_seed(epoch)).tolist()
        yielded = skip if fixed else 0
        for x, y in DataLoader(TensorDataset(X, Y), 4, sampler=order[4 * skip :]):
            _step(model, optimizer, x, y)
            yielded, step = yielded + 1, step + 1
            if step % 3 == 0:
                _save(folder, model, optimizer, epoch=epoch, yielded=yielded, step=step)
        skip = 0
    return [*model.parameters()]


class _FromOffset:
    def __init__(self, consumed, advances):
        self.consumed, self.advances = consumed, advances

    def __iter__(self):
        for start in range(self.consumed % len(X), len(X), 8):
            self.consumed += 8 * self.advances
            yield list(range(start, start + 8))


def offset_in_every_epoch(folder, fixed):
    model, optimizer = _start()
    step = _load(folder, model, optimizer).get("step", 0)
    loader = DataLoader(TensorDataset(X, Y), batch_sampler=_FromOffset(8 * step, fixed))
    while step < 30:
        for x, y in islice(loader, 30 - step):
            _step(model, optimizer, x, y)
            step += 1
            if step % 4 == 0:
                _save(folder, model, optimizer, step=step)
    return [*model.parameters()]


def _twins(function):
    return partial(function, fixed=False), partial(function, fixed=True)


REPORTS = {
    "transformers#39215": (
        *_twins(noise_before_the_generator),
        "real",
        "batches are fetched before the generators are restored",
    ),
    "accelerate#3996": (
        *_twins(epoch_of_the_sampler),
        "real",
        "load_state forgets the sampler's epoch, so epoch 0's order comes again",
    ),
    "accelerate#2823": (
        *_twins(skips_in_a_new_shuffle),
        "real",
        "a resume inside an epoch skips batches of another shuffle",
    ),
    "pytorch#60265": (
        *_twins(cosine_from_last_epoch),
        "emulated",
        "CosineAnnealingLR(last_epoch=...) applies its decay once more",
    ),
    "nanoGPT#467": (
        *_twins(same_seed_again),
        "emulated",
        "each restart has the same seed, so it draws the first batches again",
    ),
    "torchtitan#2864": (
        *_twins(shuffle_of_a_shuffle),
        "emulated",
        "epochs shuffle the last shuffle, and a resume shuffles the original",
    ),
    "lightly-train#892": (
        *_twins(count_of_the_average),
        "emulated",
        "the EMA's count is a plain int, so its warm-up starts again",
    ),
    "schnetpack#785": (
        *_twins(goes_on_from_the_average),
        "emulated",
        "the checkpoint is written with the EMA swapped in, and training goes on from it",
    ),
    "KempnerForge#57": (
        *_twins(second_resume_in_an_epoch),
        "emulated",
        "the count of batches restarts at a resume, so a second one skips too few",
    ),
    "Megatron-Bridge#4601": (
        *_twins(offset_in_every_epoch),
        "emulated",
        "the resume's offset is applied to every later epoch too",
    ),
}
#: The finding that names each.
KINDS = {
    "transformers#39215": "random_state",
    "accelerate#3996": "data_order",
    "accelerate#2823": "data_place",
    "pytorch#60265": "schedule",
    "nanoGPT#467": "data_order",
    "torchtitan#2864": "random_state",
    "lightly-train#892": "counter",
    "schnetpack#785": "weights",
    "KempnerForge#57": "data_place",
    "Megatron-Bridge#4601": "data_place",
}
