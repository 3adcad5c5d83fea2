"""The profile: a tidy table with one row for each error in each output of each sample, and its files."""

import re
from collections.abc import Iterable, Mapping
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from peat_lightning.messages import PeatError, listing, one_line
from peat_lightning.profiler.context import Row

SCORES = ("max", "mean", "top10", "variance")
METRICS = ("weight_mean", "weight_var", "activation_mean", "activation_var")
COLUMNS: Mapping[str, Any] = {
    **dict.fromkeys(("layer", "op"), object),
    **dict.fromkeys(("epoch", "step", "call", "rank"), "int64"),
    **dict.fromkeys(("error", "fault"), object),
    "num_pos": "int64",
    **dict.fromkeys(("phase", "operand", "output"), object),
    "trial": "int64",
    **dict.fromkeys((*SCORES, "relative", *METRICS, "weight_max", "activation_max", "grad_output_max"), "float64"),
    "fault_active": "bool",
    **dict.fromkeys(("weight_shape", "input_shape", "device"), object),
}
_TEXT = [name for name, dtype in COLUMNS.items() if dtype is object]

# A spreadsheet runs a cell that starts so as a formula. The apostrophe is escaped too, so that reading undoes it.
_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r\n'])")


def to_frame(rows: Iterable[Row]) -> pd.DataFrame:
    return unpack([pack(rows)])


def pack(rows: Iterable[Row]) -> list[tuple]:
    """Tuples take a quarter of the memory of dicts."""
    return list(map(itemgetter(*COLUMNS), rows))


def unpack(batches: Iterable[list[tuple]]) -> pd.DataFrame:
    return _typed(pd.DataFrame([row for batch in batches for row in batch], columns=list(COLUMNS)))


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    """The same dtypes whether the rows come from memory, CSV or Parquet."""
    frame = frame.astype({name: dtype for name, dtype in COLUMNS.items() if name in frame})
    text = [name for name in _TEXT if name in frame]
    frame[text] = frame[text].where(frame[text].notna(), None)
    return frame


def require_columns(profile: pd.DataFrame, names: Iterable[str]) -> None:
    if not isinstance(profile, pd.DataFrame):
        raise PeatError(f"expected a profile and received a {type(profile).__name__}; pass what playback returns")
    if missing := [name for name in names if name not in profile]:
        raise PeatError(f"this is not a profile: it lacks the columns {listing(missing)}; pass what playback returns")


def write_csv(table: pd.DataFrame, path: Path, *, append: bool = False) -> None:
    safe = table.map(lambda cell: _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell)
    text = safe.to_csv(index=False, header=not append, lineterminator="\r\n")
    with path.open("ab" if append else "wb") as file:
        file.write(text.encode())  # in one piece, so that a reader or a kill sees whole rows


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise PeatError(f"{str(path)!r} is neither CSV nor Parquet; end the name in .csv or .parquet")


def save_profile(profile: pd.DataFrame, path: Path) -> None:
    check_suffix(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".csv":
        write_csv(profile, path)
    else:
        profile.to_parquet(path, index=False)


def load_profile(path: str | PathLike[str]) -> pd.DataFrame:
    path = Path(path)
    check_suffix(path)
    try:
        profile = _read_csv(path) if path.suffix.lower() == ".csv" else pd.read_parquet(path)
        require_columns(profile, ("layer", "op", "step", "error", "phase", "top10"))
        return _typed(profile)
    except (OSError, ValueError, TypeError) as error:
        raise PeatError(f"{str(path)!r} cannot be read as a profile: {one_line(error)}") from None


def _read_csv(path: Path) -> pd.DataFrame:
    # Only an empty cell is missing: a layer may be named "NA" or "0".
    profile = pd.read_csv(path, dtype=dict.fromkeys(_TEXT, str), keep_default_na=False, na_values=[""])
    for name in set(_TEXT) & set(profile):
        profile[name] = profile[name].str.removeprefix("'")
    return profile
