"""The paper's figures 10 and 16 for a sweep."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

_COLOURS = {25: "#0072b2", 50: "#e69f00", 75: "#d55e00"}


def drift(rows: pd.DataFrame) -> Figure:
    """The worst struck layer's injected error and drift, averaged over the seeds."""
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    axes = figure.subplots(rows["num_pos"].nunique(), rows["error"].nunique(), sharex=True, sharey=True, squeeze=False)
    for axis, ((num_pos, error), panel) in zip(axes.flat, rows.groupby(["num_pos", "error"]), strict=True):
        for percent, runs in reversed(
            list(panel.groupby("percent"))
        ):  # the curves often coincide, so thin ones go last
            worst = runs.groupby(["series", "step", "seed"])["top10"].max().groupby(["series", "step"]).mean()
            style = {"color": _COLOURS[percent], "linewidth": percent / 16}
            axis.plot(worst["drift"], label=f"drift, struck for {percent}% of the run", **style)
            axis.plot(worst[error], ":o", markersize=percent / 10, label=f"injected error, {percent}%", **style)
            axis.axvspan(0, worst[error].index.max(), color="grey", alpha=0.08, linewidth=0)
        axis.set(title=f"{error.upper()}, num_pos = {num_pos}", yscale="log")
    figure.supxlabel("step (each shade ends at the last observation inside a window)")
    figure.supylabel("top-10% error of the output")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def spearman(rows: pd.DataFrame) -> Figure:
    """The drift's correlation with each statistic of the operands: the median over an op's layers and the seeds."""
    figure = Figure(figsize=(12, 6), layout="constrained")
    axes = figure.subplots(rows["op"].nunique(), rows["error"].nunique(), sharex=True, sharey=True, squeeze=False)
    for axis, ((op, error), panel) in zip(axes.flat, rows.groupby(["op", "error"]), strict=True):
        table = panel.groupby(["num_pos", "percent", "metric"], sort=False)["rho"].median().unstack()
        for offset, metric in enumerate(table):
            axis.bar(np.arange(len(table)) + 0.2 * offset - 0.3, table[metric], 0.2, label=metric)
        axis.set_xticks(range(len(table)), [f"{num_pos}\n{percent}%" for num_pos, percent in table.index])
        axis.set(title=f"{error.upper()}, {op}", ylim=(-1, 1))
    figure.supxlabel("positions, and the share of the run that was struck")
    figure.supylabel("Spearman")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure
