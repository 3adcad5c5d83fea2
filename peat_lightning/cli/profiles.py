"""`peat playback`, `peat compare` and `peat report`."""

from pathlib import Path
from typing import Any

import pandas as pd

from peat_lightning.cli.outputs import Outputs, print_json, print_table, shared_work
from peat_lightning.profiler.compare import compare
from peat_lightning.profiler.playback import playback
from peat_lightning.profiler.profile_files import load_profile
from peat_lightning.report import tables
from peat_lightning.support.messages import PeatError, require_choice
from peat_lightning.support.work import is_leader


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
        if (profile := load_profile(source)).empty:
            raise PeatError(f"{str(source)!r} has a header and no rows; give a profile with scores in it")
        return profile
    with shared_work("Playing back") as work:
        return playback(source, **work)
