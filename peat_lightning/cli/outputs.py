"""The files that a command writes. pandas and matplotlib are imported only once one is asked for."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peat_lightning.cli.terminal import console
from peat_lightning.recording.reader import open_archive
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import printable

if TYPE_CHECKING:
    import pandas as pd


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
