"""The paper's figures 9 to 17, for whichever of them a profile has the rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from peat_lightning.analyzer.correlation import SIGNIFICANT, correlations
from peat_lightning.analyzer.ranges import layer_statistics
from peat_lightning.profiler.profile import METRICS
from peat_lightning.profiler.replay import DRIFT
from peat_lightning.report.drawing import Picture, grid, label, layer_axis, legend, log_scale, marker_size, styles
from peat_lightning.support.precisions import PRECISIONS

_MAX_PANELS = 6
_SITE_COLOURS = ("#d55e00", "#e69f00", "#0072b2", "#56b4e9", "#009e73", "#999933", "#882255", "#332288")


def profile_figures(profile: pd.DataFrame) -> Iterator[Picture]:
    drawers = (_by_epoch, _runtime, _ranges, _sites, _operand_ranges, _spearman_histograms, _spearman_of_faults)
    return (picture for draw in drawers if len(profile) and (picture := draw(profile)) and picture.shows_a_course)


def curve_figure(kind: str, curves: Mapping[Any, Any], profile: pd.DataFrame) -> Picture:
    """The loss or the accuracy, with the golden run's beside it."""
    figure, axes = grid(1, 1, 3.2)
    curve, golden = (pd.Series(dict(curves.get(name, [])), dtype=float) for name in (kind, f"golden_{kind}"))
    if len(golden):
        axes[0, 0].plot(golden, color="#555555", linestyle="--", label="the clean run")
    axes[0, 0].plot(curve, color=_SITE_COLOURS[2], label="this run")
    active = profile.groupby("step")["fault_active"].any()
    for step in active.index[active]:
        axes[0, 0].axvline(step, color="#999999", linestyle=":", zorder=0, label="observed in a fault's window")
    if kind == "loss" and ((both := pd.concat([curve, golden])).dropna() > 0).all():
        log_scale(axes[0, 0], both)
    axes[0, 0].set(xlabel="step", ylabel=kind)
    legend(figure)
    return Picture(kind, kind.capitalize(), "As the trainer reported it.", figure)


def _forward(profile: pd.DataFrame) -> pd.DataFrame:
    """The paper's usual site: the forward pass, and the weight where it was struck."""
    rows = profile[(profile["phase"] == "fwd") & (profile["error"] != DRIFT)]
    operand = rows["operand"].fillna("")
    usual = operand.groupby([rows["error"], rows["layer"]]).transform("max")  # "weight" sorts last
    return rows[operand == usual]


def _by_epoch(profile: pd.DataFrame) -> Picture | None:
    rows = _forward(profile)
    if rows.empty:
        return None
    layers = rows.drop_duplicates("op")["layer"][:_MAX_PANELS]
    time = "epoch" if rows["epoch"].nunique() == rows["step"].nunique() else "step"
    figure, axes = grid(1, len(layers), 3.4)
    for axis, layer in zip(axes.flat, layers, strict=True):
        of_the_layer = rows[rows["layer"] == layer]
        for error, style in styles(of_the_layer["error"].unique()).items():
            curve = of_the_layer[of_the_layer["error"] == error].groupby(time)[["top10", "max"]].mean()
            axis.plot(curve["top10"], label=label(error), markersize=4, **style)
            axis.plot(curve["max"], color=style["color"], linestyle=":", linewidth=1)
        log_scale(axis, of_the_layer["top10"])
        axis.set(xlabel=f"{time}\n{label(layer)}")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0, 0].set_ylabel("absolute error")
    legend(figure)
    caption = "The forward error of each op's first layer. Solid lines are the top 10%, dotted ones the maximum."
    return Picture("figure09_error_by_epoch", "Error over training (figure 9)", caption, figure)


def _runtime(profile: pd.DataFrame) -> Picture | None:
    injected = profile["fault"].notna() & profile["fault_active"]
    rows = profile[(profile["error"] == DRIFT) | injected]
    if rows.empty:
        return None
    outputs = rows["output"].unique()[:_MAX_PANELS]
    active = profile.groupby("step")["fault_active"].any()
    figure, axes = grid(1, len(outputs), 3.4, sharex=True)
    for axis, output in zip(axes.flat, outputs, strict=True):
        of_the_output = rows[rows["output"] == output]
        series = of_the_output["fault"].fillna(DRIFT)
        for name, style in styles(series.unique()).items():
            layers = of_the_output[series == name].groupby("step")["top10"]
            title = label(name if name == DRIFT else f"injected: {name}")
            axis.plot(layers.median(), label=title, markersize=4, **style)
            axis.fill_between(layers.min().index, layers.min(), layers.max(), color=style["color"], alpha=0.2, lw=0)
        _shade(axis, active)
        log_scale(axis, of_the_output["top10"])
        axis.set(xlabel="step", ylabel=f"top-10% error of {label(output)}")
    legend(figure)
    caption = "The median layer, in a band from the best to the worst. Grey marks the observations in a fault's window."
    return Picture("figure10_runtime_error", "Runtime error (figure 10)", caption, figure)


