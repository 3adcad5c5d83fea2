"""The Python state that a step can reach, and the tensors in it, kept so that they can be put back.

Nobody can rewind arbitrary Python. This covers modules, the containers, records and generators that they hold, objects
of the user's own classes, and the variables of the user's functions. Whoever relies on it must still prove that nothing
else has changed.
"""

import dataclasses
import random
import threading
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import is_
from queue import Queue
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from peat_lightning.step.distributed import is_sharded, local
from peat_lightning.step.generators import accessors
from peat_lightning.support.code import is_installed, is_users
from peat_lightning.support.tensors import checksum, is_plain, spread_sample
from peat_lightning.support.torch_names import MODULE_TABLES, is_ddp, tables_of, version_of

#: Stands for an entry that a table does not have.
ABSENT: Any = object()
#: Of a longer list only the end is watched, and a larger dict not at all. They are logs or data.
_MOST_ITEMS, _DEEPEST = 256, 5
#: A larger tensor that is only an attribute is a table or a stored activation, and is not copied.
_SMALL = 2**16
_PROBED, _PLAIN = 1024, (Tensor, nn.Parameter)


class Table(NamedTuple):
    """A dict, a list or a variable, read as a dict."""

    read: Callable[[], dict[Any, Any]]
    #: Sets these entries, and removes those that are `ABSENT`.
    write: Callable[[Mapping[Any, Any]], None]


#: By a table's key: its entries, or those that changed.
Contents = dict[Any, dict[Any, Any]]


def _read_dict(table: dict[Any, Any]) -> dict[Any, Any]:
    """ZeRO 3's table of parameters cannot copy itself, and gathers a parameter that is looked up."""
    return dict(table.items())


def _write_dict(table: dict[Any, Any], entries: Mapping[Any, Any]) -> None:
    for key, value in entries.items():
        table.pop(key, None) if value is ABSENT else table.__setitem__(key, value)


def _list_table(items: list[Any] | deque[Any]) -> Table:
    start = max(len(items) - _MOST_ITEMS, 0) if isinstance(items, list) else 0

    def read() -> dict[int, Any]:
        return dict(enumerate(items[start:] if start else items))  # type: ignore[index]

    def write(entries: Mapping[int, Any]) -> None:
        wanted = [value for _, value in sorted((read() | dict(entries)).items()) if value is not ABSENT]
        while len(items) > start:
            items.pop()
        items.extend(wanted)

    return Table(read, write)


def _cell_table(name: str, cell: CellType) -> Table:
    def read() -> dict[str, Any]:
        with suppress(ValueError):  # it is not assigned yet
            return {name: cell.cell_contents}
        return {}

    def write(entries: Mapping[str, Any]) -> None:
        if entries.get(name, ABSENT) is not ABSENT:
            cell.cell_contents = entries[name]

    return Table(read, write)


def variables_of(function: FunctionType) -> Iterator[tuple[Any, Table]]:
    """What it reads from around it. A loop's `lambda` would otherwise see only its last batch."""
    code, space = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield id(cell), _cell_table(name, cell)
    yield (
        (id(code), id(space)),
        Table(lambda: {n: space[n] for n in code.co_names if n in space}, partial(_write_dict, space)),
    )


def _generator_table(generator: Any) -> Table:
    read, write = accessors(generator)
    return Table(lambda: {0: _Opaque(read())}, lambda entries: write(entries[0].value) if entries else None)


class _Opaque:
    """Keeps a generator's state from being taken for a container of the user's."""

    def __init__(self, value: Any) -> None:
        self.value = value


_OF_THREADS = (threading.Thread, threading.Event, threading.Condition, type(threading.Lock()), Queue)


@cache
def _way_into(kind: Any) -> str | None:
    """Other objects, such as a logger or a thread, are not ours to rewind."""
    ways: dict[str, Any] = {
        "tensor": Tensor,
        "module": nn.Module,
        "list": list | deque,
        "tuple": tuple,
        "record": SimpleNamespace | Namespace,
        "generator": (torch.Generator, np.random.Generator, np.random.RandomState, random.Random),
    }
    if issubclass(kind, dict):
        return "dict" if kind.__getitem__ is dict.__getitem__ else None
    if issubclass(kind, (random.SystemRandom, Dataset, type, *_OF_THREADS)):
        return None
    way = next((way for way, bases in ways.items() if issubclass(kind, bases)), None)
    return way or ("record" if dataclasses.is_dataclass(kind) else None if is_installed(kind.__module__) else "object")


