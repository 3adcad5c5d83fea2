"""A campaign's report: outcome rates with Wilson's intervals, loss curves, and how well the warning signs did."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from peat_lightning.campaigns.outcomes import (
    BENIGN,
    CRASHED,
    LATENT,
    MASKED,
    MEANINGS,
    NONFINITE,
    NOT_FIRED,
    OUTCOMES,
    CleanRuns,
)
from peat_lightning.campaigns.store import Record
from peat_lightning.report import page
from peat_lightning.report.drawing import Picture, grid, label, legend
from peat_lightning.runtime.live.warning_signs import SOON, Signs
from peat_lightning.support.messages import counted

_HARMFUL = (*NONFINITE, *LATENT, CRASHED)
_PALETTE = ("#bbbbbb", "#56b4e9", "#000000", "#882255", "#e69f00", "#cc79a7", "#d55e00", "#009e73", "#332288", "w")
_COLOURS = dict(zip(OUTCOMES, _PALETTE, strict=True))
_GROUPS = ("layer", "phase", "bit")
_MOST_CURVES = 40


def write_campaign_report(
    table: pd.DataFrame, runs: Sequence[Record], clean: CleanRuns, guarded: Sequence[Record], path: Path
) -> None:
    """`guarded` are the clean runs with a guard, if the campaign had one."""
    parts = [
        page.summary(summary_of(table, clean)),
        *(_guard_parts(table, guarded) if guarded else ()),
        *_parts(table, runs, clean),
    ]
    page.write_page(parts, path)
    for picture in (part for part in parts if isinstance(part, Picture)):
        path.with_name(f"{picture.name}.png").write_bytes(picture.png)


def summary_of(table: pd.DataFrame, clean: CleanRuns) -> Iterator[str]:
    fired = table[table["outcome"] != NOT_FIRED]
    harmed = fired[fired["outcome"].isin(_HARMFUL)]
    yield (
        f"The model was trained {counted(len(table), 'time')} with one fault injected on purpose, and each run was "
        f"compared with {counted(len(clean.records), 'clean run')}."
    )
    if fired.empty:
        yield "No fault ever fired, so nothing was learnt. Check each fault's layers, phase and window."
        return
    masked = int((fired["outcome"] == MASKED).sum())
    yield (
        f"Of the {len(fired)} faults that fired, {len(harmed)} did harm, {len(fired) - len(harmed) - masked} changed "
        f"the weights with no harm that could be measured, and {masked} changed nothing."
    )
    if harmed.empty:
        yield f"With so many runs, the true share of harmful faults may still be up to {wilson(0, len(fired))[1]:.0%}."
        yield "To narrow that, run more faults, or strike the high bits of the exponent, which do the most harm."
        return
    if silent := int(harmed["outcome"].isin(LATENT).sum()):
        yield f"In {silent} of the harmed runs nothing crashed or became NaN, so the harm would be easy to miss."
    if "guarded_outcome" in table:
        yield f"With a Guard, {int(fired['guarded_outcome'].isin(_HARMFUL).sum())} were harmed."
    following = "" if "guarded_outcome" in table else ", or pass guard=True to see how many a Guard would save"
    yield f"To look into one, find its layer, step and bit under 'Every run'{following}."


def wilson(count: int, total: int) -> tuple[float, float]:
    """At 95%."""
    low, high = stats.binomtest(count, total).proportion_ci(method="wilson")
    return float(low), float(high)


def _rate(count: int, total: int) -> str:
    return "{}: {:.1%} ({:.1%} to {:.1%})".format(count, count / total, *wilson(count, total)) if total else "-"


def rates(fired: pd.DataFrame, by: str) -> pd.DataFrame:
    seen = [outcome for outcome in OUTCOMES if (fired["outcome"] == outcome).any()]
    return pd.DataFrame(
        {
            by: str(name),
            "runs": len(outcomes),
            **{outcome: _rate(int((outcomes == outcome).sum()), len(outcomes)) for outcome in seen},
        }
        for name, outcomes in fired.groupby(by, dropna=False)["outcome"]
    )


def predictions(fired: pd.DataFrame, limits: Signs) -> pd.DataFrame:
    latent, harmless = (fired[fired["outcome"].isin(kinds)] for kinds in (LATENT, (MASKED, BENIGN)))
    signs = {name: [name] for name in Signs._fields} | {"either": list(Signs._fields)}
    rows = []
    for sign, names in signs.items():
        bounds = [getattr(limits, name) for name in names]
        harmed, unharmed = ((group[names] > bounds).any(axis=1) for group in (latent, harmless))
        shown = {"latent runs that it warned of": harmed, "harmless runs that it warned of": unharmed}
        counts = {title: f"{int(hits.sum())} of {len(hits)}" for title, hits in shown.items()}
        rows.append({"sign": sign, "clean runs stay below": getattr(limits, sign, np.nan), **counts})
    return pd.DataFrame(rows)


def _parts(table: pd.DataFrame, runs: Sequence[Record], clean: CleanRuns) -> Iterator[page.Part]:
    fired = table[table["outcome"] != NOT_FIRED]
    yield page.text(
        f"The fault never fired in {counted(len(table) - len(fired), 'run')}, which no rate counts. "
        "The brackets hold the range in which the true rate probably lies (Wilson's 95% interval)."
    )
    if len(fired):
        counts = fired["outcome"].value_counts().reindex(OUTCOMES[:-1], fill_value=0)
        shown = {"runs": [_rate(n, len(fired)) for n in counts], "meaning": counts.index.map(MEANINGS)}
        yield page.table(pd.DataFrame({"outcome": counts.index, **shown}))
        yield _rates_picture(fired)
        yield from (page.folded(f"Rates by {by}", rates(fired, by)) for by in _GROUPS)
        if clean.has_losses:
            yield _loss_picture(table, runs, clean)
        yield page.heading("The warning signs")
        yield page.text(
            "Harm can wait unseen in the optimizer's state, or in a norm's running variance. This counts the runs in "
            f"which either grew past its largest clean value within {SOON} steps of the fault. Latent runs are those "
            "that were harmed with no NaN and no crash."
        )
        yield page.table(predictions(fired, clean.sign_limits()))
    yield page.folded("Every run", table.astype(object))


def _guard_parts(table: pd.DataFrame, clean: Sequence[Record]) -> Iterator[page.Part]:
    fired, columns = (
        table[table["outcome"] != NOT_FIRED],
        {"without the guard": "outcome", "with it": "guarded_outcome"},
    )
    harmed = [int(fired[column].isin(_HARMFUL).sum()) for column in columns.values()]
    repaired, steps = (
        int(fired["guard_action"].fillna("").str.contains("repaired").sum()),
        sum(len(r.steps) for r in clean),
    )
    yield page.heading("With and without the guard")
    yield page.text(
        f"Of {len(fired)} runs, {harmed[0]} were harmed without the guard, and {harmed[1]} with it. It repaired "
        f"{repaired}. In the clean runs, {sum(run.trips for run in clean)} of {steps} steps were spikes or lost."
    )
    counts = {
        title: fired[column].value_counts().reindex(OUTCOMES[:-1], fill_value=0) for title, column in columns.items()
    }
    shown = {title: [_rate(count, len(fired)) for count in row] for title, row in counts.items()}
    yield page.table(pd.DataFrame({"outcome": OUTCOMES[:-1], **shown}))
    yield page.heading("Without the guard")


def _rates_picture(fired: pd.DataFrame) -> Picture:
    widths = [fired[by].nunique(dropna=False) + 3 for by in _GROUPS]
    figure, axes = grid(1, len(_GROUPS), 4, sharey=True, width_ratios=widths)
    for axis, by in zip(axes.flat, _GROUPS, strict=True):
        counts = fired.groupby([by, "outcome"], dropna=False).size().unstack(fill_value=0)
        counts = counts.reindex(columns=[*_HARMFUL, BENIGN, MASKED], fill_value=0)
        totals, places, bottom = counts.sum(axis=1).to_numpy(), np.arange(len(counts)), np.zeros(len(counts))
        for outcome in (outcome for outcome in counts if counts[outcome].any()):
            share = counts[outcome].to_numpy() / totals
            axis.bar(places, share, bottom=bottom, color=_COLOURS[outcome], label=outcome)
            bottom += share
        bounds = [wilson(*pair) for pair in zip(counts[list(_HARMFUL)].sum(axis=1), totals, strict=True)]
        axis.vlines(places, *np.array(bounds).T, color="#444444", linewidth=1)
        turned: Any = {} if by == "bit" else {"rotation": 60, "ha": "right", "rotation_mode": "anchor"}
        axis.set_xticks(places, [label(name, 24) for name in counts.index], fontsize=8, **turned)
        axis.set(xlabel=by, ylim=(0, 1))
        axis.grid(False)
    axes[0, 0].set_ylabel("share of runs")
    legend(figure)
    return Picture("rates", "Outcomes", "Each line is Wilson's interval for the share of harmed runs.", figure)


def _loss_picture(table: pd.DataFrame, runs: Sequence[Record], clean: CleanRuns) -> Picture:
    shown = [outcome for outcome in (BENIGN, *_HARMFUL) if (table["outcome"] == outcome).any()] or [MASKED]
    figure, axes = grid(1, len(shown), 3.4, sharex=True)
    band = pd.concat([_smoothed(record) for record in clean.records], axis=1)
    for axis, outcome in zip(axes.flat, shown, strict=True):
        matching = [run for run, found in zip(runs, table["outcome"], strict=True) if found == outcome]
        for run in matching[:_MOST_CURVES]:
            axis.plot(curve := _smoothed(run), color=_COLOURS[outcome], linewidth=0.8)
            if run.fired_at in curve.index:
                axis.plot(run.fired_at, curve.ffill()[run.fired_at], "kx", markersize=4, label="the strike", zorder=4)
        edges = band.min(axis=1), band.max(axis=1)
        axis.fill_between(band.index, *edges, color="k", alpha=0.25, lw=0, zorder=3, label="clean runs")
        axis.set(
            title=f"{outcome}: {len(matching)}", xlabel="step", yscale="log" if band.min(axis=None) > 0 else "linear"
        )
    axes[0, 0].set_ylabel("training loss")
    legend(figure)
    caption = f"A running median. The band spans the clean seeds. Up to {_MOST_CURVES} runs of each outcome are drawn."
    return Picture("losses", "Loss against the clean band", caption, figure)


def _smoothed(run: Record) -> pd.Series:
    loss = pd.Series(run.loss, index=run.steps, dtype=float).replace([np.inf, -np.inf], np.nan)
    return loss.rolling(len(loss) // 20 + 1, min_periods=1).median().where(loss.notna())
