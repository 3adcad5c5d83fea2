"""A `PEATCallback` at work in one run: it has the faults injected, and the observed steps scored and logged."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from peat_lightning.faults.fault import Fault, Swap
from peat_lightning.profiler.context import Row
from peat_lightning.profiler.profile import to_frame
from peat_lightning.profiler.profile_files import beside
from peat_lightning.profiler.replay import Replay
from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.reader import open_archive
from peat_lightning.recording.spool import Spool
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.runtime.inject.active_faults import ActiveFault, Intervention, labels
from peat_lightning.runtime.inject.active_swaps import ActiveSwap
from peat_lightning.runtime.intercept.capture import StepCapture
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.intercept.layers import ModelLayers
from peat_lightning.runtime.live.golden import GoldenRun
from peat_lightning.runtime.live.live_logs import CallbackHistory, LiveLogs
from peat_lightning.runtime.live.logs import Logs, choose_folder
from peat_lightning.runtime.live.warning_signs import SOON
from peat_lightning.runtime.record.observing import ObservingSession, Scope
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.session import StepOffset
from peat_lightning.support.messages import counted, listing, log
from peat_lightning.verdict.verdict import Verdict


class LiveSettings(NamedTuple):
    faults: Sequence[Fault | Swap]
    golden: Path | None
    seed: int
    log_dir: Path | None
    #: The faults of each of the trainer's earlier PEATCallbacks.
    earlier: Sequence[Sequence[Fault | Swap]] = ()

    @property
    def prefix(self) -> str:
        return f"peat{len(self.earlier) + 1}" if self.earlier else "peat"


def _activate(settings: LiveSettings, model: ModelLayers, run: Run) -> Iterator[Intervention]:
    earlier = [fault for faults in settings.earlier for fault in faults]
    for spec, (label, draw) in zip(settings.faults, labels([*earlier, *settings.faults])[len(earlier) :], strict=True):
        if isinstance(spec, Swap):
            yield ActiveSwap(spec, label, model, run)
        else:
            yield ActiveFault(spec, label, (settings.seed, draw), model, run)


class LiveSession(ObservingSession):
    sink: Spool
    on_failure = "an observed step could not be scored"

    def __init__(
        self, run: Run, origin: StepOffset, scope: Scope, settings: LiveSettings, history: CallbackHistory
    ) -> None:
        super().__init__(run, origin, scope)
        self.sink, self._settings, self._history = Spool(), settings, history
        model = ModelLayers(run.model)
        self._faults = list(_activate(settings, model, run))
        for fault in self._faults:
            if isinstance(fault, ActiveFault):
                fault.listed_in = history.strikes, origin.step
        self._signs_until = -1
        struck = model.merge(fault.targets for fault in self._faults)
        chosen = model.choose(scope.layers, scope.op) if scope.layers or scope.op or not struck else []
        self.observed = model.merge([chosen, struck])
        self.log_folder = self._choose_log_folder()
        self.mirrors = settings.log_dir is not None or run.tensorboard() is None
        self.logs: LiveLogs | None = None
        self._golden: GoldenRun | None = None
        self._has_begun = self._scheduled = self._was_repaired = False
        #: The step as the guard ran it again, and where its tensors are.
        self._repeat: StepCapture | None = None
        self._repeat_sink = Spool()
        if self.observing:
            if chosen:  # otherwise they are the faults' own, which have been named
                log.info(f"observing {counted(len(self.observed), 'layer')}: {listing(t.name for t in self.observed)}")
                self.announce_coverage(model)
            if settings.golden is not None:
                self._golden = GoldenRun(archive := open_archive(settings.golden), self.observed, run.rank)
                history.golden = archive.curves
                self.keeps_results = self._golden.has_results
            files = Logs(run, self.log_folder, settings.prefix, separate_run=settings.log_dir is not None)
            self.logs = LiveLogs(files, self.guard, self._faults, self.observed, history)

    def _choose_log_folder(self) -> Path:
        def folder() -> Path:
            return choose_folder(self.run, self._settings.log_dir) if self.run.rank == 0 else Path()

        # Rank 0 alone needs no word with the others, which may not even have the callback.
        return folder() if self.ranks == (0,) else self.run.together(folder)[0]

    @property
    def faults(self) -> list[str]:
        return [f"{fault.spec} with seed {self._settings.seed}" for fault in self._faults if fault.is_harmful]

    @property
    def fault_active(self) -> bool:
        return any(fault.timing.is_open for fault in self._faults if fault.is_harmful)

    @property
    def has_fired(self) -> bool:
        return any(fault.fired for fault in self._faults if fault.is_harmful)

    def end_step(self) -> None:
        """The warning signs are read at observed steps, and in the few after a fault's first strike."""
        position = self.position
        if position and any(fault.timing.is_first for fault in self._faults):
            self._signs_until = position.step + SOON
        is_after_fault = position is not None and position.step < self._signs_until
        if position and self.logs and (self._capture or is_after_fault):
            self.logs.warning_signs(self.run, self.origin.step + position.step, position.axis, is_after_fault)
        super().end_step()

    def show_loss(self, loss: float, axis: int) -> None:
        if self.logs and self.position:
            self.logs.loss(self.origin.step + self.position.step, loss, axis)

    def show_accuracy(self, metrics: Mapping[str, float], axis: int) -> None:
        if self.logs and self.position:
            self.logs.accuracy(self.origin.step + self.position.step, metrics, axis)

    def expects(self, position: Position) -> bool:
        return super().expects(position) or any(fault.timing.will_be_due(position) for fault in self._faults)

    def plans(self, position: Position, batch: Any) -> list[Plan]:
        is_first_batch, self._has_begun = not self._has_begun, True
        if is_first_batch:
            self._history.strikes.rewind(step := self.origin.step + position.step, None)
        if is_first_batch and self.logs:
            self.logs.open(step, resumed=self.run.resumed)
        for fault in self._faults:
            fault.timing.advance(position)
        if self.logs:
            self.logs.follow_window(self.fault_active, position.axis)
        plans = [plan for fault in self._faults for plan in fault.plans(position, is_first_batch=is_first_batch)]
        return plans + super().plans(position, batch)

    def lasting_plans(self, position: Position) -> list[Plan]:
        swaps = (fault for fault in self._faults if isinstance(fault, ActiveSwap))
        return [plan for swap in swaps for plan in swap.plans(position, is_first_batch=False)]

    def plans_for_repeat(self, position: Position) -> list[Plan]:
        # An observed step runs eagerly. Had no fault struck it, this one would have run compiled.
        if self._capture is None or position.micro_batch or (self.run.compiled and not self._scheduled):
            return []
        self._drop_repeat()
        step = replace(self._capture.step, samples=[])
        self._repeat = StepCapture(step, self._repeat_sink, self.run.loss_scale, self.keeps_results, self.left_out)
        return [Plan(target, capture=self._repeat) for target in self.observed]

    def keep_repeat(self, returned: Sequence[Any]) -> None:
        super().keep_repeat(returned)
        self._was_repaired = self._capture is not None

    def _kept_calls(self, step: StepEntry, first_calls: list[StoredCall]) -> list[StoredCall]:
        if not self._was_repaired or self._repeat is None:
            return [] if self._was_repaired else first_calls
        self._repeat.settle()
        if self._repeat.failure:
            raise self._repeat.failure
        kept = replace(step, samples=self._repeat.step.samples)
        return [StoredCall(kept, entry, self._repeat_sink) for entry in kept.samples]

    def _drop_repeat(self) -> None:
        if self._repeat:
            self._repeat.settle()
        self._repeat = None
        self._repeat_sink.clear()

    def is_due(self, position: Position) -> bool:
        self._scheduled = super().is_due(position)
        return self._scheduled or any(fault.timing.is_first for fault in self._faults)

    def keeps_overflow(self, step: StepEntry) -> bool:
        return any(sample.strikes for sample in step.samples)  # the fault may be the cause, which must show

    def commit(self, step: StepEntry) -> None:
        first_calls = [StoredCall(step, entry, self.sink) for entry in step.samples]
        calls = self._kept_calls(step, first_calls)
        rows, verdicts = self._scores(calls), self._judge_swaps(calls)
        for call in (call for call in first_calls if self._was_repaired and call.entry.strikes):
            rows += Replay(call, torch.device(call.entry.device)).injected_rows()
        for label, verdict in verdicts.items():
            self._history.verdicts.setdefault(label, {})[step.step] = verdict
            rows += verdict.profile.assign(fault=label).to_dict("records")
        self._history.chunks.append(to_frame(rows))
        if self.logs and self.position:
            self.logs.observed_step(rows, verdicts, self.fault_active, self.position.axis)
            self.logs.show_card(step.step, self.position.axis)

    def _scores(self, calls: Sequence[StoredCall]) -> list[Row]:
        golden_run = self._golden if calls else None
        counterparts = golden_run.counterparts(calls[0].step, scheduled=self._scheduled) if golden_run else {}
        rows: list[Row] = []
        for call in calls:
            replay = Replay(call, device := torch.device(call.entry.device))
            rows += [*replay.precision_rows("fp64"), *replay.precision_rows("fp16"), *replay.injected_rows()]
            if golden := counterparts.get(call.entry.key):
                with self.guard("the drift from the golden run could not be measured"):
                    rows += replay.drift_rows(Replay(golden, device))
        return rows

    def _judge_swaps(self, calls: Sequence[StoredCall]) -> dict[str, Verdict]:
        verdicts = {}
        for swap in (fault for fault in self._faults if isinstance(fault, ActiveSwap)):
            with self.guard(f"{swap.swap} could not be judged"):
                if (verdict := swap.judge(calls)) is not None:
                    verdicts[swap.label] = verdict
        return verdicts

    def discard(self) -> None:
        self._was_repaired = False
        self.sink.clear()
        self._drop_repeat()

    def mirror(self, metrics: dict[str, float], axis: int) -> None:
        if self.logs:
            self.logs.mirror(metrics, axis)

    def see_hidden_loss(self, loss: float) -> None:
        if self.logs and self.position:
            self.logs.hidden_loss(self.origin.step + self.position.step, loss, self.position.axis)

    def close(self, *, finished: bool) -> None:
        if self.logs and self.position and finished:
            step = self.origin.step + self.position.step
            self.logs.warning_signs(self.run, step, self.position.axis, is_after_fault=False)
            self.logs.sum_up(step, self.position.axis)
        if self.logs:
            self.logs.close(self.fault_active, self.position.axis if self.position else None)
        if finished:
            for fault in self._faults:
                fault.warn_if_idle()
            if self.logs and (count := len(self._history.strikes.read())):
                saved = beside(self.logs.files.profile_path, "strikes")
                log.info(f"the callback's .strikes lists {counted(count, 'struck element')}, and so does {saved}")
            if self._golden:
                self._golden.warn_of_missed_steps()
