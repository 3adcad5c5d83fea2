"""Private names of other libraries. If a release drops one, only the feature that needs it stops, and it says why."""

from abc import ABCMeta
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, NoReturn

from peat_lightning.support.messages import PeatError

#: Each name that was asked for, with the feature that needs it.
NEEDED: dict[str, str] = {}
#: For each feature, why it cannot work.
_PROBLEMS: dict[str, str] = {}
#: While a check runs: the message of each placeholder that it has used.
_USED: ContextVar[list[str]] = ContextVar("used")
EVERYTHING, CALLBACKS, GUARD = "every check and callback", "a callback", "the guard"
CHECKS, MODELS, TRAINING = "a check", "check_model", "a check of training"


def lacking(library: str, name: str, feature: str) -> str:
    return (
        f"{library} {version(library)} has no {name}, which {feature} needs; upgrade peat-lightning, or go back to "
        f"an earlier {library}"
    )


class _Missing(ABCMeta):
    """Its classes raise when they are used. Until then one may be a base class."""

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        _USED.get([]).append(cls.problem)
        raise PeatError(cls.problem)

    __call__ = __iter__ = __getitem__ = __setitem__ = __contains__ = __instancecheck__ = _refuse

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        cls._refuse()


def private(path: str, feature: str) -> Any:
    """What a dotted path names, or a placeholder that raises `PeatError` on any use."""
    NEEDED[path] = feature
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        problem = _PROBLEMS[feature] = lacking(path.partition(".")[0], path, feature)
        return _Missing("Missing", (), {"problem": problem})


def require_features(*features: str) -> None:
    """For work that must not stop halfway, as a training run would."""
    if problem := next(filter(None, map(_PROBLEMS.get, (EVERYTHING, *features))), None):
        raise PeatError(problem)


@contextmanager
def no_missing_name() -> Iterator[None]:
    """A check takes many errors for the user's code refusing a call. A missing name must not pass as one of those."""
    token = _USED.set(used := list[str]())
    try:
        yield
    finally:
        _USED.reset(token)
        if used:
            raise PeatError(used[0])


def private_place(path: str, feature: str) -> tuple[Any, str]:
    """The owner and the attribute, for a patch."""
    owner, _, name = path.rpartition(".")
    found = private(path, feature)
    return found if isinstance(found, _Missing) else resolve_name(owner), name


def first_missing(owner: object, paths: Iterable[str]) -> str | None:
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            return path
    return None


def require_names(owner: object, paths: Iterable[str], library: str, feature: str) -> None:
    if path := first_missing(owner, paths):
        raise PeatError(lacking(library, f"{type(owner).__name__}.{path}", feature))
