"""Runs a check in a child process, so that a kernel that crashes or hangs is a verdict too."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from peat_lightning.support.messages import PeatError, one_line, print_warnings

#: Told what the kernel is about to run on, and None when it has come back.
Tell = Callable[[str | None], None]


class Crash(NamedTuple):
    #: What the kernel was running on, and what became of it.
    subject: str
    cause: str


def supervise(job: Callable[[Tell], Any], timeout: float) -> Any:
    """What `job` returns, or a `Crash`. `timeout` is for each run of the kernel."""
    torch = sys.modules.get("torch")
    has_threads = torch is not None and (torch.get_num_threads() > 1 or torch.cuda.is_initialized())
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" and not has_threads else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(job, theirs))
    child.start()
    theirs.close()
    try:
        return _follow(child, ours, timeout)
    finally:
        child.join(5 if not ours.closed else 0)
        child.kill()
        child.join()


def _follow(child: Any, pipe: Connection, timeout: float) -> Any:
    running = last = None
    while True:
        # The child's own workers may keep the pipe open after it has died.
        ready = multiprocessing.connection.wait([pipe, child.sentinel], timeout if running else 1)
        if not ready and running:
            pipe.close()
            return Crash(running, f"it did not come back within --timeout {timeout:g} s")
        if not ready and child.is_alive():
            continue
        try:
            kind, content = pipe.recv() if pipe.poll() else ("ended", None)
        except EOFError:
            kind = "ended"
        if kind == "running":
            running, last = content, content or last
        elif kind == "ended":
            return _crash(child, running, last)
        elif kind == "error":
            raise PeatError(content)
        else:
            return content


def _crash(child: Any, running: str | None, last: str | None) -> Crash:
    child.join(5)
    code = child.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with code {code}"
    if last is None:
        raise PeatError(f"the process {how} before the kernel ran, while its file was imported or the reference ran")
    return Crash(last, f"the process {how}" + ("" if running else " just after it ran, as when it corrupts the heap"))


def _child(job: Callable[[Tell], Any], pipe: Connection) -> None:
    os.dup2(2, 1)  # a kernel that prints must not spoil the JSON
    sys.stdout = sys.stderr
    try:
        with print_warnings():
            pipe.send(("result", job(lambda subject: pipe.send(("running", subject)))))
    except (Exception, SystemExit) as error:
        if os.environ.get("PEAT_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        pipe.send(("error", one_line(error)))
