"""One callback's part in one run: attaching to the model for a micro-batch, and closing a step.

A trainer's adapter calls `begin` before each micro-batch, `release` after its backward pass, and `end_step` after the
optimizer's step. `trainers/sessions.py` starts and stops a session.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from peat_lightning.runtime.intercept.attachment import Attachment
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.intercept.layers import Target
from peat_lightning.runtime.run import Position, Run
from peat_lightning.support.messages import one_line, warn


class StepOffset(NamedTuple):
    """Added to the trainer's counts, so that a second `fit` that starts again from 0 follows the first."""

    step: int = 0
    epoch: int = 0


class Session(ABC):
    #: The layers that it attaches to.
    observed: list[Target]
    #: Where its logs lie, and whether the trainer's metrics must be copied there. That is the same on every rank, since
    #: reading them may reduce them across processes.
    log_folder: Path | None = None
    mirrors = False
    #: Whether it wants the loss of the step that has just ended, even if the trainer does not log it.
    wants_loss = False

    def __init__(self, run: Run, origin: StepOffset) -> None:
        self.run, self.origin = run, origin
        self.position: Position | None = None
        self._attachment = Attachment(run)
        self._failures: set[str] = set()

    @abstractmethod
    def plans(self, position: Position, batch: Any) -> list[Plan]:
        """What it wants of the model's layers in this micro-batch."""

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

    def expects(self, position: Position) -> bool:
        """Whether `begin` may attach anything in the step to come. Nothing is changed."""
        return self.position is None

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a micro-batch, forward and backward."""
        return function(*args, **kwargs)

    def lasting_plans(self, position: Position) -> list[Plan]:
        """Those that hold when a step is run again."""
        return []

    def plans_for_repeat(self, position: Position) -> list[Plan]:
        """More of them, for a repeat that may become the step."""
        return []

    def keep_repeat(self, returned: Sequence[Any]) -> None:
        """The last repeat has become the step. `returned` is what its micro-batches returned."""
        self.run.keep_repeat(returned)

    def see_hidden_loss(self, loss: float) -> None:  # noqa: B027
        """A micro-batch's loss is not finite, and the trainer will log another number in its place."""

    def show_loss(self, loss: float, axis: int) -> None:  # noqa: B027
        """The training loss, whenever the trainer logs."""

    def show_accuracy(self, metrics: Mapping[str, Any], axis: int) -> None:  # noqa: B027
        """Those of the trainer's metrics that an accuracy would be among: a validation's, if the run has one."""

    def mirror(self, metrics: dict[str, float], axis: int) -> None:  # noqa: B027
        """The trainer's own metrics."""

    def peers(self) -> list["Session"]:
        """The sessions of all our callbacks in this trainer, this one too."""
        sessions = (vars(callback).get("_session") for callback in self.run.callbacks if hasattr(callback, "__dict__"))
        return [session for session in sessions if isinstance(session, Session)]

    def begin(self, position: Position, batch: Any) -> None:
        self.release()
        self.position = position
        if plans := self.plans(position, batch):
            is_live = self.run.training_test()
            for plan in plans:
                plan.is_live, plan.is_first = is_live, position.step == self.run.first_step
            self._attachment.attach(plans)

    def release(self) -> None:
        """Leave the model as it was."""
        self._attachment.detach()

    def end_step(self) -> None:
        """The optimizer has stepped."""
        self.release()

    def drop_step(self) -> None:
        """The step will not be finished."""
        self.release()

    def finish(self) -> None:
        self.abort(finished=True)

    def abort(self, *, finished: bool = False) -> None:
        self.drop_step()
        self.close(finished=finished)

    @contextmanager
    def guard(self, consequence: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        """A failure of ours, or of the disk, must not cost the run. It is reported once."""
        try:
            yield
        except unless:
            raise
        except Exception as error:
            if consequence not in self._failures:
                self._failures.add(consequence)
                warn(f"{consequence} ({one_line(error)}). Training goes on.")


def takes_calls(session: Session) -> bool:
    return type(session).call is not Session.call


def call_through(sessions: Sequence[Session], function: Any, args: Any, kwargs: Any) -> Any:
    """Only a guard has a use for the call, and a run has only one."""
    taker = next(filter(takes_calls, sessions), None)
    return taker.call(function, args, kwargs) if taker else function(*args, **kwargs)
