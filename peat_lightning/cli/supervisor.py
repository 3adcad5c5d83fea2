"""Runs a check in a child process, so that a kernel that crashes or hangs is a verdict too."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from peat_lightning.support.messages import PeatError, one_line, print_warnings
from peat_lightning.verdict.findings import Finding

#: Told the finding that stands if the kernel never comes back, or what else of the user's is running, and then None.
Tell = Callable[[Finding | str | None], None]


def supervise(job: Callable[[Tell], Any], timeout: float, shared: Sequence[str] = ()) -> Any:
    """What `job` returns, or the finding that the kernel ended it. `timeout` is for each run of the user's code.

    The `shared` modules are imported once, for all the jobs that follow.
    """
    torch = sys.modules.get("torch")
    has_threads = torch is not None and (
        torch.get_num_threads() > 1 or torch.cuda.is_initialized() or torch.accelerator.is_available()
    )
    method = "spawn" if sys.platform != "linux" else "forkserver" if shared else "spawn" if has_threads else "fork"
    context: Any = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload(list(shared))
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
    running: Finding | str | None = None
    last = None
    while True:
        # The child's own workers may keep the pipe open after it has died.
        ready = multiprocessing.connection.wait([pipe, child.sentinel], timeout if running else 1)
        if not ready and running:
            pipe.close()
            if isinstance(running, str):
                raise PeatError(f"{running} did not finish within --timeout {timeout:g} s; fix it, or give more time")
            return replace(running, message=f"{running.message}, it did not come back within --timeout {timeout:g} s")
        if not ready and child.is_alive():
            continue
        try:
            kind, content = pipe.recv() if pipe.poll() else ("ended", None)
        except EOFError:
            kind = "ended"
        if kind == "running":
            running, last = content, content if isinstance(content, Finding) else last
        elif kind == "ended":
            return _crash(child, running, last)
        elif kind == "error":
            raise PeatError(content)
        else:
            return content


def _crash(child: Any, running: object, last: Finding | None) -> Finding:
    child.join(5)
    code = child.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with code {code}"
    if last is None:
        raise PeatError(f"the process {how} before the kernel ran, while its file was imported or the reference ran")
    when = "" if running else " just after it ran, as when it corrupts the heap"
    return replace(last, message=f"{last.message}, the process {how}{when}")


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
