"""A sample's outputs do not depend on the other rows of its batch."""

from collections.abc import Iterator
from functools import partial

from peat_lightning.checks.model.promises.pairs import CallPair, ModelCall, Untried, View, span
from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.subject import Batch, ModelUnderTest


def pairs(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
    rows = len(batch[subject.source])
    if rows < 2:
        raise Untried("the batch has one row, and another could not be made")
    has_time = subject.is_causal or subject.mask

    def view(count: int, row: int) -> View:
        lengths = {batch[name].shape[1] for name in (subject.source, subject.stream) if has_time}
        return View(count, {length: span(count, length, row=row).masks[length] for length in lengths}, [row])

    plain = partial(subject, batch)
    for row in (0, rows - 1):  # a leak may go only forwards through the batch, or only backwards
        other, first = batch, ModelCall(plain, view(rows, row))
        for name in dict.fromkeys((subject.source, subject.stream)):
            other = subject.changed(other, name, [other for other in range(rows) if other != row])
        yield CallPair(first, ModelCall(partial(subject, other), view(rows, row)), "the other rows of the batch change")
        yield CallPair(
            first, ModelCall(partial(subject, subject.rows(batch, [row])), view(1, 0)), "the row is alone in its batch"
        )


PROMISE = Promise(
    "independence",
    "its samples are not independent",
    "so a result depends on what shares its batch",
    pairs=pairs,
    order=1,
)