def _shade(axis: Any, active: pd.Series) -> None:
    steps = active.index.to_numpy(dtype=float)
    edges = np.concatenate([steps[:1] - 0.5, (steps[1:] + steps[:-1]) / 2, steps[-1:] + 0.5])
    for index in np.flatnonzero(active):
        axis.axvspan(edges[index], edges[index + 1], color="#dddddd", lw=0, zorder=0, label="fault active")
    axis.set_xlim(edges[0], edges[-1])


def _relative_by_layer(profile: pd.DataFrame) -> pd.DataFrame:
    rows = _forward(profile)
    rows = rows[rows["error"] != "fp64"]  # it is the unit
    return layer_statistics(rows if len(rows) else profile[profile["output"] == "O"])


def _draw_ranges(axis: Any, statistics: pd.DataFrame, most_labels: int) -> None:
    layers = list(statistics["layer"].unique())
    errors = styles(statistics["error"].unique())
    for offset, (error, style) in enumerate(errors.items()):
        of_the_error = statistics[(statistics["error"] == error) & np.isfinite(statistics["mean"])]
        x = of_the_error["layer"].map(layers.index).astype(float) + 0.6 * (offset + 0.5) / len(errors) - 0.3
        std = of_the_error["std"].fillna(0)
        bars = np.array([np.minimum(std, 0.9 * of_the_error["mean"]), std])
        size = marker_size(len(layers))
        axis.errorbar(
            x, of_the_error["mean"], bars, label=label(error), linestyle="", markersize=size, elinewidth=0.6, **style
        )
    log_scale(axis, statistics["mean"])
    layer_axis(axis, layers, most_labels)


def _ranges(profile: pd.DataFrame) -> Picture | None:
    statistics = _relative_by_layer(profile)
    if statistics.empty:
        return None
    kinds = statistics["kind"].unique()
    figure, axes = grid(len(kinds), 1, 3.3)
    for axis, kind in zip(axes.flat, kinds, strict=True):
        _draw_ranges(axis, statistics[statistics["kind"] == kind], most_labels=52)
        axis.set_ylabel(f"{label(kind)}\nerror / FP64 error")
    legend(figure)
    caption = "The relative forward error's mean and standard deviation over training. Bars stop a decade below it."
    return Picture("figure11_ranges_by_layer", "Error ranges by layer (figures 11 and 12)", caption, figure)


