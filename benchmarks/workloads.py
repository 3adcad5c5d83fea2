"""Short, real training runs whose recordings the benchmarks share. A finished run is reused."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from peat_lightning.recipes import llama, resnet, t5

import long_context

WORKLOADS = {
    "ResNet-18": (resnet, "cifar10", ["--epochs", "10", "--limit", "640"]),
    "T5-small": (t5, "conll2003", ["--epochs", "10", "--limit", "96"]),
    "distilgpt2": (llama, "conll2003", ["--model", "distilbert/distilgpt2", "--epochs", "1", "--limit", "160"]),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    data = os.environ.get("PEAT_DATA")
    parser.add_argument(
        "--data", type=Path, default=data, help="holds cifar10/ and conll2003/ (default: $PEAT_DATA, or the hub)"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="where the recordings are kept")
    parser.add_argument("--device", help="default: the kind that the recording was made on")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")


def recording(name: str, args: argparse.Namespace) -> Path:
    out = args.out / name
    if name == "SmolLM2":
        if not (out / "finished").exists():
            long_context.record_smollm2(args.data and args.data / "conll2003", out / "recording")
            (out / "finished").touch()
        return out / "recording"
    recipe, folder, flags = WORKLOADS[name]
    if not (out / "metrics.json").exists():
        data = ["--data", str(args.data / folder)] if args.data else []
        with contextlib.redirect_stdout(sys.stderr):
            recipe.main([*flags, *data, "--out", str(out), "--overwrite"])
    return out / "recording"
