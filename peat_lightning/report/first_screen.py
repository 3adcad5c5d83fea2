"""The few charts that TensorBoard opens on, and the card that says how to read them."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from peat_lightning.profiler.context import Row
from peat_lightning.profiler.profile import by_kind
from peat_lightning.profiler.replay import DRIFT
from peat_lightning.recording.curves import Curve, Curves
from peat_lightning.report.run_curves import accuracy_gap, loss_course, loss_problem, of_last_fit
from peat_lightning.support.messages import counted

#: Each chart's tag, in the order in which TensorBoard sorts them, with what it shows.
CHARTS = {
    "1_loss": "The training loss.",
    "1_model_accuracy": "Your own metric {accuracy}.",
    "2_error_score": "How far a layer's output would move if it were computed in FP16: the mean of the largest tenth "
    "of the absolute errors, in the median observed layer. It is simulated, and does not touch your run. Two runs can "
    "be compared if they observe the same layers. A NaN or an infinity means that FP16 would overflow.",
    "2_error_spearman": "Spearman's rank correlation, over the steps so far, between that error and the variance of "
    "the layer's input, in the median layer. Near 1, the error follows the size of the input, as rounding does. It "
    "needs five observed steps.",
    "2_error_spearman_beyond_time": "The same correlation, after what both curves owe to time is taken out. If it is "
    "near 0, they may merely both rise or fall as training goes on.",
    "2_fault_window": "1 while a fault is active.",
    "3_injected_error": "The largest change that a fault made to any element of a result.",
    "4_drift": "How far the outputs are from those of the clean run: the mean of the largest tenth of the absolute "
    "differences, as a share of the same mean of the outputs themselves, in the worst observed layer.",
    "5_problems": "How many problems the top of this card lists. "
    "A run can also be harmed in ways that only its accuracy shows.",
}


class FirstScreen:
    """Each method takes news of the run, and returns the points to draw, by tag."""

    def __init__(self, prefix: str, golden: Curves | None) -> None:
        self.curves, self.golden = Curves(), golden
        #: TensorBoard opens the groups that sort first, and a digit sorts before any trainer's tags.
        self._group, self._prefix = f"0_{prefix}", prefix
        self.card_tag = f"{self._group}/how_to_read"
        #: By kind, the first of each.
        self.problems: dict[str, str] = {}
        self._steps: set[int] = set()
        #: Where this run began, and for each chart the step up to which the golden run is drawn.
        self.first_step, self._golden_drawn = 0, dict[str, int]()
        #: The layers that the latest step's charts are made of.
        self._layers: set[str] = set()
        self._drawn: set[str] = set()
        self._struck_at: int | None = None
        self._drifts_from: int | None = None
        self._follows_only_time = False

    def point(self, chart: str, value: float) -> dict[str, float]:
        self._drawn.add(chart)
        return {f"{self._group}/{chart}": float(value)}

    def _losses_of_this_fit(self) -> Curve:
        return of_last_fit(self.curves.loss, self.curves.fit)

    def judge_loss(self) -> None:
        """A loss that comes down again is no problem any more. One that the trainer hid stays one."""
        if problem := loss_problem(self._losses_of_this_fit()):
            self.problems["course"] = problem
        if not problem or "loss" in self.problems:
            self.problems.pop("course", None)

    def loss(self, loss: float, step: int) -> dict[str, float]:
        self.curves.loss.append((step, loss))
        is_new = self.note("loss", f"the loss is {loss} at step {step}", not math.isfinite(loss))
        return self.point("1_loss", loss) | (self.health() if is_new else {})

    def accuracy(self, metrics: Mapping[str, float], step: int) -> dict[str, float]:
        value = self.curves.add_accuracy(step, metrics, self.golden.metric if self.golden else None)
        return {} if value is None else self.point("1_model_accuracy", value)

    def golden_points(self, stop: int) -> Iterator[tuple[int, dict[str, float]]]:
        """The golden run's new ones. They have the tags of this run's, and so share its charts."""
        curves = by_kind(self.curves, self.golden)
        for kind, chart in (("golden_loss", "1_loss"), ("golden_accuracy", "1_model_accuracy")):
            start = self._golden_drawn.get(chart, self.first_step)
            yield from ((step, {f"{self._group}/{chart}": y}) for step, y in curves[kind] if start <= step < stop)
            self._golden_drawn[chart] = stop if curves[kind] else start

    def scores(self, rows: Sequence[Row], correlations: pd.DataFrame) -> dict[str, float]:
        """`correlations` has a row for each layer, of its FP16 error with its input's variance."""
        forward, injected = [row for row in rows if row["phase"] == "fwd"], [row for row in rows if row["fault"]]
        series: dict[str, tuple[Callable, list[float]]] = {
            "2_error_score": (np.median, [row["top10"] for row in forward if _is_simulated(row, "fp16")]),
            "2_error_spearman": (np.median, list(correlations["rho"])),
            "2_error_spearman_beyond_time": (np.median, list(correlations["rho_beyond_time"])),
            "3_injected_error": (np.max, [row["max"] for row in injected]),
            "4_drift": (np.max, [row["relative_to_size"] for row in forward if row["error"] == DRIFT]),
        }
        self._follows_only_time = 2 * correlations["only_time"].sum() > len(correlations)
        self._layers = {row["layer"] for row in rows}
        self.remember(rows)
        self.judge_loss()
        points = (self.point(chart, summary(values)) for chart, (summary, values) in series.items() if values)
        return {tag: value for point in points for tag, value in point.items()} | self.health()

    def remember(self, rows: Sequence[Row]) -> None:
        if self._struck_at is None:
            self._struck_at = next((row["step"] for row in rows if row["fault"] and row["error"] != "kernel"), None)
        for row in rows:
            self._steps.add(row["step"])
            place = f"{row['layer']!r} at step {row['step']}"
            is_broken = _is_simulated(row, "fp64") and not math.isfinite(row["top10"])
            self.note("result", f"a result is NaN or infinite in {place}", is_broken)
            if self._drifts_from is None and row["error"] == DRIFT and row["top10"] != 0:
                self._drifts_from = row["step"]

    def note(self, kind: str, problem: str, holds: bool) -> bool:
        """Returns whether it is a new one."""
        if is_new := holds and kind not in self.problems:
            self.problems[kind] = problem
        return is_new

    def health(self) -> dict[str, float]:
        return self.point("5_problems", len(self.problems))

    def status(self) -> str:
        firsts = {
            "A fault was injected on purpose, and": self._struck_at,
            "A drift from the clean run was": self._drifts_from,
        }
        news = [f"{what} first seen at step {step}." for what, step in firsts.items() if step is not None]
        if self.problems:
            first = f"This run has problems: {'; '.join(self.problems.values())}."
        else:
            seen = "its logged loss or " * bool(self.curves.loss) + f"its {counted(len(self._steps), 'observed step')}"
            first = f"No NaN or infinity was seen in {seen}."
        course = [] if {"loss", "course"} & self.problems.keys() else [loss_course(self._losses_of_this_fit())]
        unstruck = ["No injected fault was seen."] * (self._struck_at is None)
        return " ".join(
            [first, *course, *unstruck, *news, *self._against_golden(is_needed=bool(news) and not self.problems)]
        )

    def _against_golden(self, *, is_needed: bool) -> Iterator[str]:
        accuracy, metric = self.curves.accuracy, self.curves.metric
        name = repr(metric) if metric else "accuracy"
        if gap := accuracy_gap(accuracy, by_kind(self.curves, self.golden)["golden_accuracy"], name):
            yield gap
        elif is_needed:
            latest = f"its latest {name}, {accuracy[-1][1]:.3g}," if accuracy else "its accuracy"
            yield f"To see any other harm, compare {latest} with a clean run's."

    def card(self, axis_offset: int) -> str:
        """In Markdown. `axis_offset` is the charts' step less ours."""
        # As a code block, so that a layer's name stays text.
        status = textwrap.indent(textwrap.fill(self.status(), 100, break_long_words=False), "    ")
        accuracy = "`" + re.sub(r"[`\r\n]", " ", self.curves.metric or "") + "`"
        charts = (f"- `{tag}`: {text.format(accuracy=accuracy)}" for tag, text in CHARTS.items() if tag in self._drawn)
        heading = f"The charts in `{self._group}` are best read with smoothing set to 0."
        return "\n\n".join([status, heading, "\n".join(charts), *self._remarks(axis_offset)])

    def _remarks(self, axis_offset: int) -> Iterator[str]:
        if self.golden and (self.golden.loss or self.golden.accuracy):
            yield "The run `golden` has the clean run's loss and accuracy, in the same charts."
        elif self.golden:
            yield "The golden recording holds no loss and no accuracy. Record it again to have them drawn here."
        if self._follows_only_time:
            yield (
                "**In this run the correlation may come from time alone.** In most layers, the error and the input's "
                "variance both just rise or fall as training goes on. That does not show that one drives the other."
            )
        yield (
            f"The error score and the drift cover the {counted(len(self._layers), 'layer')} that this callback "
            'observes. With a fault, those are only the struck ones, unless you pass `layers="*"`.'
        )
        ours = "`Window.steps`, the strike log, the profile and the lines above"
        if axis_offset == 0:
            yield f"A step has the same number in these charts and in {ours}. Steps count from 0."
        else:
            yield (
                f"Step 0 in {ours} is step {axis_offset} in these charts. They use the trainer's own axis, so that "
                "they line up with its loss. Hugging Face counts from 1, and a second run starts its axis again."
            )
        yield (
            f"The groups that begin with `{self._prefix}_` have the details for each layer. Only the observed steps "
            "are looked at. To watch every step for NaNs and spikes, add a `Guard`."
        )


def _is_simulated(row: Row, error: str) -> bool:
    return row["error"] == error and not row["fault"]
