"""Patches of what other modules own: a function under all of its names, and a module that is not imported yet."""

import importlib.util
import pathlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, update_wrapper
from types import ModuleType
from typing import Any

from peat_lightning.step.patching import Wrapper

#: The import system calls these itself.
_LEFT_ALONE = ("posix", "nt", "_io")


class _StandIn:
    """No function, since a class that took one as an attribute would bind it."""

    def __init__(self, function: Callable[..., Any], wrapper: Wrapper) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.wrapper: Wrapper | None = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.function, *args, **kwargs) if self.wrapper else self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        from pydoc import locate

        return locate, (f"{self.function.__module__}.{self.function.__name__}",)


def _original(function: Callable[..., Any]) -> Callable[..., Any]:
    return _original(function.function) if isinstance(function, _StandIn) else function


@cache
def _sizes_where_absent(functions: frozenset[Callable[..., Any]]) -> dict[str, int]:
    """The libraries' modules that hold none of these, each with how many names it had then."""
    return {}


def _swap(replacements: Mapping[int, Any], absent: dict[str, int]) -> None:
    """To read every name of every library takes longer than a tiny model's run. So only new modules are read again."""
    for module_name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or module_name in _LEFT_ALONE:
            continue
        space = object.__getattribute__(module, "__dict__")  # a lazy module stays lazy
        if absent.get(module_name) == len(space):
            continue
        if not replacements.keys().isdisjoint(map(id, space.values())):
            space.update({name: replacements[id(value)] for name, value in space.items() if id(value) in replacements})
        elif "-packages" in str(space.get("__file__")):
            absent[module_name] = len(space)
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 keeps the functions of `os` there
        for name, value in list(vars(accessor).items()):
            setattr(accessor, name, replacements[id(value)]) if id(value) in replacements else None


@contextmanager
def everywhere(wrappers: Mapping[Callable[..., Any], Wrapper]) -> Iterator[None]:
    """Each function's calls go through its wrapper, also in a module that has said `from os import remove`."""
    stand_ins = [_StandIn(function, wrapper) for function, wrapper in wrappers.items()]
    # Inside another such block a function may be a stand-in already, which is new each time.
    absent = _sizes_where_absent(frozenset(map(_original, wrappers)))
    _swap({id(stand_in.function): stand_in for stand_in in stand_ins}, absent)
    try:
        yield
    finally:
        for stand_in in stand_ins:
            stand_in.wrapper = None
        _swap({id(stand_in): stand_in.function for stand_in in stand_ins}, absent)


class _Finder:
    def __init__(self, name: str, on_import: Callable[[ModuleType], object]) -> None:
        self._name, self._on_import, self._is_asking = name, on_import, False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False

        def execute(module: ModuleType) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self._on_import(module)

        if spec is not None:
            spec.loader.exec_module = execute
        return spec


@contextmanager
def once_imported(name: str, patch: Callable[[Any], AbstractContextManager[object]]) -> Iterator[None]:
    """Importing a trainer takes seconds, so it is patched only if the user's code imports it."""
    with ExitStack() as patches:
        if name in sys.modules:
            patches.enter_context(patch(sys.modules[name]))
        else:
            sys.meta_path.insert(0, finder := _Finder(name, lambda module: patches.enter_context(patch(module))))
            patches.callback(sys.meta_path.remove, finder)
        yield