def side_by_side(profiles: Mapping[str, pd.DataFrame]) -> Picture | None:
    statistics = {name: _relative_by_layer(profile) for name, profile in profiles.items() if len(profile)}
    kinds = list(dict.fromkeys(kind for table in statistics.values() for kind in table["kind"]))
    if not kinds:
        return None
    figure, axes = grid(len(kinds), len(statistics), 3.3, sharey="row")
    for column, (name, table) in zip(axes.T, statistics.items(), strict=True):
        for axis, kind in zip(column, kinds, strict=True):
            if (of_the_kind := table[table["kind"] == kind]).size:
                _draw_ranges(axis, of_the_kind, most_labels=44 // len(statistics))
            else:
                axis.set(xticks=[], xlabel="no such layers")
            axis.set_title(label(name), loc="left", fontsize=10)
    for axis, kind in zip(axes[:, 0], kinds, strict=True):
        axis.set_ylabel(f"{label(kind)}\nerror / FP64 error")
    legend(figure)
    caption = "The relative forward error of each profile, on one scale for each op."
    return Picture("figure17_side_by_side", "Profiles side by side (figure 17)", caption, figure)


def _sites(profile: pd.DataFrame) -> Picture | None:
    rows = profile[~profile["error"].isin(["fp64", DRIFT])]
    if rows["phase"].nunique() < 2:
        return None
    errors, layers = rows["error"].unique()[:_MAX_PANELS], list(rows["layer"].unique())
    rows = rows.assign(site=rows["output"] + (" ← " + rows["operand"]).fillna(""))
    sites = rows.dropna(subset="operand").drop_duplicates("site")
    colours = dict(zip(sites["site"], _SITE_COLOURS * 4, strict=False))
    figure, axes = grid(len(errors), 1, 2.7, sharex=True)
    for axis, error in zip(axes.flat, errors, strict=True):
        means = rows[rows["error"] == error].groupby(["site", "layer"], sort=False)["top10"].mean()
        for index, (site, curve) in enumerate(means.groupby("site", sort=False)):
            x = [layers.index(layer) for _, layer in curve.index]
            colour = colours.get(site, _SITE_COLOURS[2 * index % len(_SITE_COLOURS)])
            marker = "o" if site in colours else "x"
            axis.plot(x, curve, marker, color=colour, markersize=marker_size(len(layers)), label=label(site))
        log_scale(axis, means)
        axis.set_ylabel(f"{label(error)}\ntop-10% error")
    layer_axis(axes[-1, 0], layers)
    legend(figure)
    caption = "The absolute error, averaged over training, for each output and the operand that was struck."
    return Picture("figure13_sites", "Error by site (figure 13)", caption, figure)


def _operand_ranges(profile: pd.DataFrame) -> Picture:
    layers = list(profile["layer"].unique())
    figure, axes = grid(1, 1, 4.2)
    for name, colour in zip(("activation", "weight", "grad_output"), _SITE_COLOURS[::2], strict=False):
        ranges = profile.groupby("layer", sort=False)[f"{name}_max"].agg(["min", "median", "max"])
        bars = np.array([ranges["median"] - ranges["min"], ranges["max"] - ranges["median"]])
        size = marker_size(len(layers))
        axes[0, 0].errorbar(range(len(layers)), ranges["median"], bars, fmt="o", c=colour, ms=size, lw=0.7, label=name)
    log_scale(axes[0, 0], profile.drop_duplicates("layer")["activation_max"])
    axes[0, 0].set_ylabel("largest magnitude")
    layer_axis(axes[0, 0], layers)
    legend(figure)
    caption = "Each operand's largest magnitude: its median over training, and its range."
    return Picture("figure14_operand_ranges", "Operand ranges (figure 14)", caption, figure)


def _time_caveat(table: pd.DataFrame) -> str:
    only_time, significant = int(table["only_time"].sum()), int((table["pvalue"] < SIGNIFICANT).sum())
    caveat = f" Of the {significant} significant correlations, {only_time} may come from time alone: "
    return caveat + "both curves just rise or fall as training goes on." if only_time else ""


def _spearman_histograms(profile: pd.DataFrame) -> Picture | None:
    rows = _forward(profile)
    present = [error for error in (*list(PRECISIONS)[1:], "fp64") if (rows["error"] == error).any()]
    table = correlations(rows[rows["error"] == present[0]]).dropna(subset="rho") if present else None
    if table is None or table.empty:
        return None
    ops = table["op"].unique()
    figure, axes = grid(len(ops), len(METRICS), 1.8, sharex=True, sharey="row")
    for row, op in zip(axes, ops, strict=True):
        for axis, metric in zip(row, METRICS, strict=True):
            rho = table[(table["op"] == op) & (table["metric"] == metric)]["rho"]
            axis.hist(rho, np.linspace(-1, 1, 21), color="#0072b2")
            axis.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        row[0].set_ylabel(f"{label(op)}\nlayers")
    for axis, metric in zip(axes[-1], METRICS, strict=True):
        axis.set_xlabel(f"Spearman with {metric}")
    caption = f"How the {present[0]} forward error follows the operands' statistics over training, layer by layer."
    caption += _time_caveat(table)
    return Picture("figure15_spearman", "Spearman scores (figure 15)", caption, figure)


def _spearman_of_faults(profile: pd.DataFrame) -> Picture | None:
    drift = profile[(profile["error"] == DRIFT) & (profile["phase"] == "fwd")]
    table = correlations(pd.concat([_forward(profile), drift]))
    table = table[~table["error"].isin(list(PRECISIONS))].dropna(subset="rho")
    if table.empty:
        return None
    ops = table["op"].unique()[:_MAX_PANELS]
    figure, axes = grid(1, len(ops), 3.2, sharey=True)
    errors = styles(table["error"].unique())
    for axis, op in zip(axes.flat, ops, strict=True):
        for index, (error, style) in enumerate(errors.items()):
            rho = table[(table["op"] == op) & (table["error"] == error)].groupby("metric")["rho"].median()
            x = np.arange(len(METRICS)) + 0.8 * (index + 0.5) / len(errors) - 0.4
            axis.bar(x, rho.reindex(METRICS), 0.8 / len(errors), color=style["color"], label=label(error))
        axis.set_xticks(range(len(METRICS)), [metric.replace("_", "\n") for metric in METRICS])
        axis.set(xlabel=label(op), ylim=(-1, 1))
    axes[0, 0].set_ylabel("Spearman, median layer")
    legend(figure)
    caption = "The same correlation for faults that change a few elements, and for drift." + _time_caveat(table)
    return Picture("figure16_spearman_of_faults", "Spearman scores of faults (figure 16)", caption, figure)
