"""A compiled graph never calls a layer's `forward`, so an observed or struck step runs eagerly."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from peat_lightning.support.torch_names import is_compiled_function, is_compiled_module, without_recompile_limit

_eager_holders: list[object] = []
_eager_stance = ExitStack()


def is_compiled(model: nn.Module) -> bool:
    """Wrapped by `torch.compile`, compiled in place, or with a method or an attribute that is."""
    modules = list(model.modules())
    scopes = [*map(vars, modules), *map(vars, {base for module in modules for base in type(module).__mro__})]
    functions = (value for scope in scopes for value in scope.values() if inspect.isfunction(value))
    return any(map(is_compiled_function, functions)) or any(map(is_compiled_module, modules))


@contextmanager
def eager() -> Iterator[None]:
    """Counted, since callbacks do not leave in nested order."""
    if not _eager_holders:
        _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
    _eager_holders.append(None)
    try:
        yield
    finally:
        _eager_holders.pop()
        if not _eager_holders:
            _eager_stance.close()


def is_eager() -> bool:
    return bool(_eager_holders)


@contextmanager
def compiling_again() -> Iterator[None]:
    """A kernel that the user compiled runs compiled, even in a step that we made eager."""
    with torch.compiler.set_stance("default") if _eager_holders else nullcontext(), without_recompile_limit():
        yield
