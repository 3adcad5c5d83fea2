"""The paper's Detector (section V-E): which known error an unknown one resembles."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from peat_lightning.analyzer.correlation import correlations
from peat_lightning.analyzer.grouping import error_keys
from peat_lightning.analyzer.ranges import layer_statistics
from peat_lightning.profiler.profile import METRICS, require_columns

FP16, RV, RZ, ROUNDING, AMBIGUOUS = "FP16-like", "RV-like", "RZ-like", "rounding", "ambiguous"

#: The standard deviation over the mean, across epochs. Between the two, other evidence decides.
STEADY, ERRATIC = 0.25, 0.5
#: The paper's Figure 15 calls this a strong correlation.
STRONG_RHO = 0.7
#: No FP16 row of the paper's Tables II and III is wider, in decades.
FP16_LAYER_SPREAD = 1.4
#: The mean over the top-10% score is 0.1 exactly when a tenth of the elements hold all the error.
CONCENTRATED = 0.12
MIN_OBSERVATIONS = 3


@dataclass(frozen=True)
class ErrorSignature:
    observations: int
    xmin: float
    xmax: float
    rmin: float
    variation: float
    mean_to_top10: float
    rho: float
    gap: float
    is_norm: bool
    #: The norm rules describe a struck weight in the forward pass.
    is_forward_weight: bool

    def __str__(self) -> str:
        parts = [
            f"varies {self.variation:.0%} over the run" if math.isfinite(self.variation) else "",
            f"x {self.xmin:.2f}..{self.xmax:.2f} over layers",
            f"rmin {self.rmin:.2f}" if self.is_norm and math.isfinite(self.rmin) else "",
            "in few elements" if self.mean_to_top10 < CONCENTRATED else "in most elements",
            f"Spearman {self.rho:.2f}" if math.isfinite(self.rho) else "",
            f"forward {self.gap:+.1f} decades from backward" if math.isfinite(self.gap) else "",
        ]
        return ", ".join(filter(None, parts))


def classify(profile: pd.DataFrame, *, th1: float = 1.0, th2: float = 10.0) -> pd.DataFrame:
    """The `signature` of each error, site and op, with its `evidence`.

    It is judged from the scores. The `error` column only says which rows belong together.
    The signatures are `FP16-like`, `RV-like`, `RZ-like`, `rounding` (within ten times FP32's own), and `ambiguous`.

    Args:
        profile: What `playback` returns, or a `PEATCallback`'s `.profile`.
        th1: The paper's rule for norm layers finds RZ where `xmax - xmin < th1` and `rmin > th2`.
        th2: The second limit of that rule.
    """
    return signatures(profile, th1, th2).drop(columns="reason")


def signatures(profile: pd.DataFrame, th1: float = 1.0, th2: float = 10.0) -> pd.DataFrame:
    """As `classify`, with the `reason` apart from the numbers."""
    require_columns(profile, ("layer", "op", "error", "phase", "mean", "top10", "relative"))
    keys = [*error_keys(profile), "op"]
    table = _evidence(profile, keys)
    verdicts = []
    for row in table.to_dict("records"):
        forward_weight = row["phase"] == "fwd" and row.get("operand") != "activation"
        fields = {name: row[name] for name in table.columns.difference(keys)}
        evidence = ErrorSignature(**fields, is_norm=row["op"].endswith("_norm"), is_forward_weight=forward_weight)
        signature, reason = _judge(evidence, th1, th2)
        verdicts.append((signature, f"{reason}: {evidence}", reason))
    return table[keys].join(pd.DataFrame(verdicts, columns=["signature", "evidence", "reason"]))


def _judge(evidence: ErrorSignature, th1: float, th2: float) -> tuple[str, str]:
    if math.isnan(evidence.xmax) or evidence.xmax == math.inf:
        is_infinite = evidence.xmax == math.inf
        return AMBIGUOUS, "the error is not finite" if is_infinite else "the error, or the FP64 error, is zero"
    if evidence.xmax < 1:
        return ROUNDING, "no larger than FP32's own rounding"
    if evidence.observations < MIN_OBSERVATIONS:
        return AMBIGUOUS, f"it takes {MIN_OBSERVATIONS} recorded steps to tell"
    local = evidence.mean_to_top10 < CONCENTRATED
    norm_weight = evidence.is_norm and evidence.is_forward_weight
    if norm_weight and evidence.xmax - evidence.xmin < th1 and evidence.rmin > th2:
        return RZ, "the error is alike in all norms and has a high variance, which is the paper's rule"
    if not local and evidence.variation < STEADY:
        return FP16, "the error is about the same size all through the run"
    supported = evidence.rho >= STRONG_RHO or evidence.xmax - evidence.xmin < FP16_LAYER_SPREAD
    if not local and evidence.variation < ERRATIC and supported:
        return FP16, "the error is fairly steady, and grows with the operands or is alike in all layers"
    if local and norm_weight and evidence.variation < STEADY:
        return RZ, "the error is steady, as when one of a norm's similar weights is zeroed"
    if local and norm_weight and evidence.variation >= ERRATIC:
        return RV, "the error varies widely, which a zeroed weight of a norm would not cause"
    if local and evidence.variation >= STEADY:
        return AMBIGUOUS, "a few elements are wrong, but the scores cannot tell a replaced value from a zeroed one"
    return AMBIGUOUS, "the scores fit both a loss of precision and a few wrong elements"


def _evidence(profile: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    def grouped(table: pd.DataFrame, by: list[str] = keys) -> "pd.api.typing.DataFrameGroupBy":
        return table.groupby(by, dropna=False, sort=False)

    layers = layer_statistics(profile).eval("variation = std / mean")
    extremes = {"observations": ("n", "max"), "xmin": ("x", "min"), "xmax": ("x", "max"), "rmin": ("r", "min")}
    table = grouped(layers).agg(**extremes, variation=("variation", "median"))
    shares = grouped(profile.eval("mean_to_top10 = mean / top10"))["mean_to_top10"].median()
    table = table.reset_index().merge(shares.reset_index(), on=keys)
    if {"step", *METRICS} <= set(profile):
        by_metric = grouped(correlations(profile).eval("rho = abs(rho)"), [*keys, "metric"])["rho"].median()
        table = table.merge(grouped(by_metric.reset_index())["rho"].max().reset_index(), on=keys)
    else:
        table["rho"] = math.nan
    return table.merge(forward_gap(profile), on=["error", "op"])


def forward_gap(profile: pd.DataFrame) -> pd.DataFrame:
    """Decades from the backward to the forward error. It is in absolute `top10`, since `relative` cancels it."""
    decades = np.log10(profile["top10"].where(profile["top10"] > 0).astype(float))
    is_forward = profile["phase"] == "fwd"
    sides = profile[["error", "op"]].assign(forward=decades.where(is_forward), backward=decades.mask(is_forward))
    medians = sides.groupby(["error", "op"], dropna=False, sort=False).median()
    return (medians["forward"] - medians["backward"]).rename("gap").reset_index()
