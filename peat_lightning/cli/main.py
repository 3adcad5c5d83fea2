"""The commands and their flags."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from peat_lightning import __version__
from peat_lightning.messages import one_line

USAGE_ERROR = 2

app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=False, no_args_is_help=True)

RecordingPath = Annotated[Path, Argument(metavar="RECORDING", help="The folder that PlaybackRecorder wrote.")]
Layers = Annotated[list[str] | None, Option("--layers", help="A glob over layer names. Repeat it for more.")]
Ops = Annotated[list[str] | None, Option("--op", help="Only this op. Repeat it for more.")]
Steps = Annotated[list[int] | None, Option("--steps", help="Only this recorded step. Repeat it for more.")]
Device = Annotated[str | None, Option(help="Default: the kind it was recorded on, if present, else the CPU.")]
Out = Annotated[Path | None, Option("--out", "-o", help="Save the profile to this .csv or .parquet file.")]
Report = Annotated[Path | None, Option(help="Write the HTML report to this file.")]
TensorBoard = Annotated[Path | None, Option("--tensorboard", help="Log the figures to this TensorBoard run.")]


def _import_ops(modules: list[str] | None) -> None:
    from peat_lightning.cli.imports import load_module

    for module in modules or ():
        load_module(module)


Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", callback=_import_ops, help="A module or file.py that calls register_op."),
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def peat(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Study kernel errors on a recording of real training."""


@app.command()
def info(recording: RecordingPath, json: Json = False, imports: Imports = None) -> None:
    """Show what a recording holds, and verify its checksums."""
    from peat_lightning.cli.info import show_info

    show_info(recording, as_json=json)


@app.command()
def playback(
    recording: RecordingPath,
    errors: Annotated[
        list[str] | None, Option("--errors", help="Error models, separated by commas. Default: fp64,fp16,rv,rz.")
    ] = None,
    layers: Layers = None,
    op: Ops = None,
    steps: Steps = None,
    num_pos: Annotated[int, Option(help="Elements struck by each draw.")] = 1,
    trials: Annotated[int, Option(help="Draws at each site.")] = 1,
    seed: Annotated[int, Option(help="Decides the draws.")] = 0,
    bit: Annotated[int | None, Option(help="The bit that bitflip flips. Default: a random one.")] = None,
    device: Device = None,
    by: Annotated[str, Option(help="Group the ranges by op, layer or block.")] = "op",
    all_sites: Annotated[bool, Option("--all-sites", help="Show all six sites, not only the paper's.")] = False,
    out: Out = None,
    report: Report = None,
    tensorboard: TensorBoard = None,
    json: Json = False,
    imports: Imports = None,
) -> None:
    """Replay a recording with errors, and show their ranges and signatures.

    With no output flag, the profile, the report and the figures go to the folder RECORDING-playback.
    """
    from peat_lightning.cli.profiles import Outputs, run_playback

    names = [name.strip() for group in errors or ["fp64,fp16,rv,rz"] for name in group.split(",")]
    outputs = Outputs(out, report, tensorboard, json).or_beside(recording, "playback")
    draws = {"num_pos": num_pos, "trials": trials, "seed": seed, "bit": bit, "steps": steps or None}
    run_playback(
        recording, outputs, by, all_sites, errors=names, layers=layers or None, op=op or None, device=device, **draws
    )


@app.command()
def compare(
    golden: Annotated[Path, Argument(metavar="GOLDEN", help="A clean run's recording.")],
    faulty: Annotated[Path, Argument(metavar="FAULTY", help="The recording of a run with faults.")],
    layers: Layers = None,
    op: Ops = None,
    device: Device = None,
    out: Out = None,
    report: Report = None,
    tensorboard: TensorBoard = None,
    json: Json = False,
    imports: Imports = None,
) -> None:
    """Measure how far a faulty run drifted from the golden one.

    With no output flag, the profile, the report and the figures go to the folder FAULTY-compare.
    """
    from peat_lightning.cli.profiles import Outputs, run_compare

    outputs = Outputs(out, report, tensorboard, json).or_beside(faulty, "compare")
    run_compare(golden, faulty, outputs, layers=layers or None, op=op or None, device=device)


@app.command()
def check(
    recording: RecordingPath,
    kernel: Annotated[str, Argument(metavar="KERNEL", help="module:function or file.py:function.")],
    op: Annotated[str, Option(help="The op that the kernel computes, such as linear.")],
    dtype: Annotated[str | None, Option(help="float32, float16 or bfloat16. Default: what each layer ran in.")] = None,
    param_dtype: Annotated[str | None, Option(help="Another dtype for the parameters.")] = None,
    device: Device = None,
    layers: Layers = None,
    steps: Steps = None,
    backward: Annotated[bool, Option(help="Judge the gradients too.")] = True,
    allow: Annotated[
        list[str] | None, Option(help="mutation, refusal, flush_denormals, winograd, or a precision such as tf32.")
    ] = None,
    repro: Annotated[Path, Option(help="The folder for the reproducer of a kernel that does not pass.")] = Path(
        "peat-repro"
    ),
    out: Out = None,
    report: Report = None,
    json: Json = False,
    imports: Imports = None,
) -> None:
    """Judge a kernel on a recording, with no tolerance to pick.

    Exits 0 for pass, 1 for imprecise or fail, 3 for inconclusive, and 2 for an error.
    """
    from peat_lightning.cli.check import run_check
    from peat_lightning.cli.profiles import Outputs

    allowed = [name.strip() for group in allow or () for name in group.split(",")]
    scope = {"op": op, "layers": layers or None, "steps": steps or None, "device": device}
    numerics = {"dtype": dtype, "param_dtype": param_dtype, "backward": backward, "allow": allowed}
    raise typer.Exit(run_check(recording, kernel, repro, Outputs(out, report, None, json), **scope, **numerics))


@app.command()
def report(
    sources: Annotated[list[Path], Argument(metavar="PROFILE...", help="Saved profiles, or recordings to play back.")],
    out: Annotated[Path, Option("--out", "-o", help="The HTML file.")] = Path("report.html"),
    tensorboard: TensorBoard = None,
    json: Json = False,
    imports: Imports = None,
) -> None:
    """Draw the paper's figures for one profile, or for several side by side."""
    from peat_lightning.cli.profiles import Outputs, run_report

    run_report(sources, Outputs(None, out, tensorboard, json))


def _show_warning(message: Warning | str, *_: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            app(prog_name="peat")
    except Exception as error:
        if os.environ.get("PEAT_TRACEBACK"):
            raise
        print(f"error: {one_line(error)}", file=sys.stderr)
        sys.exit(USAGE_ERROR)
