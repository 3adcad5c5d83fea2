"""A Trainer's first global batches, in its own micro-batches and in one piece, with the triggers that they may lack."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from peat_lightning.checks.training.trace import UNEVEN
from peat_lightning.step.patching import around, replaced_item
from peat_lightning.support.messages import PeatError
from peat_lightning.support.torch_names import GET_ITERATOR, tree_leaves
from peat_lightning.verdict.variations.integers import IGNORED

Collate = Callable[[list[Any]], Any]


class CollatedBatch(NamedTuple):
    """A micro-batch, and what its collator was given, if that is known."""

    batch: Any
    samples: list[Any]


class AccumulationWindow(NamedTuple):
    #: For each rank, its micro-batches.
    parts: list[list[Any]]
    #: Or one for each rank, if the plain run has ranks too.
    whole: Any
    triggers: list[str]
    #: A row of the whole that holds several documents, and the length of its first.
    document: tuple[int, int] | None = None


class Collector:
    """Notes what a `DataLoader` hands to its collator."""

    def __init__(self) -> None:
        self.collate: Collate | None = None
        self._given: list[list[Any]] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        with around(DataLoader, GET_ITERATOR, self._get_iterator):
            yield

    def _get_iterator(self, get: Callable[[Any], Any], loader: DataLoader) -> Any:
        start = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
        if loader.batch_sampler is None or (loader.num_workers and start and not _seeds(start)):
            return get(loader)  # its data set needs its workers
        collate = self.collate = loader.collate_fn

        def noted(samples: list[Any]) -> Any:
            self._given.append(copy.deepcopy(samples))
            return collate(samples)

        attributes = vars(loader)
        with (
            replaced_item(attributes, "num_workers", 0),
            replaced_item(attributes, "timeout", 0),
            replaced_item(attributes, "collate_fn", noted),
        ):
            return get(loader)

    def windows(self, epoch: Callable[[], Iterable[Any]], sizes: Sequence[int]) -> list[list[CollatedBatch]]:
        """An epoch that runs out is begun again, so that its last and smaller batch joins no other epoch's."""
        windows, stream = [], self._parts(epoch)
        for size in sizes:
            if len(window := list(islice(stream, size))) < size:
                window = list(islice(stream := self._parts(epoch), size))
            if not window:
                raise PeatError("the Trainer's data loader gives no batch; give it a data set with samples")
            windows.append((window * size)[:size])
        return windows

    def _parts(self, epoch: Callable[[], Iterable[Any]]) -> Iterator[CollatedBatch]:
        self._given.clear()
        for batch in epoch():
            yield CollatedBatch(
                _each_tensor(batch, lambda tensor: tensor.detach().cpu()), self._given.pop(0) if self._given else []
            )


def _seeds(start: Callable[..., Any]) -> bool:
    """Both Trainers add such a function themselves."""
    return getattr(start, "__name__", "") in ("seed_worker", "pl_worker_init_function")


def window_of(ranks: Sequence[Sequence[CollatedBatch]], collate: Collate | None, padding: int) -> AccumulationWindow:
    """A collator that draws, as for masked words, would draw otherwise. Then its own micro-batches are joined."""
    parts, by_rank = [part for rank in ranks for part in rank], [[part.batch for part in rank] for rank in ranks]
    samples = [sample for part in parts for sample in part.samples]
    if len(parts) == 1:
        whole = parts[0].batch
    elif collate and all(
        part.samples and are_equal(part.batch, collate(copy.deepcopy(part.samples))) for part in parts
    ):
        whole = collate(copy.deepcopy(samples))
    else:
        whole = _joined([part.batch for part in parts], "", padding)
    return AccumulationWindow(
        by_rank, whole, [], _first_document(whole, samples) if len(parts[0].samples) > 1 else None
    )


def dealt_anew(window: AccumulationWindow, padding: int) -> AccumulationWindow:
    """Each rank's whole is made of the micro-batches of several, so that a weight for each rank shows."""
    ranks = len(window.parts)
    shares = [[window.parts[(rank + i) % ranks][i] for i in range(len(window.parts[0]))] for rank in range(ranks)]
    return window._replace(whole=[_joined(share, "", padding) for share in shares], document=None)


