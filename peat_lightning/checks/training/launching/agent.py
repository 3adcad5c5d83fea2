"""A process that the user's launcher started as a rank, and the check's way to reach it: files in a shared folder."""

import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from peat_lightning.checks.training.launching.hosts import LocalHost
from peat_lightning.checks.training.launching.servers import serving
from peat_lightning.checks.training.launching.startup import SERVING
from peat_lightning.support.messages import PeatError

LEAVE = "leave"
#: A process whose pulse has stood still for this many seconds was killed. A network's file system may lag by a minute.
_SILENCE = 90
_POLL = 0.01


def post(path: Path, value: Any) -> None:
    path.with_suffix(".part").write_text(json.dumps(value))
    path.with_suffix(".part").rename(path)


@contextmanager
def pulsing(folder: Path) -> Iterator[None]:
    def beat() -> None:
        with suppress(OSError):
            while not is_over.wait(1):
                (folder / "pulse").write_text(str(time.time()))

    is_over = threading.Event()
    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


class Pulse:
    """Tells whether a folder's owner lives, with no need for two machines' clocks to agree."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._last, self._changed = folder, "", time.monotonic()

    def has_stopped(self) -> bool:
        with suppress(OSError):
            if (now := (self._folder / "pulse").read_text()) != self._last:
                self._last, self._changed = now, time.monotonic()
        return not self._folder.exists() or time.monotonic() - self._changed > _SILENCE


def _awaited(path: Path, is_in_vain: Callable[[], bool]) -> Any:
    for turn in count(1):
        if path.exists():
            break
        if not turn % 20 and is_in_vain():
            return None
        time.sleep(_POLL)
    value = json.loads(path.read_text())
    path.unlink()
    return value


def serve(folder: Path, words: list[str]) -> None:
    """Says who it is, and then does what it is asked until the check ends."""
    import msgspec  # noqa: F401  # the runs need these, and only here can their lack be told plainly
    import xxhash  # noqa: F401

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.environ[SERVING] = "1"
    mailbox, pulse = Path(tempfile.mkdtemp(dir=folder, prefix="rank-")), Pulse(folder)
    hello = {"mailbox": str(mailbox), "environment": dict(os.environ), "words": words, "folder": str(Path.cwd())}
    with serving() as servers, pulsing(mailbox):
        host = LocalHost(servers)
        post(folder / f"hello-{mailbox.name}.json", hello | {"node": socket.gethostname()})
        try:
            for number in count():
                method, *arguments = _awaited(mailbox / f"question-{number}.json", pulse.has_stopped) or [LEAVE]
                if method == LEAVE:
                    return
                try:
                    answer = {"value": host.ask(method, *arguments)()}
                except PeatError as error:
                    answer = {"error": str(error)}
                post(mailbox / f"answer-{number}.json", answer)
        finally:
            host.end_all()


class RemoteHost:
    def __init__(self, mailbox: Path, last_words: Callable[[], str | None]) -> None:
        """`last_words` gives the launcher's, once that has ended."""
        self._mailbox, self._last_words, self._numbers, self._pulse = mailbox, last_words, count(), Pulse(mailbox)

    def ask(self, method: str, *arguments: Any) -> Callable[[], Any]:
        number = next(self._numbers)
        with suppress(FileNotFoundError):
            post(self._mailbox / f"question-{number}.json", [method, *arguments])

        def answer() -> Any:
            path = self._mailbox / f"answer-{number}.json"
            found = _awaited(path, lambda: self._pulse.has_stopped() or self._last_words() is not None)
            if found is None or "error" in found:
                raise PeatError(
                    found["error"] if found else f"a rank was ended from outside. {self._last_words() or ''}"
                )
            return found["value"]

        return answer
