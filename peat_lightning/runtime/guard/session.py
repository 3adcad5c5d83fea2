"""A `Guard` at work in one run. It reads each step just before its update, and acts only if the run would be lost."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from peat_lightning.runtime.guard.attempt import RunPatterns, StepAttempt
from peat_lightning.runtime.guard.audit import Auditor
from peat_lightning.runtime.guard.cancelling import Canceller
from peat_lightning.runtime.guard.history import GradientHistory
from peat_lightning.runtime.guard.incidents import Incidents
from peat_lightning.runtime.guard.local_gradients import LocalGradients
from peat_lightning.runtime.guard.naming import IncidentCause
from peat_lightning.runtime.guard.readings import StepReading, norms, read_together, unscaled
from peat_lightning.runtime.guard.reporting import KEPT, SKIPPED, Reporter
from peat_lightning.runtime.guard.rescue import Rescue, spoilt_batch
from peat_lightning.runtime.guard.skipping import take_back
from peat_lightning.runtime.guard.symptoms import Symptoms
from peat_lightning.runtime.intercept.compilation import is_eager
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.session import Session, StepOffset
from peat_lightning.step.deepspeed import Engine
from peat_lightning.step.distributed import Ranks, local
from peat_lightning.step.events import Listener, Rescaling, listening, parameters_of
from peat_lightning.step.patching import replaced
from peat_lightning.step.samples import Samples
from peat_lightning.support.messages import RunStopped
from peat_lightning.support.names import printable
from peat_lightning.support.torch_names import in_backward_pass, reshard

MOST_SKIPS = 10
#: A scaler will find no scale that fits, if it has skipped this many steps in a row and come down to this one.
_OVERFLOWS, _LEAST_SCALE = 10, 2**-10
#: Nor will one that never lowers its scale.
_MOST_OVERFLOWS = 100
_NO_CALLS = (
    "the guard skips a step that is not finite, and cannot repair it or name its cause: "
    "hand each micro-batch to run.call(function, *args)"
)
_FAILED = "the guard failed in a step"


@dataclass
class Counts:
    #: Optimizer steps; those that were spikes or lost; the lost ones that ran again; and those that were audited.
    steps: int = 0
    trips: int = 0
    replayed: int = 0
    audited: int = 0


class GuardSession(Session, Listener):
    waits_for_inner_optimizer = True

    def __init__(
        self,
        run: Run,
        origin: StepOffset,
        incidents: Incidents,
        audit_every: int | None,
        counts: Counts,
        samples: Samples,
    ) -> None:
        super().__init__(run, origin)
        self.observed, self._audit_every, self._counts, self._samples = [], audit_every, counts, samples
        reshard(run.model)
        self._ranks, self._patterns = Ranks(run.wrapped_model()), RunPatterns(list(run.optimizers()))
        self._patterns.local_gradients = LocalGradients(list(run.model.parameters())) if run.engine else None
        self._reporter = Reporter(self, incidents, self._ranks, samples, self._when)
        self._auditor, self._symptoms = Auditor(run.model), Symptoms(self._reporter)
        self._histories: dict[int, GradientHistory] = defaultdict(GradientHistory)
        self._number, self._skips, self._overflows = run.first_step, 0, 0
        self._events: ExitStack | None = None
        self._is_calling = self._is_rescuing = self._is_engine_stepping = False
        self._after_step, self._canceller, self._thread = ExitStack(), Canceller(), threading.get_ident()
        self._begin_step(expects_calls=False)

    def _begin_step(self, *, expects_calls: bool = True) -> None:
        self._after_step.close()
        self._patterns.returned.release()
        if self._patterns.local_gradients:
            self._patterns.local_gradients.clear()
        self._attempt: StepAttempt | None = None
        self._losses: list[Tensor] = []
        #: The parameters whose gradients have been judged since the last backward pass.
        self._judged: set[int] = set()
        self._has_updated = self._was_audited = self._has_told_of_another = False
        self._skipped: IncidentCause | None = None
        if not self.run.is_plain_loop:
            self._stop_listening()
            return
        self._listen()
        if not expects_calls:
            with self.guard(_FAILED):
                self._attempt = self._new_attempt(None)

    def _listen(self) -> None:
        if self._events is None:
            self._events = ExitStack()
            self._events.enter_context(listening(self))
            if (engine := self.run.engine) and self._patterns.local_gradients:
                self._events.enter_context(self._patterns.local_gradients.watching())
                self._events.callback(engine.around_update(partial(self._around_engine_update, engine)))
                return
            for optimizer in self.run.wrapped_optimizers():
                self._canceller.cover(optimizer, self._events)

    def _stop_listening(self) -> None:
        events, self._events = self._events, None
        if events:
            events.close()

    def _new_attempt(self, function: Any) -> StepAttempt:
        """The first steps, ever fewer later ones, and the audited ones are compared by value too."""
        done = self._number - self.run.first_step
        by_value = (done & (done - 1) == 0 or self._is_audited()) and not self.run.engine  # which allows no repeat
        return StepAttempt(self.run, self._ranks, self._patterns, function, by_value=by_value)

    def _is_audited(self) -> bool:
        return self._audit_every is not None and (self._number + 1) % self._audit_every == 0

    def expects(self, position: Position) -> bool:
        return False

    def plans(self, position: Position, batch: Any) -> list[Plan]:
        self._number = position.step
        self._listen()
        return []

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_calling or self._is_rescuing:
            return function(*args, **kwargs)
        attempt, taken = None, self._samples.taken
        try:
            with ExitStack() as inside:
                with self.guard(_FAILED):
                    attempt = self._enter(inside, function, args, kwargs)
                self._is_calling = True
                returned = function(*args, **kwargs)
        except BaseException:
            self._begin_step()  # the loop may drop the batch and go on
            raise
        finally:
            self._is_calling = False
        if attempt is not None and attempt is self._attempt:
            attempt.obstacle = attempt.obstacle or (
                "it takes batches from a loader" if self._samples.taken > taken else None
            )
            with self.guard(_FAILED):
                attempt.leave(returned)
        return returned

    def _enter(self, inside: ExitStack, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> StepAttempt:
        earlier, self._attempt = self._attempt, None
        if earlier is None or not earlier.batches or earlier.has_updated or earlier.was_abandoned():
            earlier, self._losses = None, []  # its copies are freed before new ones are made
        attempt = earlier or self._new_attempt(function)
        attempt.was_eager |= is_eager()
        attempt.was_intercepted |= len(self.peers()) > 1
        inside.enter_context(attempt.enter(function, args, kwargs).passes.watching())
        self._attempt = attempt
        if self._is_audited() and not self._auditor.is_shared:
            inside.enter_context(self._auditor.auditing())
            self._was_audited = True
        elif self._is_audited():
            self._reporter.note_once("audits have ended, since another thread runs torch's ops too")
        return attempt

    def before_backward(self, losses: list[Tensor]) -> None:
        if not self._is_rescuing:
            with self.guard(_FAILED):
                self._judged.clear()
                self._losses += [unscaled(loss, self.run.scaler()) for loss in losses]
                self._symptoms.divergence.trend.is_meaningful &= not self._has_updated

    def before_rescaling(self, rescaling: Rescaling) -> None:
        if self._attempt and not self._is_rescuing and not self._is_calling:
            with self.guard(_FAILED):
                self._attempt.before_rescaling(rescaling)

    def after_rescaling(self, rescaling: Rescaling) -> None:
        if self._attempt and not self._is_rescuing and not self._is_calling:
            with self.guard(_FAILED):
                self._attempt.after_rescaling(rescaling)

    def before_update(self, optimizer: Any) -> None:
        if self._is_rescuing or self._is_engine_stepping:
            return
        is_skipped = False
        with self.guard(_FAILED, unless=RunStopped):
            parameters = parameters_of(optimizer)
            # A fused optimizer is handed the word that the gradients overflowed, and skips the step itself.
            overflowed = getattr(optimizer, "found_inf", None)
            if (overflowed is not None and local(overflowed).item()) or self._judged.issuperset(map(id, parameters)):
                return
            if not in_backward_pass() and self._is_ours(optimizer, parameters):
                self._judged |= set(map(id, parameters))
                is_skipped = self._judge(optimizer, parameters, getattr(optimizer, "grad_scale", None))
            elif in_backward_pass() or threading.get_ident() == self._thread:
                self._withhold_nans(parameters)
        if is_skipped:
            self._canceller.cancel()

    def _around_engine_update(self, engine: Engine, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_skipped = False
        with self.guard(_FAILED, unless=RunStopped):
            attempt = self._attempt = self._attempt or self._new_attempt(None)
            scale = torch.tensor(engine.get_scale())
            if not engine.scales_loss or math.isfinite(self._read(attempt, attempt.trained, scale).gradient):
                is_skipped = self._judge(engine.optimizer, attempt.trained, scale)
            else:
                self._after_scaler_skipped(attempt)
                self._losses = []
        with replaced(self, "_is_engine_stepping", True), engine.without_update() if is_skipped else nullcontext():
            return update(*args, **kwargs)

    def _withhold_nans(self, parameters: Sequence[Tensor]) -> None:
        """For an optimizer that steps inside the backward pass, or that trains something beside the model."""
        if not parameters or norms([p.grad for p in parameters], parameters[0].device).isfinite().all():
            return
        for parameter in parameters:
            parameter.grad = None
        if not (self._has_told_of_another or self._skipped):
            where = "inside the backward pass" if in_backward_pass() else "for weights outside the model"
            message = f"a gradient is not finite, and was withheld from an optimizer that steps {where}"
            self._reporter.report_alone(IncidentCause("unknown", None, message), SKIPPED)
        self._has_told_of_another = True

    def _is_ours(self, optimizer: Any, parameters: Sequence[Tensor]) -> bool:
        """A loop may step other optimizers than the one that ends its step."""
        if id(optimizer) not in self._histories:
            known = (*self.run.model.parameters(), *(p for o in self._patterns.optimizers for p in parameters_of(o)))
            if set(map(id, known)).isdisjoint(map(id, parameters)):
                return False
            self._patterns.optimizers.append(optimizer)
            if self._attempt:
                self._attempt.trained = list({id(p): p for p in (*self._attempt.trained, *parameters)}.values())
        return True

    def _judge(self, optimizer: Any, parameters: list[Tensor], scale: Tensor | None) -> bool:
        """Returns whether the update is to be skipped. `scale` is the loss scale that the gradients still carry."""
        attempt = self._attempt = self._attempt or self._new_attempt(None)
        history = self._histories[id(optimizer)]
        if self._is_calling:
            attempt.obstacle = "the optimizer steps inside it"
        elif attempt.by_value:
            attempt.look_for_edits()
        if self.run.is_plain_loop and not attempt.batches and self.run.rank == 0 and not self.run.engine:
            self._reporter.warn_once(_NO_CALLS)
        reading, action = self._read(attempt, parameters, scale), KEPT
        # In a run that is diverging, a large gradient is no accident that a repeat could mend.
        if history.is_lost(reading) and not (reading.is_finite and self._symptoms.divergence.is_under_way):
            action = self._rescue(attempt, parameters, reading, history, scale, may_adopt=True)
            if action == KEPT and reading.is_finite:
                history.learn(reading)
        else:
            if not self._has_updated:
                size = sum(tensor.numel() for batch in attempt.batches for tensor in batch.tensors().values())
                self._symptoms.divergence.before_update(optimizer, reading.loss, size)
            if attempt.by_value:
                attempt.note_harmless_inputs()
            self._counts.trips += self._symptoms.watch(attempt, reading, history, self._losses)
        attempt.has_updated, attempt.before_clip = True, None
        self._has_updated, self._overflows, self._losses = True, 0, []
        return action == SKIPPED

    def _read(self, attempt: StepAttempt, parameters: Sequence[Tensor], scale: Tensor | None) -> StepReading:
        """Even after an error of ours, this rank joins the others' sum."""
        values = torch.zeros(5, dtype=attempt.dtype, device=attempt.device)
        with self.guard(_FAILED):
            values = attempt.measure(parameters, scale, self._losses, is_first_run=not self._is_rescuing)
        return read_together(values, self._ranks)

    def _rescue(
        self,
        attempt: StepAttempt,
        parameters: Sequence[Tensor],
        reading: StepReading,
        history: GradientHistory,
        scale: Tensor | None,
        *,
        may_adopt: bool,
    ) -> str:
        is_the_batchs = self._symptoms.divergence.is_under_way and any(self._ranks.gather(bool(spoilt_batch(attempt))))
        self._symptoms.report_spikes() if is_the_batchs else self._symptoms.report(is_lost=True)
        rescue = Rescue(self, attempt, history, partial(self._read, attempt, parameters, scale))
        self._after_step.callback(rescue.gradients.hand_back)
        self._is_rescuing = True
        try:
            outcome = rescue.of(parameters, reading, may_adopt=may_adopt)
        except Exception as error:
            rescue.gradients.drop()  # whatever went wrong, they must not reach the weights
            if isinstance(error, RunStopped):
                self._reporter.report_alone(IncidentCause("unknown", None, str(error)), SKIPPED)
            raise
        finally:
            self._is_rescuing = False
        self._counts.trips, self._counts.replayed = self._counts.trips + 1, self._counts.replayed + outcome.was_repeated
        finding = outcome.finding
        finding = self._symptoms.spike(attempt, finding.message, self._losses) if finding.cause == "data" else finding
        self._reporter.report(
            incident := self._reporter.incident(finding, outcome.action, attempt.batches, outcome.faulty_call)
        )
        self._skipped = incident.finding if outcome.action == SKIPPED else self._skipped
        return outcome.action

    def _after_scaler_skipped(self, attempt: StepAttempt) -> None:
        """The run survives an overflow that the scaler deals with, unless it has spoilt more than the gradients."""
        self._overflows += 1
        has_run_out = self._overflows >= _OVERFLOWS and self.run.loss_scale() < _LEAST_SCALE
        reading = self._read(attempt, [], None)
        if has_run_out or self._overflows >= _MOST_OVERFLOWS:
            self._rescue(
                attempt, attempt.trained, reading._replace(gradient=math.inf), GradientHistory(), None, may_adopt=False
            )
        elif not reading.is_finite:
            self._rescue(attempt, [], reading, GradientHistory(), None, may_adopt=False)
        elif not math.isfinite(reading.loss):
            finding = spoilt_batch(attempt)
            if take_back(attempt, only_spoilt=True) and not finding:
                finding = IncidentCause(
                    "unknown", None, "the loss and the model's state are not finite; the state was put back", 1
                )
            if any(self._ranks.gather(finding is not None)):
                self._reporter.report(
                    self._reporter.incident(finding or IncidentCause("", None, "", -1), SKIPPED, attempt.batches)
                )
            else:
                self._reporter.note_once("the loss is not finite, and the loss scaler skipped the step")

    def end_step(self) -> None:
        attempt = self._attempt
        with self.guard(_FAILED, unless=RunStopped):
            if attempt and self._losses and not self._has_updated and self.run.scaler() is not None:
                self._after_scaler_skipped(attempt)
            self._symptoms.divergence.after_update()
            if (finding := self._auditor.take_finding()) is not None:
                self._reporter.report_alone(finding, KEPT)
        skipped = self._skipped
        self._skips = self._skips + 1 if skipped else 0
        self._counts.steps, self._counts.audited = self._counts.steps + 1, self._counts.audited + self._was_audited
        self._number, self._patterns.is_first_step = self._number + 1, False
        self._samples.end_step()
        self._begin_step(expects_calls=bool(attempt and attempt.batches))
        if skipped and self._skips >= MOST_SKIPS:
            cause = printable(f"{skipped.cause}: {skipped.message}")
            raise RunStopped(
                f"the guard has skipped {MOST_SKIPS} steps in a row, and stops the run. The cause is {cause}"
            )

    def _when(self) -> tuple[int, int]:
        """This step's number, and where the trainer draws it."""
        axis = self.position.axis if self.position and not self.run.is_plain_loop else self._number
        return self.origin.step + self._number, axis

    def drop_step(self) -> None:
        self._begin_step()

    def close(self, *, finished: bool) -> None:
        self._stop_listening()
        self._symptoms.report_spikes()
