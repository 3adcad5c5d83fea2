"""One callback's part in one run: attaching to the model for a micro-batch, and closing a step.

A trainer's adapter calls `begin` before each micro-batch, `release` after its backward pass, and `end_step` after the
optimizer's step. `trainers/sessions.py` starts and stops a session.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from peat_lightning.messages import describe_coverage, listing, log, one_line, warn
from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.tensors import TensorSink
from peat_lightning.runtime.attachment import Attachment
from peat_lightning.runtime.capture import StepCapture, digest_of
from peat_lightning.runtime.function_calls import FunctionCalls
from peat_lightning.runtime.handling import Plan
from peat_lightning.runtime.layers import ModelLayers, Target
from peat_lightning.runtime.quiet import quietly
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.schedule import Every, Schedule


class Origin(NamedTuple):
    """Added to the trainer's counts, so that a second `fit` that starts again from 0 follows the first."""

    step: int = 0
    epoch: int = 0


class Session(ABC):
    #: The layers that are captured at an observed step, and where their tensors go.
    observed: list[Target]
    sink: TensorSink
    #: Whether what the calls returned is captured too, and the layers that are no longer captured.
    keeps_results = False
    left_out: Collection[str] = ()
    #: Where its logs lie, and whether the trainer's metrics must be copied there. That is the same on every rank, since
    #: reading them may reduce them across processes.
    log_folder: Path | None = None
    mirrors = False

    def __init__(self, run: Run, origin: Origin, every: Every, ranks: tuple[int, ...]) -> None:
        run.check_ranks(ranks)
        if every == "epoch":
            run.require_epochs("every='epoch'")
        self.run, self.origin, self.ranks = run, origin, ranks
        self.schedule = Schedule(every or run.default_every, run.total_steps, run.total_epochs)
        self.observing = run.rank in ranks
        self.position: Position | None = None
        self._attachment = Attachment(run)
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

    @property
    def has_fired(self) -> bool:
        return False

    def plans(self, position: Position) -> list[Plan]:
        """Strikes and swaps for this micro-batch."""
        return []

    def expects(self, position: Position) -> bool:
        """Whether `begin` may attach anything in the step to come. Nothing is changed."""
        return self.position is None or (self.observing and (self._owed or self.schedule.is_due(position)))

    def is_due(self, position: Position) -> bool:
        return self.schedule.is_due(position)

    def keeps_overflow(self, step: StepEntry) -> bool:
        return False

    def see_loss(self, loss: Tensor) -> None:  # noqa: B027
        """A micro-batch's loss, from a trainer that would hide a NaN."""

    def show_loss(self, loss: float, axis: int) -> None:  # noqa: B027
        """The training loss, whenever the trainer logs."""

    def mirror(self, metrics: dict[str, float], axis: int) -> None:  # noqa: B027
        """The trainer's own metrics."""

    def announce_coverage(self, model: ModelLayers) -> tuple[float, dict[str, int]]:
        share, uncovered = model.coverage(self.observed)
        if (
            uncovered
            and self.run.rank == self.ranks[0]
            and not all(isinstance(t, FunctionCalls) for t in self.observed)
        ):
            log.info(f"{describe_coverage(share, uncovered)}; choose more with layers=, op= or register_op")
        return share, uncovered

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
            plans += [Plan(target, capture=self._capture) for target in self.observed]
        if plans:
            is_live = self.run.training_test()
            for plan in plans:
                plan.is_live, plan.is_first = is_live, position.step == self.run.first_step
            self._attachment.attach(plans)

    def release(self) -> None:
        """Leave the model as it was."""
        self._attachment.detach()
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
        with self.guard(self.on_failure), quietly():
            if capture.failure:
                raise capture.failure
            # An overflowed step is no context to learn from, so the next one is taken in its place.
            self._owed = self.run.loss_scale() < self._scale_before and not self.keeps_overflow(capture.step)
            if not self._owed:
                self._seen.update(name for s in capture.step.samples for name in (s.layer, f"{s.op}()"))
                self._captured_steps += 1
                capture.step.fault_active = any(peer.fault_active for peer in self.peers())
                self.commit(capture.step)
        with self.guard(self.on_failure):
            self.discard()

    def finish(self) -> None:
        self.abort(finished=True)
        unseen = [target.name for target in self.observed if target.name not in self._seen and target.is_expected]
        if unseen and self._captured_steps and not self._failures:
            warn(
                f"no samples of {listing(unseen)}: in the observed steps they were not called, "
                "or did not call their op's function in torch.nn.functional"
            )

    def drop_step(self) -> None:
        """Forget what the step has captured so far."""
        self.release()
        if self._capture:
            self._capture.settle()
        self._capture = None
        with self.guard(self.on_failure):
            self.discard()

    def abort(self, *, finished: bool = False) -> None:
        self.drop_step()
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
        capture = StepCapture(
            step, self.sink, self.run.loss_scale, keeps_results=self.keeps_results, left_out=self.left_out
        )
        with capture.guard():
            setattr(step, "batch" if self.run.shows_batches else "inputs", digest_of(batch))
        self._scale_before = self.run.loss_scale()
        return capture
