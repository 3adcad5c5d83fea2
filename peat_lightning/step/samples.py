"""Tells which samples of the data set a batch holds, by watching what each `DataLoader` hands out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from threading import get_ident
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from peat_lightning.step.patching import around
from peat_lightning.support import torch_names as names
from peat_lightning.support.tensors import is_plain, same_bits, spread_sample

#: Loaders run ahead of the step by a batch or two, and a step may accumulate hundreds.
_AHEAD, _MOST_BATCHES = 4, 2048
_MOST_TENSORS, _DEEPEST, _ELEMENTS = 8, 4, 256


class Delivery(NamedTuple):
    #: One for each row, or a single one if the loader makes no batches.
    indices: list[int]
    #: Whether row 0 is known to be the first sample. A collate function may sort them, or put time first.
    keeps_order: bool
    #: Tells one data set from another.
    source: int
    #: The shape and some values of each tensor. A batch is known by them after it has moved to another device.
    marks: list[tuple[torch.Size, Tensor]]

    def likeness(self, tensors: Iterable[Tensor]) -> int:
        alike = [(tensor, values) for tensor in tensors for shape, values in self.marks if tensor.shape == shape]
        return sum(same_bits(found := spread_sample(t, _ELEMENTS), values.to(found)) for t, values in alike)


class Samples:
    def __init__(self) -> None:
        self._asked: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()
        self._deliveries: deque[Delivery] = deque(maxlen=_MOST_BATCHES)
        self._thread = get_ident()
        #: How many batches the training thread has taken from any loader.
        self.taken = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._thread = get_ident()
        with (
            around(names.LoaderIterator, names.NEXT_INDEX, self._ask),
            around(names.LoaderIterator, "__next__", self._take),
        ):
            yield

    def _ask(self, next_index: Callable[[Any], Any], iterator: Any) -> Any:
        index = self._asked.setdefault(iterator, {})[names.task_being_sent(iterator)] = next_index(iterator)
        return index

    def _take(self, take: Callable[[Any], Any], iterator: Any) -> Any:
        batch = take(iterator)
        self.taken += get_ident() == self._thread
        index = self._asked.get(iterator, {}).pop(names.task_received(iterator), None)
        index = index.tolist() if isinstance(index, Tensor) or hasattr(index, "__array_interface__") else index
        indices = index if isinstance(index, list | tuple) else [index]
        are_known = names.delivers_in_order(iterator) and all(isinstance(i, Integral) for i in indices)
        self.note(iterator, batch, [*map(int, indices)] if are_known else [], is_batched=indices is index)
        return batch

    def note(self, iterator: Any, batch: Any, indices: list[int], *, is_batched: bool) -> None:
        if indices:
            marks = [(t.shape, spread_sample(t, _ELEMENTS).clone()) for t in tensors_in(batch)[:_MOST_TENSORS]]
            dataset, collate = names.sources_of(iterator)
            self._deliveries.append(Delivery(indices, is_batched and _keeps_order(collate), id(dataset), marks))

    def end_step(self) -> None:
        while len(self._deliveries) > _AHEAD:
            self._deliveries.popleft()

    def recent(self) -> list[Delivery]:
        return list(self._deliveries)


def deliveries_of(tensors: Mapping[str, Tensor], name: str | None, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Those that these tensors came from, or only the named one if it is known. Of each loader, the most alike."""
    if name and name in tensors and len(found := deliveries_of({name: tensors[name]}, None, deliveries)) == 1:
        return found
    plain = [tensor for tensor in tensors.values() if is_plain(tensor)]
    scored = [(delivery.likeness(plain), delivery) for delivery in deliveries]
    most = {
        delivery.source: max(score for score, other in scored if other.source == delivery.source)
        for delivery in deliveries
    }
    best = (delivery for score, delivery in scored if score == most[delivery.source] > 0)
    return list({(delivery.source, *delivery.indices): delivery for delivery in best}.values())


def _keeps_order(collate: Any) -> bool:
    collate = getattr(collate, "data_collator", collate)  # Hugging Face's Trainer wraps it
    return str(getattr(collate, "__module__", "")).startswith(("torch.utils.data.", "transformers."))


def tensors_in(batch: Any, depth: int = 0) -> list[Tensor]:
    if isinstance(batch, Tensor):
        return [batch] if is_plain(batch) and batch.numel() else []
    parts = (
        batch.values()
        if isinstance(batch, Mapping)
        else batch[:_MOST_TENSORS]
        if isinstance(batch, list | tuple)
        else ()
    )
    return [tensor for part in parts for tensor in tensors_in(part, depth + 1)] if depth < _DEEPEST else []
