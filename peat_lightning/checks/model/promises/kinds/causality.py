"""A position's outputs do not depend on later tokens."""

from collections.abc import Iterator
from functools import partial

from peat_lightning.checks.model.promises.pairs import CallPair, ModelCall, Untried, span
from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.subject import Batch, ModelUnderTest

#: A model is cut at every position if its weights, times the square of its length, are fewer than this.
_CHEAP = 10**8


def _require_causal(subject: ModelUnderTest) -> None:
    if not subject.is_causal:
        raise Untried("" if subject.is_causal is False else "give causal=True if it is")


def pairs(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
    """A fault may lie inside a chunk or a window, or only on its edge."""
    _require_causal(subject)
    rows, length = batch[subject.stream].shape[:2]
    edges = (edge + offset for edge in subject.windows[:2] for offset in (-1, 0, 1))
    is_cheap = sum(parameter.numel() for parameter in subject.model.parameters()) * length**2 < _CHEAP
    cuts = [*dict.fromkeys((length // 2 + 1, length // 2, 1, length - 1, *edges, *range(length * is_cheap)))]
    cuts, plain = [cut for cut in cuts if 0 < cut < length], partial(subject, batch)
    for cut in cuts:
        other, view = (
            subject.changed(batch, subject.stream, (0, slice(cut, None))),
            span(rows, length, 0, cut, row=0),
        )
        words = f"the tokens from position {cut} on change"
        yield CallPair(ModelCall(plain, view), ModelCall(partial(subject, other), view), words, (batch, subject.stream))
    for cut in cuts[:1]:
        shorter = ModelCall(
            partial(subject, subject.positions(batch, subject.stream, slice(cut))), span(rows, cut, row=0)
        )
        yield CallPair(ModelCall(plain, span(rows, length, 0, cut, row=0)), shorter, f"the row ends at position {cut}")


PROMISE = Promise(
    "causality",
    "it sees the future",
    "so its training loss is too good, and it generates worse than that suggests",
    pairs=pairs,
    order=2,
)
