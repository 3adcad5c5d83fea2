"""Whether a model's plain run fits on one device, and its tensors on the disk. That is known before the first step."""

import shutil
from pathlib import Path

import psutil
import torch
from torch import nn

from peat_lightning.budgets.memory_limit import free_bytes
from peat_lightning.checks.training.trace import Mode, Sizes
from peat_lightning.step.distributed import shape_of
from peat_lightning.support.messages import PeatError, format_bytes

#: In copies of the trained weights: those, their gradients, our copy of these, and Adam's two moments.
_PLAIN_COPIES = 5
#: Three steps store each gradient twice and each weight once, after the first weights.
_STORED_COPIES = 10
#: The rest is left for activations.
_SHARE = 0.6
#: More than this takes longer to write and read than to sketch.
_MOST_STORED = 2**34


def sizes_of(model: nn.Module, device: torch.device) -> Sizes:
    parameters = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    sizes = [
        (parameter.requires_grad, torch.Size(shape_of(parameter)).numel() * parameter.element_size())
        for parameter in parameters
    ]
    held = sum(
        parameter.nbytes
        for parameter in parameters
        if parameter.device.type == device.type and type(parameter) is nn.Parameter
    )
    trained, frozen = (sum(size for trains, size in sizes if trains is wanted) for wanted in (True, False))
    return Sizes(trained, frozen, free_bytes(device) + held, psutil.virtual_memory().total * (device.type != "cpu"))


def memory_shortage(needed: int, memory: int, ranks: int, what: str) -> str | None:
    """`needed` is a lower bound, so nothing is refused that would fit."""
    if needed > memory * ranks:
        where = f"each of the {ranks} ranks has" if ranks > 1 else "there is"
        return (
            f"this run will not fit: {what} alone take {format_bytes(needed)}, and {where} {format_bytes(memory)}; "
            "run the check where you train, or give --shrink"
        )
    return None


def fitting(mode: Mode, sizes: Sizes, ranks: int, folder: Path) -> Mode:
    needed = 2 * sizes.trained + sizes.frozen
    if lack := memory_shortage(needed, sizes.memory + sizes.spill, ranks, "its weights and their gradients"):
        raise PeatError(lack)
    is_too_large = _PLAIN_COPIES * sizes.trained + sizes.frozen > _SHARE * sizes.memory
    if ranks > 1 and (is_too_large or sizes.needs_its_ranks):
        return mode._replace(shares_ranks=True, sketches=True)
    stored = _STORED_COPIES * sizes.trained + sizes.frozen
    return mode._replace(
        sketches=mode.sketches or is_too_large or stored > min(shutil.disk_usage(folder).free / 2, _MOST_STORED)
    )
