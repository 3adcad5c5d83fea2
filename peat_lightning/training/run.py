"""What the callbacks need to know of a training run, whichever trainer drives it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from peat_lightning.messages import PeatError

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

    @abstractmethod
    def scaler(self) -> Any:
        """The GradScaler, or None."""

    @abstractmethod
    def tensorboard(self) -> Any:
        """The SummaryWriter that the trainer logs its loss to, or None."""

    @abstractmethod
    def own_log_dir(self) -> Path:
        """A new folder for a TensorBoard run, for when the trainer has none."""

    @abstractmethod
    def earlier_profile(self, file: str) -> Path | None:
        """On a resume, the profile of that name from before the interruption."""

    def log_elsewhere(self, scalars: dict[str, float], axis: int) -> None:  # noqa: B027
        """Hand scalars to the trainer's other loggers."""

    def loss_scale(self) -> float:
        scaler = self.scaler()
        return 1.0 if scaler is None else float(scaler.get_scale())

    def check_ranks(self, ranks: Sequence[int] | None) -> None:
        if ranks and max(ranks) >= self.world_size:
            raise PeatError(
                f"ranks={list(ranks)} names a process that this run lacks; it has {self.world_size}, from 0"
            )

    def together(self, action: Callable[[], Result]) -> list[Result]:
        """Run `action` on every process and wait for all. If one raises, all do, so that none is left waiting."""
        if self.world_size == 1 or not dist.is_initialized():
            return [action()]
        outcome: tuple[Result | None, str | None]
        try:
            outcome = (action(), None)
        except (PeatError, OSError) as error:
            outcome = (None, str(error))
        outcomes: list[Any] = [None] * self.world_size
        dist.all_gather_object(outcomes, outcome)
        if errors := [error for _, error in outcomes if error]:
            raise PeatError(errors[0])
        return [result for result, _ in outcomes]


def is_compiled(model: nn.Module) -> bool:
    """Wrapped by `torch.compile`, compiled in place, or with a method or an attribute that is."""
    modules = list(model.modules())
    scopes = [*map(vars, modules), *map(vars, {base for module in modules for base in type(module).__mro__})]
    functions = (value for scope in scopes for value in scope.values() if inspect.isfunction(value))
    # `torch.compiler.disable` leaves the first mark too.
    marked = any(hasattr(f, "_torchdynamo_orig_callable") and not hasattr(f, "_torchdynamo_disable") for f in functions)
    return marked or any("_orig_mod" in module._modules or module._compiled_call_impl for module in modules)
