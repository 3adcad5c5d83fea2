"""A `PEATCallback` at work in one `fit`: it injects the faults, and scores the observed steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from peat_lightning.faults.fault import Fault
from peat_lightning.faults.strike import Strike
from peat_lightning.messages import listing, log, warn
from peat_lightning.profiler.profile import Row, to_frame
from peat_lightning.profiler.replay import Replay
from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.reader import RecordingLike, open_recording
from peat_lightning.recording.sample import Sample
from peat_lightning.recording.spool import Spool
from peat_lightning.report.dashboard import Dashboard
from peat_lightning.selection import Names
from peat_lightning.training.active_faults import activate
from peat_lightning.training.golden import GoldenRun
from peat_lightning.training.interception import Plan
from peat_lightning.training.layers import ModelLayers
from peat_lightning.training.logs import Logs, choose_folder
from peat_lightning.training.run import Position, Run
from peat_lightning.training.schedule import Every
from peat_lightning.training.session import Origin, Session

_LOGGING_FAILED = "PEAT's logs could not be written; the callback's .profile still has every score"


@dataclass(frozen=True)
class LiveSettings:
    faults: Sequence[Fault]
    #: Those of the trainer's earlier PEATCallbacks.
    earlier_faults: Sequence[Fault]
    layers: Names
    op: Names
    golden: RecordingLike | None
    seed: int
    log_dir: Path | None
    prefix: str


class LiveSession(Session):
    sink: Spool
    on_failure = "an observed step could not be scored"

    def __init__(
        self,
        run: Run,
        origin: Origin,
        every: Every,
        ranks: tuple[int, ...],
        settings: LiveSettings,
        chunks: list[pd.DataFrame],
    ) -> None:
        super().__init__(run, origin, every, ranks)
        self.sink, self._settings, self._chunks = Spool(), settings, chunks
        model = ModelLayers(run.model)
        self._faults = activate(settings.faults, model, run, settings.earlier_faults)
        struck = model.in_order({layer.name for fault in self._faults for layer in fault.layers})
        chosen = model.choose(settings.layers, settings.op) if settings.layers or settings.op or not struck else []
        self.observed = model.in_order({layer.name for layer in (*chosen, *struck)})
        self.log_folder = self._choose_log_folder()
        own_run = settings.log_dir is not None
        self.logs = Logs(run, self.log_folder, settings.prefix, own_run=own_run) if self.observing else None
        #: The same on every rank, since reading Lightning's metrics may reduce them across processes.
        self.mirrors = own_run or run.tensorboard() is None
        self._golden: GoldenRun | None = None
        self._has_begun = self._scheduled = self._saw_nonfinite_loss = False
        self._shown: tuple[bool, int] | None = None
        if self.observing:
            names = [layer.name for layer in self.observed]
            log.info(f"observing {len(names)} layers: {listing(names)}")
            self._dashboard = Dashboard(settings.prefix, names, [layer.name for layer in struck])
            if settings.golden is not None:
                self._golden = GoldenRun(open_recording(settings.golden), self.observed, run.rank)

    def _choose_log_folder(self) -> Path:
        def folder() -> Path:
            return choose_folder(self.run, self._settings.log_dir) if self.run.rank == 0 else Path()

        # Rank 0 alone needs no word with the others, which may not even have the callback.
        return folder() if self.ranks == (0,) else self.run.together(folder)[0]

    @property
    def faults(self) -> list[str]:
        return [f"{active.fault} with seed {self._settings.seed}" for active in self._faults]

    @property
    def fault_active(self) -> bool:
        return any(fault.timing.is_open for fault in self._faults)

    def plans(self, position: Position) -> dict[str, Plan]:
        is_first_batch, self._has_begun = not self._has_begun, True
        if is_first_batch and self.logs:
            self._open_logs(self.logs, self.origin.step + position.step)
        plans: dict[str, Plan] = {}
        for fault in self._faults:
            fault.timing.advance(position)
            for layer in fault.layers if fault.timing.is_due or is_first_batch else ():
                strikes = fault.strikes(layer.name, position, self._settings.seed)
                # Activations' sizes are known only from a call, so the first one is checked, whenever the window is.
                checks = [s for s in fault.templates[layer.name] if s.num_pos > 1 or s.bit] if is_first_batch else []
                if strikes or checks:
                    plan = plans.setdefault(layer.name, Plan(layer, on_fire=self._note_firing))
                    plan.strikes += strikes
                    plan.checks += checks
        self._show_window(position.axis)
        return plans

    def _note_firing(self, layer: str, strike: Strike) -> None:
        for fault in self._faults:
            if fault.label == strike.fault:
                fault.fired.add(layer)

    def is_due(self, position: Position) -> bool:
        self._scheduled = super().is_due(position)
        return self._scheduled or any(fault.timing.is_first for fault in self._faults)

    def keeps_overflow(self, step: StepEntry) -> bool:
        return any(sample.strikes for sample in step.samples)  # the fault may be the cause, which must show

    def commit(self, step: StepEntry) -> None:
        counterparts = self._golden.counterparts(step, scheduled=self._scheduled) if self._golden else {}
        rows: list[Row] = []
        for entry in step.samples:
            device = torch.device(entry.device)
            replay = Replay(Sample(step, entry, self.sink), device)
            rows += [*replay.precision_rows("fp64"), *replay.precision_rows("fp16"), *replay.injected_rows()]
            if golden := counterparts.get((entry.layer, entry.call)):
                with self.guard("the drift from the golden run could not be measured"):
                    rows += replay.drift_rows(Replay(golden, device))
        self._chunks.append(to_frame(rows))
        if self.logs and self.position:
            with self.guard(_LOGGING_FAILED):
                self.logs.save_rows(self._chunks)
            with self.guard(_LOGGING_FAILED):
                self._log(self._dashboard.scalars(rows), self.position.axis)
            self._log_window(self.fault_active, self.position.axis)

    def discard(self) -> None:
        self.sink.clear()

    def mirror(self, metrics: dict[str, float], axis: int) -> None:
        if self.logs and self.logs.is_own_run and self._has_begun:
            with self.guard(_LOGGING_FAILED):
                self.logs.mirror(metrics, axis)

    def see_loss(self, loss: Tensor) -> None:
        if self.position and any(fault.fired for fault in self._faults) and not math.isfinite(value := loss.item()):
            self._log({f"{self._settings.prefix}/nonfinite_loss": value}, self.position.axis)
            if not self._saw_nonfinite_loss:
                self._saw_nonfinite_loss = True
                warn(
                    f"the loss is {value} at step {self.position.step}. The Trainer logs an average in its place "
                    "unless logging_nan_inf_filter=False; see peat/nonfinite_loss in TensorBoard"
                )

    def close(self, *, finished: bool) -> None:
        if self.logs:
            if self.position:
                self._log_window(self.fault_active, self.position.axis)
            with self.guard(_LOGGING_FAILED):
                self.logs.close()
        if finished:
            for fault in self._faults:
                fault.warn_if_idle()
            if self._golden:
                self._golden.warn_of_missed_steps()

    def _open_logs(self, logs: Logs, step: int) -> None:
        self._chunks[:] = [chunk[chunk["step"] < step] for chunk in self._chunks]
        if self.run.resumed and not self._chunks:
            with self.guard("the profile from before the interruption could not be read"):
                self._chunks.append(logs.earlier_rows(before_step=step))
        with self.guard(_LOGGING_FAILED):
            ops = dict.fromkeys(layer.op.name for layer in self.observed)
            logs.open(self._dashboard.layout(has_faults=bool(self._faults), has_golden=bool(self._golden), ops=ops))
            for chunk in self._chunks:
                self._dashboard.remember(chunk.to_dict("records"))
            logs.save_rows(self._chunks or [to_frame([])])

    def _show_window(self, axis: int) -> None:
        """Both sides of each edge are logged, so that the curve is a square wave."""
        if self._shown is None or self._shown[0] != self.fault_active:
            if self._shown:
                self._log_window(self._shown[0], axis - 1)
            self._log_window(self.fault_active, axis)

    def _log_window(self, active: bool, axis: int) -> None:
        if self._faults and self._shown != (active, axis):
            self._shown = (active, axis)
            self._log({f"{self._settings.prefix}/fault_active": float(active)}, axis)

    def _log(self, scalars: dict[str, float], axis: int) -> None:
        if self.logs:
            with self.guard(_LOGGING_FAILED):
                self.logs.scalars(scalars, axis)
