"""A causal model's loss is that of the next token."""

from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.training import loss_of

PROMISE = Promise(
    "loss",
    "its loss is not that of the next token",
    "so it trains on another task than it is used for",
    measure=loss_of,
    order=6,
)
