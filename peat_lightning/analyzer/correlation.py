"""Spearman's rank correlation of the top-10% score with the operands' statistics (the paper's section IV-C2)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import spearmanr

#: With fewer observations not even a perfect ordering is significant at 5%.
MIN_OBSERVATIONS = 5


class Correlation(NamedTuple):
    rho: float
    pvalue: float
    n: int


def spearman(scores: ArrayLike, metric: ArrayLike) -> Correlation:
    """Undefined (NaN) for too few observations, or when either side is constant, as a frozen weight is."""
    pairs = np.column_stack([scores, metric]).astype(float)
    pairs = pairs[~np.isnan(pairs).any(axis=1)]
    if len(pairs) < MIN_OBSERVATIONS or (pairs == pairs[0]).all(axis=0).any():
        return Correlation(math.nan, math.nan, len(pairs))
    result = spearmanr(pairs[:, 0], pairs[:, 1])
    return Correlation(float(result.statistic), float(result.pvalue), len(pairs))
