"""Is a loop with accumulation the same as the plain one? Any two functions of no arguments will do."""

import torch
import torch.nn.functional as F
from torch import nn

from peat_lightning import check_training

inputs, classes = torch.randn(64, 16), torch.randint(4, (64,))


def train(accumulate, divide=True):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch, labels in zip(inputs.split(16), classes.split(16), strict=True):
        for x, y in zip(batch.chunk(accumulate), labels.chunk(accumulate), strict=True):
            loss = F.cross_entropy(model(x), y)
            (loss / accumulate if divide else loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def plainly():
    train(accumulate=1)


def accumulated():
    train(accumulate=4)


def undivided():
    train(accumulate=4, divide=False)  # Adam hides this, and the loss curve looks the same


print(check_training(accumulated, reference=plainly))
print(check_training(undivided, reference=plainly))
