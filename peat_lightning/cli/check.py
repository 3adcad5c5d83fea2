"""`peat check`: what it prints. The work is done in a child process."""

from functools import partial
from pathlib import Path

from rich.console import Console

from peat_lightning.cli.request import Answer, Request
from peat_lightning.cli.supervisor import Tell, supervise
from peat_lightning.support.messages import PeatError
from peat_lightning.verdict.findings import Coverage, Finding
from peat_lightning.verdict.verdict import Verdict

EXIT_CODES = {"pass": 0, "imprecise": 1, "fail": 1, "inconclusive": 3}
_COLOURS = {"pass": "green", "imprecise": "yellow", "fail": "red", "inconclusive": "yellow"}


def sources(first: str, second: str | None, reference: str | None) -> tuple[Path | None, str | None]:
    """The recording and the kernel, from `RECORDING KERNEL`, `RECORDING` or `KERNEL`."""
    if second is not None:
        return Path(first), second
    if Path(first).is_dir() or not (reference or ":" in first or first.endswith(".py")):
        return Path(first), None
    return None, first


def run_check(request: Request, timeout: float) -> int:
    if not timeout > 0:
        raise PeatError(f"--timeout {timeout} is not valid; give a number of seconds above 0")
    answer = supervise(partial(_job, request), timeout)
    if answer is None:
        return 0  # under torchrun a failing rank would get the leader killed before it has reported
    if isinstance(answer, Finding):
        name = request.options.get("op") or str(request.kernel)
        answer = Answer.of(Verdict(name, [answer], Coverage(), name), request)
    if request.as_json:
        print(answer.text)
    else:
        title, *lines = answer.text.splitlines()
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        console.print(title, style=f"bold {_COLOURS[answer.status]}")
        console.print("\n".join(lines))
    return EXIT_CODES[answer.status]


def _job(request: Request, tell: Tell) -> Answer | Finding | None:
    from peat_lightning.cli.check_job import answer

    return answer(request, tell)
