"""Tables, progress bars and JSON on the terminal, and the process group under torchrun."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table

from peat_lightning.support.work import is_distributed, progress_bar

if TYPE_CHECKING:
    import pandas as pd

_UNWRAPPED = 1000


def console() -> Console:
    """Markup is off, so that a layer's name is only ever text."""
    plain = Console(markup=False, emoji=False, highlight=False)
    if not plain.is_terminal:
        plain.width = _UNWRAPPED
    return plain


def print_table(title: str, table: "pd.DataFrame") -> None:
    from peat_lightning.report.tables import cell

    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, dtype in table.dtypes.items():
        shown.add_column(str(name), justify="right" if dtype.kind in "if" else "left", overflow="fold")
    for values in table.itertuples(index=False):
        shown.add_row(*map(cell, values))
    console().print(f"\n{title}", style="bold")
    console().print(shown)


def as_json(document: dict[str, Any]) -> str:
    return json.dumps(_plain(document), indent=2, allow_nan=False)


def print_json(document: dict[str, Any]) -> None:
    print(as_json(document))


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
