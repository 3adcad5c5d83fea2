"""Triton's compiler runs in forked children, since it may abort its process, print pages of IR or take minutes."""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from peat_lightning.interpreter.targets import CompileFailure, Problem
from peat_lightning.support.messages import without_warnings

_MOST_SECONDS = 300
_DIAGNOSTIC = re.compile(r"(?:error|ERROR) *: (.+)")
_CRASHES = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")


class Child:
    """Compiles for each target in turn."""

    def __init__(self, compile_for: Callable[[str], Problem | None], targets: Sequence[str]) -> None:
        self._targets, self._started, self._parent = targets, time.monotonic(), os.getpid()
        self._folder = tempfile.TemporaryDirectory(prefix="peat-", ignore_cleanup_errors=True)
        with without_warnings():
            self._pid = os.fork()
        if not self._pid:
            try:
                self._work(compile_for)
            finally:
                os._exit(0)

    def _work(self, compile_for: Callable[[str], Problem | None]) -> None:
        sys.settrace(None)
        os.setsid()  # so that the assembler ends with it
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        threading.Thread(target=self._end_with_the_parent, daemon=True).start()
        os.environ["TMPDIR"] = tempfile.tempdir = self._folder.name
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115  # a notebook has its own
        for target in self._targets:
            log = os.open(self._path(target, "log"), os.O_WRONLY | os.O_CREAT)
            for stream in (1, 2):
                os.dup2(log, stream)
            problem = compile_for(target)
            self._path(target, "json").write_text(json.dumps(problem and [problem.cause.name, problem.message]))

    def _end_with_the_parent(self) -> None:
        while os.getppid() == self._parent:
            time.sleep(0.2)
        shutil.rmtree(self._folder.name, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def _waited(self, options: int) -> tuple[int, int]:
        try:
            return os.waitpid(self._pid, options)
        except ChildProcessError:  # a program that ignores SIGCHLD has no status to wait for
            return self._pid, 0

    def _path(self, target: str, suffix: str) -> Path:
        return Path(self._folder.name, f"{target}.{suffix}")

    def answers(self) -> dict[str, Problem | None] | None:
        """None while it works. If it died, the targets after that one are missing."""
        has_ended, status = self._waited(os.WNOHANG)
        if not has_ended and time.monotonic() < self._started + _MOST_SECONDS:
            return None
        found: dict[str, Problem | None] = {}
        for target in self._targets:
            if not self._path(target, "json").exists():
                found[target] = self._last_words(target, os.waitstatus_to_exitcode(status) if has_ended else None)
                break
            answer = json.loads(self._path(target, "json").read_text())
            found[target] = answer and Problem(
                CompileFailure[answer[0]], answer[1] + self._diagnostic(target, answer[1])
            )
        self._folder.cleanup() if has_ended else self.stop()
        return found

    def stop(self) -> None:
        for kill in (os.kill, os.killpg):
            with suppress(OSError):
                kill(self._pid, signal.SIGKILL)
        self._waited(0)
        self._folder.cleanup()

    def _diagnostic(self, target: str, known: str = "") -> str:
        log = self._path(target, "log")
        found = log.exists() and _DIAGNOSTIC.search(log.read_text(errors="replace"))
        return f" ({found[1].strip()[:300]})" if found and found[1].strip() not in known else ""

    def _last_words(self, target: str, code: int | None) -> Problem:
        if code is None:
            return Problem(CompileFailure.UNKNOWN, f"the compiler took over {_MOST_SECONDS} seconds")
        if self._diagnostic(target) or any(code == -getattr(signal, name) for name in _CRASHES):
            return Problem(CompileFailure.ERROR, f"the compiler crashed{self._diagnostic(target)}")
        return Problem(CompileFailure.UNKNOWN, f"the compiler's process ended with code {code}")
