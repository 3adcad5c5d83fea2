"""Small set-ups for `check_training`: a loop with a place for each part, and a Lightning module."""

import copy

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

X, Y = torch.randn(64, 8, generator=torch.Generator().manual_seed(0), device="cpu"), torch.arange(64, device="cpu") % 3


def small(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 3))


class Average:
    def __init__(self, model, decay):
        self.model, self.decay = copy.deepcopy(model), decay

    @torch.no_grad()
    def update(self, model):
        for own, weight in zip(self.model.parameters(), model.parameters(), strict=True):
            own.lerp_(weight, 1 - self.decay)


def looping(build=small, *, parts=1, optimizer=None, schedule=None, average=None, eager=False, steps=8, loss=None):
    """`eager` updates the average after each micro-batch."""

    def train():
        model = build()
        own = optimizer(model.parameters()) if optimizer else torch.optim.AdamW(model.parameters(), 0.01)
        scheduler, kept, dtype = schedule and schedule(own), average and average(model), next(model.parameters()).dtype
        for step in range(steps):
            for part, rows in enumerate(torch.arange(8).add(8 * (step % 8)).chunk(parts)):
                kept.update(model) if eager and part else None
                (
                    (loss or (lambda model, x, y: F.cross_entropy(model(x), y)))(model, X[rows].to(dtype), Y[rows])
                    / parts
                ).backward()
            own.step()
            own.zero_grad()
            scheduler and scheduler.step()
            kept and kept.update(model)
        return model, kept

    return train


def loader(batch=8, samples=64, **options):
    return DataLoader(TensorDataset(X[:samples], Y[:samples]), batch, **options)


class Classifier(lightning.LightningModule):
    def __init__(self, *middle, class_weights=None):
        super().__init__()
        self.net, self.loss = small(*middle), nn.CrossEntropyLoss(class_weights)

    def training_step(self, batch):
        return self.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(**{"accelerator": "cpu", "devices": 1, "max_epochs": 3} | quiet | options)


def fit(module, data=None, **options):
    trainer(**options).fit(module, loader() if data is None else data, loader(32))
