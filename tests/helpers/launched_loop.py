"""A script for any launcher. Its global batch is the same on any number of ranks, and it writes over `model.pt`."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank")
parser.add_argument("--factor", type=float, default=float(os.environ.get("FACTOR", 1)))
options = parser.parse_args()

torch.manual_seed(0)
inputs, classes = torch.randn(6, 8, 16), torch.randint(4, (6, 8))
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
ranks = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS", 1)))
if ranks > 1:
    dist.init_process_group("gloo", rank=rank, world_size=ranks)
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
Path("model.pt").write_text("new")
for x, y in zip(inputs, classes, strict=True):
    (options.factor * F.cross_entropy(model(x.chunk(ranks)[rank]), y.chunk(ranks)[rank])).backward()
    optimizer.step()
    optimizer.zero_grad()
