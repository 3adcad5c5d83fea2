"""Spearman's rank correlation of the top-10% score with the operands' statistics (the paper's section IV-C2)."""

from itertools import combinations, combinations_with_replacement

import numpy as np
import pandas as pd
from scipy import stats

from peat_lightning.analyzer.grouping import error_keys
from peat_lightning.profiler.profile import METRICS, require_columns

#: With fewer observations not even a perfect ordering is significant at 5%.
MIN_OBSERVATIONS = 5
SIGNIFICANT = 0.05
#: A curve moves with time if its own correlation with the step is this strong.
_TREND = 0.5


def spearman(observations: pd.DataFrame, group: pd.Series) -> pd.DataFrame:
    """Between its first two columns, for all groups at once: one scipy call for each would take minutes.

    The third column is the step. `rho` is NaN for too few observations, or when either side is constant, as a frozen
    weight is.
    """
    values = observations.dropna().set_axis(["x", "y", "t"], axis=1).astype(float)
    within = group[values.index]
    ranks = values.groupby(within).rank()
    centred = ranks - ranks.groupby(within).transform("mean")
    products = {a + b: centred[a] * centred[b] for a, b in combinations_with_replacement("xyt", 2)}
    sums = pd.DataFrame(products).assign(n=1).groupby(within).sum().reindex(group.unique(), fill_value=0).astype(float)
    count = sums["n"].astype(int)
    rho, *trends = ((sums[a + b] / np.sqrt(sums[a + a] * sums[b + b])).clip(-1, 1) for a, b in combinations("xyt", 2))
    rho, (x_trend, y_trend) = rho.where(count >= MIN_OBSERVATIONS), (trend.fillna(0) for trend in trends)
    # A side that only ever rises or falls has nothing left once time is taken out.
    left = np.sqrt((1 - x_trend**2) * (1 - y_trend**2))
    beyond = ((rho - x_trend * y_trend) / left).clip(-1, 1).where(left > 1e-6, 0 * rho)
    pvalue = _pvalue(rho, count - 2)
    only_time = (pvalue < SIGNIFICANT) & (_pvalue(beyond, count - 3) >= SIGNIFICANT)
    only_time &= (x_trend.abs() >= _TREND) & (y_trend.abs() >= _TREND)
    return pd.DataFrame({"rho": rho, "pvalue": pvalue, "n": count, "rho_beyond_time": beyond, "only_time": only_time})


def _pvalue(rho: pd.Series, freedom: pd.Series) -> np.ndarray:
    return 2 * stats.t.sf(rho.abs() * np.sqrt((freedom / (1 - rho**2)).clip(lower=0)), freedom)


def correlations(profile: pd.DataFrame) -> pd.DataFrame:
    """Spearman's `rho` between `top10` and each `metric`, over the observations of each layer, error and site.

    The metrics are the mean and variance of the weight and of the activation. Trials are averaged first, since they
    share their operands. `rho` and the two-sided `pvalue` are NaN for fewer than five observations or a constant side.

    Two curves that both rise during training correlate, whatever drives them. `rho_beyond_time` is the partial
    correlation, with the step taken out. `only_time` is true where `rho` is significant, both sides move with time,
    and `rho_beyond_time` is not significant.
    """
    require_columns(profile, ("layer", "op", "step", "error", "phase", "top10", *METRICS))
    keys = [*error_keys(profile), "layer", "op"]
    samples = [name for name in ("epoch", "step", "call", "rank") if name in profile]
    observed = profile.groupby([*keys, *samples], dropna=False, sort=False)[["top10", *METRICS]].mean().reset_index()
    pairs = observed.melt([*keys, "top10", "step"], list(METRICS), var_name="metric")
    groups = pairs.groupby([*keys, "metric"], dropna=False, sort=False)
    table = groups.size().reset_index()[[*keys, "metric"]]
    return table.join(spearman(pairs[["top10", "value", "step"]], groups.ngroup()))
