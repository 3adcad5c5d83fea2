"""A session that captures the calls of some layers, at the steps that its schedule names."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.tensors import TensorSink
from peat_lightning.runtime.intercept.capture import StepCapture, batch_digest
from peat_lightning.runtime.intercept.function_calls import FunctionCalls
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.intercept.layers import ModelLayers
from peat_lightning.runtime.intercept.quiet import quietly
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.schedule import Every, Schedule
from peat_lightning.runtime.session import Session, StepOffset
from peat_lightning.support.messages import describe_coverage, listing, log, warn
from peat_lightning.support.selection import Names


class Scope(NamedTuple):
    """What a callback observes: where, when, and in which processes."""

    layers: Names
    op: Names
    every: Every
    ranks: tuple[int, ...]


class ObservingSession(Session):
    #: Where the captured tensors go.
    sink: TensorSink
    #: Whether what the calls returned is captured too, and the layers that are no longer captured.
    keeps_results = False
    left_out: Collection[str] = ()
    #: What the user is told when an observed step cannot be kept.
    on_failure: str

    def __init__(self, run: Run, origin: StepOffset, scope: Scope) -> None:
        super().__init__(run, origin)
        run.check_ranks(scope.ranks)
        if scope.every == "epoch":
            run.require_epochs("every='epoch'")
        self.ranks, self.observing = scope.ranks, run.rank in scope.ranks
        self.schedule = Schedule(scope.every or run.default_every, run.total_steps, run.total_epochs)
        self._capture: StepCapture | None = None
        self._scale_before = 1.0
        self._owed = False
        self._seen: set[str] = set()
        self._captured_steps = 0

    @abstractmethod
    def commit(self, step: StepEntry) -> None:
        """An observed step is over, and its samples are in the sink."""

    @abstractmethod
    def discard(self) -> None:
        """Free what the sink holds for the current step."""

    def expects(self, position: Position) -> bool:
        return super().expects(position) or (self.observing and (self._owed or self.schedule.is_due(position)))

    def is_due(self, position: Position) -> bool:
        return self.schedule.is_due(position)

    def keeps_overflow(self, step: StepEntry) -> bool:
        return False

    def announce_coverage(self, model: ModelLayers) -> tuple[float, dict[str, int]]:
        share, uncovered = model.coverage(self.observed)
        has_layers = not all(isinstance(target, FunctionCalls) for target in self.observed)
        if uncovered and self.run.rank == self.ranks[0] and has_layers:
            log.info(f"{describe_coverage(share, uncovered)}; choose more with layers=, op= or register_op")
        return share, uncovered

    def plans(self, position: Position, batch: Any) -> list[Plan]:
        if position.micro_batch or not self.observing or not (self._owed or self.is_due(position)):
            return []
        self._capture = self._start_capture(position, batch)
        return [Plan(target, capture=self._capture) for target in self.observed]

    def release(self) -> None:
        super().release()
        if self._capture:
            self._capture.is_open = False

    def end_step(self) -> None:
        self.release()
        capture, self._capture = self._capture, None
        is_last = self.position is not None and self.position.step + 1 == self.run.total_steps
        self.wants_loss = self.observing and (capture is not None or is_last)
        if capture is None:
            return
        capture.settle()
        self._owed = False
        with self.guard(self.on_failure), quietly():
            if capture.failure:
                raise capture.failure
            # An overflowed step is no context to learn from, so the next one is taken in its place.
            self._owed = self.run.has_overflowed(self._scale_before) and not self.keeps_overflow(capture.step)
            if not self._owed:
                self._seen.update(name for s in capture.step.samples for name in (s.layer, f"{s.op}()"))
                self._captured_steps += 1
                capture.step.fault_active = any(peer.fault_active for peer in self.peers())
                self.commit(capture.step)
        with self.guard(self.on_failure):
            self.discard()

    def finish(self) -> None:
        super().finish()
        unseen = [target.name for target in self.observed if target.name not in self._seen and target.is_expected]
        if unseen and self._captured_steps and not self._failures:
            warn(
                f"no samples of {listing(unseen)}: in the observed steps they were not called, "
                "or did not call their op's function in torch.nn.functional"
            )

    def drop_step(self) -> None:
        self.release()
        if self._capture:
            self._capture.settle()
        self._capture = None
        with self.guard(self.on_failure):
            self.discard()

    def _start_capture(self, position: Position, batch: Any) -> StepCapture:
        step = StepEntry(self.origin.step + position.step, self.origin.epoch + position.epoch, self.run.rank)
        capture = StepCapture(step, self.sink, self.run.loss_scale, self.keeps_results, self.left_out)
        with capture.guard():
            setattr(step, "batch" if self.run.shows_batches else "inputs", batch_digest(batch))
        self._scale_before = self.run.loss_scale()
        return capture
