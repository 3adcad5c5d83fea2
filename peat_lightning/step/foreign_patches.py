"""What a change replaces outside the model, as Liger does functions and classes. The reference must run without it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from types import ModuleType
from typing import Any

import torch
from torch import nn

from peat_lightning.support.flags import Flag, read_flags, write_flags

_ABSENT = object()
_TORCH = ("torch", "torch.nn", "torch.nn.functional")
_LEFT_ALONE = {"torch", *sys.stdlib_module_names}


class Patches:
    def __init__(self, model: nn.Module) -> None:
        self._classes = {kind for part in model.modules() for kind in type(part).__mro__} - {nn.Module, object}
        self._homes = {kind.__module__ for kind in self._classes}
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._flags: dict[Flag, Any] = {}

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Whatever is replaced in here is put back at the end."""
        before, flags = [(holder, dict(vars(holder))) for holder in self._holders()], read_flags()
        try:
            yield
        finally:
            for holder, old in before:
                if len(now := vars(holder)) == len(old) and all(map(is_, list(now.values()), old.values())):
                    continue
                for name, value in list(vars(holder).items()):
                    if value is not (earlier := old.get(name, _ABSENT)) and self._is_patch(holder, earlier, value):
                        self._replaced.append((holder, name, earlier, value))
                        _set(holder, name, earlier)
            self._flags = read_flags()
            write_flags(flags)

    @contextmanager
    def applied(self) -> Iterator[None]:
        outside = read_flags()
        try:
            for holder, name, _, value in self._replaced:
                _set(holder, name, value)
            write_flags(self._flags)
            yield
        finally:
            write_flags(outside)
            for holder, name, earlier, _ in self._replaced:
                _set(holder, name, earlier)

    def _holders(self) -> list[Any]:
        names = (n for n in list(sys.modules) if n in _TORCH or n.partition(".")[0] not in _LEFT_ALONE)
        modules = [module for name in names if isinstance(module := sys.modules.get(name), ModuleType)]
        subclasses = {
            kind for base in (nn.Module, torch.autograd.Function) for kind in _subclasses_of(base) if _has_a_home(kind)
        }
        return [*dict.fromkeys(modules), *(subclasses | self._classes)]

    def _is_patch(self, holder: Any, earlier: Any, value: Any) -> bool:
        """Code, or a switch beside the model's own code. A library's other state is its own business."""
        is_class = isinstance(holder, type)
        is_switch = type(value) in (bool, int, float, str) and earlier is not _ABSENT
        if is_switch:
            return holder in self._classes if is_class else holder.__name__ in self._homes
        return _is_code(value) and (is_class or _is_code(earlier))


def _subclasses_of(kind: type) -> Iterator[type]:
    for subclass in list[type](type.__subclasses__(kind)):
        yield subclass
        yield from _subclasses_of(subclass)


def _has_a_home(kind: type) -> bool:
    """Torch makes and changes classes of its own as it runs, such as one for each traced graph."""
    home = str(kind.__module__)
    is_left_alone = home.partition(".")[0] in _LEFT_ALONE and not home.startswith("torch.nn.")
    return not is_left_alone and getattr(sys.modules.get(home), "__dict__", {}).get(kind.__name__) is kind


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, classmethod | property)


def _set(holder: Any, name: str, value: Any) -> None:
    delattr(holder, name) if value is _ABSENT else setattr(holder, name, value)
