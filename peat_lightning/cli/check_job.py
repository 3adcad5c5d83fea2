"""The work of `peat check`: it loads the user's code, gets the verdict and saves what was asked for."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peat_lightning.checks.kernel.check import check_kernel
from peat_lightning.checks.recording import check_recording
from peat_lightning.cli.kernelbench import check_solution
from peat_lightning.cli.outputs import Outputs, shared_work
from peat_lightning.cli.request import Answer, Request
from peat_lightning.cli.supervisor import Tell
from peat_lightning.cli.user_code import load, load_module, made_by
from peat_lightning.support.messages import PeatError, one_line, warn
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
        load(module, load_module)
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
        return check_solution(request.kernel, str(request.reference), options | work)
    kernel, reference = load(request.kernel), request.reference and load(request.reference)
    if request.recording is None and request.args is None:
        raise PeatError("there are no calls to judge; give --args with a function that makes them, or a recording")
    arguments = _arguments(request.args, kernel) if request.args else {}
    verdict = check_kernel(kernel, request.recording, reference=reference or None, **arguments, **options, **work)
    return verdict, request.kernel


def _arguments(source: str, kernel: object) -> dict[str, Any]:
    """A maker returns a tuple of arguments, a dict of them by name, a pair of the two, or a list of tuples."""
    made = made_by(load(source), source, kernel=kernel)
    if isinstance(made, Mapping):
        return {"kwargs": made}
    is_pair = isinstance(made, tuple) and len(made) == 2
    if is_pair and isinstance(made[0], tuple | list) and isinstance(made[1], Mapping):
        return {"args": made[0], "kwargs": made[1]}
    return {"args": made if isinstance(made, tuple | list) else (made,)}


def _write_reproducer(verdict: Verdict, folder: Path | None, source: str | None) -> Path | None:
    if folder is None or not verdict.can_reproduce:
        return None
    try:
        return verdict.write_reproducer(folder, kernel=source)
    except (OSError, PeatError) as error:  # the verdict is worth more than its reproducer
        warn(f"no reproducer was written ({one_line(error)}); --repro names its folder")
        return None
