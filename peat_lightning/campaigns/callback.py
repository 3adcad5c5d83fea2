"""The callback that follows one run of a campaign, in any trainer, and fills in its record."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from peat_lightning.campaigns.store import Record
from peat_lightning.faults.fault import Fault
from peat_lightning.recording.tensors import checksum, host_values
from peat_lightning.runtime.inject.active_faults import ActiveFault
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.intercept.layers import ModelLayers
from peat_lightning.runtime.live.warning_signs import largest_magnitude, warning_signs
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.session import Session, StepOffset
from peat_lightning.step.events import Listener, listening
from peat_lightning.support.messages import PeatError
from peat_lightning.trainers.callback import TrainerCallback


class CampaignCallback(TrainerCallback):
    def __init__(self, folder: Path, record: Record, faults_to_come: Sequence[Fault]) -> None:
        super().__init__(None, None, None, None)
        #: The run's own folder, in which `train` may keep what it likes.
        self.folder = folder
        self._record, self._faults_to_come = record, faults_to_come

    def _open(self, run: Run, origin: StepOffset) -> Session:
        if run.world_size > 1:
            raise PeatError(f"a campaign's run has {run.world_size} processes; train in one, and share the runs out")
        model = ModelLayers(run.model) if self._faults_to_come else None
        for fault in self._faults_to_come if model else ():  # a fault that fits no layer is refused before any step
            ActiveFault(fault, "", (0, 0), model, run)  # type: ignore[arg-type]
        return _CampaignSession(run, origin, self._record)


class _CampaignSession(Session, Listener):
    def __init__(self, run: Run, origin: StepOffset, record: Record) -> None:
        super().__init__(run, origin)
        self.observed, self._record = [], record
        self._listening = ExitStack()
        self._losses: list[Tensor] = []

    def expects(self, position: Position) -> bool:
        return True

    def plans(self, position: Position, batch: Any) -> list[Plan]:
        self._listening.enter_context(listening(self))
        return []

    def release(self) -> None:
        self._listening.close()
        super().release()

    def before_backward(self, losses: list[Tensor]) -> None:
        self._losses += [loss.float().cpu() / self.run.loss_scale() for loss in losses]

    def end_step(self) -> None:
        super().end_step()
        if self.position is None:
            return
        record, step, model = self._record, self.origin.step + self.position.step, self.run.model
        signs = warning_signs(model, self.run.optimizers())
        record.steps.append(step)
        record.loss.append(float(sum(self._losses)) if self._losses else math.nan)
        record.optimizer_history.append(signs.optimizer_history)
        record.running_variance.append(signs.running_variance)
        self._losses.clear()
        self._note_firing(step)
        if record.nonfinite_at is None and largest_magnitude(model.parameters()) == math.inf:
            record.nonfinite_at = step

    def _note_firing(self, step: int) -> None:
        if self._record.fired_at is None and any(peer.has_fired for peer in self.peers()):
            self._record.fired_at = step

    def close(self, *, finished: bool) -> None:
        if self.position:
            self._note_firing(self.origin.step + self.position.step)
        tensors = (value for value in self.run.model.state_dict().values() if isinstance(value, Tensor))
        digests = "".join(checksum(host_values(tensor)) for tensor in tensors) if finished else None
        self._record.weights = digests and xxhash.xxh3_128_hexdigest(digests.encode())
