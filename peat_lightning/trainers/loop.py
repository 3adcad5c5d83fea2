"""`attach`: the adapter for a plain loop, and so for Accelerate's and Fabric's."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from traceback import walk_stack
from typing import Any, TypeVar

import torch
from torch import nn

from peat_lightning.runtime.intercept.compilation import eager
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.runtime.session import Session, call_through, takes_calls
from peat_lightning.step.patching import After, replaced_item
from peat_lightning.support.messages import PeatError, require_integer, warn
from peat_lightning.support.torch_names import stepping_optimizers
from peat_lightning.trainers.loop_passes import PassTracker
from peat_lightning.trainers.loop_run import LoopRun, as_number, inner_optimizer
from peat_lightning.trainers.sessions import SessionOwner, start, stop

Result = TypeVar("Result")


@contextmanager
def attach(
    model: nn.Module,
    callbacks: SessionOwner | Sequence[SessionOwner],
    *,
    optimizer: Any = None,
    scaler: Any = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    first_step: int = 0,
    log_dir: str | PathLike[str] | None = None,
) -> Iterator["Handle"]:
    """Drives `PEATCallback`, `PlaybackRecorder` and `Guard` in any loop, as a trainer would.

    Args:
        model: The model, bare or as DDP, `torch.compile`, Accelerate or Fabric wrapped it. Under DeepSpeed, the engine.
        callbacks: One, or a list.
        optimizer: A step ends at its `step()`. With none, the whole block is one step. DeepSpeed's engine has its own.
        scaler: The `GradScaler`. Accelerate's and Fabric's are found from the optimizer.
        total_steps: The optimizer steps of the whole run. `Window.fraction` needs it, and observed steps follow it.
        steps_per_epoch: `Window.epochs` and `every="epoch"` need it.
        first_step: The number of the block's first step. Above 0, the run is a resumed one.
        log_dir: The TensorBoard run. The default is a new folder in `peat_logs`.
    """
    listed: list[Any] = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(isinstance(callback, SessionOwner) for callback in listed) or len(set(map(id, listed))) < len(listed):
        raise PeatError(
            f"callbacks={callbacks!r} is not valid; give each PEATCallback, PlaybackRecorder and Guard once"
        )
    total = None if total_steps is None else require_integer("total_steps", total_steps, 1)
    per_epoch = None if steps_per_epoch is None else require_integer("steps_per_epoch", steps_per_epoch, 1)
    folder = None if log_dir is None else Path(log_dir).expanduser().absolute()
    counts = require_integer("first_step", first_step, 0), total, per_epoch
    run = LoopRun(model, listed, optimizer, scaler, folder, counts)
    with ExitStack() as leaving:
        leaving.callback(run.close)
        sessions = []
        for callback in listed:
            sessions.append(start(callback, run))
            leaving.push(lambda kind, *_, callback=callback: stop(callback, finished=kind is None))
        loop = _Loop(run, sessions)
        leaving.callback(loop.disarm)
        leaving.callback(loop.release_logs)
        if run.engine:
            leaving.callback(run.engine.after_update(loop.end_step))
        elif optimizer is not None:
            leaving.callback(_on_step_end(optimizer, run.scaler(), loop.end_step))
        loop.arm()
        yield Handle(loop)
        loop.finish(is_one_step=not run.has_optimizer)


class Handle:
    """What `attach` yields."""

    def __init__(self, loop: "_Loop") -> None:
        self._loop = loop

    def call(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Runs one micro-batch, forward and backward, so that a `Guard` can run it again. Returns what it returns.

        loss = run.call(micro_batch, x, y)  # which calls loss.backward(), and does not clip or step
        """
        return self._loop.call(function, args, kwargs)

    def log(self, **scalars: Any) -> None:
        """Puts numbers such as the loss into TensorBoard, on our step axis. Call it before or after the step ends."""
        try:
            values = {name: as_number(x) for name, x in scalars.items()}
        except (TypeError, ValueError, RuntimeError) as error:
            raise PeatError(f"log takes one number for each name ({error})") from None
        self._loop.log(values, scalars)


