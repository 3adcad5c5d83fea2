"""A Trainer's first global batches, in its own micro-batches and in one piece, with the triggers that they may lack."""

import copy
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from peat_lightning.support.messages import PeatError
from peat_lightning.support.torch_names import tree_leaves
from peat_lightning.verdict.variations.integers import IGNORED

SHORT = "a short last window"
Batch = Mapping[str, Any]


class Window(NamedTuple):
    parts: list[Batch]
    whole: Batch
    #: What the collator was given for each part.
    samples: list[list[Any]]
    trigger: str = ""


def windows(trainer: Any, steps: int, *, short: bool) -> list[Window]:
    """The first is as the Trainer makes it. The second has uneven label counts, and the last is short."""
    count, collate = trainer.args.gradient_accumulation_steps, trainer.data_collator
    stream, made = _micro_batches(trainer), []
    for step in range(steps):
        is_short = short and count > 1 and 0 < step == steps - 1
        samples, parts = map(list, zip(*islice(stream, (count + 1) // 2 if is_short else count), strict=True))
        window = Window(parts, _in_one_piece(parts, samples, collate, trainer), samples, SHORT * is_short)
        made.append(_uneven(window) if step == 1 and len(parts) > 1 else window)
    return made


def _micro_batches(trainer: Any) -> Iterator[tuple[list[Any], Batch]]:
    """A small data set is gone through again."""
    collate, given = trainer.data_collator, []

    def noting(samples: list[Any]) -> Batch:
        given.append(copy.deepcopy(samples))
        return collate(samples)

    trainer.data_collator = noting
    loader = trainer.get_train_dataloader()
    loader, trainer.data_collator = getattr(loader, "base_dataloader", loader), collate
    while True:
        batch = None
        for batch in loader:
            yield given.pop(0) if given else [], batch
        if batch is None:
            raise PeatError("the Trainer's data loader gives no batch; give it a train_dataset with samples")


def _in_one_piece(parts: list[Batch], samples: list[list[Any]], collate: Any, trainer: Any) -> Batch:
    """A collator that draws, as for masked words, would draw otherwise. Then its own micro-batches are joined."""
    if len(parts) == 1:
        return parts[0]
    repeats = all(
        own and _are_equal(part, collate(copy.deepcopy(own))) for part, own in zip(parts, samples, strict=True)
    )
    if repeats:
        return collate(copy.deepcopy([sample for own in samples for sample in own]))
    padding = getattr(getattr(trainer.model, "config", None), "pad_token_id", None) or 0
    joined: dict[str, Any] = {}
    for name, first in parts[0].items():
        values, fill = [part[name] for part in parts], IGNORED if "label" in name else padding * ("input_ids" in name)
        if isinstance(first, Tensor) and first.dim():
            shape = [max(sizes) for sizes in zip(*(own.shape[1:] for own in values), strict=True)]
            missing = (
                [n for have, want in zip(own.shape[:0:-1], shape[::-1], strict=True) for n in (0, want - have)]
                for own in values
            )
            joined[name] = torch.cat([F.pad(own, pads, value=fill) for own, pads in zip(values, missing, strict=True)])
        else:
            joined[name] = [item for own in values for item in own] if isinstance(first, list) else first
    return joined


def _are_equal(first: Batch, second: Batch) -> bool:
    pairs = zip(tree_leaves(dict(first)), tree_leaves(dict(second)), strict=False)
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs if isinstance(a, Tensor) and isinstance(b, Tensor))


def _uneven(window: Window) -> Window:
    """The first micro-batch loses two thirds of its labels. They are counted in order, so padding changes nothing."""
    labels = [batch.get("labels") for batch in (*window.parts, window.whole)]
    if not all(isinstance(own, Tensor) and own.dim() == 2 and own.dtype == torch.int64 for own in labels):
        return window
    valid = [own[own != IGNORED].cpu() for own in labels]  # type: ignore[index]
    if len(valid[0]) < 6 or not torch.equal(torch.cat(valid[:-1]), valid[-1]):
        return window

    def thinned(batch: Batch) -> Batch:
        order = (batch["labels"] != IGNORED).flatten().cumsum(0).view_as(batch["labels"])
        hidden = (order > len(valid[0]) // 3) & (order <= len(valid[0]))
        return {**batch, "labels": batch["labels"].masked_fill(hidden, IGNORED)}

    trigger = " and ".join(filter(None, ("uneven label counts", window.trigger)))
    return Window([thinned(window.parts[0]), *window.parts[1:]], thinned(window.whole), window.samples, trigger)
