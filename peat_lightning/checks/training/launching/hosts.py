"""Starts, watches and ends a run's processes on one machine. It needs no torch."""

import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import psutil

from peat_lightning.checks.training.launching.servers import Servers


class Host(Protocol):
    def ask(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Calls a method of `LocalHost`. Returns the function that awaits its answer, so that hosts work at once."""


class LocalHost:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        #: Each process that was started, and then all of its descendants that were ever seen.
        self._families: dict[int, dict[psutil.Process, None]] = {}

    def ask(self, method: str, *arguments: Any) -> Callable[[], Any]:
        answer = getattr(self, method)(*arguments)
        return lambda: answer

    def prepare(self, key: str, environment: Mapping[str, str], imports: Sequence[str]) -> None:
        self._servers.preload(imports)
        self._servers.prepare(key, environment)

    def start(self, key: str, request: Mapping[str, Any]) -> int:
        process = self._servers.start(key, request)
        self._families[process.pid] = {process: None}
        return process.pid

    def look(self, pid: int) -> tuple[bool, float, float]:
        """Whether it has ended, and the processor's seconds that it and its helpers have used."""
        process, *helpers = self._family(pid)
        return has_ended(process), _seconds(process), sum(map(_seconds, helpers))

    def ask_for_stack(self, pid: int) -> None:
        with suppress(OSError):
            os.kill(pid, signal.SIGUSR2)

    def end(self, pid: int) -> None:
        kill(self._family(pid))
        del self._families[pid]

    def end_all(self) -> None:
        for pid in list(self._families):
            self.end(pid)

    def _family(self, pid: int) -> list[psutil.Process]:
        with suppress(psutil.Error):
            self._families[pid] |= dict.fromkeys(next(iter(self._families[pid])).children(recursive=True))
        return list(self._families[pid])


def _seconds(process: psutil.Process) -> float:
    with suppress(psutil.Error):
        return sum(process.cpu_times()[:2])
    return 0.0


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while not all(map(has_ended, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)
