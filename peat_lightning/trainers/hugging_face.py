"""The adapter for `transformers.Trainer`.

That trainer has no event for an exception, and shows callbacks neither the batch nor the loss. So the callbacks stand
in for the trainer instance's `training_step`, and are attached to the model only inside it. They stand in for the other
parts of its loop too, only to learn of an exception.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime
from operator import length_hint
from pathlib import Path
from traceback import walk_stack
from typing import Any

from peat_lightning.runtime.intercept.compilation import is_compiled
from peat_lightning.runtime.run import Position, Run, engine_of
from peat_lightning.runtime.schedule import EVEN_OBSERVATIONS
from peat_lightning.runtime.session import Session, call_through, takes_calls
from peat_lightning.step.patching import Around, Override, replaced
from peat_lightning.support.messages import PeatError, warn
from peat_lightning.support.private_names import CALLBACKS, require_names
from peat_lightning.trainers.sessions import SessionOwner, start, stop

#: Whatever can raise in the training loop does so inside one of these. The first is new in transformers 5.
_LOOP_METHODS = ("_run_epoch", "get_batch_samples", "_evaluate", "_maybe_log_save_evaluate", "_finalize_training")


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class HuggingFaceEvents(SessionOwner):
    def __getattr__(self, name: str) -> Any:
        # The trainer calls each of its events on every callback, and adds events between releases.
        if name.startswith("on_"):
            return _ignore
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run = HuggingFaceRun(calling_trainer(state), kwargs.get("train_dataloader"))
        session = start(self, run)
        self._patches.enter_context(run.driving(self, session))

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._session and isinstance(self._session.run, HuggingFaceRun):
            self._session.run.begin_epoch()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (session := self._session):
            return
        session.end_step()
        if isinstance(run := session.run, HuggingFaceRun) and (losses := run.take_losses()):
            # With that filter the trainer has waited for the loss anyway. Without it, it logs a NaN itself.
            if args.logging_nan_inf_filter and not math.isfinite(loss := float(sum(losses))):
                _show_hidden(session, run, loss, state.global_step - 1)
            if session.wants_loss and not control.should_log and _logs_rarely(args, state):
                session.show_loss(float(sum(losses)), state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if (session := self._session) and isinstance(session.run, HuggingFaceRun):
            logs = session.run.true_logs(logs or {})
            session.mirror(_tensorboard_names(logs), state.global_step)
            if args.eval_strategy == "no" or "loss" not in logs:
                session.show_accuracy(_tensorboard_names(logs), state.global_step)
            if "loss" in logs:
                session.show_loss(float(logs["loss"]), state.global_step)


def _logs_rarely(args: Any, state: Any) -> bool:
    """Too rarely to show the course of the loss, as a short run does at the default of every 500 steps."""
    return args.logging_strategy != "steps" or state.logging_steps * EVEN_OBSERVATIONS > state.max_steps


def _show_hidden(session: Session, run: "HuggingFaceRun", loss: float, step: int) -> None:
    if not any(getattr(peer.run, "hidden_losses", None) for peer in session.peers()):
        warn(
            f"the loss is {loss} at step {step}. The Trainer logs an average in its place "
            "unless logging_nan_inf_filter=False; PEAT's logs have the true value"
        )
    run.hidden_losses |= {"loss": loss, "train_loss": loss}
    session.see_hidden_loss(loss)


def calling_trainer(state: Any) -> Any:
    """Events do not carry the trainer, but it is the caller."""
    for candidate in (frame.f_locals.get("self") for frame, _ in walk_stack(inspect.currentframe())):
        if hasattr(type(candidate), "training_step") and getattr(candidate, "state", None) is state:
            return candidate
    raise PeatError("on_train_begin was not called by a transformers.Trainer; pass the callback in its callbacks=")


class HuggingFaceRun(Run):
    def __init__(self, trainer: Any, loader: Any) -> None:
        require_names(trainer, ["_train_batch_size"], "transformers", CALLBACKS)
        self.engine = engine_of(trainer.model_wrapped, trainer.optimizer)
        self._trainer = trainer
        args, state = trainer.args, trainer.state
        self.model, self.callbacks = trainer.model, list(trainer.callback_handler.callbacks)
        self.rank, self.world_size = args.process_index, args.world_size
        self.first_step, self.resumed = state.global_step, state.global_step > 0
        self.compiled = bool(args.torch_compile) or is_compiled(trainer.model_wrapped)
        if args.n_gpu > 1:
            raise PeatError(
                f"the Trainer would use nn.DataParallel on {args.n_gpu} GPUs, whose replicas cannot be intercepted; "
                "launch with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        batches = length_hint(loader)
        self._per_epoch = math.ceil(batches / args.gradient_accumulation_steps) if batches else None
        self.total_steps = state.max_steps
        self.total_epochs = math.ceil(state.max_steps / self._per_epoch) if self._per_epoch else None
        self._epoch = state.global_step // self._per_epoch - 1 if self._per_epoch else -1
        self._epoch_start = self._micro_batch = 0
        self._last_step, self._has_ended = -1, False
        self._batch_size = trainer._train_batch_size
        #: A loss that was not finite, for each log that should have it: the steps since the last log, and all steps.
        self.hidden_losses: dict[str, float] = {}
        #: Of this step's micro-batches, and the trainer's sum of the losses before them.
        self.step_losses: list[Any] = []
        self._sum_before: Any = None

    def take_losses(self) -> list[Any]:
        losses, self.step_losses = self.step_losses, []
        return losses

    def _sum_of_losses(self) -> Any:
        """The trainer's, since its last log. Before version 5 it is a local variable of the loop that has called us."""
        if hasattr(self._trainer, "_tr_loss"):
            return self._trainer._tr_loss
        scopes = (frame.f_locals for frame, _ in walk_stack(inspect.currentframe()))
        return next((s["tr_loss"] for s in scopes if s.get("self") is self._trainer and "tr_loss" in s), None)

    def remember_logs(self) -> None:
        if not self.step_losses and (total := self._sum_of_losses()) is not None:
            self._sum_before = total.clone()

    def keep_repeat(self, returned: Sequence[Any]) -> None:
        self.step_losses = [loss.detach() for loss in returned]
        if self._sum_before is not None:
            self._sum_of_losses().copy_(sum(self.step_losses, self._sum_before))

    def attempt(self) -> tuple[int, int]:
        return id(self._trainer), self._batch_size

    def retries(self, earlier: tuple[int, int]) -> bool:
        """Out of memory, `auto_find_batch_size` begins again with a smaller batch."""
        is_same = earlier[0] == id(self._trainer)
        return is_same and self._trainer.args.auto_find_batch_size and self._batch_size < earlier[1]

    def true_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return logs | {name: self.hidden_losses.pop(name) for name in logs.keys() & self.hidden_losses.keys()}

    def begin_epoch(self) -> None:
        """`state.epoch` misleads on iterable data, so epochs are counted here."""
        self._epoch += 1
        step = self._trainer.state.global_step
        if self._per_epoch and self._last_step < 0:
            self._epoch_start = step - step % self._per_epoch
        else:
            self._epoch_start = step if self._epoch else 0

    def next_position(self) -> Position:
        step = self._trainer.state.global_step
        self._micro_batch = self._micro_batch + 1 if step == self._last_step else 0
        self._last_step = step
        # The trainer counts a step before it logs its loss.
        return Position(step, self._epoch, step - self._epoch_start, self._micro_batch, axis=step + 1)

    @contextmanager
    def driving(self, callback: SessionOwner, session: Session) -> Iterator[None]:
        """Has the trainer's steps run through `session`, and stops the callback if the trainer's loop raises."""
        trainer, depth = self._trainer, 0

        def stopping_on_error(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            try:
                return method(*args, **kwargs)
            except BaseException:
                if depth == 1 and callback._session is session:  # further in, the user's code may still catch it
                    stop(callback, finished=False)
                raise
            finally:
                depth -= 1

        # This event is under way, so for the callbacks that follow ours it is too late to stand in for the handler.
        later = self.callbacks[[other is callback for other in self.callbacks].index(True) + 1 :]
        methods = [(other, "on_train_begin") for other in later if hasattr(other, "__dict__")]
        methods += [(trainer.callback_handler, "call_event"), *((trainer, name) for name in _LOOP_METHODS)]
        methods += [(trainer.optimizer, "step"), (trainer.accelerator, "clip_grad_norm_")]
        with ExitStack() as patches:
            patches.callback(_TrainingStep.join(trainer, (callback, self, session)))
            for owner, name in methods:
                if hasattr(owner, name):
                    patches.callback(Around.join(owner, stopping_on_error, name))
            patches.callback(setattr, self, "_has_ended", True)
            yield

    def is_driving(self, callback: object) -> bool:
        """False for what an earlier, interrupted `train()` left behind."""
        return any(callback is other for other in self._trainer.callback_handler.callbacks)

    def trainers_scaler(self) -> Any:
        return getattr(self._trainer.accelerator, "scaler", None)

    def trainers_optimizers(self) -> list[Any]:
        return [self._trainer.optimizer]

    def wrapped_model(self) -> Any:
        return self._trainer.model_wrapped

    def keepers_of_logs(self) -> list[object]:
        return [self._trainer]

    def muted(self) -> AbstractContextManager[object]:
        return replaced(self._trainer, "log", _ignore)

    def tensorboard(self) -> Any:
        return next((writer for callback in self.callbacks if (writer := getattr(callback, "tb_writer", None))), None)

    def default_log_dir(self) -> Path:
        return Path(self._trainer.args.output_dir, "runs", f"peat_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}")

    def earlier_profile(self, file: str) -> Path | None:
        profiles = Path(self._trainer.args.output_dir, "runs").glob(f"*/{file}")
        return max(profiles, key=lambda path: path.stat().st_mtime_ns, default=None)

    def log_elsewhere(self, scalars: dict[str, float], axis: int) -> None:
        """Through W&B's, MLflow's and the other integrations' own `on_log`, which no other callback sees."""
        if self._has_ended:  # they end before us, and MLflow would start a second run for one more point
            return
        trainer, state = self._trainer, copy.copy(self._trainer.state)
        state.global_step = axis
        for callback in self.callbacks:
            modules = [base.__module__ for base in type(callback).__mro__]
            if any(m.startswith("transformers.integrations") for m in modules) and not hasattr(callback, "tb_writer"):
                callback.on_log(trainer.args, state, trainer.control, model=self.model, logs=dict(scalars))


class _TrainingStep(Override[tuple[SessionOwner, HuggingFaceRun, Session]]):
    attribute = "training_step"

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        for member in self.members:
            if not member[1].is_driving(member[0]):
                self._drop(member)
        try:
            model.train()  # as the step will: a pretrained model comes in eval mode
            for _, run, session in self.members:
                session.begin(run.next_position(), dict(inputs) if hasattr(inputs, "keys") else inputs)
                run.remember_logs() if takes_calls(session) else None
            sessions = [session for _, _, session in self.members]
            loss = call_through(sessions, self.__wrapped__, (model, inputs, *args), kwargs)
        except BaseException:
            for member in self.members:
                self._drop(member)
            raise
        for _, run, session in self.members:
            session.release()
            run.step_losses.append(loss.detach())
        return loss

    def _drop(self, member: tuple[SessionOwner, HuggingFaceRun, Session]) -> None:
        self.leave(member)
        if member[0]._session is member[2]:
            stop(member[0], finished=False)


def _tensorboard_names(logs: dict[str, Any]) -> dict[str, float]:
    """The trainer's logs, under the tags that its own TensorBoard callback would use."""
    renamed = {}
    for name, value in logs.items():
        if isinstance(value, int | float):
            split, _, rest = name.partition("_")
            renamed[f"{split}/{rest}" if split in ("eval", "test") else f"train/{name}"] = value
    return renamed
