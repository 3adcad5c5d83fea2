"""A profile's files, and the tables that lie beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import pandas as pd

from peat_lightning.profiler.csv_files import read_table, write_csv
from peat_lightning.profiler.profile import COLUMNS, CURVE_KINDS, require_columns, typed, with_curves
from peat_lightning.recording.curves import Curve
from peat_lightning.support.messages import PeatError, one_line

_NEEDED = ("layer", "op", "step", "error", "phase", "top10")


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
    return with_curves(profile, load_curves(path))


def curve_columns(kind: str) -> dict[str, str]:
    return {"step": "int64", kind: "float64"}


def load_curves(profile: Path) -> dict[str, Curve]:
    curves = {}
    for kind in CURVE_KINDS:
        if (path := beside(profile, kind)) != profile and path.is_file():
            with _reading(path, f"the run's {kind}"):
                table = read_table(path, curve_columns(kind))
                curves[kind] = list(zip(table["step"].tolist(), table[kind].tolist(), strict=True))
    return curves


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise PeatError(f"{str(path)!r} cannot be read as {what}: {one_line(error)}") from None
