"""The profile: a tidy table with one row for each error in each output of each sample."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import pandas as pd

from peat_lightning.profiler.context import Row
from peat_lightning.recording.curves import Curve, Curves, thinned
from peat_lightning.support.messages import PeatError, listing

SCORES = ("max", "mean", "top10", "variance")
METRICS = ("weight_mean", "weight_var", "activation_mean", "activation_var")
#: Only a drift has these.
DRIFT_COLUMNS = ("relative_to_size", "roundings", "operand_drift")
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
    **dict.fromkeys(DRIFT_COLUMNS, "float64"),
}
_TEXT = [name for name, dtype in COLUMNS.items() if dtype is object]
CURVE_KINDS = ("loss", "accuracy", "golden_loss", "golden_accuracy", "fit")


def blank_row(**known: Any) -> Row:
    """For a result that has none of the paper's scores."""
    blanks = {object: None, "int64": 0, "float64": float("nan"), "bool": False}
    return {name: blanks[dtype] for name, dtype in COLUMNS.items()} | known


def to_frame(rows: Iterable[Row]) -> pd.DataFrame:
    return unpack([pack(rows)])


def pack(rows: Iterable[Row]) -> list[tuple]:
    """Tuples take a quarter of the memory of dicts."""
    cells, blanks = itemgetter(*COLUMNS), dict.fromkeys(DRIFT_COLUMNS, float("nan"))
    return [cells(blanks | row) for row in rows]


def unpack(batches: Iterable[list[tuple]]) -> pd.DataFrame:
    return typed(pd.DataFrame([row for batch in batches for row in batch], columns=list(COLUMNS)))


def typed(frame: pd.DataFrame) -> pd.DataFrame:
    """The same dtypes whether the rows come from memory, CSV or Parquet."""
    frame = frame.assign(**{name: float("nan") for name in DRIFT_COLUMNS if name not in frame})
    frame = frame.astype({name: dtype for name, dtype in COLUMNS.items() if name in frame})
    text = [name for name in _TEXT if name in frame]
    frame[text] = frame[text].where(frame[text].notna(), None)
    return frame


def require_columns(profile: pd.DataFrame, names: Iterable[str]) -> None:
    if not isinstance(profile, pd.DataFrame):
        raise PeatError(f"expected a profile and received a {type(profile).__name__}; pass what playback returns")
    if missing := [name for name in names if name not in profile]:
        raise PeatError(f"this is not a profile: it lacks the columns {listing(missing)}; pass what playback returns")


def with_curves(profile: pd.DataFrame, curves: Mapping[str, Sequence[tuple[int, float]]]) -> pd.DataFrame:
    """A run's curves go along with its profile, for the report. pandas copies them often, so they have few points."""
    profile.attrs = {kind: [list(point) for point in thinned(curve)] for kind, curve in curves.items() if curve}
    return profile


def by_kind(curves: Curves, golden: Curves | None = None) -> dict[str, Curve]:
    """Two accuracies are set side by side only if they are one metric."""
    golden = golden or Curves()
    accuracy = golden.accuracy if curves.metric == golden.metric else []
    return dict(zip(CURVE_KINDS, (curves.loss, curves.accuracy, golden.loss, accuracy, curves.fit), strict=True))
