"""The events of both trainers, turned into the few that a session knows."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Callback

from peat_lightning.faults.fault import as_ranks
from peat_lightning.messages import log
from peat_lightning.ops.registry import choose_ops
from peat_lightning.selection import Names, as_names
from peat_lightning.training.hugging_face_run import HuggingFaceRun, calling_trainer
from peat_lightning.training.lightning_run import LightningRun
from peat_lightning.training.run import Run
from peat_lightning.training.schedule import Every, check_every
from peat_lightning.training.session import Origin, Session


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class TrainerCallback(Callback):
    def __init__(self, layers: Names, op: Names, every: Every, ranks: int | Sequence[int] | None) -> None:
        choose_ops(op)
        self._layers, self._op = as_names("layers", layers), as_names("op", op)
        self._every = check_every(every)
        self._ranks = as_ranks(ranks) or (0,)
        self._session: Session | None = None
        self._stop_driving: Callable[[], None] | None = None
        self._origin = self._reached = Origin()
        #: Where the profile lay when the checkpoint that is being resumed was saved.
        self._saved_log_dirs: list[str] = []

    @abstractmethod
    def _open(self, run: Run, origin: Origin) -> Session:
        """Check the arguments against the run. Nothing may be changed or lost before its first step."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_stop_driving": None}

    def __getattr__(self, name: str) -> Any:
        # Hugging Face calls each of its events on every callback, and adds events between releases.
        if name.startswith("on_"):
            return _ignore
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _start(self, run: Run) -> Session:
        self._stop(finished=False)
        if not run.resumed and self._reached != Origin():
            self._origin = self._reached
            log.info(f"this {type(self).__name__} was used before, so its steps are numbered from {self._origin.step}")
        self._session = self._open(run, self._origin)
        return self._session

    def _stop(self, *, finished: bool) -> None:
        session, self._session = self._session, None
        if self._stop_driving:
            self._stop_driving()
            self._stop_driving = None
        if session is None:
            return
        if last := session.position:
            self._reached = Origin(self._origin.step + last.step + 1, self._origin.epoch + last.epoch + 1)
        if finished:
            session.finish()
        else:
            session.abort()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Both trainers have this event."""
        self._stop(finished=True)

    # Lightning

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(LightningRun(trainer, pl_module, self._saved_log_dirs))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if (session := self._session) and isinstance(session.run, LightningRun):
            session.begin(session.run.position(batch_idx), batch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (session := self._session) and isinstance(session.run, LightningRun) and session.position:
            session.release()
            if session.run.has_stepped(session.position):
                session.end_step()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()  # a batch that the module skipped has no end event

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(finished=False)

    def _release(self) -> None:
        if self._session:
            self._session.release()

    # Hugging Face

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run = HuggingFaceRun(calling_trainer(state), kwargs.get("train_dataloader"))
        session = self._start(run)
        self._stop_driving = run.drive(self, session)

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._session and isinstance(self._session.run, HuggingFaceRun):
            self._session.run.begin_epoch()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._session:
            self._session.end_step()
