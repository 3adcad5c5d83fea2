"""`check_training` on correct set-ups, which must pass, and on wrong ones, whose cause must be named."""

import argparse
import importlib.util
import sys
import time

import pandas as pd
import torch

from peat_lightning import check_training
from tables import show
from zoo.training_setups import CORRECT, WRONG

AUTOCAST = {"float32": None, "bfloat16": torch.bfloat16}


def row_for(name, setup, seed, dtype, verbose):
    start = time.perf_counter()
    verdict = check_training(**setup.sides(seed, AUTOCAST[dtype]), processes=setup.processes)
    is_named = not verdict and verdict.findings[0].kind == setup.kind and setup.words in str(verdict)
    if not (is_right := is_named if setup.kind else bool(verdict)) or verbose:
        print(f"{name}, {dtype}, seed {seed}: {verdict}", file=sys.stderr, flush=True)
    row = {"set-up": name, "dtype": dtype, "right": is_right, "used": verdict.coverage.budget_used}
    return row | {"seconds": time.perf_counter() - start}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--dtype", nargs="+", choices=AUTOCAST, default=list(AUTOCAST))
    parser.add_argument("--only", nargs="+", default=[""], help="words in the set-ups' names")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--verbose", action="store_true")
    options, tables = parser.parse_args(), {}
    if not (has_deepspeed := importlib.util.find_spec("deepspeed")):
        print("DeepSpeed is not installed, so ZeRO is left out", file=sys.stderr)
    for title, setups, seeds in (("Correct", CORRECT, options.seeds), ("Wrong", WRONG, options.seeds[:1])):
        rows = [
            row_for(name, setup, seed, dtype, options.verbose)
            for name, setup in setups.items()
            if any(map(name.count, options.only)) and setup.processes in options.processes
            if has_deepspeed or "ZeRO" not in name
            for dtype in options.dtype
            for seed in seeds
        ]
        if rows:
            summary = {"checks": ("right", "size"), "right": ("right", "sum"), "most used": ("used", "max")}
            grouped = pd.DataFrame(rows).groupby("set-up", sort=False)
            tables[title] = grouped.agg(**summary, seconds=("seconds", "median")).round(2).reset_index()
    show(tables, as_json=False)


if __name__ == "__main__":
    main()
