"""The adapter for `lightning.pytorch.Trainer` and `pytorch_lightning.Trainer`."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor

from peat_lightning.runtime.intercept.compilation import is_compiled
from peat_lightning.runtime.run import Position, Run, engine_of
from peat_lightning.runtime.session import Session, takes_calls
from peat_lightning.step.patching import Around, replaced
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import class_names
from peat_lightning.support.private_names import CALLBACKS, GUARD, require_names
from peat_lightning.trainers.sessions import SessionOwner, start, stop

_CHECKPOINT_KEY = "peat_log_dirs"
_LOSS_NAMES = ("loss", "train_loss", "train/loss")
#: What every callback reads of the trainer.
_PRIVATE_NAMES = (
    "_logger_connector.should_update_logs",
    "_logger_connector._callback_metrics",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "lightning_module._compiler_ctx",
)


class LightningEvents(SessionOwner, Callback):
    #: Where the profile lay when the checkpoint that is being resumed was saved.
    _saved_log_dirs: Sequence[str] = ()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        start(self, LightningRun(trainer, pl_module, self._saved_log_dirs))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if (session := self._session) and isinstance(session.run, LightningRun):
            self._release()
            session.begin(session.run.position(batch_idx), batch)
            if takes_calls(session):
                session.run.remember_logs(session.position)
                self._patches.callback(_take_calls(trainer.fit_loop.epoch_loop, pl_module, session))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if (session := self._session) and isinstance(session.run, LightningRun) and session.position:
            self._release()
            if session.run.has_stepped(session.position):
                session.end_step()
            if trainer.fit_loop._should_accumulate():
                return
            if is_logged := trainer._logger_connector.should_update_logs:
                self._mirror_lightning()
            if is_logged and not trainer.enable_validation:
                self._show_accuracy()
            if is_logged or session.wants_loss:
                loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
                loss = loss * trainer.accumulate_grad_batches if isinstance(loss, Tensor) else session.run.logged_loss()
                if loss is not None:
                    session.show_loss(float(loss.detach().mean()), session.position.axis)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._mirror_lightning()  # the last epoch's metrics are complete only now
        self._show_accuracy()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()  # a batch that the module skipped has no end event

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._mirror_lightning()
        self._show_accuracy()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        stop(self, finished=False)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """A resumed run logs to a new folder, and must find the profile in the old one."""
        if self._session and self._session.log_folder:
            checkpoint.setdefault(_CHECKPOINT_KEY, []).append(str(self._session.log_folder))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_log_dirs = list(checkpoint.get(_CHECKPOINT_KEY, []))

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        """Fabric's event. It has none for the start of a step."""
        raise PeatError(
            f"Fabric(callbacks=...) cannot drive a {type(self).__name__}; take it out there, and put the loop inside "
            "`with peat_lightning.attach(model, [callback], optimizer=optimizer):`"
        )

    def on_after_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Fabric's event too, and the only one after `setup_module` and `setup_optimizers`."""
        self.on_after_setup()

    def _release(self) -> None:
        if self._session and isinstance(self._session.run, LightningRun):
            self._patches.close()
            self._session.release()

    def _show_accuracy(self) -> None:
        """From what Lightning has computed already. The public names would compute more, and wait for other ranks."""
        if (session := self._session) and isinstance(session.run, LightningRun) and session.position:
            session.show_accuracy(session.run.fresh_metrics(), session.position.axis)

    def _mirror_lightning(self) -> None:
        if (session := self._session) and isinstance(session.run, LightningRun) and session.mirrors:
            session.mirror(session.run.new_metrics(), session.position.axis if session.position else 0)


def _take_calls(loop: Any, module: Any, session: Session) -> Callable[[], None]:
    """Hands this batch's work to the session. Returns the function that undoes it."""
    if module.automatic_optimization:
        require_names(loop, ["automatic_optimization._make_closure"], "lightning", GUARD)
        return Around.join(loop.automatic_optimization, partial(_make_closure, session), "_make_closure")
    return Around.join(loop.manual_optimization, partial(_run_manually, session), "run")


