"""`peat check`: what it is asked, and what it prints. The work is done in a child process."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

from peat_lightning.cli.supervisor import Crash, Tell, supervise
from peat_lightning.support.messages import PeatError

EXIT_CODES = {"pass": 0, "imprecise": 1, "fail": 1, "inconclusive": 3}
_COLOURS = {"pass": "green", "imprecise": "yellow", "fail": "red", "inconclusive": "yellow"}


@dataclass(frozen=True)
class Request:
    recording: Path | None
    #: Each is `module:name` or `file.py:name`, or a KernelBench file.
    kernel: str | None
    reference: str | None
    args: str | None
    imports: list[str]
    repro: Path
    profile: Path | None
    report: Path | None
    as_json: bool
    #: The keywords that were given for `check_kernel` or `check_recording`.
    options: dict[str, Any] = field(default_factory=dict)


class Answer(NamedTuple):
    status: str
    text: str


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
    if isinstance(answer, Crash):
        answer = _crash_verdict(answer, request)
    if request.as_json:
        print(answer.text)
    else:
        title, *lines = answer.text.splitlines()
        console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        console.print(title, style=f"bold {_COLOURS[answer.status]}")
        console.print("\n".join(lines))
    return EXIT_CODES[answer.status]


def _job(request: Request, tell: Tell) -> Answer | Crash | None:
    from peat_lightning.cli.check_job import answer

    return answer(request, tell)


def _crash_verdict(crash: Crash, request: Request) -> Answer:
    message, op = f"on {crash.subject}, {crash.cause}", request.options.get("op") or request.kernel
    if not request.as_json:
        return Answer("fail", f"FAIL  {op}\n  crash\n      {message}")
    blanks = dict.fromkeys(("layer", "phase", "output", "step"))
    variation = crash.subject.partition(", with ")[2].partition(", at step ")[0] or "recorded"
    finding = {"kind": "crash", "severity": "fail", "variation": variation, "message": message, **blanks}
    document = {"status": "fail", "op": op, "coverage": None, "findings": [finding], "reproducer": None}
    return Answer("fail", json.dumps(document, indent=2))
