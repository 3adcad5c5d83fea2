"""A plain loop that resumes exactly, inside an epoch too.

    peat check-resume "examples/resuming.py --out {folder}" --again=--resume

Take any line out of `load`, and the check names what is then lost.
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default=Path("runs/resuming"))
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 16), torch.randint(4, (64,)))
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 24)
# The order has a generator of its own, so that it depends only on the epoch.
loader = DataLoader(data, batch_size=8, shuffle=True, generator=torch.Generator())


def save(step):
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save(state | {"step": step, "random": torch.get_rng_state()}, args.out / "last.part")
    (args.out / "last.part").replace(args.out / "last.pt")  # a crash while it saves leaves the old one whole


def load():
    state = torch.load(args.out / "last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    torch.set_rng_state(state["random"])
    return state["step"]


step = load() if args.resume else 0
for epoch in range(step // len(loader), 3):
    loader.generator.manual_seed(epoch)
    for inputs, classes in islice(loader, step % len(loader), None):
        nn.functional.cross_entropy(model(inputs), classes).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        if step % 2 == 0:
            save(step)
