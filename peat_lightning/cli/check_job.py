"""The work of `peat check`: it loads the user's code, gets the verdict and saves what was asked for."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from peat_lightning.checks.kernel.check import check_kernel
from peat_lightning.checks.recording import check_recording
from peat_lightning.cli.imports import load_function, load_module
from peat_lightning.cli.outputs import Outputs, shared_work
from peat_lightning.cli.request import Answer, Request
from peat_lightning.cli.supervisor import Tell
from peat_lightning.ops.trees import named_tensors
from peat_lightning.support.messages import PeatError, listing, one_line, warn
from peat_lightning.support.work import is_leader
from peat_lightning.verdict.crashes import DeviceError, watchdog
from peat_lightning.verdict.findings import Finding
from peat_lightning.verdict.verdict import Verdict

_FOR_STORED_RESULTS = {"op", "layers", "steps", "strict", "allow", "device"}


def answer(request: Request, tell: Tell) -> Answer | Finding | None:
    outputs = Outputs(request.profile, request.report, None, request.as_json)
    outputs.check()
    watchdog.set(tell)
    for module in request.imports:
        _load(module, load_module)
    try:
        with shared_work("Checking") as work:
            verdict, source = _verdict(request, work)
        reproducer = _write_reproducer(verdict, request.repro, source) if is_leader() else None
    except DeviceError as error:
        return error.finding
    if not is_leader():
        return None
    if request.profile or request.report:
        outputs.save(verdict.profile, verdict)
    lines = [f"  reproduce: pytest {shlex.quote(str(reproducer))}"] if reproducer else []
    return Answer.of(verdict, request, {"reproducer": reproducer, **outputs.files}, [*lines, *outputs.lines()])


def _verdict(request: Request, work: dict[str, Any]) -> tuple[Verdict, str | None]:
    """Also the kernel's source, as a reproducer names it."""
    options = request.options
    if request.kernel is None:
        given = [*(options.keys() - _FOR_STORED_RESULTS), *(n for n in ("reference", "args") if getattr(request, n))]
        if given:
            raise PeatError(f"--{given[0].replace('_', '-')} is for a kernel; name one, or leave the flag out")
        return check_recording(request.recording or "", **options, **work), None
    if request.kernel.endswith(".py") and (request.reference or "").endswith(".py"):
        return _kernelbench(request, work)
    kernel, reference = _load(request.kernel), request.reference and _load(request.reference)
    if request.recording is None and request.args is None:
        raise PeatError("there are no calls to judge; give --args with a function that makes them, or a recording")
    arguments = _arguments(request.args) if request.args else {}
    verdict = check_kernel(kernel, request.recording, reference=reference or None, **arguments, **options, **work)
    return verdict, request.kernel


def _watched(what: str, action: Callable[..., Any], *arguments: Any) -> Any:
    """The user's code can hang before any kernel runs."""
    tell: Any = watchdog.get()
    tell(what)
    try:
        return action(*arguments)
    finally:
        tell(None)


def _load(source: str, load: Callable[[str], Any] = load_function) -> Any:
    return _watched(f"the import of {source!r}", load, source)


def _arguments(source: str) -> dict[str, Any]:
    """A maker returns a tuple of arguments, a dict of them by name, or a pair of the two."""
    made = _made_by(_load(source), source)
    if isinstance(made, Mapping):
        return {"kwargs": made}
    is_pair = isinstance(made, tuple) and len(made) == 2
    if is_pair and isinstance(made[0], tuple | list) and isinstance(made[1], Mapping):
        return {"args": made[0], "kwargs": made[1]}
    return {"args": made if isinstance(made, tuple | list) else (made,)}


def _made_by(maker: Any, source: str, *arguments: Any) -> Any:
    torch.manual_seed(0)
    try:
        return _watched(repr(source), maker, *arguments) if callable(maker) else maker
    except Exception as error:
        raise PeatError(f"{source!r} raised ({one_line(error)}); mend it") from error


def _kernelbench(request: Request, work: dict[str, Any]) -> tuple[Verdict, str]:
    """Its solutions are for inference on a GPU, so gradients are judged only if asked for."""
    solution, problem = str(request.kernel), str(request.reference)
    names = {problem: ("Model", "get_inputs", "get_init_inputs"), solution: ("ModelNew",)}
    for file, wanted in names.items():
        module = _load(file, load_module)
        if missing := [name for name in wanted if not hasattr(module, name)]:
            raise PeatError(f"{file!r} lacks KernelBench's {listing(missing)}; for anything else, write file.py:name")

    def made(file: str, name: str, *arguments: Any) -> Any:
        return _made_by(getattr(load_module(file), name), f"{file}:{name}", *arguments)

    settings, inputs = made(problem, "get_init_inputs"), made(problem, "get_inputs")
    options: Any = {"backward": False, "device": "cuda" if torch.cuda.is_available() else "cpu"} | request.options
    reference = made(problem, "Model", *settings).to(options["device"])
    kernel = made(solution, "ModelNew", *settings).to(options["device"])
    if options["backward"]:
        for tensor in named_tensors(inputs, "").values():
            tensor.requires_grad_(tensor.is_floating_point())
    verdict = check_kernel(kernel, reference=reference, args=inputs, **options, **work)
    return verdict, f"{solution}:ModelNew({repr(list(settings))[1:-1]})"


def _write_reproducer(verdict: Verdict, folder: Path, source: str | None) -> Path | None:
    if not verdict.can_reproduce:
        return None
    try:
        return verdict.write_reproducer(folder, kernel=source)
    except (OSError, PeatError) as error:  # the verdict is worth more than its reproducer
        warn(f"no reproducer was written ({one_line(error)}); --repro names its folder")
        return None
