"""Spearman's rank correlation of the top-10% score with the operands' statistics (the paper's section IV-C2)."""

import numpy as np
import pandas as pd
from scipy import stats

from peat_lightning.analyzer.grouping import error_keys
from peat_lightning.profiler.profile import METRICS, require_columns

#: With fewer observations not even a perfect ordering is significant at 5%.
MIN_OBSERVATIONS = 5


def spearman(pairs: pd.DataFrame, group: pd.Series) -> pd.DataFrame:
    """`rho` between two columns, and `n`, for all groups at once: one scipy call for each would take minutes.

    `rho` is NaN for too few observations, or when either side is constant, as a frozen weight is.
    """
    values = pairs.dropna().set_axis(["x", "y"], axis=1).astype(float)
    within = group[values.index]
    ranks = values.groupby(within).rank()
    centred = ranks - ranks.groupby(within).transform("mean")
    sums = centred.pow(2).assign(both=centred["x"] * centred["y"], n=1).groupby(within).sum()
    sums = sums.reindex(group.unique(), fill_value=0).astype(float)
    rho = (sums["both"] / np.sqrt(sums["x"] * sums["y"])).clip(-1, 1).where(sums["n"] >= MIN_OBSERVATIONS)
    return pd.DataFrame({"rho": rho, "n": sums["n"].astype(int)})


def correlations(profile: pd.DataFrame) -> pd.DataFrame:
    """Spearman's `rho` between `top10` and each `metric`, over the observations of each layer, error and site.

    The metrics are the mean and variance of the weight and of the activation. Trials are averaged first, since they
    share their operands. `rho` and the two-sided `pvalue` are NaN for fewer than five observations or a constant side.
    """
    require_columns(profile, ("layer", "op", "step", "error", "phase", "top10", *METRICS))
    keys = [*error_keys(profile), "layer", "op"]
    samples = [name for name in ("epoch", "step", "call", "rank") if name in profile]
    observed = profile.groupby([*keys, *samples], dropna=False, sort=False)[["top10", *METRICS]].mean().reset_index()
    pairs = observed.melt([*keys, "top10"], list(METRICS), var_name="metric")
    groups = pairs.groupby([*keys, "metric"], dropna=False, sort=False)
    table = groups.size().reset_index()[[*keys, "metric"]]
    found = spearman(pairs[["top10", "value"]], groups.ngroup()).reindex(table.index)
    rho, count = found["rho"], found["n"]
    statistic = rho.abs() * np.sqrt(((count - 2) / (1 - rho**2)).clip(lower=0))
    return table.assign(rho=rho, pvalue=2 * stats.t.sf(statistic, count - 2), n=count)
