"""A check that would not fit the device's memory is refused before it starts."""

import psutil
import torch

from peat_lightning.support.messages import PeatError, format_bytes

#: A smaller need is not worth asking the system about.
_NEGLIGIBLE = 2**28


class TooLarge(PeatError):
    """The call cannot be judged in the memory that is free."""


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_room(needed: int, device: torch.device) -> None:
    if needed > _NEGLIGIBLE and needed > (free := free_bytes(device)):
        raise TooLarge(
            f"judging this call takes about {format_bytes(needed)}, and {device} has {format_bytes(free)} free; "
            f"a call of {100 * free / needed:.2g}% of its size would fit, so give fewer rows, or another device"
        )
