"""One run collects a Trainer's first batches. Each later run is fed with them: in micro-batches, or in one piece."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import torch.distributed as dist
from torch.utils.data import DataLoader

from peat_lightning.checks.training.derived.batches import (
    AccumulationWindow,
    CollatedBatch,
    Collector,
    dealt_anew,
    window_of,
    with_uneven_labels,
)
from peat_lightning.checks.training.trace import REFERENCE, SHORT, UNEVEN, Against, Derivation, Purpose, Sizes
from peat_lightning.checks.training.watching.tracer import TrainingTracer


class Source(NamedTuple):
    """What a Trainer tells of its data."""

    epoch: Callable[[], Iterable[Any]]
    #: The micro-batches in a step, and in the short window that is to be tried, or 0.
    accumulation: int
    short: int
    #: What the later runs must know besides.
    notes: Any = None
    padding: int = 0
    #: Whether an epoch has room for a full window.
    has_full: bool = True
    can_lose_labels: bool = True


class Feeding:
    def __init__(self, tracer: TrainingTracer) -> None:
        self.tracer, self._plan = tracer, tracer.plan
        purpose = self._plan.run.purpose
        self.is_collecting = purpose is Purpose.BATCHES
        self.is_on = self._plan.derives and purpose not in (Purpose.UNWATCHED, Purpose.FIRST_BATCH)
        self.is_plain = (self.is_on or purpose is Purpose.FIRST_BATCH) and self._plan.run.side == REFERENCE
        #: Whether the candidate runs on ranks, and this run stands in for them all.
        self.joins_ranks = self.is_plain and self._plan.processes > self._plan.ranks
        self.is_simplified = self._plan.run.side == REFERENCE and (
            self.is_on or self._plan.mode.against is Against.ITSELF
        )

    def collect(self, source: Callable[[], Source], left_out: Iterable[str], sizes: Sizes) -> NoReturn:
        self.tracer.is_paused = self.tracer.has_begun = True
        series, rank, collector = self._plan.run.series, self.tracer.trace.rank, Collector()
        with collector.noting():
            collected = source()
            counts = [collected.accumulation] * series.steps
            if SHORT in series.triggers and collected.short and (series.steps > 1 or not collected.has_full):
                counts = [*counts[1:], collected.short] if collected.has_full else [collected.short]
            ranks = _of_all_ranks(collector.windows(collected.epoch, counts))
        windows = [window_of(parts, collector.collate, collected.padding) for parts in zip(*ranks, strict=True)]
        windows[-1].triggers.extend([SHORT] * (counts[-1] != collected.accumulation))
        if UNEVEN in series.triggers and collected.can_lose_labels:
            windows[1:2] = map(with_uneven_labels, windows[1:2])
        if self._plan.mode.shares_ranks:
            windows = [dealt_anew(window, collected.padding) for window in windows]
        if not rank:
            self._plan.batches_path.write_bytes(cloudpickle.dumps((windows, collected.notes)))
        is_split = collected.accumulation * len(ranks) > 1
        self.tracer.trace.derivation = Derivation(
            [window.triggers for window in windows], collected.accumulation, is_split, [*left_out], sizes
        )
        self.tracer.stop()

    def loader(self) -> tuple[DataLoader, Any]:
        """Also the source's notes."""
        windows: list[AccumulationWindow]
        windows, notes = cloudpickle.loads(self._plan.batches_path.read_bytes())
        self.tracer.samples.known_document = windows[0].document if self.is_plain else None
        batches = list(self._batches(windows))
        return DataLoader(batches, batch_size=None, collate_fn=copy.deepcopy), notes  # type: ignore[arg-type]

    def _batches(self, windows: list[AccumulationWindow]) -> Iterator[Any]:
        for window in windows:
            rank = self.tracer.trace.rank % len(window.parts)
            whole = window.whole[rank] if self._plan.mode.shares_ranks else window.whole
            yield from [whole] if self.is_plain else window.parts[rank]


def _of_all_ranks(parts: list[list[CollatedBatch]]) -> list[list[list[CollatedBatch]]]:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [parts]
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, cloudpickle.dumps(parts))
    return [cloudpickle.loads(each) for each in gathered]
