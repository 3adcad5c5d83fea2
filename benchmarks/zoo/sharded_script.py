"""A loop over 134 million parameters, with FSDP2 if it has ranks. Most of its memory is weights and their state."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

torch.manual_seed(0)
batches = torch.randn(4, 16, 2048)
model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(2048), nn.Linear(2048, 2048), nn.GELU()) for _ in range(32)))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    batches = batches.chunk(dist.get_world_size(), 1)[dist.get_rank()]
    for part in (*model, model):
        fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
for x in batches:
    (model(x) - x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
