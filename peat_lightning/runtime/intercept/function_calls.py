"""Sees the calls of a registered function, by standing in for it during one step, under every name that it has."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import CellType, ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from peat_lightning.ops.registry import RegisteredFunction
from peat_lightning.runtime.intercept.finders import forward_of
from peat_lightning.support.override import same
from peat_lightning.support.torch_names import running_modules, tree_leaves

#: A namespace and a name in it, or a closure's cell.
Holder = tuple[dict[str, Any], str] | CellType


@dataclass(frozen=True, eq=False)
class FunctionCalls:
    """Stands for the layers of a registered function: the modules that call it, which show only as it runs."""

    op: RegisteredFunction
    #: The modules whose calls are wanted, and the name of each of the model's, by `id`.
    chosen: frozenset[str]
    names: Mapping[int, str]
    model: nn.Module
    holders: list[Holder]
    #: Whether it was asked for by name, and not through `op="all"`.
    is_expected: bool

    weight: ClassVar[None] = None

    @property
    def name(self) -> str:
        return f"{self.op.name}()"

    def caller(self, arguments: Any) -> str | None:
        """A call from outside the model, as of a loss, is the model's own if a gradient flows through it."""
        name = next((self.names[id(module)] for module in running_modules() if id(module) in self.names), None)
        if name is None and torch.is_grad_enabled():
            trains = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(arguments))
            name = self.names.get(id(self.model)) if trains else None
        return name if name in self.chosen else None


def find_holders(op: RegisteredFunction, model: nn.Module) -> list[Holder]:
    """Its own module's name for it, those that `from ... import` made, and the model's attributes and closures."""
    functions = [op.target, *{forward_of(module) for module in model.modules()}]
    functions = [plain for function in functions if inspect.isfunction(plain := inspect.unwrap(function))]
    loaded = [module for name, module in list(sys.modules.items()) if not _is_internal(name)]
    spaces = [object.__getattribute__(module, "__dict__") for module in loaded if isinstance(module, ModuleType)]
    spaces += [*(function.__globals__ for function in functions), *map(vars, model.modules())]
    distinct = {id(space): space for space in spaces}.values()
    holders: list[Holder] = [(own, name) for own in distinct for name, value in list(own.items()) if value is op.target]
    holders += [cell for function in functions for cell in function.__closure__ or () if _read(cell) is op.target]
    return holders


def _is_internal(module: str) -> bool:
    return module.startswith(("torch._", "peat_lightning.")) and not module.startswith("peat_lightning.recipes")


def _read(holder: Holder) -> Any:
    try:
        return holder.cell_contents if isinstance(holder, CellType) else holder[0].get(holder[1])
    except ValueError:  # an empty cell
        return None


def _write(holder: Holder, value: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = value
    else:
        holder[0][holder[1]] = value


class _Inside(threading.local):
    active = False


class StandIn:
    """Callbacks share one, so they may come and go in any order. Once the last has left, it only passes calls on."""

    _standing: ClassVar[dict[int, "StandIn"]] = {}

    def __init__(self, target: Callable[..., Any], intercept: Callable[..., Any]) -> None:
        update_wrapper(self, target, updated=())
        self.target, self._intercept, self._inside = target, intercept, _Inside()
        self.members: list[Any] = []
        self._holders: list[Holder] = []

    @classmethod
    def join(cls, calls: FunctionCalls, member: Any, intercept: Callable[..., Any]) -> Callable[[], None]:
        """`intercept` gets the members, the target and the call's arguments. Returns the function that leaves again."""
        target = calls.op.target
        stand_in = cls._standing.setdefault(id(target), cls(target, intercept))
        stand_in.members.append(member)
        for holder in (holder for holder in calls.holders if _read(holder) is target):
            _write(holder, stand_in)
            stand_in._holders.append(holder)
        return partial(stand_in._leave, member)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch's functions call themselves again by name, and a kernel that is being compiled is not the model.
        if torch.compiler.is_compiling() or self._inside.active or not self.members:
            return self.target(*args, **kwargs)
        self._inside.active = True
        try:
            return self._intercept(self.members, self.target, args, kwargs)
        finally:
            self._inside.active = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["target"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return same, (self.target,)

    def _leave(self, member: Any) -> None:
        self.members = [other for other in self.members if other is not member]
        if not self.members:
            del self._standing[id(self.target)]
            for holder in self._standing_in():
                _write(holder, self.target)

    def _standing_in(self) -> Iterator[Holder]:
        return (holder for holder in self._holders if _read(holder) is self)
