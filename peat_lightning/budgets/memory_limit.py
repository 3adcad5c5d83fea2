"""A check that would not fit the device's memory is refused before it starts."""

import math
from pathlib import Path

import psutil
import torch

from peat_lightning.support.messages import PeatError, format_bytes

#: A smaller need is not worth asking the system about.
_NEGLIGIBLE = 2**28
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class TooLarge(PeatError):
    """The call cannot be judged in the memory that is free."""


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(min(psutil.virtual_memory().available, _left_in_container()))
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def require_memory(needed: int, device: torch.device, what: str = "call", remedy: str = "give fewer rows") -> None:
    if needed > _NEGLIGIBLE and needed > (free := free_bytes(device)):
        raise TooLarge(
            f"judging this {what} takes about {format_bytes(needed)}, and {device} has {format_bytes(free)} free; "
            f"a {what} of {100 * free / needed:.2g}% of its size would fit, so {remedy}, or another device"
        )


def _left_in_container() -> float:
    """Past its limit the process is killed, however much the host has."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else "max"
    return max(int(limit) - psutil.Process().memory_info().rss, 0) if limit.isdigit() else math.inf
