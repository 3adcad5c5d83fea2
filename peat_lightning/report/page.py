"""An HTML page with no script and nothing to fetch. Whatever goes into it stays text."""

import base64
from collections.abc import Iterable
from html import escape
from pathlib import Path

import pandas as pd

from peat_lightning.report import tables
from peat_lightning.report.drawing import Picture

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>PEAT report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: white; max-width: 1300px; margin: 2em auto; padding: 0 1em }
h2 { border-bottom: 2px solid #d0d7de; margin-top: 2em } h3 { margin: 1.8em 0 .2em } p { color: #57606a; margin: .2em 0 .8em }
.summary { color: inherit; font-size: 17px; max-width: 52em } table + p { margin-top: .8em }
img { max-width: 100% } summary { cursor: pointer; margin: .6em 0 } pre { background: #f6f8fa; padding: 1em; white-space: pre-wrap }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; border-bottom: 1px solid #d0d7de; text-align: left } .number { text-align: right }
</style>
<h1>PEAT report</h1>
"""  # noqa: E501

Part = str | Picture


def write_page(parts: Iterable[Part], path: Path) -> None:
    body = "\n".join(part if isinstance(part, str) else _picture(part) for part in parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{_HEAD}{body}\n</html>\n", encoding="utf-8")


def heading(title: str) -> str:
    return f"<h3>{escape(title)}</h3>"


def text(words: str) -> str:
    return f"<p>{escape(words)}</p>"


def summary(sentences: Iterable[str]) -> str:
    return f"<p class=summary>{escape(' '.join(sentences))}</p>"


def legend(lines: Iterable[str]) -> str:
    return "".join(map(text, lines))


def table(frame: pd.DataFrame) -> str:
    classes = [" class=number" if tables.holds_numbers(column) else "" for _, column in frame.items()]

    def row(tag: str, values: Iterable[object]) -> str:
        cells = zip(classes, values, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{escape(tables.cell(value))}</{tag}>" for kind, value in cells) + "</tr>"

    rows = [row("th", frame.columns), *(row("td", values) for values in frame.itertuples(index=False))]
    return "<table>" + "\n".join(rows) + "</table>"


def folded(summary: str, frame: pd.DataFrame) -> str:
    return f"<details><summary>{escape(summary)}</summary>{table(frame)}</details>"


def _picture(picture: Picture) -> str:
    source = "data:image/png;base64," + base64.b64encode(picture.png).decode()
    return f'<h3>{escape(picture.title)}</h3>{text(picture.caption)}<img alt="{escape(picture.title)}" src="{source}">'
