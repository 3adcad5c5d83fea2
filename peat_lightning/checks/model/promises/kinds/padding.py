"""The outputs do not depend on what lies under the mask."""

from collections.abc import Iterator
from functools import partial

import torch

from peat_lightning.checks.model.calling import real_positions
from peat_lightning.checks.model.promises.pairs import CallPair, ModelCall, Untried, View, span
from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.subject import DECODER, Batch, ModelUnderTest

_PADDING = 3


def pairs(subject: ModelUnderTest, batch: Batch) -> Iterator[CallPair]:
    if not subject.mask:
        raise Untried("it takes no mask that we know, such as attention_mask or key_padding_mask")
    # Another model may read only the lengths from its mask, unless its batch shows otherwise.
    real = real_positions(subject.given)
    sides = ("left", "right") if subject.is_hugging_faces or (real is not None and not real[:, 0].all()) else ("right",)
    for side, rows in ((side, rows) for rows in (slice(None), [0]) for side in sides):
        chosen = subject.rows(batch, rows)
        count, length = chosen[subject.source].shape[:2]
        is_padding = torch.zeros(count, length, dtype=torch.bool, device=chosen[subject.source].device)
        is_padding[0, : min(_PADDING, length - 1)] = True
        is_padding = is_padding if side == "left" else is_padding.flip(1)
        first = subject.with_padding(
            subject.changed(chosen, subject.source, is_padding, moves_special=True), is_padding
        )
        masks = {length: ~is_padding}
        if subject.has_decoder:
            masks = span(count, chosen[DECODER].shape[1]).masks | masks  # type: ignore[operator]
        # A model that pools reads its first position, or a causal one its last.
        is_pooled_well = (side == "left") == bool(subject.is_causal and not subject.has_decoder)
        view = View(count, masks, list(range(count)) if is_pooled_well else None)
        second = ModelCall(partial(subject, subject.changed(first, subject.source, is_padding)), view)
        words = f"what the padding on the {side} holds changes" + ", in a batch of one" * (count == 1)
        yield CallPair(
            ModelCall(partial(subject, first), view),
            second,
            words,
            None if subject.has_decoder else (first, subject.source),
        )


PROMISE = Promise(
    "padding",
    "it reads its padding",
    "so a sample trains and generates otherwise in a padded batch",
    pairs=pairs,
    order=3,
)
