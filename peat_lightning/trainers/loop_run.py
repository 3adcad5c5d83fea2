"""What `attach` is told, or can find out, of a plain loop's run."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from peat_lightning.runtime.intercept.compilation import is_compiled
from peat_lightning.runtime.run import Position, Run, engine_of
from peat_lightning.support.messages import PeatError, log
from peat_lightning.support.names import class_names
from peat_lightning.trainers.loop_passes import PassTracker

#: The first step, the total of steps, and those in an epoch.
Counts = tuple[int, int | None, int | None]


class LoopRun(Run):
    shows_batches, is_plain_loop = False, True
    passes: PassTracker

    def __init__(
        self, model: nn.Module, callbacks: Sequence, optimizer: Any, scaler: Any, log_dir: Path | None, counts: Counts
    ) -> None:
        first_step, total_steps, steps_per_epoch = counts
        if not isinstance(model, nn.Module):
            raise PeatError(f"attach takes a module, and received a {type(model).__name__}; pass the model itself")
        self.engine = engine_of(model, optimizer)
        optimizer = self.engine.optimizer if self.engine else optimizer
        _check(model, optimizer, scaler)
        #: This step's logs so far, each with what was given for it outside a call.
        self.held_logs: list[tuple[dict[str, float], dict[str, Any] | None]] = []
        self.model, self.callbacks, self.compiled = _unwrapped(model), callbacks, is_compiled(model)
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.first_step, self.resumed = first_step, first_step > 0
        self.has_optimizer, self._optimizer = optimizer is not None, inner_optimizer(optimizer)
        if optimizer is None:
            total_steps, self.default_every = total_steps or first_step + 1, 1
        if total_steps is not None and first_step >= total_steps:
            raise PeatError(f"first_step={first_step} lies past total_steps={total_steps}, which counts the whole run")
        self.total_steps, self._per_epoch, self.counts_epochs = total_steps, steps_per_epoch, bool(steps_per_epoch)
        self.total_epochs = math.ceil(total_steps / steps_per_epoch) if total_steps and steps_per_epoch else None
        scaler = scaler or _scaler_of(optimizer)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._log_dir, self._wrapped, self._given_optimizer = log_dir, model, optimizer
        self._writer: SummaryWriter | None = None

    def position(self, step: int, micro_batch: int) -> Position:
        epoch, step_in_epoch = divmod(step, self._per_epoch) if self._per_epoch else (0, step)
        return Position(step, epoch, step_in_epoch, micro_batch, axis=step)

    def training_test(self) -> Callable[[], bool]:
        return lambda: not self.passes.is_evaluating

    def keep_repeat(self, returned: Sequence[Any]) -> None:
        """The guard has overwritten what the last call returned. So what was logged outside a call is read again."""
        again = [({name: as_number(x) for name, x in given.items()}, given) for _, given in self.held_logs if given]
        self.held_logs = [*((values, None) for values in self.muted_logs), *again]

    def trainers_scaler(self) -> Any:
        return self._scaler

    def trainers_optimizers(self) -> list[Any]:
        return [self._optimizer] * self.has_optimizer

    def tensorboard(self) -> Any:
        if self._writer is None and self.rank == 0:
            folder = self._log_dir or self.default_log_dir()
            try:
                self._writer = SummaryWriter(str(folder))
            except OSError as error:
                raise PeatError(f"the log folder {str(folder)!r} cannot be made ({error}); pass another") from None
            log.info(f"writing a TensorBoard run; see it with: tensorboard --logdir {folder}")
        return self._writer

    def open_tensorboard(self) -> Any:
        return self.tensorboard() if self._writer or self._log_dir else None

    def wrapped_optimizers(self) -> list[Any]:
        return [self._given_optimizer] * self.has_optimizer

    def wrapped_model(self) -> nn.Module:
        return self._wrapped

    def log_scalar(self, name: str, value: float, axis: int, *, elsewhere: bool) -> None:
        """With no `log_dir`, a callback's own folder is enough, into which it copies the value."""
        if (self._writer or self._log_dir or not elsewhere) and (writer := self.tensorboard()):
            writer.add_scalar(name, value, axis)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _scaler_of(optimizer: Any) -> Any:
    fabrics = getattr(getattr(optimizer, "_strategy", None), "precision", None)
    return getattr(optimizer, "scaler", None) or getattr(fabrics, "scaler", None)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Layers are named as they are without DDP's, DeepSpeed's, Fabric's and torch.compile's wrappers."""
    kinds = class_names(model)
    if kinds & {"DistributedDataParallel", "DataParallel", "_FabricModule", "DeepSpeedEngine"}:
        return _unwrapped(model.module)  # type: ignore[arg-type]
    return _unwrapped(next(model.children())) if "OptimizedModule" in kinds else model


def _check(model: nn.Module, optimizer: Any, scaler: Any) -> None:
    if any(isinstance(part, nn.DataParallel) and len(part.device_ids) > 1 for part in model.modules()):
        raise PeatError("the replicas of nn.DataParallel cannot be intercepted; use DDP under torchrun")
    if optimizer is not None and not isinstance(inner_optimizer(optimizer), torch.optim.Optimizer):
        raise PeatError(f"optimizer is a {type(optimizer).__name__}; pass the one torch optimizer that steps last")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise PeatError(f"scaler is a {type(scaler).__name__}; pass the loop's torch.amp.GradScaler")


def inner_optimizer(optimizer: Any) -> Any:
    """Accelerate's and Fabric's pass their steps on to torch's."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def as_number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)
