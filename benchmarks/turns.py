"""Times training steps in a real trainer, with the contenders taking turns so that a machine's drift cancels."""

import copy
import random
import statistics
from dataclasses import dataclass
from itertools import count, cycle, islice, pairwise
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F

from timing import now

WARM_UP = 2


class Task(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch):
        return self.model(**batch).loss if isinstance(batch, dict) else F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-4, fused=True)


class Turns(L.Callback):
    """Gives each contender's callbacks one step in each round of one run, and times the steps.

    The order is drawn anew for each round, since a step inherits the caches and the free memory of the one before.
    """

    def __init__(self, contenders):
        self.contenders = contenders
        self.times, self.times_in_hooks = ({name: [] for name in contenders} for _ in range(2))
        chance = random.Random(0)
        self.order = (name for _ in count() for name in chance.sample(list(contenders), len(contenders)))

    def tell(self, callbacks, event, *args):
        start = now()
        for callback in callbacks:
            getattr(callback, event)(*args)
        return now() - start

    def on_train_start(self, trainer, module):
        for callbacks in self.contenders.values():
            trainer.callbacks += callbacks  # they look for each other there
            self.tell(callbacks, "on_train_start", trainer, module)
            del trainer.callbacks[len(trainer.callbacks) - len(callbacks) :]

    def on_train_batch_start(self, *args):
        self.name, self.start = next(self.order), now()
        self.in_hooks = self.tell(self.contenders[self.name], "on_train_batch_start", *args)

    def on_train_batch_end(self, *args):
        self.in_hooks += self.tell(self.contenders[self.name], "on_train_batch_end", *args)
        self.times[self.name].append(now() - self.start)
        self.times_in_hooks[self.name].append(self.in_hooks)

    def seconds(self, name):
        return self.times[name][WARM_UP:]

    def ratios(self, name, baseline="plain"):
        return [a / b for a, b in zip(self.seconds(name), self.seconds(baseline), strict=True)]


class Ticks(L.Callback):
    def __init__(self):
        self.ticks = []

    def on_train_batch_end(self, *_):
        self.ticks.append(now())


class Pauses(L.Callback):
    """Times a run in stretches. After each, a copy of the model as it is then trains with no callback."""

    def __init__(self, bench, stretch):
        self.bench, self.stretch = bench, stretch
        self.seconds, self.plain_seconds, self.start = [], [], now()

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % self.stretch == 0:
            self.seconds.append(now() - self.start)
            plain = Ticks()
            self.bench.fit([plain], WARM_UP + 2 * len(self.bench.batches), model=module.model)
            steps = [later - earlier for earlier, later in pairwise(plain.ticks[WARM_UP - 1 :])]
            self.plain_seconds.append(self.stretch * statistics.mean(steps))
            self.start = now()


@dataclass
class Bench:
    model: torch.nn.Module
    first_layer: str
    batches: list
    folder: Path
    device: str | None

    def fit(self, callbacks, steps, *, model=None, repeat=1):
        """Trains a copy of the model. Each batch serves `repeat` steps on end."""
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        accelerator = torch.device(self.device).type if self.device else "auto"
        trainer = L.Trainer(
            max_epochs=1, callbacks=callbacks, default_root_dir=self.folder, accelerator=accelerator, devices=1, **quiet
        )
        batches = [batch for batch in islice(cycle(self.batches), steps) for _ in range(repeat)]
        loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
        trainer.fit(Task(copy.deepcopy(model or self.model)), loader)

    def take_turns(self, contenders, rounds):
        """Every contender meets the same batch in a round."""
        turns = Turns(contenders)
        self.fit([turns], WARM_UP + rounds, repeat=len(contenders))
        return turns

    def whole_run(self, callbacks, steps):
        """The run's time, its start and end included, to that of as many plain steps: in all, and for each tenth."""
        pauses = Pauses(self, steps // 10)
        self.fit([*callbacks, pauses], steps)
        pauses.seconds[-1] += now() - pauses.start
        tenths = [ours / plain for ours, plain in zip(pauses.seconds, pauses.plain_seconds, strict=True)]
        return sum(pauses.seconds) / sum(pauses.plain_seconds), tenths
