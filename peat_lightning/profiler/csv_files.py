"""Tables as CSV files, which may have been through a spreadsheet."""

import io
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from peat_lightning.support.messages import PeatError, listing, one_line

# A spreadsheet runs a cell that starts so as a formula. The apostrophe is escaped too, so that reading undoes it.
# It also marks a text that really begins or ends with a space. Any other such space is a stray one.
_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r\n' \xa0]|.*[ \xa0]\Z)", re.DOTALL)
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
#: A spreadsheet that writes decimal commas also writes these in its own language.
_TRUTHS = dict.fromkeys(("true", "1", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), True)
_TRUTHS |= dict.fromkeys(("false", "0", "falsch", "faux", "falso", "onwaar"), False)
_KINDS = {"bool": "TRUE or FALSE", "float64": "a number"}
_RAGGED = (
    "its rows have more cells than its header, as when commas stand both between cells and before decimals; "
    "save it with semicolons between the cells"
)
#: Its mark may stand before the decimals, or between the thousands.
_EITHER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


def write_csv(table: pd.DataFrame, path: Path, *, append: bool = False) -> None:
    def as_text(cell: Any) -> Any:
        return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell

    safe = table.assign(**table.select_dtypes(exclude=["number", "bool"]).map(as_text)).rename(columns=as_text)
    text = safe.to_csv(index=False, header=not append, lineterminator="\r\n")
    with path.open("ab" if append else "wb") as file:
        file.write(text.encode())  # in one piece, so that a reader or a kill sees whole rows


def read_table(path: Path, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Only an empty cell is missing: a layer may be named "NA" or "0"."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise PeatError('it is not UTF-8 text; save it as "CSV UTF-8"') from None
    body, separator = _from_header(text, columns)
    as_text: dict[str, Any] = {"dtype": str, "keep_default_na": False, "na_values": [""], "skipinitialspace": True}
    try:
        table = pd.read_csv(io.StringIO(body), sep=separator, **as_text)
    except pd.errors.ParserError as error:
        raise PeatError(
            f"{_RAGGED} ({one_line(error)})" if "fields in line" in str(error) else one_line(error)
        ) from None
    table = table.rename(columns=lambda name: known if (known := _column_name(name)) in columns else _unescaped(name))
    table = table.dropna(how="all")
    table = table.drop(columns=[name for name in table if name.startswith("Unnamed: ") and table[name].isna().all()])
    if not isinstance(table.index, pd.RangeIndex) and table.index.dtype.kind != "i":
        raise PeatError(_RAGGED)
    mark = _decimal_mark(table[[name for name in table if columns.get(name) == "float64"]], separator)
    converted = {name: _converted(table[name], columns.get(name), mark) for name in table}
    return table.assign(**converted).reset_index(drop=True)


def _from_header(text: str, columns: Collection[str]) -> tuple[str, str]:
    """The text without any title above the header, and what stands between the cells."""
    if not text.strip():
        raise PeatError("it is empty; give the file that a run or a playback wrote")
    lines = re.split(r"(?<=\n)|(?<=\r)(?!\n)", text, maxsplit=_MOST_TITLE_LINES)

    def known(place: tuple[int, str]) -> int:
        return len({*columns} & set(map(_column_name, lines[place[0]].split(place[1]))))

    # A title may hold a column's name too, so the line that holds the most is the header.
    best = max(
        ((index, mark) for index in range(min(len(lines), _MOST_TITLE_LINES)) for mark in _SEPARATORS), key=known
    )
    if known(best) < 2:
        raise PeatError(
            f"none of its first {_MOST_TITLE_LINES} lines is a header with columns such as {listing(columns, most=3)}; "
            "give the file that a run or a playback wrote"
        )
    return "".join(lines[best[0] :]), best[1]


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") else cell.strip(" \xa0")


def _column_name(header: str) -> str:
    return re.sub(r"[ -]", "_", header.strip(' "\r\n\xa0').lower())


def _decimal_mark(numbers: pd.DataFrame, separator: str) -> str:
    """One for the whole file. It takes a number such as 0,5 to show which."""
    cells = pd.Series(numbers.to_numpy().ravel(), dtype=object).dropna().astype(str).str.strip()
    commas, points = (cells[cells.str.contains(mark, regex=False)] for mark in ",.")
    if len(commas) and len(points):
        examples = listing(dict.fromkeys([commas.iloc[0], points.iloc[0]]))
        raise PeatError(
            f"its numbers hold both commas and points, as in {examples}; "
            "save it with one kind of decimal mark, and nothing between the thousands"
        )
    marked = commas if len(commas) else points
    if len(marked) and (len(commas) or separator != ",") and marked.str.fullmatch(_EITHER).all():
        raise PeatError(f"{marked.iloc[0]!r} may have decimals or thousands; save it with more decimals, or none")
    return "," if len(commas) else "."


def _converted(cells: pd.Series, dtype: Any, decimal_mark: str) -> pd.Series:
    if dtype is object:
        return cells.map(_unescaped, na_action="ignore").astype(object)
    stripped = cells.str.strip().str.replace(decimal_mark, ".")
    values = stripped.str.lower().map(_TRUTHS) if dtype == "bool" else pd.to_numeric(stripped, errors="coerce")
    wrong = values.isna() & (~stripped.fillna("").str.lower().isin(["", "nan"]) | (dtype in ("int64", "bool")))
    wrong |= (values % 1 > 0) | stripped.str.fullmatch(_EITHER, na=False) if dtype in ("int64", "Int64") else False
    if wrong.any() and dtype is None:  # a column of the user's own
        return cells
    if wrong.any():
        found, kind = listing(cells[wrong].fillna("").unique(), most=2), _KINDS.get(dtype, "a whole number")
        row = int(wrong.to_numpy().argmax()) + 1
        raise PeatError(
            f"column {cells.name!r} holds {found} in place of {kind}, first in row {row} of the data; fix it"
        )
    # `to_numeric` may miss a float's last digit.
    return (stripped.where(values.notna()) if dtype == "float64" else values).astype(dtype or values.dtype)
