"""Tells which samples each step saw: by the model's inputs, and by their indices where a loader gave them."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler, Subset, SubsetRandomSampler

from peat_lightning.checks.training.data.records import Seen, row_digests
from peat_lightning.checks.training.reachable import frames_of_the_side
from peat_lightning.step.samples import Samples, tensors_in
from peat_lightning.support import torch_names as names
from peat_lightning.support.tensors import digest_of, spread_sample

_MOST_WAITING, _MARKED = 512, 256


class _Batch(NamedTuple):
    #: It is known by these after it has moved to a device, or changed its shape.
    marks: set[tuple[int, int]]
    seen: Seen
    #: Tells a loader's passes over its data apart.
    epoch: int


def _marks(tensors: list[Tensor]) -> set[tuple[int, int]]:
    return {(t.numel(), digest_of(spread_sample(t, _MARKED).cpu().real.float())) for t in tensors if t.dim()}


def samplers_in(sampler: Any) -> Iterator[Any]:
    """A sampler, and those that it wraps."""
    while sampler is not None:
        yield sampler
        sampler = next(
            (inner for name in ("batch_sampler", "sampler") if (inner := vars_of(sampler).get(name)) is not None), None
        )


def vars_of(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


class SampleTracker(Samples):
    def __init__(self) -> None:
        super().__init__()
        self._batches: deque[_Batch] = deque(maxlen=_MOST_WAITING)
        self._seen, self._inputs, self._last = Seen(), list[int](), list[_Batch]()
        self._is_known = False
        self._epochs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._numbers, self._last_epoch = count(), -1

    def note(self, iterator: Any, batch: Any, indices: list[int], *, is_batched: bool) -> None:
        dataset, sampler = names.sources_of(iterator)[0], [*samplers_in(names.sampler_of(iterator))][-1]
        seen = Seen(dataset=id(dataset))
        if names.batches_given(iterator) == 1 or iterator not in self._epochs:
            self._epochs[iterator] = next(self._numbers)
        while isinstance(dataset, Subset):
            indices = [int(dataset.indices[index]) for index in indices]
            dataset = dataset.dataset
        tensors, seen.indices = tensors_in(batch), indices
        seen.parts = [digest_of(t) for t in tensors if t.dim() and (t != t[:1]).any()]
        seen.replaces = bool(vars_of(sampler).get("replacement"))
        if isinstance(sampler, DistributedSampler):
            seen.shuffles, seen.order_seed = sampler.shuffle, sampler.seed + sampler.epoch
        else:
            seen.shuffles = isinstance(sampler, RandomSampler | SubsetRandomSampler)
        self._batches.append(_Batch(_marks(tensors), seen, self._epochs[iterator]))

    def enter(self, args: Any, kwargs: dict[str, Any]) -> None:
        """A model is called for training. What has a history is no sample."""
        given = (kwargs.get("input_ids"), *args, *kwargs.values())
        tensors = [t for value in given for t in tensors_in(value) if t.grad_fn is None and t.dim()]
        if tensors and not self._inputs:
            self._seen.rows += row_digests(tensors[0])
        self._inputs += map(digest_of, tensors)
        if self._batches and not self._is_known:
            self._is_known = any(map(self._recognise, _nearest_first(tensors)))

    def _recognise(self, tensors: list[Tensor]) -> bool:
        marks, seen = _marks(tensors), self._seen
        likeness = [len(marks & batch.marks) for batch in self._batches]
        if not (best := max(likeness)):
            return False
        batch = [batch for batch, score in zip(self._batches, likeness, strict=True) if score == best][-1]
        # One batch may feed several passes. Of equal ones from several epochs, it is the latest.
        if not any(batch is last for last in self._last):
            self._last.append(batch)
            more = {"indices": seen.indices + batch.seen.indices, "parts": seen.parts + batch.seen.parts}
            more |= {"rows": seen.rows, "inputs": seen.inputs}
            first = batch.seen if seen.dataset is None else seen
            self._seen = msgspec.structs.replace(first, **more)
        return True

    def end_micro_batch(self) -> None:
        self._seen.inputs += [hash(tuple(self._inputs))] * bool(self._inputs)
        self._inputs, self._is_known = [], False

    def take(self) -> Seen:
        """At a step's end."""
        seen, self._seen = self._seen, Seen()
        if self._last:
            seen.begins_epoch, self._last_epoch = self._last[0].epoch != self._last_epoch, self._last[0].epoch
        self._last = []
        return seen


def _nearest_first(inputs: list[Tensor]) -> Iterator[list[Tensor]]:
    """The inputs may have been changed on the way. Then a caller still holds the batch, or its labels."""
    yield inputs
    for frame in reversed(frames_of_the_side()):
        yield [
            tensor
            for value in list(frame.f_locals.values())
            for tensor in tensors_in(value)
            if not tensor.requires_grad
        ]
