"""Stands in for one method of one instance, for as long as any callback needs it."""

from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

Member = TypeVar("Member")


def same(value: Any) -> Any:
    return value


class Override(Generic[Member]):
    """Callbacks share one override, so they may come and go in any order."""

    attribute: ClassVar[str]

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.members: list[Member] = []
        self.__wrapped__: Callable[..., Any] = getattr(owner, self.attribute)
        self.was_on_instance = self.attribute in vars(owner)

    @classmethod
    def join(cls, owner: Any, member: Member) -> Callable[[], None]:
        """Returns the function that leaves again."""
        override = vars(owner).get(cls.attribute)
        if not isinstance(override, cls):
            override = vars(owner)[cls.attribute] = cls(owner)
        override.members.append(member)
        return lambda: override.leave(member)

    def leave(self, member: Member) -> None:
        self.members = [other for other in self.members if other is not member]
        if not self.members and vars(self.owner).get(self.attribute) is self:
            if self.was_on_instance:
                vars(self.owner)[self.attribute] = self.__wrapped__
            else:
                del vars(self.owner)[self.attribute]

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy or a pickle made in mid-step gets the plain method, bound to the copy.
        return (same, (self.__wrapped__,)) if self.was_on_instance else (getattr, (self.owner, self.attribute))


class After(Override[Callable[[], None]]):
    """Calls its members once the method has returned."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        returned = self.__wrapped__(*args, **kwargs)
        for member in self.members:
            member()
        return returned


def without_overrides(owner: object) -> dict[str, Any]:
    """The instance's attributes as they are when no callback is attached."""
    own = ((n, value) for n, value in vars(owner).items() if not isinstance(value, Override) or value.was_on_instance)
    return {name: value.__wrapped__ if isinstance(value, Override) else value for name, value in own}
