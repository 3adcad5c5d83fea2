"""A verdict's figures: how much of its budget each layer uses, and maps of where the error lies."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.ticker import MaxNLocator

from peat_lightning.report.drawing import Picture, grid, label, layer_axis, legend, log_scale, marker_size
from peat_lightning.verdict.verdict import LEAK, MATCHES, SAMPLES, Verdict

_MAX_MAPS, _MAX_STEPS, _MOST_USED = 4, 20, 1e12
_SHOWN_DECADES, _MOST_MARKS = 2, 20_000


def verdict_figures(verdict: Verdict) -> Iterator[Picture]:
    if verdict._error_maps:
        yield _error_maps(verdict)
    if verdict._drawings:
        pictures: dict[str, Callable[[Any], Picture]] = {SAMPLES: _samples_seen, LEAK: _leak, MATCHES: _matches}
        yield from (pictures[kind](numbers) for kind, numbers in verdict._drawings.items())
    elif verdict.coverage.stages and len(verdict.profile):
        yield _limit_used(verdict)
    elif verdict.profile["layer"].nunique() > 1:
        yield _budget_used(verdict)


def _error_maps(verdict: Verdict) -> Picture:
    maps = dict(islice(verdict._error_maps.items(), _MAX_MAPS))
    figure, axes = grid(len(maps), 1, 2.8)
    for axis, (title, (cells, rows, columns)) in zip(axes.flat, maps.items(), strict=True):
        decades = np.log10(cells.astype(float).clip(min=10.0**-_SHOWN_DECADES))
        extent = (-0.5, columns[1] - 0.5, rows[1] - 0.5, -0.5)
        colours = TwoSlopeNorm(0, -_SHOWN_DECADES, _SHOWN_DECADES)
        image = axis.imshow(decades, cmap="RdBu_r", norm=colours, aspect="auto", extent=extent, interpolation="nearest")
        axis.set(xlabel=columns[0], ylabel=rows[0], title=label(title, 130))
        axis.grid(False)
        for ticks in (axis.xaxis, axis.yaxis):
            ticks.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        figure.colorbar(image, ax=axis, label="log10 of error / budget", extend="both", pad=0.01)
    caption = "The worst call of each output. A cell shows its worst element: red is over budget, and blue inside it."
    return Picture("error_map", "Map of the error", caption, figure)


def _budget_used(verdict: Verdict) -> Picture:
    """A colour for each class of a model's modules, or else for each result."""
    series, layers = "op" if verdict.coverage.modules else "output", list(verdict.profile["layer"].unique())
    worst = verdict.profile.groupby([series, "layer"], sort=False)["budget_used"].max()
    figure, axes = grid(1, 1, 4.2)
    for name, used in worst.groupby(series, sort=False):
        x = [layers.index(layer) for _, layer in used.index]
        axes[0, 0].plot(x, used, "o", markersize=marker_size(len(layers)), label=label(name))
    axes[0, 0].axhline(1, color="black", linewidth=1, label="the budget")
    log_scale(axes[0, 0], worst)
    axes[0, 0].set_ylabel("error / budget, worst element")
    layer_axis(axes[0, 0], [layer or "the root" for layer in layers])
    legend(figure)
    key = "budget_by_module" if verdict.coverage.modules else "budget_by_layer"
    return Picture(
        key, "Budget used along the model", "Each layer's worst element, in the order in which the layers ran.", figure
    )


def _limit_used(verdict: Verdict) -> Picture:
    """A panel for each step of a training set-up, and a colour for each stage."""
    profile = verdict.profile.assign(used=lambda rows: rows["budget_used"].fillna(_MOST_USED).clip(1e-4, _MOST_USED))
    tensors, steps = {name: index for index, name in enumerate(profile["layer"].unique())}, profile.groupby("step")
    figure, axes = grid(min(len(steps), _MAX_STEPS), 1, 2.6)
    for axis, (step, rows) in zip(axes.flat, steps, strict=False):
        for colour, stage in enumerate(verdict.coverage.stages or ()):
            of_the_stage = rows[rows["output"] == stage]
            style = {"color": f"C{colour}", "markersize": marker_size(len(tensors)), "label": stage}
            axis.plot(of_the_stage["layer"].map(tensors), of_the_stage["used"], "o+xs"[colour], **style)
        axis.axhline(1, color="black", linewidth=1, label="the limit")
        axis.set(title=f"step {step}", yscale="log", ylabel="difference / limit", xticks=[])
    layer_axis(axes[-1, 0], list(tensors))
    legend(figure)
    caption = "Each parameter and buffer, in the model's order. Those that are equal to the last bit lie at the bottom."
    return Picture("limit_by_parameter", "Share of the limit along the model", caption, figure)


def _samples_seen(runs: dict[str, list[tuple[int, int]]]) -> Picture:
    """A panel for each resumed run, over the whole one."""
    (whole_name, whole), *resumed = runs.items()
    figure, axes = grid(len(resumed), 1, 2.8)
    thinning, expected = max(len(whole) // _MOST_MARKS, 1), set(whole)
    for axis, (name, marks) in zip(axes.flat, resumed, strict=True):
        series = (
            (whole, whole_name, "s", "0.8"),
            ([mark for mark in marks if mark in expected], "resumed, the same sample", ".", "C0"),
            ([mark for mark in marks if mark not in expected], "resumed, another sample", "x", "C3"),
        )
        for points, words, marker, colour in series:
            shown = [(step, sample) for step, sample in points if not sample % thinning]
            axis.plot(*np.array(shown).reshape(-1, 2).T, marker, color=colour, markersize=4, label=words)
        axis.set(title=name, xlabel="step", ylabel="sample")
        for ticks in (axis.xaxis, axis.yaxis):
            ticks.set_major_locator(MaxNLocator(integer=True))
    legend(figure)
    caption = "Samples are numbered as the whole run first saw them, so its first epoch is a staircase."
    return Picture("samples_by_step", "Which samples each step saw", caption, figure)


def _leak(moves: dict[int, list[float]]) -> Picture:
    figure, axes = grid(1, 1, 4.8)
    decades = np.log10(np.array([*moves.values()]).clip(1e-8, 1e2))
    mesh = axes[0, 0].pcolormesh(
        range(decades.shape[1]), [*moves], decades, cmap="Reds", vmin=-7, vmax=0, shading="nearest"
    )
    axes[0, 0].set(xlabel="position of the output", ylabel="position of the input that changed")
    axes[0, 0].invert_yaxis()
    axes[0, 0].grid(False)
    figure.colorbar(mesh, ax=axes[0, 0], label="log10 of the change / the output's norm", extend="both", pad=0.01)
    caption = (
        "White does not move. A causal model is white left of the diagonal, and no padding may move a real position."
    )
    return Picture("leak", "Which inputs move which outputs", caption, figure)


def _matches(counts: dict[str, tuple[int, int]]) -> Picture:
    figure, axes = grid(1, 1, 3.6)
    shares = [matched / total for matched, total in counts.values()]
    axes[0, 0].plot(shares, "o", markersize=marker_size(len(shares)))
    axes[0, 0].set(ylabel="share of its tensors with a twin", ylim=(-0.05, 1.05))
    layer_axis(axes[0, 0], [name or "the root" for name in counts])
    caption = "The original's modules, in the order in which they run. Past a mistake, none has a twin in the port."
    return Picture("matches", "Matches along the model", caption, figure)
