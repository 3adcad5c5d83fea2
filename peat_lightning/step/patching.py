"""The only patcher. Each patch has an owner, and a scope that ends when its `with` block does, exception or not."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, update_wrapper
from typing import Any, ClassVar, Generic, TypeVar
from unittest.mock import patch

import torch

from peat_lightning.support.torch_names import never_compile_alone

Member = TypeVar("Member")
#: It gets the function that it stands in for, and then the call's arguments.
Wrapper = Callable[..., Any]


def same(value: Any) -> Any:
    return value


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[Any]:
    """For scopes that nest. Where they may end in any order, use `around` or an `Override`."""
    return patch.object(owner, name, value)


@contextmanager
def replaced_item(table: MutableMapping[Any, Any], key: Any, value: Any) -> Iterator[None]:
    before = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        table.update(before) if before else table.pop(key, None)


def restored(table: MutableMapping[Any, Any]) -> AbstractContextManager[Any]:
    """Whatever is changed in the table is put back at the end."""
    return patch.dict(table)


class Override(Generic[Member]):
    """Stands in for one method of one instance. Its members share it, so they may come and go in any order."""

    attribute: ClassVar[str]

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.members: list[Member] = []
        self.__wrapped__: Callable[..., Any] = getattr(owner, name)
        self.was_on_instance = name in vars(owner)

    @classmethod
    def join(cls, owner: Any, member: Member, name: str | None = None) -> Callable[[], None]:
        """Returns the function that leaves again."""
        override = vars(owner).get(name := name or cls.attribute)
        if not isinstance(override, cls):
            override = vars(owner)[name] = cls(owner, name)
        override.members.append(member)
        return lambda: override.leave(member)

    def leave(self, member: Member) -> None:
        self.members = [other for other in self.members if other is not member]
        # One that lay under another of ours could not leave before it.
        while isinstance(top := vars(self.owner).get(self.name), Override) and not top.members:
            if top.was_on_instance:
                vars(self.owner)[self.name] = top.__wrapped__
            else:
                del vars(self.owner)[self.name]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle made in mid-step gets the plain method, bound to the copy.
        return (same, (self.__wrapped__,)) if self.was_on_instance else (getattr, (self.owner, self.name))


class After(Override[Callable[[], None]]):
    """Calls its members once the method has returned."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        returned = self.__wrapped__(*args, **kwargs)
        for member in self.members:
            member()
        return returned


class Around(Override[Wrapper]):
    """Calls the method through its members."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Torch may put its hooks around an optimizer's `step` in mid-run, in the class.
        of_class = None if self.was_on_instance else getattr(type(self.owner), self.name, None)
        method = self.__wrapped__ if of_class is None else of_class.__get__(self.owner)
        return _through(self.members, method, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        # A scheduler looks for a mark of its own on the optimizer's `step`.
        return getattr(vars(self)["__wrapped__"], name)


def _through(wrappers: list[Wrapper], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    for wrapper in wrappers:
        function = partial(wrapper, function)
    return function(*args, **kwargs)


@cache
def _uncompiled_through() -> Callable[..., Any]:
    """Made on first use, since that imports the compiler."""
    return torch.compiler.disable(_through)


_WRAPPERS = "_peat_wrappers"


def _stand_in_for(function: Callable[..., Any]) -> Callable[..., Any]:
    wrappers: list[Wrapper] = []

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a break in the graph would change what is fused, and so the roundings
            return function(*args, **kwargs)
        return _uncompiled_through()(wrappers, function, args, kwargs)

    never_compile_alone(stand_in)
    vars(update_wrapper(stand_in, function))[_WRAPPERS] = stand_in, wrappers
    return stand_in


@contextmanager
def around(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """For a function of a module or a class. Its calls go through `wrapper`, unless they are being compiled."""
    stand_in, wrappers = getattr(current := getattr(owner, name), _WRAPPERS, (None, list[Wrapper]()))
    if stand_in is not current:  # `functools.wraps` copies the mark onto the wrappers of others
        stand_in, wrappers = vars(_stand_in_for(current))[_WRAPPERS]
        setattr(owner, name, stand_in)
    wrappers.append(wrapper)
    try:
        yield
    finally:
        wrappers.remove(wrapper)
        if not wrappers and getattr(owner, name) is stand_in:
            setattr(owner, name, stand_in.__wrapped__)


def without_overrides(owner: object) -> dict[str, Any]:
    """The instance's attributes as they are when no callback is attached."""
    attributes = (
        (n, value) for n, value in vars(owner).items() if not isinstance(value, Override) or value.was_on_instance
    )
    return {name: value.__wrapped__ if isinstance(value, Override) else value for name, value in attributes}
