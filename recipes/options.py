"""The flags that every recipe takes, and the callbacks that they stand for."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Swap, Window

PRECISIONS = {"32": "32-true", "fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_SWAP_FLAGS = ("layers", "op", "window")
_FAULT_FLAGS = ("layers", "op", "phase", "operand", "num_pos", "bit", "window", "every")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def window(text: str) -> Window:
    try:
        unit, start, stop = text.split(":")
        return Window(unit, float(start or 0), float(stop) if stop else None)
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} ({error}); write epochs:2:6, steps:100: or fraction:0:0.25"
        ) from None


def function(text: str) -> Callable[..., Any]:
    source, _, name = text.rpartition(":")
    sys.path.append(str(Path(source).parent if source.endswith(".py") else Path.cwd()))
    try:
        return getattr(import_module(Path(source).stem if source.endswith(".py") else source), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be loaded ({error}); write module:function") from None


def parser(description: str | None, *, model: str, epochs: int, batch_size: int, lr: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--data", help="a hub id or a local folder")
    add("--model", default=model, help="default: %(default)s")
    add("--out", type=Path, help="the folder for the logs and the recording (default: under runs/)")
    add("--epochs", type=positive, default=epochs, help="default: %(default)s")
    add("--limit", type=positive, help="use at most this many examples of each split")
    add("--seed", type=int, default=0)
    add("--precision", default="32-true", type=lambda text: PRECISIONS.get(text, text),
        choices=["32-true", "bf16-mixed", "16-mixed", "bf16-true"], help="default: %(default)s")  # fmt: skip
    add("--batch-size", type=positive, default=batch_size, help="default: %(default)s")
    add("--save-every", type=positive, metavar="STEPS", help="keep a checkpoint in --out (default: none)")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, if there is one")
    add("--lr", type=float, default=lr, help="default: %(default)s")

    add = parser.add_argument_group("the fault").add_argument
    add("--fault", metavar="ERROR", help="rv, rz, bitflip, fp16, ... (default: a clean run)")
    add("--layers", nargs="+", metavar="GLOB", help="the struck layers (default: the first block)")
    add("--op", nargs="+", help="strike only these ops")
    add("--phase", help="fwd, input_grad or weight_grad")
    add("--operand", help="weight, activation or grad_output")
    add("--num-pos", type=positive, help="elements struck in each call (default: 1)")
    add("--bit", type=int, help="the bit that bitflip flips (default: a random one)")
    add("--window", type=window, metavar="UNIT:START:STOP", help="such as epochs:2:6 or fraction:0:0.25")
    add("--every", type=positive, help="strike on every n-th step of the window")

    add = parser.add_argument_group("your own kernel, in --op, --layers and --window").add_argument
    add("--kernel", type=function, metavar="MODULE:FUNCTION", help="train through it; file.py:function works too")
    add("--shadow", action="store_true", help="only judge it, and leave training untouched")

    add = parser.add_argument_group("recording and scores").add_argument
    add("--golden", type=Path, help="a clean run's recording, or its --out, to measure drift from")
    add("--observe", nargs="+", metavar="GLOB", help="the layers to record and score (default: all)")
    add("--observe-op", nargs="+", metavar="OP", help="the ops to record and score, or all (default: the paper's)")
    add("--observe-every", type=positive, metavar="STEPS", help="default: each epoch, or ten times in a short run")
    add("--max-bytes", default="8GiB", help="the recording's size limit (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the recording in --out")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    given = [name for name in _FAULT_FLAGS if getattr(args, name) is not None]
    if not args.fault and (idle := [name for name in given if not (args.kernel and name in _SWAP_FLAGS)]):
        parser.error(f"--{idle[0].replace('_', '-')} describes a fault; add --fault, such as --fault rv")
    if args.kernel and len(args.op or ()) != 1:
        parser.error("--kernel needs the one op that it computes, such as --op linear")
    if args.shadow and not args.kernel:
        parser.error("--shadow judges a kernel; add --kernel")
    args.out = args.out or Path("runs", Path(args.model).name, args.fault or ("kernel" if args.kernel else "clean"))
    if args.resume and args.overwrite:
        parser.error("--resume continues the recording, and --overwrite replaces it; choose one")
    args.checkpoint = last_checkpoint(args.out) if args.resume else None
    if (args.out / "recording" / "manifest.json").exists() and not (args.overwrite or args.checkpoint):
        parser.error(f"{args.out} already holds a recording; choose another --out, or pass --overwrite")
    return args


def last_checkpoint(out: Path) -> str | None:
    """Of either Trainer. Hugging Face's writes its state last, so a folder without that was cut off."""
    found = [*out.glob("last.ckpt"), *(state.parent for state in out.glob("checkpoint-*/trainer_state.json"))]
    return str(max(found, key=lambda path: path.stat().st_mtime_ns)) if found else None


def callbacks(args: argparse.Namespace, first_block: str) -> list[Any]:
    faults: list[Fault | Swap] = []
    if args.kernel:
        faults.append(Swap(args.kernel, op=args.op[0], layers=args.layers, window=args.window, shadow=args.shadow))
    if args.fault:
        given = {name: value for name in _FAULT_FLAGS if (value := getattr(args, name)) is not None}
        given.setdefault("layers", first_block)
        faults.append(Fault(args.fault, **given))
    golden = args.golden / "recording" if args.golden and (args.golden / "recording").is_dir() else args.golden
    scope = {"layers": args.observe or "*", "op": args.observe_op, "every": args.observe_every}
    return [
        PlaybackRecorder(args.out / "recording", max_bytes=args.max_bytes, overwrite=args.overwrite, **scope),
        PEATCallback(faults, golden=golden, seed=args.seed, **scope),
    ]


def report(out: Path, metrics: dict[str, float]) -> None:
    """`metrics.json` is written last, so it also says that the run finished."""
    (out / "metrics.partial").write_text(json.dumps(metrics, indent=2))
    (out / "metrics.partial").replace(out / "metrics.json")
    print("\nValidation: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
    print(f"See the run:      tensorboard --logdir {shlex.quote(str(out))}")
    print(f"Play it back:     peat playback {shlex.quote(str(out / 'recording'))}")


def claim(out: Path, note: str, settings: list[str]) -> None:
    """A folder belongs to one set of flags, so that a resumed campaign never mixes two."""
    has_runs = any(out.glob("seed*/*/metrics.json")) or any(out.glob("seed*/*/run.json"))
    if (out / note).exists() and (earlier := json.loads((out / note).read_text())) != settings and has_runs:
        raise ValueError(f"{out} holds runs with other settings ({' '.join(earlier)}); choose another --out")
    if not (out / note).exists() and any(out.glob("seed*")):
        raise ValueError(f"{out} holds seed folders that this recipe did not make; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    partial = out / f"{note}.{os.getpid()}"  # under torchrun, another process may be reading it
    partial.write_text(json.dumps(settings))
    partial.replace(out / note)


def run(main: Callable[[], object]) -> None:
    """Bad input ends in one line. PEAT's own errors are ValueErrors too."""
    try:
        main()
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
