"""What becomes of a step that the run would not survive. Only here does the user's code run a second time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from peat_lightning.runtime.guard import naming
from peat_lightning.runtime.guard.attempt import StepAttempt
from peat_lightning.runtime.guard.diagnosis import StepDiagnosis, first_seen, what_is_wrong
from peat_lightning.runtime.guard.failed_op import FaultyCall
from peat_lightning.runtime.guard.history import GradientHistory
from peat_lightning.runtime.guard.naming import IncidentCause
from peat_lightning.runtime.guard.readings import StepReading
from peat_lightning.runtime.guard.replay import Replays, SavedGradients
from peat_lightning.runtime.guard.reporting import KEPT, REPAIRED, SKIPPED
from peat_lightning.runtime.guard.skipping import take_back
from peat_lightning.runtime.intercept.attachment import Attachment
from peat_lightning.runtime.intercept.compilation import compiling_again, is_eager
from peat_lightning.runtime.run import Position
from peat_lightning.runtime.session import Session
from peat_lightning.support.messages import RunStopped, one_line
from peat_lightning.support.names import printable


class RescueOutcome(NamedTuple):
    finding: IncidentCause
    action: str
    faulty_call: FaultyCall | None = None
    was_repeated: bool = False


def spoilt_batch(attempt: StepAttempt) -> IncidentCause | None:
    several = len(attempt.batches) > 1
    tensors = ((i, name, t) for i, batch in enumerate(attempt.batches) for name, t in batch.tensors().items())
    tensors = (each for each in tensors if each[1] not in attempt.patterns.harmless)
    return next(
        filter(None, (naming.spoilt_input(name, t, i, is_one_of_several=several) for i, name, t in tensors)), None
    )


class Rescue:
    def __init__(
        self, session: Session, attempt: StepAttempt, history: GradientHistory, read: Callable[[], StepReading]
    ) -> None:
        self._session, self._attempt, self._history, self._read = session, attempt, history, read
        self.gradients = SavedGradients(attempt)

    def of(self, parameters: Sequence[Tensor], reading: StepReading, *, may_adopt: bool) -> RescueOutcome:
        attempt, ranks = self._attempt, self._attempt.ranks
        attempt.look_for_edits()
        seen = what_is_wrong(attempt, parameters, reading, self._history)
        obstacle = ranks.why_no_extra_pass() or next(filter(None, ranks.gather(self._obstacle())), None)
        outcome = self._without_repeat(seen, reading, obstacle) if obstacle else self._repeat(seen, reading, may_adopt)
        if outcome.action != SKIPPED:
            return outcome
        take_back(attempt, only_spoilt=attempt.has_updated)
        if math.isfinite(reading.gradient) and attempt.run.world_size > 1 and not ranks.are_in_step:
            # The other ranks know nothing of it, and make their update.
            message = f"{outcome.finding.message}. The statistics were put back"
            return RescueOutcome(outcome.finding._replace(message=message), KEPT)
        self.gradients.drop()
        return outcome

    def _obstacle(self) -> str | None:
        attempt = self._attempt
        if not attempt.batches:
            return "it was not handed to run.call(function, *args)"
        if any(batch.takes_an_iterator() for batch in attempt.batches):
            return "it takes its batches from an iterator"
        return attempt.obstacle or ("another optimizer has already stepped" if attempt.has_updated else None)

    def _without_repeat(self, seen: IncidentCause, reading: StepReading, obstacle: str) -> RescueOutcome:
        if reading.is_finite:
            return RescueOutcome(seen, KEPT)
        seen = first_seen(self._attempt, seen)
        unknown = seen._replace(message=f"{seen.message}. The step cannot be run again, since {obstacle}")
        return RescueOutcome(spoilt_batch(self._attempt) or unknown, SKIPPED)

    def _repeat(self, seen: IncidentCause, reading: StepReading, may_adopt: bool) -> RescueOutcome:
        attempt = self._attempt
        for peer in self._session.peers():  # a fault strikes a step once, and a recorder keeps it once
            peer.release()
        if reading.is_finite:
            self.gradients.save()
        replays = Replays(attempt, self.gradients, self._as_the_model_is)
        diagnosis = StepDiagnosis(attempt, replays, self.gradients, self._history, self._read)
        try:
            with replays.running():
                finding = diagnosis.answer(seen.message, may_adopt=may_adopt)
        except Exception as error:
            failure = f"it failed when it ran again ({one_line(error)[:300]})"
            if attempt.ranks.is_wrapped:  # other ranks may be waiting inside a collective, which nothing can reset
                message = f"{seen.message}, and {failure}. That leaves DDP or FSDP2 broken, so the guard stops the run"
                raise RunStopped(printable(f"{message}. No weight has moved in this step")) from error
            finding = spoilt_batch(attempt) or seen._replace(message=f"{seen.message}, and {failure}")
            diagnosis.comes_back = True
        for peer in self._session.peers() if replays.is_adopted else ():
            with self._session.guard("a repaired step's logs are still those of its first run"):
                peer.keep_repeat(replays.returned)
        attempt.run.muted_logs = []
        if replays.is_adopted and finding:
            return RescueOutcome(finding, REPAIRED, None, True)
        if reading.is_finite and diagnosis.comes_back:
            self.gradients.put_back()
            return RescueOutcome(seen, KEPT, None, True)
        finding = finding or seen
        finding = finding._replace(layer=seen.layer) if finding.cause == "unknown" else finding
        return RescueOutcome(finding, SKIPPED, diagnosis.faulty_call, True)

    @contextmanager
    def _as_the_model_is(self, micro_batch: int, may_be_kept: bool) -> Iterator[None]:
        """A swapped kernel belongs to the model, and stays for the repeat."""
        with ExitStack() as inside:
            plans = []
            for peer in self._session.peers():
                position = replace(peer.position or Position(0, 0, 0, 0, 0), micro_batch=micro_batch)
                plans += peer.lasting_plans(position) + (peer.plans_for_repeat(position) if may_be_kept else [])
            if plans:
                inside.callback((attachment := Attachment(self._attempt.run)).detach)
                attachment.attach(plans)
            elif is_eager():  # the step was observed or struck, and a clean one would have run compiled
                inside.enter_context(compiling_again())
            yield
