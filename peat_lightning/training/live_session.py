"""A `PEATCallback` at work in one `fit`: it injects the faults, and scores the observed steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from peat_lightning.detector.verdict import Verdict
from peat_lightning.faults.fault import Fault
from peat_lightning.faults.strike import Strike
from peat_lightning.faults.swap import Swap
from peat_lightning.messages import listing, log, warn
from peat_lightning.ops.recognition import Layer
from peat_lightning.profiler.profile import Row, to_frame
from peat_lightning.profiler.replay import Replay
from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.reader import RecordingLike, open_recording
from peat_lightning.recording.sample import Sample
from peat_lightning.recording.spool import Spool
from peat_lightning.report.dashboard import Dashboard
from peat_lightning.selection import Names
from peat_lightning.training.active_faults import ActiveFault, Intervention, labels
from peat_lightning.training.active_swaps import STATUS_CODES, ActiveSwap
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
    faults: Sequence[Fault | Swap]
    #: Those of the trainer's earlier PEATCallbacks.
    earlier_faults: Sequence[Fault | Swap]
    layers: Names
    op: Names
    golden: RecordingLike | None
    seed: int
    log_dir: Path | None
    prefix: str


def _activate(settings: LiveSettings, model: ModelLayers, run: Run) -> list[Intervention]:
    numbered = labels([*settings.earlier_faults, *settings.faults])[len(settings.earlier_faults) :]
    return [
        ActiveSwap(spec, label, model, run) if isinstance(spec, Swap) else ActiveFault(spec, label, draw, model, run)
        for spec, (label, draw) in zip(settings.faults, numbered, strict=True)
    ]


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
        verdicts: dict[str, dict[int, Verdict]],
    ) -> None:
        super().__init__(run, origin, every, ranks)
        self.sink, self._settings, self._chunks = Spool(), settings, chunks
        model = ModelLayers(run.model)
        self._verdicts = verdicts
        self._faults = _activate(settings, model, run)
        struck = model.merge(fault.layers for fault in self._faults)
        chosen = model.choose(settings.layers, settings.op) if settings.layers or settings.op or not struck else []
        self.observed = model.merge([chosen, struck])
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
        return [f"{active.spec} with seed {self._settings.seed}" for active in self._harmful]

    @property
    def fault_active(self) -> bool:
        return any(fault.timing.is_open for fault in self._harmful)

    @property
    def _harmful(self) -> list[Intervention]:
        """A swap in shadow leaves the run a golden one."""
        return [fault for fault in self._faults if not (isinstance(fault, ActiveSwap) and fault.swap.shadow)]

    def plans(self, position: Position) -> dict[str, Plan]:
        is_first_batch, self._has_begun = not self._has_begun, True
        if is_first_batch and self.logs:
            self._open_logs(self.logs, self.origin.step + position.step)
        plans: dict[str, Plan] = {}
        for fault in self._faults:
            fault.timing.advance(position)
            if isinstance(fault, ActiveFault) and (fault.timing.is_due or is_first_batch):
                self._plan_strikes(plans, fault, position, is_first_batch)
            elif isinstance(fault, ActiveSwap) and fault.is_here and not fault.swap.shadow:
                for layer in fault.layers:
                    self._plan_for(plans, layer).kernel = partial(fault.run_kernel, layer.name)
        self._show_window(position.axis)
        return plans

    def _plan_strikes(self, plans: dict[str, Plan], fault: ActiveFault, position: Position, check: bool) -> None:
        for layer in fault.layers:
            strikes = fault.strikes(layer.name, position, self._settings.seed)
            # Activations' sizes are known only from a call, so the first one is checked, whenever the window is.
            checks = [s for s in fault.templates[layer.name] if s.num_pos > 1 or s.bit] if check else []
            if strikes or checks:
                plan = self._plan_for(plans, layer)
                plan.strikes += strikes
                plan.checks += checks

    def _plan_for(self, plans: dict[str, Plan], layer: Layer) -> Plan:
        return plans.setdefault(layer.name, Plan(layer, on_fire=self._note_firing))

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
        for swap in (fault for fault in self._faults if isinstance(fault, ActiveSwap)):
            with self.guard(f"{swap.swap} could not be judged"):
                rows += self._judge(swap, step)
        self._chunks.append(to_frame(rows))
        if self.logs and self.position:
            with self.guard(_LOGGING_FAILED):
                self.logs.save_rows(self._chunks)
            with self.guard(_LOGGING_FAILED):
                self._log(self._dashboard.scalars(rows), self.position.axis)
            self._log_window(self.fault_active, self.position.axis)

    def _judge(self, swap: ActiveSwap, step: StepEntry) -> list[Row]:
        verdict = swap.judge([Sample(step, entry, self.sink) for entry in step.samples])
        if verdict is None or self.position is None:
            return []
        self._verdicts.setdefault(swap.label, {})[step.step] = verdict
        tag = f"{self._settings.prefix}_verdict/{swap.label}"
        scalars = {f"{tag}/status": STATUS_CODES[verdict.status], f"{tag}/budget_used": verdict.coverage.budget_used}
        self._log(scalars, self.position.axis)
        if self.logs:
            self.logs.text(tag, str(verdict), self.position.axis)
        return verdict.profile.assign(fault=swap.label).to_dict("records")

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
            has_swaps = any(isinstance(fault, ActiveSwap) for fault in self._faults)
            logs.open(
                self._dashboard.layout(
                    has_faults=bool(self._faults), has_swaps=has_swaps, has_golden=bool(self._golden), ops=ops
                )
            )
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
