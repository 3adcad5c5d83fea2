"""A model that cannot be judged in the free memory is refused at once, and not after minutes."""

import torch
from torch import nn

from peat_lightning.budgets.memory_limit import require_memory
from peat_lightning.checks.model.module_calls import ModuleCallRecorder

#: In bytes, for the whole's replay in FP64: for each element of a module's outputs, and of the largest weight.
#: Both are a little below what SmolLM2 takes, so that no check is refused that would fit.
_ACTIVATION_BYTES, _GRADIENT_BYTES = 12, 16
_FEWER_BLOCKS = "build it with fewer blocks, which shows the same faults"


def require_memory_for_copies(model: nn.Module, device: torch.device) -> None:
    sizes = [
        (parameter.numel(), parameter.nbytes) for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)
    ]
    copy = sum(nbytes for _, nbytes in sizes)
    needed = copy + max(copy, _GRADIENT_BYTES * max((count for count, _ in sizes), default=0))
    require_memory(needed, device, "model", _FEWER_BLOCKS)


def require_memory_for_the_whole(reference: ModuleCallRecorder, device: torch.device) -> None:
    """The first run has shown how large the activations are."""
    outputs = {
        id(t): t.numel()
        for module_call in reference.module_calls.values()
        for t in module_call.returned.tensors.values()
    }
    require_memory(_ACTIVATION_BYTES * sum(outputs.values()), device, "batch", "give fewer or shorter rows")
