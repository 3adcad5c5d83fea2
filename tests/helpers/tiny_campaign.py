"""A run of a tenth of a second, for campaigns. As a script it runs a campaign, which a test can kill or share out."""

import os
import signal
import sys

import torch
import torch.nn.functional as F
from torch import nn

from peat_lightning import Fault, Window, attach, campaign, random_faults

STEPS = 100


def network():
    return nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 4))


def points(count, generator=None):
    labels = torch.randint(4, (count,), generator=generator)
    return torch.randn(count, 8, generator=generator) + 2 * F.one_hot(labels, 8), labels


def train(callbacks, seed, steps=STEPS):
    torch.manual_seed(seed)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    with attach(model, callbacks, optimizer=optimizer, total_steps=steps) as run:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 0.02 if step < steps // 2 else 0.001
            run.call(lambda x, labels: F.cross_entropy(model(x), labels).backward(), *points(128))
            optimizer.step()
            optimizer.zero_grad()
    x, labels = points(1000, torch.Generator().manual_seed(99))
    return {"accuracy": (model.eval()(x).argmax(1) == labels).float().mean()}


def once(error, step=60, **settings):
    return Fault(error, window=Window.steps(step, step + 1), **{"operand": "output", **settings})


def segfault(tensor, generator):
    os.kill(os.getpid(), signal.SIGSEGV)


def short_campaign(path, *more):
    faults = [*more, *random_faults(network(), 24, steps=30, bits=range(20, 32))]
    return campaign(lambda callbacks, seed: train(callbacks, seed, 30), faults, path, seeds=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    short_campaign(sys.argv[1], *[once(segfault, 3, layers="3") for _ in sys.argv[2:]])
