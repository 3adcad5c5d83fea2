"""`peat check`: what it prints. The work is done in a child process."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from peat_lightning.cli.request import Answer, Request
from peat_lightning.cli.solutions import check_solutions, solutions_in
from peat_lightning.cli.supervisor import Tell, supervise
from peat_lightning.support.messages import PeatError
from peat_lightning.verdict.coverage import KernelCoverage
from peat_lightning.verdict.findings import Finding
from peat_lightning.verdict.verdict import Verdict

EXIT_CODES = {"pass": 0, "imprecise": 1, "fail": 1, "inconclusive": 3}
_COLOURS = {"pass": "green", "imprecise": "yellow", "fail": "red", "inconclusive": "yellow"}


def run_check(paths: list[str], request: Request, timeout: float | None) -> int:
    """`paths` are `RECORDING KERNEL`, `RECORDING`, `KERNEL`, or folders of KernelBench's files."""
    if timeout is not None and not timeout > 0:
        raise PeatError(f"--timeout {timeout} is not valid; give a number of seconds above 0")
    if solutions := solutions_in(paths, request.reference):
        return check_solutions(solutions, request, partial(_answer, timeout=timeout or 120, is_one_of_many=True))
    if len(paths) > 2:
        raise PeatError(
            f"{paths[2]!r} is one argument too many; give a kernel, a recording, both, or folders of solutions"
        )
    first, second = paths[0], paths[1] if len(paths) > 1 else None
    is_kernel = not (second or Path(first).is_dir()) and (request.reference or ":" in first or first.endswith(".py"))
    request = replace(request, kernel=first) if is_kernel else replace(request, recording=Path(first), kernel=second)
    answer = _answer(request, timeout or 600)
    if answer is None:
        return 0  # under torchrun a failing rank would get the leader killed before it has reported
    show(answer, as_json=request.as_json)
    return EXIT_CODES[answer.status]


def show(answer: Answer, *, as_json: bool) -> None:
    if as_json:
        print(answer.text)
    else:
        title, *lines = answer.text.splitlines()
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        console.print(title, style=f"bold {_COLOURS[answer.status]}")
        console.print("\n".join(lines))


def _answer(request: Request, timeout: float, *, is_one_of_many: bool = False) -> Any:
    answer = supervise(partial(_job, request), timeout, ["peat_lightning.cli.check_job"] * is_one_of_many)
    if isinstance(answer, Finding):
        name = request.options.get("op") or str(request.kernel)
        return Answer.of(Verdict(name, [answer], KernelCoverage(), name, reason="crashes or hangs"), request)
    return answer


def _job(request: Request, tell: Tell) -> Answer | Finding | None:
    from peat_lightning.cli.check_job import answer

    return answer(request, tell)
