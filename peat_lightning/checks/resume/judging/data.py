"""A resumed run's samples against the whole run's: which come twice, which never, and which only in another order."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

import msgspec

from peat_lightning.checks.resume.epochs import epochs_of, has_indices, samples_of
from peat_lightning.checks.resume.judging.losses import Kind, Lost
from peat_lightning.checks.resume.trace import ProcessTrace
from peat_lightning.checks.training.data.records import Seen
from peat_lightning.support.messages import counted

_LEAST = 4


def seen_by(ranks: Sequence[ProcessTrace]) -> list[Seen]:
    """All ranks' samples of each step. Where nothing shares one data set out, each rank may count in its own."""
    is_shared, steps = ranks[0].setup.trainer or any(step.seen.order_seed is not None for step in ranks[0].steps), []
    for by_rank in zip(*([step.seen for step in life.steps] for life in ranks), strict=False):
        joined = {
            name: [item for seen in by_rank for item in getattr(seen, name)] for name in ("rows", "inputs", "parts")
        }
        places = ((rank, index) for rank, seen in enumerate(by_rank) for index in seen.indices)
        indices = [index if is_shared else index * len(by_rank) + rank for rank, index in places]
        steps.append(msgspec.structs.replace(by_rank[0], indices=indices * has_indices(by_rank), **joined))
    return steps


def data_lost(whole: Sequence[Seen], resumed: Sequence[Seen], at: int) -> Iterator[Lost]:
    run, by_index = [*whole[:at], *resumed], has_indices(whole) and has_indices(resumed)
    ours, theirs = (samples_of(steps, by_index=by_index) for steps in (run, whole))
    steps = range(at, min(len(run), len(whole)))
    moved = next((step for step in steps if ours[step] != theirs[step]), None)
    changed = next((step for step in steps if run[step].parts != whole[step].parts and run[step].parts), None)
    if by_index and changed is not None and (moved is None or changed < moved):
        yield Lost(Kind.DATA, f"step {changed} has the same samples, with other values", changed)
    if moved is not None:
        difference = _Difference(whole, run, moved, by_index=by_index)
        yield difference.as_a_known_batch() or difference.as_other_samples() or difference.as_another_order()


class _Difference:
    """The first step with other samples, and its epoch."""

    def __init__(self, whole: Sequence[Seen], run: Sequence[Seen], step: int, *, by_index: bool) -> None:
        self._ours, self._theirs = (samples_of(steps, by_index=by_index) for steps in (run, whole))
        self._step, self._by_index, (self._starts, self._replaces) = step, by_index, epochs_of(whole)
        self._epoch = self._epoch_of(step)
        #: An end is None if it was not seen.
        self._begin, self._end = self._starts[self._epoch], [*self._starts, None][self._epoch + 1]
        own_starts = (index for index in range(step + 1, len(run)) if run[index].begins_epoch)
        self._own_end = self._end if whole[0].dataset is None else next(own_starts, None)
        wanted = Counter(chain(*self._theirs[self._begin : self._end]))
        got = Counter(chain(*self._ours[self._begin : self._own_end]))
        self._twice = sum(max(count - max(wanted[sample], 1), 0) for sample, count in got.items())
        is_all_known = self._end or (len(run) <= len(whole) and wanted.keys() >= got.keys())
        self._never = (wanted - got).total() if is_all_known else 0

    def _epoch_of(self, step: int) -> int:
        return bisect_right(self._starts, step) - 1

    def _counted(self, kind: Kind, message: str) -> Lost:
        counts = {"twice": self._twice, "never": self._never}
        words = " and ".join(f"{counted(count, 'sample')} {how}" for how, count in counts.items() if count)
        return Lost(kind, message + f"; the epoch sees {words}" * bool(words and not self._replaces), self._step)

    def as_a_known_batch(self) -> Lost | None:
        step, epoch = self._step, self._epoch
        # A batch of one or two samples comes again by chance.
        coming = self._ours[step:][: math.ceil(_LEAST / max(len(self._ours[step]), 1))]
        sources = [start for start in range(len(self._theirs)) if self._theirs[start:][: len(coming)] == coming]
        if not sources:
            return None
        source = min(sources, key=lambda index: (self._epoch_of(index) != epoch, abs(index - step)))
        if source > step and (self._epoch_of(source) == epoch or source == self._end):
            skipped = counted(sum(map(len, self._theirs[step:source])), "sample")
            return Lost(Kind.PLACE, f"step {step} has the batch of step {source}, so it skips {skipped}", step)
        if self._replaces:  # so it has no epochs to speak of
            return (
                Lost(Kind.REPLAY, f"step {step} has the batch of step {source} again", step) if source < step else None
            )
        if source == self._begin:
            return self._counted(Kind.PLACE, f"epoch {epoch} begins again")
        if source > step or source - self._starts[earlier := self._epoch_of(source)] != step - self._begin:
            return self._counted(Kind.PLACE, f"step {step} has the batch of step {source}" + " again" * (source < step))
        message = f"epoch {epoch} has the order of epoch {earlier} again"
        if step == self._begin:
            return Lost(Kind.ORDER, f"{message}, so every restart sees the same batches first", step)
        return self._counted(Kind.ORDER, message)

    def as_other_samples(self) -> Lost | None:
        step, later, known = self._step, {*chain(*self._ours[self._step :])}, {*chain(*self._theirs)}
        if not self._by_index:
            message = f"from step {step} on, no sample has values that the whole run saw"
            return None if later & known else Lost(Kind.DATA, message, step)
        # An epoch that drops its last batch, or that is cut short, leaves other samples out each time.
        epochs = [{*chain(*self._theirs[start:end])} for start, end in pairwise([*self._starts, None])]
        if epochs[1:] and epochs[0] == epochs[1] and (strangers := len(later - known)):
            return Lost(Kind.DATA, f"it trains on {counted(strangers, 'sample')} that the whole run never saw", step)
        return None

    def as_another_order(self) -> Lost:
        step, ends = self._step, {self._end, self._own_end} - {None}
        is_a_new_shuffle = step == self._begin and len(ends) <= 1
        if self._replaces or (not self._twice and (is_a_new_shuffle or (self._end and not self._never))):
            return Lost(Kind.SHUFFLE, f"from step {step} on, the samples come in another order", step)
        return self._counted(Kind.PLACE, f"from step {step} on, epoch {self._epoch} has other batches")
