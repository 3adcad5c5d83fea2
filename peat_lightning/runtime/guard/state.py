"""What a step changes besides the gradients, kept so that it can be run again and leave no trace."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from peat_lightning.support.randomness import own_randomness, random_state
from peat_lightning.support.torch_names import MODULE_TABLES, buffer_tables, copy_each, version_of

#: A larger buffer is mostly a table, and is copied again only once it has changed.
_SMALL = 2**16
_DEEPEST = 3
_DATA = (Tensor, int, float, tuple, list, dict, type(None))
Switch = tuple[Any, str]


class Buffers:
    """A copy of the model's buffers, as they were when it was taken."""

    def __init__(self, model: nn.Module) -> None:
        self._places = list(buffer_tables(model))
        self._held: dict[str, tuple[Tensor, Tensor, int]] = {}

    def now(self) -> dict[str, Tensor]:
        return {name: table[key] for name, table, key in self._places if table.get(key) is not None}

    def take(self) -> "Buffers":
        copies, sources = [], []
        for name, buffer in self.now().items():
            known, version = self._held.get(name), 0 if buffer.is_inference() else version_of(buffer)
            if known is None or known[0] is not buffer or known[1].shape != buffer.shape:
                self._held[name] = buffer, buffer.detach().clone(), version
            elif buffer.numel() <= _SMALL or version != known[2]:  # BatchNorm's kernel counts no version
                self._held[name] = buffer, known[1], version
                copies.append(known[1])
                sources.append(buffer.detach())
        copy_each(copies, sources)
        return self

    def put_back(self) -> None:
        for name, table, key in (place for place in self._places if place[0] in self._held):
            table[key], values, _ = self._held[name]
            if not (table[key].is_inference() or 0 in table[key].stride()):
                table[key].data.copy_(values)


class Attributes:
    """Of the model's modules, and of whatever else a step may log to: a counter, a carried state, a list of losses."""

    def __init__(self, holders: Sequence[object]) -> None:
        self._before = [(vars(holder), vars(holder).copy()) for holder in holders]

    def rewind(self) -> None:
        """A small tensor may be a metric that adds up, so the replay gets a copy of it."""
        for table, before in self._before:
            for name, value in _data_in(before):
                is_metric = isinstance(value, Tensor) and value.numel() <= _SMALL and not value.requires_grad
                table[name] = copy.deepcopy(value) if is_metric else value

    def rebound_tensors(self) -> list[tuple[dict[str, Any], str, Any]]:
        """Each with the value that it had before the step."""
        changed = (
            (t, name, old) for t, before in self._before for name, old in _data_in(before) if t.get(name) is not old
        )
        return [(table, name, old) for table, name, old in changed if isinstance(table.get(name), Tensor)]

    @contextmanager
    def kept(self, others: Sequence[object]) -> Iterator[None]:
        """Afterwards they are as they are now, and no list in them or among `others` is any longer."""
        now = [(table, dict(_data_in(table))) for table, _ in self._before]
        lists = [(own, len(own)) for own in _lists_in([*others, *(table for _, table in now)], 0)]
        try:
            yield
        finally:
            for table, values in now:
                table.update(values)
            for own, length in lists:
                del own[length:]


def _data_in(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in table.items() if isinstance(value, _DATA) and name not in MODULE_TABLES)


def _lists_in(values: Any, depth: int) -> Iterator[list[Any]]:
    for value in values:
        if isinstance(value, list):
            yield value
        elif isinstance(value, dict) and depth <= _DEEPEST:
            yield from _lists_in(value.values(), depth + 1)


class Variables:
    """What a function reads from around it. A loop's `lambda` would otherwise see only its last batch."""

    def __init__(self, function: Any) -> None:
        function = getattr(function, "__func__", function)
        self._cells: dict[str, Any] = {}
        self._globals: dict[str, Any] = {}
        self._names: tuple[str, ...] = ()
        if isinstance(function, FunctionType):
            self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            self._globals, self._names = function.__globals__, function.__code__.co_names
        self.values = self._read()

    def _read(self) -> dict[str, Any]:
        values = {name: self._globals[name] for name in self._names if name in self._globals}
        for name, cell in self._cells.items():
            with suppress(ValueError):  # it is not assigned yet
                values[name] = cell.cell_contents
        return values

    def _write(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name in self._cells:
                self._cells[name].cell_contents = value
            else:
                self._globals[name] = value

    @contextmanager
    def again(self) -> Iterator[None]:
        now = self._read()
        try:
            self._write(self.values)
            yield
        finally:
            self._write(now)


class Circumstances:
    """What a micro-batch ran under: the generators, autocast, and whether its gradients were reduced."""

    def __init__(self, device: torch.device, switches: Sequence[Switch]) -> None:
        self._device, self._random = device, random_state(device)
        self._generators = random.getstate(), np.random.get_state()
        self._autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        self._switches = [(owner, name, getattr(owner, name)) for owner, name in switches]

    @contextmanager
    def again(self) -> Iterator[None]:
        with ExitStack() as inside:
            inside.enter_context(own_randomness(self._device, self._random))
            inside.callback(_set_generators, random.getstate(), np.random.get_state())
            _set_generators(*self._generators)
            for owner, name, value in self._switches:
                inside.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            inside.enter_context(torch.enable_grad())
            if self._autocast or torch.is_autocast_enabled(self._device.type):
                inside.enter_context(torch.autocast(self._device.type, self._autocast or None, bool(self._autocast)))
            yield


def _set_generators(pythons: Any, numpys: Any) -> None:
    random.setstate(pythons)
    np.random.set_state(numpys)