def _make_closure(session: Session, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
    """Lightning's closure runs one micro-batch: the training step, `zero_grad` and the backward pass."""

    def training_step(**given: Any) -> Any:
        closure = make(OrderedDict(given), optimizer, batch_idx)
        if session.run.is_muted:  # the guard has cleared the gradients itself
            closure._zero_grad_fn = None
        return closure.closure()

    outer = make(kwargs, optimizer, batch_idx)
    outer.closure = lambda *_, **__: session.call(training_step, (), dict(kwargs))
    return outer


def _run_manually(session: Session, run: Callable[..., Any], kwargs: Any) -> Any:
    return session.call(lambda **given: run(OrderedDict(given)), (), dict(kwargs))


class LightningRun(Run):
    def __init__(self, trainer: Any, module: Any, saved_log_dirs: Sequence[str]) -> None:
        require_names(trainer, _PRIVATE_NAMES, "lightning", CALLBACKS)
        self.engine = engine_of(trainer.model, trainer.strategy)
        self._trainer, self._saved_log_dirs = trainer, saved_log_dirs
        self._sums: dict[str, dict[str, Tensor]] = {}
        self._shown: dict[str, Tensor] = {}
        self._automatic = module.automatic_optimization
        self._mirrored: dict[str, Any] = {}
        self.model, self.callbacks, self.root_dir = module, trainer.callbacks, trainer.default_root_dir
        self.rank, self.world_size = trainer.global_rank, trainer.world_size
        self.first_step = trainer.global_step if self._automatic else self._batches.total.completed
        self.resumed = self.first_step > 0 or trainer.ckpt_path is not None
        self.compiled = module._compiler_ctx is not None or is_compiled(trainer.model)
        self.total_steps, self.total_epochs = self._totals()

    @property
    def _batches(self) -> Any:
        return self._trainer.fit_loop.epoch_loop.batch_progress

    def _totals(self) -> tuple[int | None, int | None]:
        trainer = self._trainer
        epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
        steps = math.inf if trainer.max_steps == -1 else trainer.max_steps
        if not self._automatic and math.isfinite(steps):  # max_steps counts each optimizer's steps
            steps = math.ceil(steps / max(len(trainer.optimizers), 1))
        if math.isfinite(trainer.num_training_batches) and trainer.num_training_batches:
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            steps = min(steps, epochs * per_epoch)
            epochs = math.ceil(steps / per_epoch) if math.isfinite(steps) else epochs
        return (int(steps) if math.isfinite(steps) else None, int(epochs) if math.isfinite(epochs) else None)

    def position(self, batch_index: int) -> Position:
        """Under manual optimization a step is a batch, however many optimizers it steps."""
        trainer = self._trainer
        step = trainer.global_step if self._automatic else self._batches.total.completed
        step_in_epoch, micro_batch = divmod(batch_index, trainer.accumulate_grad_batches)
        return Position(step, trainer.current_epoch, step_in_epoch, micro_batch, self.axis)

    @property
    def axis(self) -> int:
        return self._trainer.fit_loop.epoch_loop._batches_that_stepped

    def has_stepped(self, position: Position) -> bool:
        return not self._automatic or self._trainer.global_step > position.step

    def new_metrics(self) -> dict[str, float]:
        """What was logged since the last call. It may reduce across processes, so every rank must call it."""
        logged = self._trainer.logged_metrics
        fresh = {name: value for name, value in logged.items() if value is not self._mirrored.get(name)}
        self._mirrored = dict(logged)
        return {name: float(value) for name, value in fresh.items() if isinstance(value, Tensor | float | int)}

    def trainers_scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def trainers_optimizers(self) -> Sequence[Any]:
        return self._trainer.optimizers

    def wrapped_model(self) -> Any:
        return self._trainer.model

    def keepers_of_logs(self) -> list[object]:
        return [callback for callback in self.callbacks if not isinstance(callback, SessionOwner)]

    @contextmanager
    def muted(self) -> Iterator[None]:
        def put_off(*args: Any, **kwargs: Any) -> None:
            self.muted_logs.append((self.model._current_fx_name, args, kwargs))

        with ExitStack() as inside:
            inside.enter_context(super().muted())
            inside.enter_context(replaced(self.model, "log", put_off))
            for logger in self._trainer.loggers:
                inside.enter_context(replaced(logger, "log_metrics", lambda *_, **__: None))
            yield

    def _logged(self) -> Iterator[tuple[str, Any]]:
        results = self._trainer.fit_loop.epoch_loop._results.items()
        return ((key, metric) for key, metric in results if metric.is_tensor)

    def fresh_metrics(self) -> dict[str, Tensor]:
        """Those computed since the last call. An epoch's metric stays on show all through the next epoch."""
        metrics = self._trainer._logger_connector._callback_metrics.items()
        before, self._shown = self._shown, {n: x for n, x in metrics if isinstance(x, Tensor) and x.numel() == 1}
        return {name: value for name, value in self._shown.items() if value is not before.get(name)}

    def logged_loss(self) -> Any:
        """For a `training_step` that returns none."""
        losses = (metric for _, metric in self._logged() if metric.meta.name in _LOSS_NAMES and metric.meta.on_step)
        return next((metric._forward_cache for metric in losses), None)

    def remember_logs(self, position: Position | None) -> None:
        """The epoch's sums before a step. Lightning never changes them in place, so none is copied."""
        if position and not position.micro_batch:
            logged = self._logged()
            self._sums = {key: {name: getattr(metric, name) for name in metric._defaults} for key, metric in logged}

    def keep_repeat(self, returned: Sequence[Any]) -> None:
        hooks = {hook for hook, *_ in self.muted_logs}
        for key, metric in ((key, metric) for key, metric in self._logged() if metric.meta.fx in hooks):
            for name, value in self._sums.get(key, metric._defaults).items():
                setattr(metric, name, value.clone())
        for hook, args, kwargs in self.muted_logs:
            with replaced(self.model, "_current_fx_name", hook):
                self._trainer.lightning_module.log(*args, **kwargs)

    def tensorboard(self) -> Any:
        return next((logger.experiment for logger in self._trainer.loggers if _is_tensorboard(logger)), None)

    def earlier_profile(self, file: str) -> Path | None:
        return next((path for folder in self._saved_log_dirs if (path := Path(folder, file)).is_file()), None)

    def log_elsewhere(self, scalars: dict[str, float], axis: int) -> None:
        for logger in self._trainer.loggers:
            if not _is_tensorboard(logger):
                logger.log_metrics(dict(scalars), step=axis)


def _is_tensorboard(logger: Any) -> bool:
    # By name, since `lightning` and `pytorch_lightning` each have a class of their own.
    return "TensorBoardLogger" in class_names(logger)
