"""The tables that the terminal and the HTML report both show."""

import math

import pandas as pd

from peat_lightning.analyzer.ranges import error_ranges
from peat_lightning.detector import classify
from peat_lightning.profiler.profile import typed
from peat_lightning.profiler.replay import DRIFT
from peat_lightning.support.names import printable

#: In a table, a float that is NaN is a missing value. This is a result that was NaN.
NAN = "NaN"


def holds_numbers(column: pd.Series) -> bool:
    is_number = column.map(lambda value: isinstance(value, float) or (isinstance(value, str) and value == NAN))
    return column.dtype.kind in "if" or bool(is_number.all())


def cell(value: object) -> str:
    if isinstance(value, float):
        if math.isnan(value):
            return "-"
        return f"{value:.2f}" if value == 0 or 0.1 <= abs(value) < 1000 else f"{value:.2e}"
    return "-" if value is None or value is pd.NA else printable(str(value))


def ranges_table(profile: pd.DataFrame, by: str = "op") -> pd.DataFrame:
    """Without the FP64 rows, which are the unit and always 0."""
    others = profile[profile["error"] != "fp64"]
    return error_ranges(others if len(others) else profile, by).drop(columns=["mean", "std"])


def signatures_table(profile: pd.DataFrame) -> pd.DataFrame:
    signatures = classify(profile)
    return signatures[~signatures["error"].isin(["fp64", DRIFT])]


def drift_table(profile: pd.DataFrame) -> pd.DataFrame:
    """For each step, the top-10% drift of each output in its worst layer."""
    rows = typed(profile[profile["error"] == DRIFT])
    ranked = rows.assign(top10=rows["top10"].fillna(math.inf))  # a NaN must not lose to a number
    keys = ["step", "epoch", "fault_active"]
    worst = ranked.pivot_table("top10", keys, "output", "max", sort=False)
    has_nan = rows.assign(top10=rows["top10"].isna()).pivot_table("top10", keys, "output", "max", sort=False) == 1
    worst = worst.astype({name: object for name in worst if has_nan[name].any()}).mask(has_nan, NAN).reset_index()
    forward = ranked[ranked["phase"] == "fwd"].reset_index(drop=True)
    forward = forward.assign(order=forward["relative_to_size"].fillna(forward["top10"]))
    layers = forward.loc[forward.groupby("step")["order"].idxmax()].query("top10 > 0")
    names = {"step": "step", "relative_to_size": "relative", "layer": "worst layer"}
    return worst.merge(layers[list(names)].rename(columns=names), how="left", on="step")


def injected_table(profile: pd.DataFrame) -> pd.DataFrame:
    """For each runtime fault and result, the observed steps that it struck, and its largest error."""
    rows = profile[profile["fault"].notna() & profile["fault_active"]]
    summaries = {"first step": ("step", "min"), "last step": ("step", "max"), "layers": ("layer", "nunique")}
    largest = {"largest error": ("max", lambda errors: NAN if errors.isna().any() else errors.max())}
    return rows.groupby(["fault", "output"], sort=False).agg(**summaries, **largest).reset_index()


def usual_site(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the paper's tables: the forward pass, and not the activation."""
    usual = table[(table["phase"] == "fwd") & (table["operand"] != "activation")]
    return usual if len(usual) else table
