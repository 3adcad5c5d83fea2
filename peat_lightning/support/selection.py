"""The `layers=` argument: globs over module names."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import TypeVar

from peat_lightning.support.messages import PeatError, listing

Names = str | Sequence[str] | None
Item = TypeVar("Item")


def as_names(argument: str, value: Names) -> tuple[str, ...] | None:
    """One name or several, as a tuple. None stays None: it means the default."""
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise PeatError(f"{argument}={value!r} is not valid; give a name, a list of names, or None for the default")
    return names


def lineage(name: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    return list(accumulate(name.split("."), "{}.{}".format))


def match_modules(pattern: str, modules: Collection[str]) -> set[str]:
    """The modules that one pattern names. A full name wins; otherwise every name that ends so is taken."""
    matched = (
        {name for name in modules if name == pattern}
        or {name for name in modules if fnmatchcase(name, pattern)}
        or {name for name in modules if name.endswith(f".{pattern}") or fnmatchcase(name, f"*.{pattern}")}
    )
    if not matched:
        raise PeatError(f"layers={pattern!r} matches no layer; the nearest names are {_nearest(pattern, modules)}")
    return matched


def inside(containers: Collection[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if any(ancestor in containers for ancestor in lineage(name))]


def select(patterns: Sequence[str] | None, layers: Sequence[str]) -> list[str]:
    """Those of `layers` that the patterns name or contain, in their own order."""
    if patterns is None:
        return list(layers)
    modules = list(dict.fromkeys(ancestor for layer in layers for ancestor in lineage(layer)))
    return inside({name for pattern in patterns for name in match_modules(pattern, modules)}, layers)


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return list(items)
    return [items[index * (len(items) - 1) // max(count - 1, 1)] for index in range(count)]


def _nearest(pattern: str, modules: Collection[str]) -> str:
    depth = pattern.count(".") + 1
    endings = {".".join(name.split(".")[-depth:]) for name in modules}
    return listing(get_close_matches(pattern, sorted({*modules, *endings} - {""}), n=5, cutoff=0))
