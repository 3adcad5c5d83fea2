"""Single bit flips in a small CNN on CIFAR-10, and what came of each. Run it again to go on after an interruption."""

import argparse
import multiprocessing
import os
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from peat_lightning.recipes import data, options
from torch import Tensor, nn

from peat_lightning import Fault, attach, campaign, random_faults

BATCH, TEST_IMAGES, CLEAN_RUNS = 32, 2000, 10
Images = tuple[Tensor, Tensor]


def small_cnn(classes: int) -> nn.Module:
    model = nn.Sequential()
    for number, (inputs, outputs) in enumerate(pairwise((3, 16, 32, 64)), start=1):
        model.add_module(f"conv{number}", nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False))
        model.add_module(f"norm{number}", nn.BatchNorm2d(outputs))
        model.add_module(f"relu{number}", nn.ReLU())
    model.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten()))
    model.add_module("head", nn.Linear(4 * 64, classes))
    return model


def train(training: Images, test: Images, steps: int, callbacks: list[Any], seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    model = small_cnn(int(training[1].max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def micro_batch(images: Tensor, labels: Tensor) -> None:
        F.cross_entropy(model(images), labels).backward()

    with attach(model, callbacks, optimizer=optimizer, total_steps=steps) as run:
        for batch in torch.randint(len(training[1]), (steps, BATCH)):
            run.call(micro_batch, training[0][batch] / 64 - 2, training[1][batch])
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    with torch.no_grad():
        return {"accuracy": float((model.eval()(test[0] / 64 - 2).argmax(1) == test[1]).float().mean())}


def images_of(split: Any, most: int) -> Images:
    image, label = data.column(split, ("img", "image")), data.column(split, ("label", "fine_label"))
    rows = split.shuffle(seed=0)[:most]
    pixels = np.stack([picture.convert("RGB").resize((32, 32)) for picture in rows[image]])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous(), torch.tensor(rows[label])


def draw_faults(count: int, steps: int, bits: Sequence[int]) -> list[Fault]:
    """Nothing before the first layer needs its dA, so a flip there would never fire."""
    drawn = random_faults(small_cnn(10), 2 * count + 20, steps=steps, bits=bits)
    return [fault for fault in drawn if (fault.layers, fault.phase) != ("conv1", "input_grad")][:count]


def work(args: argparse.Namespace, training: Images, test: Images) -> pd.DataFrame:
    torch.set_num_threads(1)  # so that the results do not depend on the number of workers
    faults, run = draw_faults(args.faults, args.steps, args.bits), partial(train, training, test, args.steps)
    return campaign(run, faults, args.out, seeds=1, clean_runs=CLEAN_RUNS, guard=args.guard)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", default="uoft-cs/cifar10", help="a hub id or a local folder (default: %(default)s)")
    add("--faults", type=options.positive, default=300, help="default: %(default)s")
    add("--bits", type=int, nargs="+", default=range(32), help="those to draw from (default: all)")
    add("--steps", type=options.positive, default=300, help="of each run (default: %(default)s)")
    add("--guard", action="store_true", help="make each run a second time, with a Guard")
    add("--workers", type=options.positive, default=min(os.cpu_count() or 1, 8), help="default: %(default)s")
    add("--out", type=Path, default=Path("runs/campaign"), help="default: %(default)s")
    args = parser.parse_args(argv)
    splits = data.load_splits(args.data, seed=0)
    options.claim(args.out, "settings.json", ["--data", args.data, "--steps", str(args.steps)])
    job = args, images_of(splits[0], args.steps * BATCH), images_of(splits[1], TEST_IMAGES)
    for _ in range(args.workers - 1):
        multiprocessing.get_context("spawn").Process(target=work, args=job, daemon=True).start()
    table = work(*job)
    for helper in multiprocessing.active_children():
        helper.join()
    counts = table.filter(like="outcome").apply(pd.Series.value_counts).fillna(0).astype(int)
    print(f"\n{counts.to_string()}\n\nSaved in {args.out}: report.html and campaign.csv")


if __name__ == "__main__":
    options.run(main)
