"""What the callbacks need to know of a training run, whichever trainer drives it.

A new trainer is a subclass of `Run` in `trainers/`, which tells each callback's `Session` of its events.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from peat_lightning.step.deepspeed import Engine
from peat_lightning.step.distributed import communication_device, is_deepspeeds, on_every_rank
from peat_lightning.step.patching import replaced
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import class_names

Result = TypeVar("Result")


@dataclass(frozen=True)
class Position:
    """Where a micro-batch lies in the run."""

    step: int
    epoch: int
    step_in_epoch: int
    micro_batch: int
    #: Where the trainer draws this step's loss.
    axis: int


class Run(ABC):
    model: nn.Module
    callbacks: Sequence[Any]
    rank: int
    world_size: int
    first_step: int
    resumed: bool
    #: None where the trainer cannot tell.
    total_steps: int | None
    total_epochs: int | None
    #: Whether the model runs through `torch.compile`.
    compiled: bool
    #: Whether the trainer threw away an attempt at this run, and begins it again.
    is_retry = False
    #: Whether the run tells its epochs apart, and whether its callbacks see whole batches or only the model's inputs.
    counts_epochs = shows_batches = True
    #: Which steps are observed by default, if not those that suit a long run.
    default_every: int | None = None
    root_dir, is_muted = ".", False
    #: What the latest repeat of a step would have logged.
    muted_logs: list[Any] = []
    #: Whether the user's own code makes the steps. Then one begins as the last ends, and its gradients may be stale.
    is_plain_loop = False
    #: DeepSpeed's, which then answers for the loss scale and the optimizer.
    engine: Engine | None = None

    @abstractmethod
    def trainers_scaler(self) -> Any:
        """The GradScaler, or None."""

    @abstractmethod
    def trainers_optimizers(self) -> Sequence[Any]: ...

    def scaler(self) -> Any:
        if self.engine is None:
            return self.trainers_scaler()
        return self.engine if self.engine.scales_loss else None

    def optimizers(self) -> Sequence[Any]:
        return self.trainers_optimizers() if self.engine is None else [self.engine.optimizer]

    @abstractmethod
    def tensorboard(self) -> Any:
        """The SummaryWriter that the trainer logs its loss to, or None."""

    def open_tensorboard(self) -> Any:
        """As `tensorboard`, but it starts no run."""
        return self.tensorboard()

    def wrapped_optimizers(self) -> Sequence[Any]:
        """As the loop calls them."""
        return self.optimizers()

    def wrapped_model(self) -> nn.Module:
        """As the trainer calls it, inside DDP."""
        return self.model

    def keepers_of_logs(self) -> list[object]:
        """Besides the model's modules, what a micro-batch may add its metrics to."""
        return []

    def muted(self) -> AbstractContextManager[object]:
        """While a step is run again, nothing is logged."""
        return replaced(self, "is_muted", True)

    def keep_repeat(self, returned: Sequence[Any]) -> None:  # noqa: B027
        """Has the trainer log the last repeat in the place of the step's first run."""

    def default_log_dir(self) -> Path:
        """A new folder for a TensorBoard run, for when the trainer has none."""
        folders = (Path(self.root_dir, "peat_logs", f"version_{index}").absolute() for index in count())
        return next(folder for folder in folders if not folder.exists())

    def earlier_profile(self, file: str) -> Path | None:
        """On a resume into another log folder, the profile of that name from before the interruption."""
        return None

    def attempt(self) -> object:
        """What `retries` needs to know of this run, should it raise. It must not keep the trainer alive."""
        return None

    def retries(self, earlier: Any) -> bool:
        return False

    def log_elsewhere(self, scalars: dict[str, float], axis: int) -> None:  # noqa: B027
        """Hand scalars to the trainer's other loggers."""

    def training_test(self) -> Callable[[], bool]:
        """For a micro-batch that begins now. It is false during an evaluation in mid-step, which is left alone."""
        model, was_training = self.model, self.model.training
        return lambda: model.training or not was_training

    def require_epochs(self, subject: str) -> None:
        if not self.counts_epochs:
            raise PeatError(f"{subject} counts epochs, which this loop does not show; pass steps_per_epoch= to attach")

    def loss_scale(self) -> float:
        scaler = self.scaler()
        return 1.0 if scaler is None else float(scaler.get_scale())

    def has_overflowed(self, scale_before: float) -> bool:
        """Whether the loss scaler skipped the step that has just ended."""
        return self.loss_scale() < scale_before or bool(self.engine and self.engine.has_overflowed)

    def check_ranks(self, ranks: Sequence[int] | None) -> None:
        if ranks and max(ranks) >= self.world_size:
            raise PeatError(f"ranks={list(ranks)} names a process that this run lacks; it has {self.world_size}")

    def together(self, action: Callable[[], Result]) -> list[Result]:
        if self.world_size == 1 or not dist.is_initialized():
            return [action()]
        return on_every_rank(action, communication_device(self.model))


def engine_of(model: nn.Module, *others: object) -> Engine | None:
    """DeepSpeed's, in a model as the trainer calls it. Raises for a wrapper under which the callbacks would mislead."""
    kinds = {kind for part in (*model.modules(), *others) for kind in class_names(part)}
    if "FullyShardedDataParallel" in kinds or any("_fsdp_flattened" in vars(p) for p in model.parameters()):
        raise PeatError("FSDP1 is not supported, since its flat parameters hide a layer's weight; use FSDP2 or DDP")
    if "PipelineEngine" in kinds:
        raise PeatError("DeepSpeed's pipelines are not supported, since their micro-batches overlap; use ZeRO alone")
    engine = Engine.inside(model)
    if engine is None and any(map(is_deepspeeds, model.parameters())):
        raise PeatError("DeepSpeed trains this model, and hides its steps; pass the engine in the model's place")
    return engine
