"""What a command prints and writes. pandas and matplotlib are imported only once they are needed."""

import json
import math
import os
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table

from peat_lightning.recording.reader import open_archive
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import printable
from peat_lightning.support.progress import progress_bar
from peat_lightning.support.work import is_distributed

if TYPE_CHECKING:
    import pandas as pd

_PIPED_WIDTH = 120


def console() -> Console:
    """Markup is off, so that a layer's name is only ever text."""
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = _PIPED_WIDTH
    return plain


def print_words(*paragraphs: Iterable[str]) -> None:
    """A long path or command stays in one piece, so that it can be copied."""
    print("\n\n".join(_wrapped(text) for text in map(" ".join, paragraphs) if text))


def print_table(title: str, table: "pd.DataFrame", legend: Iterable[str] = ()) -> None:
    from peat_lightning.report.tables import cell, holds_numbers

    shown, screen = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), console()
    for name, column in table.items():
        shown.add_column(str(name), justify="right" if holds_numbers(column) else "left", overflow="fold")
    for values in table.itertuples(index=False):
        shown.add_row(*map(cell, values))
    screen.print(f"\n{title}", style="bold")
    with screen.capture() as drawn:
        screen.print(shown)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))
    for line in legend:
        print(_wrapped(line, indent="  "))


def _wrapped(text: str, indent: str = "") -> str:
    whole: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(printable(text), console().width, initial_indent=indent, subsequent_indent=2 * indent, **whole)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null and "inf"."""
    if hasattr(value, "to_dict"):
        value = value.to_dict("records")
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@contextmanager
def shared_work(description: str) -> Iterator[dict[str, Any]]:
    """The `progress` and `distributed` arguments of a long job."""
    if is_distributed():
        dist.init_process_group("gloo")
    try:
        with progress_bar(description) as progress:
            yield {"progress": progress, "distributed": is_distributed()}
    finally:
        if is_distributed():
            dist.destroy_process_group()


@dataclass(frozen=True)
class Outputs:
    profile: Path | None
    report: Path | None
    tensorboard: Path | None
    as_json: bool

    def or_beside(self, recording: Path, suffix: str) -> "Outputs":
        """With no output asked for, everything goes to a folder beside the recording."""
        if self != Outputs(None, None, None, as_json=False):
            return self
        opened = open_archive(recording).path
        folder = Path(f"{opened if opened.name not in ('', '..') else opened.resolve()}-{suffix}")
        return replace(self, profile=folder / "profile.csv", report=folder / "report.html", tensorboard=folder)

    def check(self) -> None:
        """Before the work, so that none of it is lost."""
        if self.profile:
            from peat_lightning.profiler.profile_files import check_suffix

            check_suffix(self.profile)
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise PeatError(f"the report {str(self.report)!r} is an HTML file; end its name in .html")
        for folder in (self.profile and self.profile.parent, self.report and self.report.parent, self.tensorboard):
            if folder:
                existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
                if not existing.is_dir() or not os.access(existing, os.W_OK):
                    raise PeatError(f"{str(folder)!r} cannot be written to; choose another place with --out")

    def save(self, profile: "pd.DataFrame | None", results: Any) -> None:
        from peat_lightning.profiler.profile_files import save_profile
        from peat_lightning.report.html import write_report

        if self.profile and profile is not None:
            save_profile(profile, self.profile)
        if self.report or self.tensorboard:
            with tempfile.TemporaryDirectory() as scratch:
                write_report(results, self.report or Path(scratch, "report.html"), tensorboard=self.tensorboard)

    @property
    def files(self) -> dict[str, Path | None]:
        return {"profile": self.profile, "report": self.report, "tensorboard": self.tensorboard}

    def lines(self) -> list[str]:
        written = [f"{name}: {printable(str(path))}" for name, path in self.files.items() if path]
        return ["", *written] if written else []

    def print_files(self) -> None:
        for line in self.lines():
            console().print(line, soft_wrap=True)
