"""What a `PEATCallback` keeps and shows of its run, and when. A failure in here never costs the run."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from peat_lightning.profiler.context import Row
from peat_lightning.profiler.profile import CURVE_KINDS, by_kind, to_frame
from peat_lightning.profiler.profile_files import beside, curve_columns, load_curves
from peat_lightning.recording.curves import Curves
from peat_lightning.report.dashboard import Dashboard
from peat_lightning.report.first_screen import FirstScreen
from peat_lightning.runtime.inject.active_faults import ActiveFault, Intervention
from peat_lightning.runtime.inject.active_swaps import STATUS_CODES, ActiveSwap
from peat_lightning.runtime.inject.strike_log import StrikeLog, load_strikes, strikes_frame
from peat_lightning.runtime.intercept.layers import Target
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.runtime.live.logs import Logs
from peat_lightning.runtime.live.warning_signs import warning_signs
from peat_lightning.runtime.run import Run
from peat_lightning.support.messages import log
from peat_lightning.verdict.verdict import Verdict

_FAILED = "PEAT's logs could not be written; the callback's .profile still has every score"
#: Either takes hundreds of steps to forget a jump by this factor, and the loss need not show it.
_JUMP = 1000
_STATES = {"optimizer_history": "the optimizer's state", "running_variance": "a norm's running variance"}


@dataclass
class CallbackHistory:
    #: The profile, with a chunk for each observed step.
    chunks: list[pd.DataFrame] = field(default_factory=list)
    verdicts: dict[str, dict[int, Verdict]] = field(default_factory=dict)
    strikes: StrikeLog = field(default_factory=StrikeLog)
    curves: Curves = field(default_factory=Curves)
    golden: Curves | None = None


class LiveLogs:
    def __init__(
        self,
        files: Logs,
        guard: Callable,
        faults: Sequence[Intervention],
        observed: Sequence[Target],
        history: CallbackHistory,
    ) -> None:
        self.files, self._faults, self._observed, self._history = files, faults, observed, history
        self._guard, self._guarded = guard, partial(guard, _FAILED)
        self._dashboard, self._prefix = Dashboard(files.prefix), files.prefix
        self._screen, self._card = FirstScreen(files.prefix, history.golden), ""
        self._signs: dict[str, float] = {}
        self._is_open = False
        self._shown: tuple[bool, int] | None = None

    def open(self, step: int, *, resumed: bool) -> None:
        """The history is cut back to `step`, or read from before an interruption."""
        history, chunks = self._history, self._history.chunks
        self._is_open, chunks[:] = True, [chunk[chunk["step"] < step] for chunk in chunks]
        if resumed and not chunks:
            with self._guard("the profile from before the interruption could not be read"):
                chunks.append(self.files.earlier_rows(before_step=step))
                self._read_tables_beside(self.files.earlier_profile(), step)
        history.curves = self._screen.curves = history.curves.continued_at(step, resumed=resumed)
        self._screen.first_step = step
        with self._guarded():
            ops = dict.fromkeys(target.op.name for target in self._observed)
            has_swaps = any(isinstance(fault, ActiveSwap) for fault in self._faults)
            self.files.open(self._dashboard.layout(ops, bool(self._faults), has_swaps, history.golden is not None))
            if not (resumed or chunks):  # an earlier run's tables would be taken for this profile's
                for kind in (*CURVE_KINDS, "strikes"):
                    beside(self.files.profile_path, kind).unlink(missing_ok=True)
            for chunk in chunks:
                self._choose_curves(rows := chunk.to_dict("records"))
                self._dashboard.remember(rows)
                self._screen.remember(rows)
            self.files.save_rows(chunks or [to_frame([])])

    def _read_tables_beside(self, profile: Path | None, step: int) -> None:
        if profile and (strikes := beside(profile, "strikes")).is_file():
            self._history.strikes.rewind(step, load_strikes(strikes))
        if profile:
            curves = load_curves(profile)
            self._history.curves = Curves(curves.get("loss", []), curves.get("accuracy", []), fit=curves.get("fit", []))

    def _save_tables_beside(self) -> None:
        with self._guarded():
            for kind, curve in by_kind(self._history.curves, self._history.golden).items():
                if curve:
                    self.files.save_beside(kind, curve, partial(pd.DataFrame, columns=list(curve_columns(kind))))
            if any(isinstance(fault, ActiveFault) for fault in self._faults):
                self.files.save_beside("strikes", self._history.strikes.read(), strikes_frame)

    def observed_step(self, rows: list[Row], verdicts: Mapping[str, Verdict], active: bool, axis: int) -> None:
        with self._guarded():
            self.files.save_rows(self._history.chunks)
        self._save_tables_beside()
        with self._guarded():
            for label, verdict in verdicts.items():
                tag, used = f"{self._prefix}_verdict/{label}", verdict.coverage.budget_used
                self.files.scalars({f"{tag}/status": STATUS_CODES[verdict.status], f"{tag}/budget_used": used}, axis)
                self.files.text(tag, str(verdict), axis)
                self._screen.note(label, f"the verdict on {label} is {verdict.status}", not verdict)
            self._choose_curves(rows)
            scalars, correlations = self._dashboard.scalars(rows)
            self.files.mirror(self._screen.scores(rows, correlations), axis)
            self.files.scalars(scalars, axis)
        self._log_window(active, axis)

    def show_card(self, step: int, axis: int) -> None:
        """Only when it has changed. The golden run's curves are drawn up to here."""
        with self._guarded():
            for at, points in self._screen.golden_points(step + 1) if self._is_open else ():
                self.files.golden(points, at + axis - step)
            if self._is_open and (card := self._screen.card(axis - step)) != self._card:
                self._card = card
                self.files.markdown(self._screen.card_tag, card, axis)

    def follow_window(self, active: bool, axis: int) -> None:
        """Both sides of each edge are logged, so that the curve is a square wave."""
        if self._shown is None or self._shown[0] != active:
            if self._shown:
                self._log_window(self._shown[0], axis - 1)
            self._log_window(active, axis)

    def scalars(self, scalars: dict[str, float], axis: int) -> None:
        with self._guarded():
            self.files.scalars(scalars, axis)

    def mirror(self, metrics: dict[str, float], axis: int) -> None:
        if self.files.is_separate_run and self._is_open:
            with self._guarded():
                self.files.mirror(metrics, axis)

    def loss(self, step: int, loss: float, axis: int) -> None:
        if self._is_open:
            self._draw(self._screen.loss(loss, step), axis)

    def accuracy(self, step: int, metrics: Mapping[str, float], axis: int) -> None:
        if self._is_open:
            metric = self._screen.curves.metric
            self._draw(self._screen.accuracy(metrics, step), axis)
            if self._screen.curves.metric != metric:
                self.files.start_anew("accuracy")

    def hidden_loss(self, step: int, loss: float, axis: int) -> None:
        self._screen.note("loss", f"the loss is {loss} at step {step}", True)
        self.scalars({f"{self._prefix}/nonfinite_loss": loss}, axis)

    def warning_signs(self, run: Run, step: int, axis: int, is_after_fault: bool) -> None:
        with self._guard("the optimizer's history could not be read"):
            signs = {name: v for name, v in warning_signs(run.model, run.optimizers())._asdict().items() if v >= 0}
            for name, value in signs.items():
                self._screen.note(name, f"{_STATES[name]} is NaN or infinite at step {step}", math.isinf(value))
                if is_after_fault and value > _JUMP * (before := self._signs.get(name, 0.0)) > 0:
                    jump = f"{_STATES[name]} jumped from {before:.2g} to {value:.2g} after the fault, at step {step}"
                    self._screen.note(name, jump, True)
            self._signs = signs
            if self._faults:
                self.scalars({f"{self._prefix}_signs/{name}": value for name, value in signs.items()}, axis)

    def _draw(self, points: dict[str, float], axis: int) -> None:
        with self._guarded():
            self.files.mirror(points, axis)

    def sum_up(self, step: int, axis: int) -> None:
        self._screen.judge_loss()
        self._draw(self._screen.health(), axis)
        self.show_card(step, axis)
        log.info(self._screen.status())

    def close(self, active: bool, axis: int | None) -> None:
        if axis is not None:
            self._log_window(active, axis)
        if self._is_open:
            self._save_tables_beside()
        with self._guarded():
            self.files.close()

    def _choose_curves(self, rows: Sequence[Row]) -> None:
        """At the first observation, which shows the modules that call a registered function."""
        if rows and not self._dashboard.curves:
            known = [target.name for target in self._observed if isinstance(target, Layer)]
            names = list(dict.fromkeys([*known, *(row["layer"] for row in rows)]))
            self._dashboard.choose_curves(names, [name for name in names if any(f.covers(name) for f in self._faults)])

    def _log_window(self, active: bool, axis: int) -> None:
        if self._faults and self._shown != (active, axis):
            self._shown = (active, axis)
            self._draw(self._screen.point("2_fault_window", active), axis)
            self.scalars({f"{self._prefix}/fault_active": float(active)}, axis)
