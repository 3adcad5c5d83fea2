"""A packed document's outputs do not depend on the documents before it."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from peat_lightning.checks.model.promises.pairs import CallPair, ModelCall, Untried, span
from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.subject import Batch, ModelUnderTest

_MOST_DOCUMENTS = 4


def pairs(subject: ModelUnderTest, _: Batch) -> Iterator[CallPair]:
    """Few models promise this of any position_ids. So it is tried only as the user's own batch is packed."""
    if subject.document is None:
        raise Untried("the batch is not packed")
    row, batch = subject.document[0], {name: value for name, value in subject.given.items() if "label" not in name}
    rows, length = batch[subject.source].shape[:2]
    starts, plain = (batch["position_ids"][row] == 0).nonzero()[:, 0].tolist(), partial(subject, batch)
    for start, stop in [bounds for bounds in pairwise([*starts, length]) if bounds[0] and bounds[1] > bounds[0] + 1][
        :_MOST_DOCUMENTS
    ]:
        first = ModelCall(plain, view := span(rows, length, start, stop, row=row))
        other = ModelCall(partial(subject, subject.changed(batch, subject.source, (row, slice(start)))), view)
        yield CallPair(first, other, "the documents before it change", (batch, subject.source) if not row else None)
        if subject.is_hugging_faces:
            alone = {subject.source: batch[subject.source][row : row + 1, start:stop]}
            yield CallPair(
                first, ModelCall(partial(subject, alone), span(1, stop - start)), "the document is given alone"
            )


PROMISE = Promise(
    "packing",
    "packed documents are not separate",
    "so a document trains on context that it will not have later",
    pairs=pairs,
    order=4,
)
