"""Stands in for a function during one step, under every name that it has."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial, update_wrapper
from types import CellType
from typing import Any, ClassVar

import torch

from peat_lightning.step.patching import same

#: A namespace and a name in it, or a closure's cell.
Holder = tuple[dict[str, Any], str] | CellType


def held_by(holder: Holder) -> Any:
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
    def join(
        cls, target: Callable[..., Any], holders: Sequence[Holder], member: Any, intercept: Callable[..., Any]
    ) -> Callable[[], None]:
        """`intercept` gets the members, the target and the call's arguments. Returns the function that leaves again."""
        stand_in = cls._standing.setdefault(id(target), cls(target, intercept))
        stand_in.members.append(member)
        for holder in (holder for holder in holders if held_by(holder) is target):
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
        return (holder for holder in self._holders if held_by(holder) is self)
