"""A model that cannot be judged in the free memory is refused at once, and not after minutes."""

import torch
from torch import nn

from peat_lightning.budgets.room import require_room
from peat_lightning.checks.model.visits import Watcher

#: In bytes, for the whole's replay in FP64: for each element of a module's outputs, and of the largest weight.
#: Both are a little below what SmolLM2 takes, so that no check is refused that would fit.
_ACTIVATION_BYTES, _GRADIENT_BYTES = 12, 16
_FEWER_BLOCKS = "build it with fewer blocks, which shows the same faults"


def require_room_for_copies(model: nn.Module, device: torch.device) -> None:
    sizes = [(own.numel(), own.nbytes) for own in model.parameters() if not nn.parameter.is_lazy(own)]
    copy = sum(nbytes for _, nbytes in sizes)
    needed = copy + max(copy, _GRADIENT_BYTES * max((count for count, _ in sizes), default=0))
    require_room(needed, device, "model", _FEWER_BLOCKS)


def require_room_for_the_whole(reference: Watcher, device: torch.device) -> None:
    """The first run has shown how large the activations are."""
    outputs = {id(t): t.numel() for visit in reference.visits.values() for t in visit.returned.tensors.values()}
    require_room(_ACTIVATION_BYTES * sum(outputs.values()), device, "batch", "give fewer or shorter rows")