class ReachableState:
    """All that can be reached from a model, from some other objects, and from the functions that are added."""

    def __init__(self, model: nn.Module, holders: Iterable[object], *, has_shards: bool) -> None:
        #: FSDP2 swaps its modules' parameters by itself.
        self._watches_parameters = not has_shards
        self._tables: dict[Any, Table] = {}
        self._seen: set[int] = set()
        self.modules: list[nn.Module] = []
        self.parameters: list[Tensor] = []
        #: The modules' buffers, and their small tensor attributes.
        self.state: list[Tensor] = []
        self._add_module(model)
        for holder in holders:
            self._add_dict(getattr(holder, "__dict__", {}), 0, None)

    def add_function(self, function: Any, depth: int = 0) -> None:
        if isinstance(function, partial):
            self._add_each([*function.args, *function.keywords.values()], depth + 1, None)
            self.add_function(function.func, depth)
        elif isinstance(function, MethodType):
            self._add_each([function.__self__], depth, None)
            self._add_dict(getattr(function.__self__, "__dict__", {}), depth, None)
            self.add_function(function.__func__, depth)
        elif isinstance(function, FunctionType) and depth < _DEEPEST and is_users(function.__module__ or ""):
            for key, table in variables_of(function):
                if self._tables.setdefault(key, table) is table:
                    self._add_each(values := table.read().values(), depth + 1, None)
                    for inner in values:
                        if (
                            getattr(inner, "__globals__", None) is function.__globals__
                            if type(inner) is FunctionType
                            else False
                        ):
                            self.add_function(inner, depth + 1)

    def _add_module(self, module: nn.Module) -> None:
        if id(module) in self._seen or isinstance(module, torch.jit.ScriptModule):
            return None
        self._seen.add(id(module))
        if is_ddp(module):  # its attributes follow its reducer, which cannot be rewound
            return self._add_module(module.module)  # type: ignore[arg-type]
        self.modules.append(module)
        attributes, (parameters, buffers, children) = vars(module), tables_of(module)
        self._tables[id(attributes)] = Table(attributes.copy, partial(_write_dict, attributes))
        self._add_each([attributes[name] for name in attributes.keys() - MODULE_TABLES], 0, self.state)
        for table, found in ((buffers, self.state), (parameters if self._watches_parameters else {}, self.parameters)):
            if table:
                self._tables[id(table)] = Table(partial(_read_dict, table), partial(_write_dict, table))
                found += [tensor for tensor in table.values() if tensor is not None]
        for child in children.values():
            if child is not None:
                self._add_module(child)
        return None

    def _add_dict(self, table: dict[Any, Any], depth: int, tensors: list[Tensor] | None) -> None:
        if id(table) not in self._tables and len(table) <= _MOST_ITEMS:
            self._tables[id(table)] = Table(partial(dict, table), partial(_write_dict, table))
            self._add_each(list(table.values()), depth + 1, tensors)

    def _add_each(self, values: Iterable[Any], depth: int, tensors: list[Tensor] | None) -> None:
        """Tensors are collected only inside modules. A trainer adds to its own between the micro-batches."""
        for value in values if depth <= _DEEPEST else ():
            if (way := _way_into(type(value))) is None:  # type: ignore[arg-type]
                continue
            if way == "tuple":
                self._add_each(value[:_MOST_ITEMS], depth + 1, tensors) if value and type(value[0]) is not int else None
            elif way == "module":
                self._add_module(value)
            elif way == "tensor":
                if tensors is not None and is_plain(value) and not value.requires_grad and value.numel() <= _SMALL:
                    tensors.append(value)
            elif way == "generator":
                self._tables.setdefault(id(value), _generator_table(value))
            elif way == "object":
                if not any(isinstance(part, _OF_THREADS) for part in getattr(value, "__dict__", {}).values()):
                    self._add_dict(getattr(value, "__dict__", {}), depth, tensors)
            elif way != "list":
                self._add_dict(value if way == "dict" else getattr(value, "__dict__", {}), depth, tensors)
            elif id(value) not in self._tables and (isinstance(value, list) or len(value) <= _MOST_ITEMS):
                self._tables[id(value)] = _list_table(value)
                # A long list is a log or the data, whose items stay as they are.
                self._add_each(list(value) if len(value) <= 16 else (), depth + 1, tensors)

    def read(self) -> Contents:
        return {key: table.read() for key, table in self._tables.items()}

    def write(self, changes: Contents) -> None:
        for key, entries in changes.items():
            self._tables[key].write(entries)

    def put_back(self, contents: Contents) -> None:
        self.write(changes_between(self.read(), contents))


