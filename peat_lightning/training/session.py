"""One callback's part in one `fit`: attaching to the model for a micro-batch, and closing a step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.messages import listing, one_line, warn
from peat_lightning.ops.recognition import Layer
from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.tensors import TensorSink
from peat_lightning.training.capture import StepCapture
from peat_lightning.training.interception import Plan, attach
from peat_lightning.training.run import Position, Run
from peat_lightning.training.schedule import Every, Schedule


class Origin(NamedTuple):
    """Added to the trainer's counts, so that a second `fit` that starts again from 0 follows the first."""

    step: int = 0
    epoch: int = 0


_eager_holders: list[object] = []
_eager_stance = ExitStack()


@contextmanager
def _eager() -> Iterator[None]:
    """A compiled graph never calls a layer's `forward`. Counted, since callbacks do not leave in nested order."""
    if not _eager_holders:
        _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
    _eager_holders.append(None)
    try:
        yield
    finally:
        _eager_holders.pop()
        if not _eager_holders:
            _eager_stance.close()


class Session(ABC):
    #: The layers that are captured at an observed step, and where their tensors go.
    observed: list[Layer]
    sink: TensorSink

    def __init__(self, run: Run, origin: Origin, every: Every, ranks: tuple[int, ...]) -> None:
        run.check_ranks(ranks)
        self.run, self.origin, self.ranks = run, origin, ranks
        self.schedule = Schedule(every, run.total_steps, run.total_epochs)
        self.observing = run.rank in ranks
        self.position: Position | None = None
        self._attached = ExitStack()
        self._capture: StepCapture | None = None
        self._scale_before = 1.0
        self._owed = False
        self._failures: set[str] = set()
        self._seen: set[str] = set()
        self._captured_steps = 0

    @abstractmethod
    def commit(self, step: StepEntry) -> None:
        """An observed step is over, and its samples are in the sink."""

    @abstractmethod
    def discard(self) -> None:
        """Free what the sink holds for the current step."""

    @abstractmethod
    def close(self, *, finished: bool) -> None:
        """Training ended, or died of an exception."""

    @property
    def faults(self) -> list[str]:
        """The faults that this session injects, in words."""
        return []

    @property
    def fault_active(self) -> bool:
        return False

    def plans(self, position: Position) -> dict[str, Plan]:
        """Strikes for this micro-batch, by layer."""
        return {}

    def is_due(self, position: Position) -> bool:
        return self.schedule.is_due(position)

    def keeps_overflow(self, step: StepEntry) -> bool:
        return False

    def see_loss(self, loss: Tensor) -> None:  # noqa: B027
        """A micro-batch's loss, from a trainer that would hide a NaN."""

    def peers(self) -> list["Session"]:
        """The sessions of all our callbacks in this trainer, this one too."""
        sessions = (vars(callback).get("_session") for callback in self.run.callbacks if hasattr(callback, "__dict__"))
        return [session for session in sessions if isinstance(session, Session)]

    def begin(self, position: Position, batch: Any) -> None:
        self.release()
        self.position = position
        plans = self.plans(position)
        if position.micro_batch == 0 and self.observing and (self._owed or self.is_due(position)):
            self._capture = self._start_capture(position, batch)
            for layer in self.observed:
                plans.setdefault(layer.name, Plan(layer)).capture = self._capture
        if not plans:
            return
        model, was_training = self.run.model, self.run.model.training
        for plan in plans.values():
            plan.is_live = lambda: model.training or not was_training  # an evaluation in mid-step is left alone
            plan.verify = position.step == self.run.first_step
            for detach in attach(plan):
                self._attached.callback(detach)
        if self.run.compiled:
            self._attached.enter_context(_eager())

    def release(self) -> None:
        """Leave the model as it was."""
        self._attached.close()
        if self._capture:
            self._capture.is_open = False

    def end_step(self) -> None:
        """The optimizer has stepped."""
        self.release()
        capture, self._capture = self._capture, None
        if capture is None:
            return
        capture.settle()
        self._owed = False
        with self.guard(self.on_failure):
            if capture.failure:
                raise capture.failure
            # An overflowed step is no context to learn from, so the next one is taken in its place.
            self._owed = self.run.loss_scale() < self._scale_before and not self.keeps_overflow(capture.step)
            if not self._owed:
                self._seen.update(sample.layer for sample in capture.step.samples)
                self._captured_steps += 1
                capture.step.fault_active = any(peer.fault_active for peer in self.peers())
                self.commit(capture.step)
        with self.guard(self.on_failure):
            self.discard()

    def finish(self) -> None:
        self.abort(finished=True)
        unseen = [layer.name for layer in self.observed if layer.name not in self._seen]
        if unseen and self._captured_steps and not self._failures:
            warn(
                f"no samples of {listing(unseen)}: in the observed steps they were not called, "
                "or did not call their op's function in torch.nn.functional"
            )

    def abort(self, *, finished: bool = False) -> None:
        self.release()
        if self._capture:
            self._capture.settle()
        self._capture = None
        with self.guard(self.on_failure):
            self.discard()
        self.close(finished=finished)

    @property
    @abstractmethod
    def on_failure(self) -> str:
        """What the user is told when an observed step cannot be kept."""

    @contextmanager
    def guard(self, consequence: str) -> Iterator[None]:
        """A failure of ours, or of the disk, must not cost the run. It is reported once."""
        try:
            yield
        except Exception as error:
            if consequence not in self._failures:
                self._failures.add(consequence)
                warn(f"{consequence} ({one_line(error)}). Training goes on.")

    def _start_capture(self, position: Position, batch: Any) -> StepCapture:
        step = StepEntry(self.origin.step + position.step, self.origin.epoch + position.epoch, self.run.rank)
        capture = StepCapture(step, self.sink, self.run.loss_scale)
        capture.note_batch(batch)
        self._scale_before = self.run.loss_scale()
        return capture
