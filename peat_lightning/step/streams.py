"""Gives back what a run takes from a data set that can be read only once."""

import io
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from peat_lightning.step.patching import around
from peat_lightning.step.snapshot import refill, variables_of
from peat_lightning.support.code import is_users
from peat_lightning.support.torch_names import GET_ITERATOR

_DEEPEST, _MOST_ITEMS = 6, 64
#: Sets one attribute, item or variable.
Setter = Callable[[Any], None]


@contextmanager
def streams_rewound() -> Iterator[None]:
    """Each stream that a `DataLoader` reads in here is afterwards where it was."""
    seen: dict[int, Any] = {}

    def get_iterator(get: Callable[[Any], Any], loader: DataLoader) -> Any:
        if isinstance(loader.dataset, IterableDataset):
            _keep(loader.dataset, undo, seen, 0)
        return get(loader)

    with ExitStack() as undo, around(DataLoader, GET_ITERATOR, get_iterator):
        yield


def _keep(holder: Any, undo: ExitStack, seen: dict[int, Any], depth: int) -> None:
    if id(holder) in seen or depth > _DEEPEST or isinstance(holder, Tensor | nn.Module | ModuleType | type | str):
        return
    seen[id(holder)] = holder
    has_cursor = isinstance(holder, IterableDataset | Iterator)
    if has_cursor:
        for method in ("__iter__", "__next__"):
            _keep(getattr(type(holder), method, None), undo, seen, depth + 1)
    for value, put in _places(holder):
        is_a_file = isinstance(value, io.IOBase)
        if is_a_file and _keeps_place_in_file(value, undo):
            continue
        if isinstance(value, Iterator) and (is_a_file or not hasattr(value, "__dict__")) and id(value) not in seen:
            reader = _Reader(value)
            seen[id(reader)] = reader
            put(reader)
            undo.callback(lambda put=put, reader=reader: put(reader.unread()))  # type: ignore[misc]
        else:
            if has_cursor and isinstance(value, int | float):
                undo.callback(put, value)
            elif has_cursor and isinstance(value, list | deque) and id(value) not in seen:
                undo.callback(refill, value, list(value))
            _keep(value, undo, seen, depth + 1)


def _places(holder: Any) -> list[tuple[Any, Setter]]:
    if isinstance(holder, MethodType | partial):
        parts = (holder.__self__, holder.__func__) if isinstance(holder, MethodType) else (holder.func,)
        return [(part, lambda _: None) for part in parts if not isinstance(part, Iterator)]
    if isinstance(holder, FunctionType):
        tables = [table for _, table in variables_of(holder)] if is_users(holder.__module__ or "") else []
        return [(value, partial(_set_variable, t, name)) for t in tables for name, value in t.read().items()]
    table = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
    items = table.items() if isinstance(table, dict) else enumerate(table)
    return [(value, partial(table.__setitem__, key)) for key, value in items] if len(table) <= _MOST_ITEMS else []


def _set_variable(table: Any, name: str, value: Any) -> None:
    table.write({name: value})


def _keeps_place_in_file(file: Any, undo: ExitStack) -> bool:
    """Returns whether that is all that it needs."""
    if file.closed or not file.readable() or file.writable():
        return True
    try:
        place = file.tell()
    except OSError:  # a pipe refuses, and so does a text file once it has been iterated
        return False
    undo.callback(lambda: file.closed or file.seek(place))
    return True


class _Reader:
    """A generator cannot be rewound, so what it gave is put in front of it."""

    __slots__ = ("_source", "_taken")

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self._taken = source, list[Any]()

    def __iter__(self) -> "_Reader":
        return self

    def __next__(self) -> Any:
        self._taken.append(item := next(self._source))
        return dict(item) if type(item) is dict else item  # a collator may take the labels out

    def unread(self) -> Iterator[Any]:
        return itertools.chain(self._taken, self._source) if self._taken else self._source
