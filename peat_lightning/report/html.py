"""`write_report`: one HTML file, with no script and nothing to fetch."""

import io
from collections.abc import Iterator, Mapping
from html import escape
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from matplotlib.image import imread
from torch.utils.tensorboard import SummaryWriter

from peat_lightning.profiler.profile import COLUMNS, DRIFT_COLUMNS, require_columns, with_curves
from peat_lightning.profiler.replay import DRIFT
from peat_lightning.report import page, summaries, tables
from peat_lightning.report.drawing import Picture
from peat_lightning.report.figures import curve_figure, profile_figures, side_by_side
from peat_lightning.report.page import Part
from peat_lightning.report.verdict_figures import verdict_figures
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import slug
from peat_lightning.verdict.verdict import Verdict

Result: TypeAlias = pd.DataFrame | Verdict


def write_report(
    results: Result | Mapping[str, Result], path: str | PathLike[str], *, tensorboard: str | PathLike[str] | None = None
) -> Path:
    """Writes a self-contained HTML report, and returns its path.

    Args:
        results: A profile, a verdict, or a dict of named ones to set side by side.
        path: The HTML file.
        tensorboard: A folder for a TensorBoard run that gets the figures too.
    """
    named = dict(results) if isinstance(results, Mapping) else {"": results}
    if not named:
        raise PeatError("results is empty; pass a profile, or a dict of named ones")
    if (path := Path(path)).is_dir():
        raise PeatError(f"{str(path)!r} is a folder; give the report a file name, such as report.html")
    parts = list(_parts(named))
    page.write_page((part for _, part in parts), path)
    if tensorboard is not None:
        _to_tensorboard([(name, part) for name, part in parts if isinstance(part, Picture)], Path(tensorboard))
    return path


def write_summary(text: str, verdicts: Mapping[str, Verdict], path: Path) -> None:
    """The text, and below it each verdict in full."""
    page.write_page([f"<pre>{escape(text)}</pre>", *(part for _, part in _parts(verdicts))], path)


def _parts(named: Mapping[str, Result]) -> Iterator[tuple[str, Part]]:
    profiles = {name: result.profile if isinstance(result, Verdict) else result for name, result in named.items()}
    for profile in profiles.values():
        require_columns(profile, [name for name in COLUMNS if name not in DRIFT_COLUMNS])
    scored = {name: profile for name, profile in profiles.items() if profile["error"].notna().any()}
    if len(scored) > 1 and (picture := side_by_side(scored)):
        yield "", picture
    for name, result in named.items():
        if name != "":
            yield name, f"<h2>{escape(str(name))}</h2>"
        parts = _verdict_parts(result) if isinstance(result, Verdict) else _profile_parts(result)
        yield from ((str(name), part) for part in parts)


def _verdict_parts(verdict: Verdict) -> Iterator[Part]:
    yield f"<pre>{escape(str(verdict))}</pre>"
    if verdict.findings:
        yield page.folded("Every finding", pd.DataFrame(map(vars, verdict.findings), dtype=object))
    yield from verdict_figures(verdict)
    if len(verdict.profile) and not (
        verdict.coverage.modules or verdict.coverage.stages
    ):  # the paper's tables are of layers over steps
        yield from _profile_parts(verdict.profile)


def _profile_parts(profile: pd.DataFrame) -> Iterator[Part]:
    summary, curves = [*summaries.of_curves(profile), *summaries.of_profile(profile)], profile.attrs
    profile = with_curves(profile.copy(deep=False), {})
    devices = ", ".join(map(str, profile["device"].unique()))
    below = "The tables below give the sizes, and the figures show how they change over training."
    yield page.summary([*summary, below]) + page.text(f"Computed on {devices or '-'}.")
    if profile.empty:
        return
    for kind in ("loss", "accuracy"):
        if kind in curves and (picture := curve_figure(kind, curves, profile)).shows_a_course:
            yield picture
    if len(injected := tables.injected_table(profile)):
        yield page.heading("Injected errors") + page.table(injected)
    if (profile["error"] == DRIFT).any():
        yield page.heading("Drift from the clean run")
        yield page.table(tables.drift_table(profile)) + page.legend(summaries.DRIFT_LEGEND)
    ranges, signatures = tables.ranges_table(profile), tables.signatures_table(profile)
    yield "<h3>Error ranges (the paper's Tables II and III)</h3>"
    yield page.table(tables.usual_site(ranges)) + page.legend(summaries.RANGES_LEGEND)
    yield page.folded("Every site", ranges)
    yield page.folded("By position in repeated blocks", tables.usual_site(tables.ranges_table(profile, "block")))
    yield page.folded("By layer", tables.usual_site(tables.ranges_table(profile, "layer")))
    if len(signatures):
        yield "<h3>Signatures</h3>" + page.table(tables.usual_site(signatures))
        yield page.legend(summaries.SIGNATURES_LEGEND) + page.folded("Every site", signatures)
    yield from profile_figures(profile)


def _to_tensorboard(pictures: list[tuple[str, Picture]], folder: Path) -> None:
    with SummaryWriter(str(folder)) as writer:
        for name, picture in pictures:
            tag = "/".join(["peat_figures", *([slug(name)] if name else []), picture.name])
            writer.add_image(tag, imread(io.BytesIO(picture.png)), dataformats="HWC")
