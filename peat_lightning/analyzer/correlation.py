"""Spearman's rank correlation of the top-10% score with the operands' statistics (the paper's section IV-C2)."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from peat_lightning.analyzer.grouping import error_keys
from peat_lightning.profiler.profile import METRICS, require_columns

#: With fewer observations not even a perfect ordering is significant at 5%.
MIN_OBSERVATIONS = 5


def spearman(scores: ArrayLike, metric: ArrayLike) -> float:
    """Undefined (NaN) for too few observations, or when either side is constant, as a frozen weight is."""
    pairs = np.column_stack([scores, metric]).astype(float)
    pairs = pairs[~np.isnan(pairs).any(axis=1)]
    if len(pairs) < MIN_OBSERVATIONS or (pairs == pairs[0]).all(axis=0).any():
        return math.nan
    return float(stats.spearmanr(pairs[:, 0], pairs[:, 1]).statistic)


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
    # All groups at once: one scipy call for each would take a minute on a large model.
    values = pairs[["top10", "value"]].dropna()
    group = groups.ngroup()[values.index]
    ranks = values.groupby(group).rank()
    centred = ranks - ranks.groupby(group).transform("mean")
    sums = centred.pow(2).assign(both=centred["top10"] * centred["value"], n=1).groupby(group).sum()
    sums = sums.reindex(table.index, fill_value=0).astype(float)
    rho = (sums["both"] / np.sqrt(sums["top10"] * sums["value"])).clip(-1, 1).where(sums["n"] >= MIN_OBSERVATIONS)
    statistic = rho.abs() * np.sqrt(((sums["n"] - 2) / (1 - rho**2)).clip(lower=0))
    return table.assign(rho=rho, pvalue=2 * stats.t.sf(statistic, sums["n"] - 2), n=sums["n"].astype(int))
