"""`write_report`: one HTML file, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from matplotlib.image import imread
from torch.utils.tensorboard import SummaryWriter

from peat_lightning.messages import PeatError
from peat_lightning.names import slug
from peat_lightning.profiler.profile import COLUMNS, require_columns
from peat_lightning.profiler.replay import DRIFT
from peat_lightning.report import tables
from peat_lightning.report.drawing import Picture
from peat_lightning.report.figures import profile_figures, side_by_side
from peat_lightning.report.verdict_figures import verdict_figures
from peat_lightning.verdict.models.model_verdict import ModelVerdict
from peat_lightning.verdict.verdict import Verdict

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>PEAT report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white; max-width: 1300px; margin: 2em auto; padding: 0 1em }
h2 { border-bottom: 2px solid #d0d7de; margin-top: 2em } h3 { margin: 1.8em 0 .2em } p { color: #57606a; margin: .2em 0 .8em }
img { max-width: 100% } summary { cursor: pointer; margin: .6em 0 } pre { background: #f6f8fa; padding: 1em; white-space: pre-wrap }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; border-bottom: 1px solid #d0d7de; text-align: left } .number { text-align: right }
</style>
<h1>PEAT report</h1>
"""  # noqa: E501

Result: TypeAlias = pd.DataFrame | Verdict
Part = str | Picture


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
    body = "\n".join(part if isinstance(part, str) else _picture(part) for _, part in parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{_HEAD}{body}\n</html>\n", encoding="utf-8")
    if tensorboard is not None:
        _to_tensorboard([(name, part) for name, part in parts if isinstance(part, Picture)], Path(tensorboard))
    return path


def _parts(named: Mapping[str, Result]) -> Iterator[tuple[str, Part]]:
    profiles = {name: result.profile if isinstance(result, Verdict) else result for name, result in named.items()}
    for profile in profiles.values():
        require_columns(profile, COLUMNS)
    if len(named) > 1 and (picture := side_by_side(profiles)):
        yield "", picture
    for name, result in named.items():
        if name != "":
            yield name, f"<h2>{escape(str(name))}</h2>"
        parts = _verdict_parts(result) if isinstance(result, Verdict) else _profile_parts(result)
        yield from ((str(name), part) for part in parts)


def _verdict_parts(verdict: Verdict) -> Iterator[Part]:
    yield f"<pre>{escape(str(verdict))}</pre>"
    if verdict.findings:
        yield _folded("Every finding", pd.DataFrame(map(vars, verdict.findings), dtype=object))
    yield from verdict_figures(verdict)
    if len(verdict.profile) and not isinstance(verdict, ModelVerdict):  # the paper's tables are of layers over steps
        yield from _profile_parts(verdict.profile)


def _profile_parts(profile: pd.DataFrame) -> Iterator[Part]:
    devices = ", ".join(map(str, profile["device"].unique()))
    yield _text(
        f"{profile['layer'].nunique()} layers at {profile['step'].nunique()} steps, computed on {devices or '-'}."
    )
    if profile.empty:
        return
    if (profile["error"] == DRIFT).any():
        yield "<h3>Drift from the golden run</h3>" + _text("The top-10% error of each output, in its worst layer.")
        yield _table(tables.drift_table(profile))
    ranges, signatures = tables.ranges_table(profile), tables.signatures_table(profile)
    yield "<h3>Error ranges (Tables II and III)</h3>"
    yield _text("For each layer, x is log10 of the mean of error / FP64 error, and r is log10 of its variance.")
    yield _table(tables.usual_site(ranges)) + _folded("Every site", ranges)
    yield _folded("By position in repeated blocks", tables.usual_site(tables.ranges_table(profile, "block")))
    yield _folded("By layer", tables.usual_site(tables.ranges_table(profile, "layer")))
    if len(signatures):
        yield "<h3>Signatures</h3>" + _table(tables.usual_site(signatures)) + _folded("Every site", signatures)
    yield from profile_figures(profile)


def _text(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(table: pd.DataFrame) -> str:
    classes = [" class=number" if dtype.kind in "if" else "" for dtype in table.dtypes]

    def row(tag: str, values: Iterable[object]) -> str:
        cells = zip(classes, values, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{escape(tables.cell(value))}</{tag}>" for kind, value in cells) + "</tr>"

    rows = [row("th", table.columns), *(row("td", values) for values in table.itertuples(index=False))]
    return "<table>" + "\n".join(rows) + "</table>"


def _folded(summary: str, table: pd.DataFrame) -> str:
    return f"<details><summary>{escape(summary)}</summary>{_table(table)}</details>"


def _picture(picture: Picture) -> str:
    source = "data:image/png;base64," + base64.b64encode(picture.png).decode()
    return f'<h3>{escape(picture.title)}</h3>{_text(picture.caption)}<img alt="{escape(picture.title)}" src="{source}">'


def _to_tensorboard(pictures: list[tuple[str, Picture]], folder: Path) -> None:
    with SummaryWriter(str(folder)) as writer:
        for name, picture in pictures:
            tag = "/".join(["peat_figures", *([slug(name)] if name else []), picture.name])
            writer.add_image(tag, imread(io.BytesIO(picture.png)), dataformats="HWC")
