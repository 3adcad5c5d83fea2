"""Where a collator packs several documents into a row, a change in one must move no other's loss."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from peat_lightning.checks.training.batches import Batch, Window
from peat_lightning.step.determinism import without_dropout_rates
from peat_lightning.verdict.variations.integers import IGNORED


def leak_between_documents(trainer: Any, windows: Sequence[Window]) -> str | None:
    """`trainer` is a copy. A leak is a gradient where there must be none at all, so it needs no limit."""
    packed = (_first_document(*own) for window in windows for own in zip(window.parts, window.samples, strict=True))
    if (found := next(filter(None, packed), None)) is None or not hasattr(trainer.model, "get_input_embeddings"):
        return None
    (batch, row, length), model, embedded = found, trainer.model.train(), []
    labels = torch.full_like(batch["labels"], IGNORED)
    labels[row, length + 1 :] = batch["labels"][row, length + 1 :]  # the next one's first token follows from the last
    changed = batch["input_ids"].clone()
    changed[row, :length] = (
        changed[row, :length]
        .roll(1)
        .where(changed[row, :length].roll(1) != changed[row, :length], changed[row, length])
    )
    ExitStack().enter_context(without_dropout_rates(model))
    vars(model.config).update({"output_router_logits": False} if hasattr(model.config, "output_router_logits") else {})
    if any(vars(trainer.args).get(f"{own}_checkpointing") for own in ("activation", "gradient")):
        model.config.use_cache = False  # as checkpointing has it

    def kept(_: Any, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def loss_on(tokens: Tensor) -> Tensor:
        inputs = {**batch, "input_ids": tokens, "labels": labels}
        return trainer.compute_loss(
            model, {k: v.to(trainer.args.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
        )

    with model.get_input_embeddings().register_forward_hook(kept):
        (loss := loss_on(batch["input_ids"])).backward(inputs=embedded[:1])
        if embedded[0].grad is None or not embedded[0].grad[row, :length].nan_to_num().any():
            return None
        with torch.no_grad():
            moved = loss_on(changed)
    mask = batch.get("attention_mask")
    why = (
        "; an attention_mask of all ones turns packing off"
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask[row].all()
        else ""
    )
    return (
        "packed documents attend to each other: when only the first one's tokens change, "
        f"the others' loss moves from {loss.item():.6g} to {moved.item():.6g}{why}"
    )


def _first_document(batch: Batch, samples: list[Any]) -> tuple[Batch, int, int] | None:
    """A row that holds more than one, and the length of its first."""
    tokens, labels, positions = (batch.get(name) for name in ("input_ids", "labels", "position_ids"))
    if not (
        isinstance(tokens, Tensor) and isinstance(labels, Tensor) and tokens.dim() == 2 and labels.shape == tokens.shape
    ):
        return None
    starts = []
    if isinstance(positions, Tensor) and positions.shape == tokens.shape:
        starts = (
            ((positions[:, 1:-1] == 0) & (positions[:, 2:] == 1))
            .nonzero()
            .add(torch.tensor([0, 1], device=tokens.device))
            .tolist()
        )
    lengths = [len(own["input_ids"]) for own in samples if hasattr(own, "keys") and "input_ids" in own]
    if len(tokens) == 1 < len(lengths) and sum(lengths) == tokens.numel():
        starts.append([0, lengths[0]])
    real = (own for own in starts if (labels[own[0], own[1] + 1 :] != IGNORED).any() and not _is_padding(batch, *own))
    return next(((batch, row, length) for row, length in real), None)


def _is_padding(batch: Batch, row: int, length: int) -> bool:
    mask = batch.get("attention_mask")
    return isinstance(mask, Tensor) and mask.dim() == 2 and not mask[row, :length].any()
