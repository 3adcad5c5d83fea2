"""Activation checkpointing leaves the gradients as they are."""

from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.training import checkpointing_of

PROMISE = Promise(
    "checkpointing",
    "checkpointing changes its gradients",
    "so it trains otherwise with that on",
    measure=checkpointing_of,
    order=7,
)
