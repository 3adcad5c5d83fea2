"""A callback's sessions, one for each run that it takes part in. Every adapter starts and stops them here."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from peat_lightning.faults.fault import as_ranks
from peat_lightning.ops.registry import choose_ops
from peat_lightning.runtime.record.observing import Scope
from peat_lightning.runtime.run import Run
from peat_lightning.runtime.schedule import Every, check_every
from peat_lightning.runtime.session import Origin, Session
from peat_lightning.support.messages import log
from peat_lightning.support.selection import Names, as_names


class SessionOwner:
    def __init__(self, layers: Names, op: Names, every: Every, ranks: int | Sequence[int] | None) -> None:
        choose_ops(op)
        self._scope = Scope(as_names("layers", layers), as_names("op", op), check_every(every), as_ranks(ranks) or (0,))
        self._session: Session | None = None
        self._on_stop: Callable[[], None] | None = None
        self._origin = self._reached = Origin()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_on_stop": None}

    @abstractmethod
    def _open(self, run: Run, origin: Origin) -> Session:
        """Check the arguments against the run. Nothing may be changed or lost before its first step."""


def start(owner: SessionOwner, run: Run) -> Session:
    run.is_retry = owner._session is not None and run.retries(owner._session.run)
    stop(owner, finished=False)
    if run.is_retry:
        owner._reached = owner._origin
    elif not run.resumed and owner._reached != Origin():
        owner._origin = owner._reached
        log.info(f"this {type(owner).__name__} was used before, so its steps are numbered from {owner._origin.step}")
    owner._session = owner._open(run, owner._origin)
    return owner._session


def stop(owner: SessionOwner, *, finished: bool) -> None:
    session, owner._session = owner._session, None
    if owner._on_stop:
        owner._on_stop()
        owner._on_stop = None
    if session is None:
        return
    if last := session.position:
        owner._reached = Origin(owner._origin.step + last.step + 1, owner._origin.epoch + last.epoch + 1)
    if finished:
        session.finish()
    else:
        session.abort()