def _first_document(batch: Any, samples: list[Any]) -> tuple[int, int] | None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    lengths = [len(sample["input_ids"]) for sample in samples if isinstance(sample, Mapping) and "input_ids" in sample]
    return (0, lengths[0]) if isinstance(tokens, Tensor) and lengths[1:] and tokens.shape == (1, sum(lengths)) else None


def _like(model: Any, items: Any) -> Any:
    if isinstance(model, Mapping):
        (made := copy.copy(model)).update(items)  # type: ignore[attr-defined]
        return made
    return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)


def _each_tensor(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Mapping):
        return _like(value, {key: _each_tensor(item, change) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return _like(value, [_each_tensor(item, change) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _each_tensor(value, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def are_equal(first: Any, second: Any) -> bool:
    ours, theirs = _tensors_in(first), _tensors_in(second)
    if not ours:  # a batch of a class of its own
        ours, theirs = (_tensors_in(tree_leaves(getattr(item, "__dict__", ()))) for item in (first, second))
    return len(ours) == len(theirs) and all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(ours, theirs, strict=True))


def _joined(values: list[Any], name: str, padding: int) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        return _like(first, {key: _joined([value[key] for value in values], str(key), padding) for key in first})
    if isinstance(first, list | tuple):
        # The fields of a batch have one length, and what is listed for each sample mostly has not.
        has_fields = not name or (
            len({tensor.shape[:1] for tensor in _tensors_in(first)}) == 1 and len({*map(len, values)}) == 1
        )
        if has_fields:
            return _like(
                first, [_joined(list(column), name or "field", padding) for column in zip(*values, strict=True)]
            )
        return _like(first, [item for value in values for item in value])
    if any(map(_tensors_in, getattr(first, "__dict__", {}).values())) and not isinstance(first, Tensor):
        vars(made := copy.copy(first)).update(_joined([vars(value) for value in values], name, padding))
        return made
    if isinstance(first, np.ndarray) and first.ndim:
        return np.concatenate(values)
    if not isinstance(first, Tensor) or not first.dim():
        return first
    is_labels = "label" in name or any(
        not value.is_floating_point() and (value.long() == IGNORED).any() for value in values
    )
    fill = IGNORED if is_labels else padding * ("_ids" in name and "type" not in name and "position" not in name)
    shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        """A prompt ends where its completion begins."""
        missing = [want - have for have, want in zip(tensor.shape[:0:-1], shape[::-1], strict=True)]
        return F.pad(
            tensor, [n for count in missing for n in ((count, 0) if "prompt" in name else (0, count))], value=fill
        )

    return torch.cat([padded(value) for value in values])


def _place_of_labels(batch: Any) -> Any:
    """By their name, or as the second of a pair of tokens and their targets."""
    if isinstance(batch, Mapping):
        place: Any = "labels" if "labels" in batch else None
    else:
        is_pair = (
            isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(item, Tensor) for item in batch)
        )
        place = 1 if is_pair and batch[0].shape == batch[1].shape and batch[0].dtype == batch[1].dtype else None
    labels = None if place is None else batch[place]
    return place if isinstance(labels, Tensor) and labels.dim() == 2 and labels.dtype == torch.int64 else None


def with_uneven_labels(window: AccumulationWindow) -> AccumulationWindow:
    """The first micro-batch loses two thirds of its labels. They are counted in order, so padding changes nothing."""
    batches = [*(batch for rank in window.parts for batch in rank), window.whole]
    if len(batches) < 3 or None in (places := [_place_of_labels(batch) for batch in batches]):
        return window
    valid = [batch[place][batch[place] != IGNORED] for batch, place in zip(batches, places, strict=True)]
    if len(valid[0]) < 6 or not torch.equal(torch.cat(valid[:-1]), valid[-1]):
        return window

    def thinned(batch: Any) -> Any:
        labels = batch[places[0]]
        order = (labels != IGNORED).flatten().cumsum(0).view_as(labels)
        labels = labels.masked_fill((order > len(valid[0]) // 3) & (order <= len(valid[0])), IGNORED)
        return _like(batch, {"labels": labels} if isinstance(batch, Mapping) else [batch[0], labels])

    (first, *rest), *others = window.parts
    return AccumulationWindow(
        [[thinned(first), *rest], *others], thinned(window.whole), [UNEVEN, *window.triggers], window.document
    )