def changes_between(before: Contents, after: Contents) -> Contents:
    """Code is left out, since our own stand-ins come and go among a module's attributes."""
    changes = {}
    for key, new in after.items():
        old = before.get(key, {})
        if len(old) != len(new) or not all(map(is_, old.values(), new.values())) or old.keys() != new.keys():
            pairs = ((name, old.get(name, ABSENT), new.get(name, ABSENT)) for name in old | new)
            changes[key] = {
                name: now for name, was, now in pairs if was is not now and not (_is_code(was) or _is_code(now))
            }
    return {key: entries for key, entries in changes.items() if entries}


def _is_code(value: Any) -> bool:
    kind: Any = type(value)
    return callable(value) and str(_way_into(kind)) not in ("module", "object")


class Copies:
    """Tensors by value. A version counter would not do, since a write through `.data` does not move it."""

    def __init__(self, tensors: Iterable[Tensor], most_bytes: float) -> None:
        """If not all fit, the smallest are copied."""
        distinct = {id(tensor): tensor for tensor in tensors if is_plain(tensor) and not tensor.is_inference()}
        self.pairs: list[tuple[Tensor, Tensor]] = []
        with torch.no_grad():
            for tensor in sorted(distinct.values(), key=Tensor.numel):
                if (most_bytes := most_bytes - tensor.nbytes) < 0:
                    break
                self.pairs.append((tensor, tensor.clone()))

    def put_back(self, is_wanted: Callable[[Tensor, Tensor], bool] = lambda now, before: True) -> None:
        for tensor, values in self.pairs:
            if is_wanted(tensor, values):
                overwrite(tensor, values)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Autograd is not told, since a graph that still holds the tensor would raise."""
    if (tensor.shape, tensor.dtype, tensor.device) != (values.shape, values.dtype, values.device):
        tensor.data = values.clone()
    elif all(stride or size <= 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        tensor.data.copy_(values)


def marks_of(tensors: Sequence[Tensor | None], *, by_value: bool) -> list[Any]:
    """One for each tensor, which changes when it does. A write through `.data` shows only `by_value`, which is slow."""
    marks = [None if tensor is None else _mark(tensor) for tensor in tensors]
    if not by_value:
        return marks
    shares = [local(tensor) if tensor is not None and is_sharded(tensor) else tensor for tensor in tensors]
    sums = [checksum(spread_sample(share, _PROBED)) for share in shares if is_plain(share)]
    found = iter(torch.stack([each.to(sums[0].device, torch.int64) for each in sums]).tolist() if sums else ())
    return [mark and (*mark, next(found) if is_plain(t) else None) for mark, t in zip(marks, shares, strict=True)]


def _mark(tensor: Tensor) -> tuple[Any, ...]:
    try:
        return id(tensor), version_of(tensor), type(tensor) in _PLAIN and not tensor.is_sparse and tensor.data_ptr()
    except RuntimeError:  # it was made in inference mode, or has no memory of its own
        return (id(tensor),)


def refill(container: Any, items: Any) -> None:
    now = list(container.items()) if isinstance(items, dict) else [(None, item) for item in container]
    before = list(items.items()) if isinstance(items, dict) else [(None, item) for item in items]
    if [(id(key), id(item)) for key, item in now] != [(id(key), id(item)) for key, item in before]:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(items)
