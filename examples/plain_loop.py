"""A loop of your own: record a clean run and judge what it computed, and then flip one bit in a second run."""

import torch
import torch.nn.functional as F
from torch import nn

from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Window, attach, check_recording

STEPS = 50


def train(callback, log_dir):
    torch.manual_seed(0)  # drift means something only if both runs see the same batches
    model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with attach(model, callback, optimizer=optimizer, total_steps=STEPS, log_dir=log_dir) as run:
        for x in torch.randn(STEPS, 32, 16):
            loss = F.mse_loss(model(x), x[:, :1] * x[:, 1:2])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)


train(PlaybackRecorder("runs/loop/recording", results=True, overwrite=True), "runs/loop/clean")
print(check_recording("runs/loop/recording"))

flip = Fault("bitflip", layers="0", operand="output", bit=28, window=Window.steps(20, 21))
train(faulty := PEATCallback(flip, golden="runs/loop/recording"), "runs/loop/faulty")
print(faulty.strikes.to_string(index=False))
