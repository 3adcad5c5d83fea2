"""A profile's files, and the tables that lie beside it. A CSV file may have been through a spreadsheet."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from peat_lightning.profiler.profile import COLUMNS, require_columns, typed, with_loss
from peat_lightning.support.messages import PeatError, listing, one_line

LOSS_COLUMNS = {"step": "int64", "loss": "float64"}
# A spreadsheet runs a cell that starts so as a formula. The apostrophe is escaped too, so that reading undoes it.
_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r\n'])")
_NEEDED = ("layer", "op", "step", "error", "phase", "top10")
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_KINDS = {"bool": "TRUE or FALSE", "float64": "a number with a decimal point"}


def write_csv(table: pd.DataFrame, path: Path, *, append: bool = False) -> None:
    texts = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**texts.map(lambda cell: _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell))
    text = safe.to_csv(index=False, header=not append, lineterminator="\r\n")
    with path.open("ab" if append else "wb") as file:
        file.write(text.encode())  # in one piece, so that a reader or a kill sees whole rows


def beside(profile: Path, kind: str) -> Path:
    """`peat_strikes.csv` for `peat_profile.csv`."""
    return profile.with_name(profile.name.replace("_profile", f"_{kind}", 1))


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
    with _reading(path, "a profile"):
        profile = read_table(path, COLUMNS) if path.suffix.lower() == ".csv" else pd.read_parquet(path)
        require_columns(profile, _NEEDED)
        profile = typed(profile)
    if (losses := beside(path, "loss")) == path or not losses.is_file():
        return with_loss(profile, [])
    with _reading(losses, "the run's loss"):
        return with_loss(profile, read_table(losses, LOSS_COLUMNS)[list(LOSS_COLUMNS)].to_numpy().tolist())


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise PeatError(f"{str(path)!r} cannot be read as {what}: {one_line(error)}") from None


def read_table(path: Path, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Only an empty cell is missing: a layer may be named "NA" or "0"."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise PeatError('it is not UTF-8 text; save it as "CSV UTF-8"') from None
    if not text.strip():
        raise PeatError("it is empty; give the file that a run or a playback wrote")
    first = text.lstrip().partition("\n")[0]
    if not columns.keys() & set(map(_column_name, first.split(","))):
        separator = re.search(r"[;\t|]", first)
        if separator and columns.keys() & set(map(_column_name, first.split(separator[0]))):
            raise PeatError(f"its cells are separated by {separator[0]!r}; save it with commas, and decimal points")
        raise PeatError(
            f"its first line, {first.strip()[:60]!r}, is not the header; delete what lies above the header, or if "
            "there is none, give the file that a run or a playback wrote"
        )
    table = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False, na_values=[""], skipinitialspace=True)
    table = table.rename(columns=lambda name: known if (known := _column_name(name)) in columns else name)
    table = table.dropna(how="all")
    table = table.drop(columns=[name for name in table if name.startswith("Unnamed: ") and table[name].isna().all()])
    if not isinstance(table.index, pd.RangeIndex) and table.index.dtype.kind != "i":
        raise PeatError("its rows have more cells than its header; save it with decimal points, and no further column")
    return table.assign(**{name: _converted(table[name], columns.get(name)) for name in table}).reset_index(drop=True)


def _column_name(header: str) -> str:
    return re.sub(r"[ -]", "_", header.strip(' "\r').lower())


def _converted(cells: pd.Series, dtype: Any) -> pd.Series:
    if dtype is object:
        return cells.str.removeprefix("'").astype(object)
    stripped = cells.str.strip()
    values = stripped.str.lower().map(_TRUTHS) if dtype == "bool" else pd.to_numeric(stripped, errors="coerce")
    wrong = values.isna() & (~stripped.fillna("").str.lower().isin(["", "nan"]) | (dtype in ("int64", "bool")))
    wrong |= values % 1 > 0 if dtype in ("int64", "Int64") else False
    if wrong.any() and dtype is None:  # a column of the user's own
        return cells
    if wrong.any():
        found = listing(cells[wrong].fillna("").unique(), most=2)
        raise PeatError(
            f"column {cells.name!r} holds {found} in place of {_KINDS.get(dtype, 'a whole number')}; mend it"
        )
    # `to_numeric` may miss a float's last digit.
    return (stripped.where(values.notna()) if dtype == "float64" else values).astype(dtype or values.dtype)
