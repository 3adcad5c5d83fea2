"""One line on the terminal that shows how far a long job is. A short one shows nothing."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from peat_lightning.support import testing
from peat_lightning.support.names import printable
from peat_lightning.support.work import is_leader

QUIET_SECONDS = 3
_update: ContextVar[Callable[..., None] | None] = ContextVar("update", default=None)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the steps done and their total. Inside another bar, only `doing` shows."""
    in_pytest = testing.current and testing.current.terminal
    console = Console(file=in_pytest or sys.stderr)
    if _update.get() or not (console.is_terminal and is_leader()):
        yield lambda done, total: None
        return
    bar = bars.Progress(*_columns(), console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(printable(title), total=None, count="", doing="")

    def start() -> None:
        console.line(1 if in_pytest else 0)  # or the bar would take the line of pytest's dots with it
        bar.start()

    timer, token = threading.Timer(QUIET_SECONDS, start), _update.set(lambda **fields: bar.update(task, **fields))
    timer.start()
    try:
        yield lambda done, total: bar.update(task, completed=done, total=total, count=f"{done}/{total}")
    finally:
        _update.reset(token)
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()


def doing(what: str) -> None:
    """Says what the job is busy with, if it has a bar."""
    if update := _update.get():
        update(doing=printable(what))


def _columns() -> Iterator[bars.ProgressColumn]:
    yield bars.TextColumn("{task.description}", markup=False)
    yield bars.BarColumn(bar_width=12)
    yield bars.TextColumn("{task.fields[count]}")
    yield bars.TimeElapsedColumn()
    yield bars.TextColumn("{task.fields[doing]}", markup=False, table_column=Column(no_wrap=True, max_width=48))
