"""What the checks and the callbacks cost, with each row beside its target.

It takes some 25 minutes on a CPU with bf16 instructions, and over an hour on one without.

Each row comes from another script here, in a process of its own. Run that script alone to look into one.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from peat_lightning.recipes import resnet

from peat_lightning import Recording
from tables import show

STEPS = {"linear": 8, "fused_loss": 15, "attention": 12}
CALLBACKS = {"RV in every layer": 1.2, "a recorded step": 1.5, "an observed step, both callbacks": 4}


def rows_of(script, *flags):
    command = [sys.executable, Path(__file__).with_name(script), *flags, "--json"]
    (rows,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout).values()
    return rows


def kernels(flags):
    single = {row["work"]: row for row in rows_of("sizes.py", "--works", *STEPS, *flags)}
    for work, target in STEPS.items():
        yield f"{work}, FP32, in plain steps", float(single[work]["plain steps"]), target
    for row in rows_of("sizes.py", "--dtype", "bfloat16", *flags):
        ratio = float(row["seconds"]) / float(single[row["work"].removesuffix("_in_fp32")]["seconds"])
        yield f"{row['work']}, bf16 ({row['status']}), in FP32's seconds", ratio, 1.5


def models(flags):
    (single,) = rows_of("models.py", "cost", *flags)
    yield "check_model, FP32, in plain steps", single["plain steps"], 50
    yield "check_model, FP32, in a plain step's peaks of memory", single["plain peaks"], 2
    (half,) = rows_of("models.py", "cost", "--dtype", "bfloat16", "--change", "sdpa", *flags)
    yield f"check_model, bf16, eager against sdpa ({half['status']}, {half['seconds']} s), in GB", half["peak GB"], 4
    yield "check_model, bf16, in a plain step's peaks of memory", half["plain peaks"], 2


def callbacks(flags):
    rows = rows_of("overhead.py", "--parts", "faults", "recording", "observed", "--rounds", "8", *flags)
    for what, target in CALLBACKS.items():
        own = [row for row in rows if row["what"] == what or row["what"].startswith(f"{what}, ")]
        for model in ("ResNet-18", "T5-small"):
            slowest = max(float(row[model].partition("x")[0]) for row in own)
            yield f"{what}, {model}, in plain steps", slowest, target


def long_run(flags):
    rows = rows_of("overhead.py", "--models", "ResNet-18", "--parts", "--long-run", *flags)
    yield "1,000 steps of ResNet-18 at the defaults, in plain steps", float(rows[0]["ResNet-18"].rstrip("x")), 1.05


def short_run(flags):
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        data = ["--data", str(Path(os.environ["PEAT_DATA"], "cifar10"))] if "PEAT_DATA" in os.environ else []
        resnet.main(["--out", out, "--epochs", "1", "--batch-size", "32", "--limit", str(12 * 32), *data])
        recording = Recording(Path(out, "recording"))
        yield (
            f"the ResNet recipe's recording of 12 steps ({recording.nbytes / 1e6:.0f} MB), in steps",
            len(recording.steps),
            3,
        )


def growth(flags):
    for row in rows_of("growth.py"):
        yield from ((f"{row['what grows']}: {cost}", float(row[cost].rstrip("x")), 10) for cost in ("time", "memory"))


def main():
    parts = {part.__name__: part for part in (kernels, models, callbacks, long_run, short_run, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), []
    for part in options.parts:
        for work, found, target in parts[part](["--device", options.device]):
            rows.append({"work": work, "found": f"{found:.3g}", "target": target, "met": found <= target})
            print(rows[-1], file=sys.stderr, flush=True)
    show({"Costs": pd.DataFrame(rows)}, as_json=options.json)


if __name__ == "__main__":
    main()
