"""The mean and spread of the relative error over a run: the paper's Tables II and III."""

import numpy as np
import pandas as pd

from peat_lightning.analyzer.grouping import block_positions, error_keys, kinds
from peat_lightning.profiler.profile import require_columns
from peat_lightning.support.messages import require_choice

_LEVELS = {"layer": ["layer", "op"], "op": ["op"], "block": ["block", "position", "op"]}


def error_ranges(profile: pd.DataFrame, by: str = "op") -> pd.DataFrame:
    """For each error and site, the range of `relative` by `"layer"`, `"op"` or position in a repeated `"block"`.

    Over a layer's observations, x is log10 of the mean and r is log10 of the variance. `xmin`, `xmax`, `rmin` and
    `rmax` are the extremes over the group's `layers`; `mean` and `std` are the averages of their own.
    A layer with a NaN or infinite error has infinite x and r. A layer whose error was always zero has no logarithm:
    it is counted in `masked`, and left out of the extremes.
    """
    require_choice("by", by, _LEVELS)
    layers = layer_statistics(profile)
    if by == "op":
        layers["op"] = layers["kind"]
    if by == "block":
        layers = layers.merge(block_positions(profile), on="layer")
    groups = layers.groupby([*error_keys(profile), *_LEVELS[by]], dropna=False, sort=False)
    extremes = {f"{name}{end}": (name, end) for name in ("x", "r") for end in ("min", "max")}
    averages = {"mean": ("mean", "mean"), "std": ("std", "mean")}
    return groups.agg(**extremes, **averages, layers=("layer", "size"), masked=("masked", "sum")).reset_index()


def layer_statistics(profile: pd.DataFrame) -> pd.DataFrame:
    """One row for each layer, error and site, with `mean`, `std`, `n`, `x` and `r` of its relative error."""
    require_columns(profile, ("layer", "op", "error", "phase", "top10", "relative"))
    broken = ~np.isfinite(profile["top10"].astype(float))
    rows = profile.assign(kind=kinds(profile), broken=broken, relative=profile["relative"].mask(broken))
    groups = rows.groupby([*error_keys(profile), "layer", "op", "kind"], dropna=False, sort=False)
    spread = {"mean": ("relative", "mean"), "std": ("relative", "std"), "n": ("relative", "count")}
    layers = groups.agg(**spread, broken=("broken", "any")).reset_index()
    layers.loc[layers["broken"], ["mean", "std"]] = np.inf
    masked = layers["mean"] == 0
    with np.errstate(divide="ignore"):
        x, r = np.log10(layers["mean"].mask(masked)), 2 * np.log10(layers["std"].mask(masked))
    return layers.assign(x=x, r=r, masked=masked)
