"""A callback's sessions, one for each run that it takes part in. Every adapter starts and stops them here."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from peat_lightning.faults.fault import as_ranks
from peat_lightning.ops.registry import choose_ops
from peat_lightning.runtime.record.observing import Scope
from peat_lightning.runtime.run import Run
from peat_lightning.runtime.schedule import Every, check_every
from peat_lightning.runtime.session import Session, StepOffset
from peat_lightning.support.messages import log
from peat_lightning.support.private_names import CALLBACKS, require_features
from peat_lightning.support.selection import Names, as_names


class SessionOwner:
    def __init__(self, layers: Names, op: Names, every: Every, ranks: int | Sequence[int] | None) -> None:
        choose_ops(op)
        self._scope = Scope(as_names("layers", layers), as_names("op", op), check_every(every), as_ranks(ranks) or (0,))
        self._session: Session | None = None
        #: What the adapter has patched in the trainer. It ends with the session at the latest.
        self._patches = ExitStack()
        #: What `Run.retries` needs to know of a run that raised.
        self._interrupted: object = None
        self._origin = self._reached = StepOffset()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_interrupted": None, "_patches": ExitStack()}

    @abstractmethod
    def _open(self, run: Run, origin: StepOffset) -> Session:
        """Check the arguments against the run. Nothing may be changed or lost before its first step."""

    def _close(self) -> None:
        """The run has ended, or has failed before its session began."""


def start(owner: SessionOwner, run: Run) -> Session:
    require_features(CALLBACKS)
    if owner._session is not None:
        stop(owner, finished=False)
    run.is_retry = owner._interrupted is not None and run.retries(owner._interrupted)
    if run.is_retry:
        owner._reached = owner._origin
    elif not run.resumed and owner._reached != StepOffset():
        owner._origin = owner._reached
        log.info(f"this {type(owner).__name__} was used before, so its steps are numbered from {owner._origin.step}")
    owner._session = owner._open(run, owner._origin)
    return owner._session


def stop(owner: SessionOwner, *, finished: bool) -> None:
    session, owner._session = owner._session, None
    owner._patches.close()
    owner._close()
    if session is None:
        return
    owner._interrupted = None if finished else session.run.attempt()
    if last := session.position:
        owner._reached = StepOffset(owner._origin.step + last.step + 1, owner._origin.epoch + last.epoch + 1)
    if finished:
        session.finish()
    else:
        session.abort()
