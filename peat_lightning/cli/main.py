"""The commands and their flags."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from peat_lightning import __version__
from peat_lightning.support.messages import one_line, print_warnings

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
    from peat_lightning.cli.user_code import load_module

    for module in modules or ():
        load_module(module)


_IMPORT_HELP = "A module or file.py that calls register_op."
Imports = Annotated[list[str] | None, Option("--import", metavar="MODULE", callback=_import_ops, help=_IMPORT_HELP)]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]

_COMMAND_HELP = 'As you type it, in quotes: "torchrun --nproc-per-node 8 train.py --lr 1e-5".'
TrainingCommand = Annotated[str, Argument(metavar="COMMAND", help=_COMMAND_HELP)]
_REFERENCE_HELP = "A baseline, or the plain run on the same global batches. A script with a Trainer needs none."
Reference = Annotated[str | None, Option(metavar="PATH|COMMAND", help=_REFERENCE_HELP)]
_AGAIN_HELP = (
    "Flags that make it resume, such as --again=--resume. In them and in COMMAND, {folder} is an empty folder."
)
Again = Annotated[str | None, Option(metavar="FLAGS", help=_AGAIN_HELP)]
Processes = Annotated[int, Option(help="Run a plain script in so many processes, as torchrun would.")]
JudgedSteps = Annotated[int, Option(help="How many optimizer steps are judged.")]
Waivers = Annotated[list[str] | None, Option(help="A waiver that a verdict names, such as bf16 or random_state.")]
Shrink = Annotated[bool, Option("--shrink", help="Build a Hugging Face model small, with random weights.")]
Shared = Annotated[Path | None, Option(help="For several nodes, a folder that all of them see. Default: this one.")]
Timeout = Annotated[float, Option(help="The seconds with no pass after which the script counts as hung.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


_VERSION = Option("--version", callback=_print_version, is_eager=True, help="Show the version.")


@app.callback()
def peat(version: Annotated[bool, _VERSION] = False) -> None:
    """Judge training kernels with no tolerance to pick, and study their errors on real training."""


@app.command()
def preflight(
    command: TrainingCommand,
    reference: Reference = None,
    again: Again = None,
    processes: Processes = 1,
    steps: JudgedSteps = 3,
    allow: Waivers = None,
    shrink: Shrink = False,
    shared: Shared = None,
    timeout: Timeout = 600,
    report: Report = None,
    json: Json = False,
) -> None:
    """Check a training command before you start it: its steps, its resume, its data and its model.

    The script needs no edit, and no file that you have is changed.
    Exits 0 for pass, 1 for imprecise or fail, 3 for inconclusive, and 2 for an error.
    """
    from peat_lightning.cli.training import Job, Outputs, run_preflight

    job = Job(command, reference, processes, timeout, shrink, shared, Outputs(None, report, None, json))
    raise typer.Exit(run_preflight(job, again, steps, _listed(allow) or ()))


@app.command()
def info(recording: RecordingPath, json: Json = False, imports: Imports = None) -> None:
    """Show what a recording holds, and verify its checksums. Or list the incidents in a Guard's folder."""
    from peat_lightning.cli.info import show_info

    show_info(recording, as_json=json)


