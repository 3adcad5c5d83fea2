"""Stands in for a module's whole call, hooks included, and for checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from peat_lightning.step.patching import Wrapper, replaced, replaced_item
from peat_lightning.support.torch_names import CHECKPOINT_GENERATOR, COMPILED_CALL, call_of


def called_as(module: nn.Module, call: Callable[..., Any] | None) -> AbstractContextManager[None]:
    """Calls of the module go to `call`, or with None to its uncompiled self."""
    return replaced_item(vars(module), COMPILED_CALL, call)


def around_call(module: nn.Module, wrapper: Wrapper) -> AbstractContextManager[None]:
    return called_as(module, partial(wrapper, call_of(module)))


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """A checkpointed function runs once, as any other does."""

    def plainly(function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
        return function(*args)

    once = replaced(*CHECKPOINT_GENERATOR, lambda *_, **__: (_ for _ in [None]))
    with replaced(CheckpointFunction, "apply", plainly), once:
        yield
