"""Watches batches where they are made. A forked worker keeps this patch, and reports through a file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from numbers import Integral
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from peat_lightning.checks.training.data.records import Fetch, row_digests
from peat_lightning.checks.training.reachable import generators_held_by
from peat_lightning.step.generators import global_generators, put_back, reseed, state_digest
from peat_lightning.step.patching import around, replaced
from peat_lightning.step.samples import tensors_in
from peat_lightning.support import torch_names as names

_MOST_NOTED, _IGNORED = 64, -100


class Seeding(Enum):
    AS_WRITTEN = auto()
    #: A sample is augmented alike in whichever batch, worker or rank it is made.
    BY_SAMPLE = auto()
    #: Each batch gets the same numbers, so that they do not depend on what came before.
    CONSTANT = auto()


class _Fetcher:
    def __init__(self, fetcher: Any, epoch: tuple[int, int]) -> None:
        dataset = fetcher.dataset
        code = {name: getattr(type(dataset), name, None) for name in ("__getitem__", "__iter__")}
        held = generators_held_by({"the data set": dataset, "collate_fn": fetcher.collate_fn} | code)
        self.generators, self.epoch, self.count = global_generators() | held, epoch, 0


class _SeededBySample:
    def __init__(self, dataset: Any, generators: list[Any]) -> None:
        self._dataset, self._generators = dataset, generators

    def __getitem__(self, index: int) -> Any:
        reseed(self._generators, int(index) % 2**32)
        return (
            self._dataset.__getitems__([index])[0] if hasattr(self._dataset, "__getitems__") else self._dataset[index]
        )


class Fetching:
    def __init__(self, path: Path, seeding: Seeding) -> None:
        self._path, self._seeding = path, seeding
        self._fetchers: WeakKeyDictionary[Any, _Fetcher] = WeakKeyDictionary()
        #: The iterators that were made before this process was forked, and the epochs that it has begun since.
        self._iterators = self._epochs = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._path.write_bytes(b"")
        with ExitStack() as patches:
            patches.enter_context(around(DataLoader, names.GET_ITERATOR, self._count))
            for kind in names.FETCHERS:
                patches.enter_context(around(kind, "fetch", self._fetch))
            yield

    def noted(self) -> list[Fetch]:
        lines = self._path.read_bytes().splitlines(keepends=True)
        return [msgspec.json.decode(line, type=Fetch) for line in lines if line.endswith(b"\n")]

    def _count(self, get: Callable[[Any], Any], loader: Any) -> Any:
        self._iterators += 1
        return get(loader)

    def _fetch(self, fetch: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
        if fetcher not in self._fetchers:
            self._epochs += 1
            self._fetchers[fetcher] = _Fetcher(fetcher, (self._iterators, self._epochs))
        fetching, indices = self._fetchers[fetcher], index if isinstance(index, list | tuple) else [index]
        indices = [*map(int, indices)] if all(isinstance(each, Integral) for each in indices) else []
        fetching.count += 1
        if self._seeding is Seeding.CONSTANT:
            reseed(fetching.generators.values(), 0)
        if fetching.count > _MOST_NOTED and self._seeding is not Seeding.BY_SAMPLE:
            return fetch(fetcher, index)
        before = {name: state_digest(generator) for name, generator in fetching.generators.items()}
        batch = fetch(fetcher, index)
        after = {name: state_digest(generator) for name, generator in fetching.generators.items()}
        draws = {name: hash((before[name], after[name])) for name in before if before[name] != after[name]}
        self._note(fetcher.dataset, fetching.epoch, indices, batch, draws)
        if draws and indices and self._seeding is Seeding.BY_SAMPLE:
            generators = list(fetching.generators.values())
            with put_back(generators), replaced(fetcher, "dataset", _SeededBySample(fetcher.dataset, generators)):
                return fetch(fetcher, index)
        return batch

    def _note(
        self, dataset: Any, epoch: tuple[int, int], indices: list[int], batch: Any, draws: dict[str, int]
    ) -> None:
        worker, tensors = get_worker_info(), [tensor for tensor in tensors_in(batch) if tensor.dim()]
        columns = [row_digests(tensor) for tensor in tensors if len(tensor) == len(tensors[0])]
        rows = [hash(row) for row in zip(*columns, strict=True)]
        fetch = Fetch(
            id(dataset), epoch, worker.id if worker else None, indices, rows, draws, _unlabelled(batch, tensors)
        )
        with self._path.open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(fetch) + b"\n")


def _unlabelled(batch: Any, tensors: list[Tensor]) -> int:
    """A batch with several kinds of label may lack any one."""
    labels = (
        [batch["labels"]] if isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor) else tensors[1:]
    )
    ignored = [
        (label == _IGNORED).reshape(len(label), -1) for label in labels if label.dtype == torch.int64 and label.dim()
    ]
    counts = [int(mask.all(1).sum()) for mask in ignored if mask.any()]
    return min(counts, default=0)
