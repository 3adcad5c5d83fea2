"""An ordinary training script, which knows nothing of the check. In this folder:

peat check-training "training_script.py --batch 2 --accumulate 2" --processes 2 --reference training_script.py
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
options = parser.parse_args()

torch.manual_seed(0)
data, sampler = TensorDataset(torch.randn(256, 16), torch.randint(4, (256,))), None
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for index, (x, y) in enumerate(DataLoader(data, options.batch, shuffle=sampler is None, sampler=sampler), start=1):
    (F.cross_entropy(model(x), y) / options.accumulate).backward()
    if index % options.accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