@app.command()
def playback(
    recording: RecordingPath,
    errors: Annotated[list[str] | None, Option(help="Error models. Default: fp64,fp16,rv,rz.")] = None,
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
    from peat_lightning.cli.outputs import Outputs
    from peat_lightning.cli.profiles import run_playback

    names = _listed(errors or ["fp64,fp16,rv,rz"])
    outputs = Outputs(out, report, tensorboard, json).or_beside(recording, "playback")
    draws = {"num_pos": num_pos, "trials": trials, "seed": seed, "bit": bit, "steps": steps or None}
    scope = {"layers": layers or None, "op": op or None, "device": device}
    run_playback(recording, outputs, by, all_sites, errors=names, **scope, **draws)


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
    from peat_lightning.cli.outputs import Outputs
    from peat_lightning.cli.profiles import run_compare

    outputs = Outputs(out, report, tensorboard, json).or_beside(faulty, "compare")
    run_compare(golden, faulty, outputs, layers=layers or None, op=op or None, device=device)


@app.command()
def check(
    paths: Annotated[
        list[str], Argument(metavar="[RECORDING] [KERNEL]", help="A kernel is module:name or file.py:name.")
    ],
    reference: Annotated[str | None, Option(help="What is right, as module:name or file.py:name.")] = None,
    args: Annotated[str | None, Option(metavar="MAKER", help="A function that returns example arguments.")] = None,
    op: Annotated[str | None, Option(help="The op that the kernel computes, such as linear.")] = None,
    dtype: Annotated[str | None, Option(help="float32, float16 or bfloat16. Default: what each call has.")] = None,
    param_dtype: Annotated[str | None, Option(help="Another dtype for the parameters.")] = None,
    device: Device = None,
    layers: Layers = None,
    steps: Steps = None,
    backward: Annotated[bool | None, Option(help="Judge gradients too. Default: if there is a backward.")] = None,
    strict: Annotated[bool, Option("--strict", help="The kernel must stay in FP32 inside, and round once.")] = False,
    vary: Annotated[list[str] | None, Option(help="none, or of layout, size, value, option, sequence, shape.")] = None,
    case: Annotated[str | None, Option(metavar="ID", help="Only the given call, and the case with this id.")] = None,
    seconds: Annotated[
        float | None, Option(help="The time limit of the search through variations. Default: 30.")
    ] = None,
    allow: Annotated[list[str] | None, Option(help="A waiver that a verdict names, such as mutation or tf32.")] = None,
    timeout: Annotated[
        float | None, Option(help="When a run counts as hung. Default: 600 s, or 120 in folders.")
    ] = None,
    repro: Annotated[Path, Option(help="The folder for a failing kernel's reproducer.")] = Path("peat-repro"),
    out: Out = None,
    report: Report = None,
    json: Json = False,
    imports: Annotated[list[str] | None, Option("--import", metavar="MODULE", help=_IMPORT_HELP)] = None,
) -> None:
    """Judge a kernel, or the results that a recording stored, with no tolerance to pick.

    \b
    peat check KERNEL --reference REF --args MAKER
    peat check solution.py --reference problem.py    KernelBench's files, as they are
    peat check FOLDER...                             a row for each solution.py
    peat check RECORDING KERNEL --op OP
    peat check RECORDING                             what results=True stored

    Exits 0 for pass, 1 for imprecise or fail, 3 for inconclusive, and 2 for an error.
    """
    from peat_lightning.cli.check import run_check
    from peat_lightning.cli.request import Request

    families = _listed(vary)
    given: dict[str, object] = {"op": op, "layers": layers or None, "steps": steps or None, "device": device}
    given |= {"dtype": dtype, "param_dtype": param_dtype, "backward": backward, "strict": strict or None}
    given |= {"allow": _listed(allow), "vary": False if families in (["none"], ["false"], ["False"]) else families}
    given |= {"seconds": seconds, **({"vary": case} if case else {})}
    options = {name: value for name, value in given.items() if value is not None}
    request = Request(None, None, reference, args, imports or [], repro, out, report, json, options)
    raise typer.Exit(run_check(paths, request, timeout))


@app.command()
def check_training(
    command: TrainingCommand,
    reference: Reference = None,
    save_baseline: Annotated[
        Path | None, Option(metavar="PATH", help="Save what the command does as a baseline, and compare nothing.")
    ] = None,
    processes: Processes = 1,
    steps: JudgedSteps = 3,
    allow: Waivers = None,
    shrink: Shrink = False,
    shared: Shared = None,
    timeout: Timeout = 600,
    report: Report = None,
    json: Json = False,
) -> None:
    """Judge whether a training command takes the same steps as the plain run, or as a baseline. It needs no edit.

    Exits 0 for pass, 1 for imprecise or fail, 3 for inconclusive, and 2 for an error.
    """
    from peat_lightning.cli.training import Job, Outputs, run_check_training

    job = Job(command, reference, processes, timeout, shrink, shared, Outputs(None, report, None, json))
    raise typer.Exit(run_check_training(job, steps, _listed(allow) or (), save_baseline))


@app.command()
def check_resume(
    command: TrainingCommand,
    again: Again = None,
    processes: Processes = 1,
    allow: Waivers = None,
    shrink: Shrink = False,
    shared: Shared = None,
    timeout: Timeout = 600,
    report: Report = None,
    json: Json = False,
) -> None:
    """Kill a training command after a checkpoint, start it again, and name all that it lost. It needs no edit.

    Exits 0 for pass, 1 for imprecise or fail, 3 for inconclusive, and 2 for an error.
    """
    from peat_lightning.cli.training import Job, Outputs, run_check_resume

    job = Job(command, None, processes, timeout, shrink, shared, Outputs(None, report, None, json))
    raise typer.Exit(run_check_resume(job, again, _listed(allow) or ()))


@app.command()
def selftest(
    device: Annotated[str | None, Option(help="Default: the GPU, if any.")] = None, json: Json = False
) -> None:
    """Judge this machine's own PyTorch kernels, and print a table for a bug report.

    Exits 0 if none is wrong, 1 if one is imprecise or fails, and 3 if a planted bug was missed.
    """
    from peat_lightning.cli.selftest import run_selftest

    raise typer.Exit(run_selftest(device, as_json=json))


def _listed(groups: list[str] | None) -> list[str] | None:
    return [name.strip() for group in groups for name in group.split(",")] if groups else None


@app.command()
def report(
    sources: Annotated[list[Path], Argument(metavar="PROFILE...", help="Saved profiles, or recordings to play back.")],
    out: Annotated[Path, Option("--out", "-o", help="The HTML file.")] = Path("report.html"),
    tensorboard: TensorBoard = None,
    json: Json = False,
    imports: Imports = None,
) -> None:
    """Draw the paper's figures for one profile, or for several side by side."""
    from peat_lightning.cli.outputs import Outputs
    from peat_lightning.cli.profiles import run_report

    run_report(sources, Outputs(None, out, tensorboard, json))


def main() -> None:
    try:
        with print_warnings():
            app(prog_name="peat")
    except Exception as error:
        if os.environ.get("PEAT_TRACEBACK"):
            raise
        print(f"error: {one_line(error)}", file=sys.stderr)
        sys.exit(USAGE_ERROR)
