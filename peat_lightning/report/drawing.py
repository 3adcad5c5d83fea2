"""What the figures share. They never touch pyplot, so a user's backend and style stay as they are."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from peat_lightning.support.names import printable
from peat_lightning.support.selection import spread

WIDTH = 13
MAX_LAYER_LABELS = 52

_COLOURS = {"fp64": "#7f7f7f", "fp16": "#0072b2", "rv": "#d55e00", "rz": "#009e73", "drift": "#cc79a7"}
_MORE_COLOURS = ("#e69f00", "#56b4e9", "#882255", "#332288", "#999933", "#000000", "#aa4499")
_MARKERS = {"fp16": "o", "rv": "s", "rz": "^"}


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    figure: Figure

    @property
    def shows_a_course(self) -> bool:
        """False if every series in it is a lone dot, which a table tells better."""
        for axis in self.figure.axes:
            lines = (line.get_xydata() for line in axis.lines if line.get_transform() is axis.transData)
            if (axis.containers and not axis.lines) or any(np.isfinite(points).all(1).sum() > 1 for points in lines):
                return True
        return False

    @cached_property
    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def grid(rows: int, columns: int, row_height: float, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(WIDTH, 0.5 + rows * row_height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **options)
    for axis in axes.flat:
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def label(text: object, most: int = 44) -> str:
    """A user's text, kept from being read as mathtext."""
    shown = printable(str(text))
    return (shown if len(shown) <= most else "…" + shown[-most + 1 :]).replace("$", r"\$")


def styles(errors: Sequence[str]) -> dict[str, dict[str, str]]:
    others = [error for error in errors if error not in _COLOURS]
    colours = _COLOURS | {error: _MORE_COLOURS[index % len(_MORE_COLOURS)] for index, error in enumerate(others)}
    return {error: {"color": colours[error], "marker": _MARKERS.get(error, "D")} for error in errors}


def legend(figure: Figure) -> None:
    entries: dict[str, Any] = {}
    for axis in figure.axes:
        handles, labels = axis.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        place: Any = "outside upper center"  # matplotlib's stubs lack it
        figure.legend(entries.values(), entries, loc=place, ncols=min(len(entries), 6), frameon=False)


def log_scale(axis: Any, values: pd.Series) -> None:
    """Zeros and non-finite values have no place on it, so their number is written on the plot."""
    drawable = (values > 0) & (values < float("inf"))
    if drawable.any():
        axis.set_yscale("log", nonpositive="mask")
    counts = {"zero": (values == 0).sum(), "NaN or infinite": (~drawable & (values != 0)).sum()}
    if note := ", ".join(f"{count} {name}" for name, count in counts.items() if count):
        axis.set_title(f"not drawn: {note}", loc="right", fontsize=8, color="#666666")


def layer_axis(axis: Any, layers: Sequence[str], most: int = MAX_LAYER_LABELS) -> None:
    """Every layer has its place, and evenly spaced ones a label, without the prefix that all share."""
    parts = [name.split(".") for name in layers]
    shared = 0
    while all(len(part) > shared + 1 and part[shared] == parts[0][shared] for part in parts) and len(parts) > 1:
        shared += 1
    shown = [layers.index(name) for name in spread(layers, most)]
    names = [label(".".join(parts[index][shared:]), 34) for index in shown]
    axis.set_xticks(shown, names, rotation=60, ha="right", rotation_mode="anchor", fontsize=7.5)
    axis.set_xlim(-1, len(layers))


def marker_size(count: int) -> float:
    return 5 if count <= 60 else 3