class _Loop:
    """Turns the model's passes and the optimizer's steps into the sessions' events."""

    def __init__(self, run: LoopRun, sessions: Sequence[Session]) -> None:
        self._run, self._sessions = run, sessions
        self._step, self._micro_batch = run.first_step, -1
        self._armed: ExitStack | None = None
        self._passes = run.passes = PassTracker(
            self._begin, self._retry, lambda: run.is_muted, strict=run.has_optimizer
        )
        self._logged_early: set[str] = set()
        #: From a guarded call to its step's end, logs wait, since the guard may yet repair the step.
        self._has_warned = self._is_held = self._is_calling = False

    def arm(self) -> None:
        """In a step that no callback has a use for, nothing is attached at all."""
        position, self._micro_batch = self._run.position(self._step, 0), -1
        if sessions := [session for session in self._sessions if session.expects(position)]:
            targets = [target for session in sessions for target in session.observed]
            # A loop may call the model's parts, and any of them may call a registered function.
            are_layers = [target.module for target in targets if isinstance(target, Layer)]
            parts = are_layers if len(are_layers) == len(targets) else self._run.model.modules()
            self._armed = self._passes.watch(self._run.model, parts)
            if self._run.compiled:
                self._armed.enter_context(eager())

    def disarm(self) -> None:
        if self._armed:
            self._armed.close()
        self._armed = None

    def _begin(self, inputs: Any) -> None:
        self._micro_batch += 1
        for session in self._sessions:
            session.begin(self._run.position(self._step, self._micro_batch), inputs)

    def call(self, function: Callable[..., Result], args: Any, kwargs: dict[str, Any]) -> Result:
        self._is_held = any(map(takes_calls, self._sessions))
        with replaced_item(vars(self), "_is_calling", True):
            return call_through(self._sessions, function, args, kwargs)

    def _retry(self) -> None:
        """The pass raised, and the loop may skip the batch and go on."""
        self._micro_batch -= 1
        for session in self._sessions:
            session.drop_step() if self._micro_batch < 0 else session.release()

    def end_step(self) -> None:
        self._close_step()
        self._step += 1
        self.arm()

    def _close_step(self) -> None:
        was_armed = self._armed is not None
        self.disarm()
        if self._micro_batch < 0 and not was_armed:
            self._begin(None)
        elif self._micro_batch < 0 and not self._has_warned:
            self._has_warned = True
            warn(
                f"step {self._step} ended, and no training pass of the model was seen in it; "
                "give attach the model that the loop calls, and call it with gradients on"
            )
        self.release_logs()
        for session in self._sessions:
            session.release()
        for session in self._sessions:
            session.end_step()

    def finish(self, *, is_one_step: bool) -> None:
        if is_one_step:
            self._close_step()
        elif self._step == self._run.first_step:
            ending = "scaler.update()" if self._run.scaler() else "optimizer.step()"
            ending = "engine.step()" if self._run.engine else ending
            warn(f"no step ended inside attach, so nothing was kept; a step ends at {ending}")

    def log(self, values: dict[str, float], given: dict[str, Any]) -> None:
        if self._run.is_muted:
            self._run.muted_logs.append(values)
        elif self._is_held:
            self._run.held_logs.append((values, None if self._is_calling else given))
        else:
            self._write(values, is_early=self._micro_batch >= 0 or self._step == self._run.first_step)

    def release_logs(self) -> None:
        held, self._run.held_logs, self._is_held = self._run.held_logs, [], False
        for values, _ in held:
            self._write(values, is_early=True)

    def _write(self, values: dict[str, float], *, is_early: bool) -> None:
        """An idle step shows no pass, so a name that was once logged before its step's end is taken to be so always."""
        if is_early:
            self._logged_early.update(values)
        for name, value in values.items():
            axis = self._step if name in self._logged_early else self._step - 1
            self._run.log_scalar(name, value, axis, elsewhere=any(session.mirrors for session in self._sessions))
            for session in self._sessions:
                session.mirror({name: value}, axis)
                session.show_accuracy({name: value}, axis)
                if name in ("loss", "train_loss"):
                    session.show_loss(value, axis)


class _AfterUpdate(After):
    attribute = "update"


def _on_step_end(optimizer: Any, scaler: Any, end_step: Callable[[], None]) -> Callable[[], None]:
    """A scaler skips a step that overflows, and only its `update` shows that. Returns the function that undoes it."""
    end_step = torch.compiler.disable(end_step)
    if scaler is not None:
        return _AfterUpdate.join(scaler, end_step)
    optimizer, unchecked = inner_optimizer(optimizer), [True]

    @torch.compiler.disable
    def refuse_unknown_scaler(*_: Any) -> None:
        if unchecked and unchecked.pop() and _is_called_by_a_scaler():
            raise PeatError("a GradScaler steps the optimizer, and its scale would be recorded; pass scaler= to attach")

    @torch.compiler.disable
    def after_step(*_: Any) -> None:
        if sum(stepping is optimizer for stepping in stepping_optimizers()) <= 1:
            end_step()

    hooks = ExitStack()
    hooks.enter_context(optimizer.register_step_pre_hook(refuse_unknown_scaler))
    hooks.enter_context(optimizer.register_step_post_hook(after_step))
    return hooks.close


def _is_called_by_a_scaler() -> bool:
    callers = (frame.f_locals.get("self") for frame, _ in walk_stack(inspect.currentframe()))
    return any(isinstance(caller, torch.amp.GradScaler) and caller.is_enabled() for caller in callers)
