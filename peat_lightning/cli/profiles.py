"""`peat playback`, `peat compare` and `peat report`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from peat_lightning.cli.outputs import Outputs, print_json, print_table, print_words, shared_work
from peat_lightning.profiler.compare import compare, weights_differ
from peat_lightning.profiler.playback import playback
from peat_lightning.profiler.profile_files import load_profile
from peat_lightning.recording.reader import open_archive
from peat_lightning.report import summaries, tables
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
    command = f"peat check {shlex.quote(str(recording))} FILE.py:KERNEL --op {profile['op'].iloc[0]}"
    summary = [*summaries.of_profile(profile), f"To judge a kernel of your own on these tensors, run `{command}`."]
    course = list(summaries.of_curves(profile))
    if outputs.as_json:
        results = {"rows": len(profile), "ranges": ranges, "signatures": signatures}
        print_json({**outputs.files, "summary": " ".join(summary + course), **results})
        return
    print_words(summary, course)
    if not all_sites:
        ranges, signatures = (tables.usual_site(table).drop(columns="phase") for table in (ranges, signatures))
    print_table(
        "The size of each simulated error" + ", in the forward pass" * (not all_sites), ranges, summaries.RANGES_LEGEND
    )
    if len(signatures):
        print_table("What each simulated error looks like to the detector", signatures, summaries.SIGNATURES_LEGEND)
    outputs.print_files()


def run_compare(golden: Path, faulty: Path, outputs: Outputs, **options: Any) -> None:
    outputs.check()
    with shared_work("Comparing") as work:
        profile = compare(golden, faulty, **options, **work)
    if not is_leader():
        return
    outputs.save(profile, profile)
    steps = profile.loc[profile["top10"] != 0, "step"]
    began_before = weights_differ(golden, faulty, int(steps.min())) if len(steps) else None
    summary = [_what_is_compared(golden, faulty, profile), *summaries.of_drift(profile, began_before=began_before)]
    harm, drift = list(_of_harm(profile, began_before)), tables.drift_table(profile)
    if outputs.as_json:
        print_json({**outputs.files, "summary": " ".join(summary + harm), "rows": len(profile), "drift": drift})
    else:
        print_words(summary, harm)
        print_table("Drift from the clean run", drift, summaries.DRIFT_LEGEND)
        outputs.print_files()


def _what_is_compared(golden: Path, faulty: Path, profile: pd.DataFrame) -> str:
    faults = "; ".join(open_archive(faulty).manifest.faults)
    return (
        f"This compares {str(faulty)!r}{f', trained with {faults},' if faults else ''} with the clean run "
        f"{str(golden)!r}, in {summaries.scope_of(profile)}."
    )


def _of_harm(profile: pd.DataFrame, began_before: bool | None) -> Iterator[str]:
    yield from summaries.of_curves(profile)
    if not {"accuracy", "golden_accuracy"} <= profile.attrs.keys():
        yield "Drift does not measure harm, so compare the two runs' validation metrics."
    if began_before is not False:
        yield "To see more closely, record both with a smaller every=."


def run_report(sources: list[Path], outputs: Outputs) -> None:
    outputs.check()
    named = {str(source): _profile_of(source) for source in sources}
    outputs.save(None, named)
    if outputs.as_json:
        print_json({**outputs.files, "ranges": {name: tables.ranges_table(profile) for name, profile in named.items()}})
    else:
        for name, profile in named.items():
            print_words([f"{name!r}:", *summaries.of_profile(profile)], list(summaries.of_curves(profile)))
        outputs.print_files()


def _profile_of(source: Path) -> pd.DataFrame:
    if not source.is_dir():
        if (profile := load_profile(source)).empty:
            raise PeatError(f"{str(source)!r} has a header and no rows; give a profile with scores in it")
        return profile
    with shared_work("Playing back") as work:
        return playback(source, **work)
