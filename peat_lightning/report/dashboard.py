"""Turns each observed step's profile rows into a bounded set of TensorBoard scalars."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from peat_lightning.analyzer.correlation import spearman
from peat_lightning.profiler.context import Row
from peat_lightning.profiler.profile import METRICS, SCORES
from peat_lightning.profiler.replay import DRIFT
from peat_lightning.support.messages import log
from peat_lightning.support.names import slug
from peat_lightning.support.selection import spread

MAX_STRUCK_CURVES = 16
MAX_OTHER_CURVES = 6


class Dashboard:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.curves: set[str] = set()
        self._history: dict[str, list[list[float]]] = defaultdict(list)

    def choose_curves(self, observed: Sequence[str], struck: Sequence[str]) -> None:
        others = [name for name in observed if name not in set(struck)]
        self.curves = {*spread(struck, MAX_STRUCK_CURVES), *spread(others, MAX_OTHER_CURVES)}
        if len(self.curves) < len({*observed, *struck}):
            log.info(f"{len(self.curves)} layers get curves of their own; the summaries and the profile cover all")

    def remember(self, rows: Iterable[Row]) -> set[str]:
        """Add observations for Spearman. Returns the series that grew."""
        grown = set()
        for row in rows:
            if row["layer"] in self.curves and (row["fault"] or row["phase"] == "fwd"):
                grown.add(series := f"{slug(row['layer'])}/{_series(row)}")
                self._history[series].append([row[column] for column in ("top10", "step", *METRICS)])
        return grown

    def scalars(self, rows: Sequence[Row]) -> tuple[dict[str, float], pd.DataFrame]:
        """Also, for the first screen, each layer's correlation of its FP16 error with its input's variance."""
        correlations = self._correlations(self.remember(rows))
        scalars = {**self._summaries(rows), **self._curves(rows), **correlations["rho"].to_dict()}
        shown = [bool(re.search("/fp16/[^/]+/activation_var$", tag)) for tag in correlations.index]
        return {f"{self.prefix}_{tag}": float(value) for tag, value in scalars.items()}, correlations.loc[shown]

    def layout(self, ops: Iterable[str], has_faults: bool, has_swaps: bool, has_golden: bool) -> dict[str, dict]:
        """For the Custom Scalars tab, which opens its categories in this order."""

        def chart(pattern: str) -> list:
            return ["Multiline", [f"^{re.escape(self.prefix)}{pattern}$"]]

        def user_chart(word: str) -> list:
            return ["Multiline", [f"^(?!(0_)?peat).*{word}"]]

        first = {}
        if has_faults:
            first["Fault active"] = chart("/fault_active")
            first["Injected error, top 10%, worst layer"] = chart("_ops/[^/]+/fault_.*/top10_worst")
        if has_swaps:
            first["Verdict: 0 pass, 1 inconclusive, 2 imprecise, 3 fail"] = chart("_verdict/.*/status")
            first["Share of the rounding budget used"] = chart("_verdict/.*/budget_used")
        if has_golden:
            first["Drift from the golden run, top 10%, worst layer"] = chart("_ops/[^/]+/drift/O[^/]*/top10_worst")
        first |= {"Loss": user_chart("loss"), "Accuracy": user_chart("(acc|f1)")}
        return {
            f"{self.prefix} 1: the run": first,
            f"{self.prefix} 2: forward error by op, top 10%, median layer": {
                f"{op} {error}": chart(f"_ops/{re.escape(slug(op))}/{error}/O[^/]*/top10_median")
                for op in ops
                for error in ("fp16", "fp64")
            },
            f"{self.prefix} 3: Spearman of the FP16 error, by layer": {
                metric: chart(f"_spearman/[^/]+/fp16/O[^/]*/{metric}") for metric in METRICS
            },
        }

    def _summaries(self, rows: Sequence[Row]) -> dict[str, float]:
        groups = defaultdict(list)
        for row in rows:
            groups[f"ops/{slug(row['op'])}/{_series(row)}"].append(row["top10"])
        medians = {f"{tag}/top10_median": np.median(values) for tag, values in groups.items()}
        return medians | {f"{tag}/top10_worst": np.max(values) for tag, values in groups.items()}

    def _curves(self, rows: Sequence[Row]) -> dict[str, float]:
        groups = defaultdict(list)
        for row in rows:
            if row["layer"] in self.curves:
                section = "fault" if row["fault"] else "drift" if row["error"] == DRIFT else "layers"
                for name in SCORES if row["fault"] or row["phase"] == "fwd" else ("top10",):
                    groups[f"{section}/{slug(row['layer'])}/{_series(row)}/{name}"].append(row[name])
        return {tag: np.max(calls) for tag, calls in groups.items()}  # a layer called twice shows its worse call

    def _correlations(self, grown: Iterable[str]) -> pd.DataFrame:
        pairs = [
            (top10, metric, step, f"spearman/{series}/{name}")
            for series in sorted(grown)
            for top10, step, *metrics in self._history[series]
            for name, metric in zip(METRICS, metrics, strict=True)
        ]
        table = pd.DataFrame(pairs, columns=["top10", "metric", "step", "tag"])
        return spearman(table[["top10", "metric", "step"]], table["tag"]).dropna(subset="rho")


def _series(row: Row) -> str:
    return f"{slug('fault_' + row['fault']) if row['fault'] else row['error']}/{slug(row['output'])}"
