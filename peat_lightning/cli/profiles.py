"""`peat playback`, `peat compare` and `peat report`."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from peat_lightning.cli.terminal import console, is_leader, print_json, print_table, shared_work
from peat_lightning.messages import PeatError, require_choice
from peat_lightning.names import printable
from peat_lightning.profiler.compare import compare
from peat_lightning.profiler.playback import playback
from peat_lightning.profiler.profile import check_suffix, load_profile, save_profile
from peat_lightning.recording.reader import open_recording
from peat_lightning.report import tables
from peat_lightning.report.html import write_report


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
        opened = open_recording(recording).path
        folder = Path(f"{opened if opened.name not in ('', '..') else opened.resolve()}-{suffix}")
        return replace(self, profile=folder / "profile.csv", report=folder / "report.html", tensorboard=folder)

    def check(self) -> None:
        """Before the work, so that none of it is lost."""
        if self.profile:
            check_suffix(self.profile)
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise PeatError(f"the report {str(self.report)!r} is an HTML file; end its name in .html")
        for folder in (self.profile and self.profile.parent, self.report and self.report.parent, self.tensorboard):
            if folder:
                existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
                if not existing.is_dir() or not os.access(existing, os.W_OK):
                    raise PeatError(f"{str(folder)!r} cannot be written to; choose another place with --out")

    def save(self, profile: pd.DataFrame | None, results: Any) -> None:
        if self.profile and profile is not None:
            save_profile(profile, self.profile)
        if self.report or self.tensorboard:
            with tempfile.TemporaryDirectory() as scratch:
                write_report(results, self.report or Path(scratch, "report.html"), tensorboard=self.tensorboard)

    @property
    def files(self) -> dict[str, Path | None]:
        return {"profile": self.profile, "report": self.report, "tensorboard": self.tensorboard}

    def print_files(self) -> None:
        if written := [f"{name}: {printable(str(path))}" for name, path in self.files.items() if path]:
            console().print("\n" + "\n".join(written), soft_wrap=True)


def run_playback(recording: Path, outputs: Outputs, by: str, all_sites: bool, **options: Any) -> None:
    require_choice("--by", by, ("op", "layer", "block"))
    outputs.check()
    with shared_work("Playing back") as work:
        profile = playback(recording, **options, **work)
    if not is_leader():
        return
    outputs.save(profile, profile)
    ranges, signatures = tables.ranges_table(profile, by), tables.signatures_table(profile)
    if outputs.as_json:
        print_json({**outputs.files, "rows": len(profile), "ranges": ranges, "signatures": signatures})
        return
    title = "Error over FP64 error: log10 of its mean (x) and variance (r)"
    if not all_sites:
        ranges, signatures = (tables.usual_site(table).drop(columns="phase") for table in (ranges, signatures))
        title += ", in the forward pass"
    print_table(title, ranges)
    if len(signatures):
        print_table("Signatures", signatures)
    outputs.print_files()


def run_compare(golden: Path, faulty: Path, outputs: Outputs, **options: Any) -> None:
    outputs.check()
    with shared_work("Comparing") as work:
        profile = compare(golden, faulty, **options, **work)
    if not is_leader():
        return
    outputs.save(profile, profile)
    if outputs.as_json:
        print_json({**outputs.files, "rows": len(profile), "drift": tables.drift_table(profile)})
    else:
        print_table("Drift from the golden run: top-10% error in the worst layer", tables.drift_table(profile))
        outputs.print_files()


def run_report(sources: list[Path], outputs: Outputs) -> None:
    outputs.check()
    named = {str(source): _profile_of(source) for source in sources}
    outputs.save(None, named)
    if outputs.as_json:
        print_json({**outputs.files, "ranges": {name: tables.ranges_table(profile) for name, profile in named.items()}})
    else:
        outputs.print_files()


def _profile_of(source: Path) -> pd.DataFrame:
    if not source.is_dir():
        return load_profile(source)
    with shared_work("Playing back") as work:
        return playback(source, **work)
