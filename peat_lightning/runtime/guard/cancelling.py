"""Cancels an optimizer's step. Taking its gradients away is not enough: many count the step, or divide by their sum."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer

from peat_lightning.step.events import Cancelled
from peat_lightning.step.patching import Around
from peat_lightning.support.torch_names import hooks_after_step

#: These must go on with their own books when the optimizer inside them is cancelled.
_OF_TRAINERS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


class Canceller:
    def __init__(self) -> None:
        self._depth = 0

    def cover(self, optimizer: Any, scope: ExitStack) -> None:
        if not any(base.__module__.startswith(_OF_TRAINERS) for base in type(optimizer).__mro__):
            scope.callback(Around.join(optimizer, partial(self._step, optimizer), "step"))
        if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            self.cover(inner, scope)

    def cancel(self) -> None:
        """A step that nothing covers goes on, with no gradients."""
        if self._depth:
            raise Cancelled

    def _step(self, optimizer: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return step(*args, **kwargs)
        except Cancelled as cancelled:
            for hook in hooks_after_step(optimizer):  # the step still counts
                hook(optimizer, (optimizer, *args), kwargs)
            if self._depth > 1:
                raise
            return cancelled.loss
        finally:
            self._depth -= 1
