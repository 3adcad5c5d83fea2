"""Where in a tensor the elements that are over budget lie."""

from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

_BLOCKS = (256, 128, 64, 32, 16, 8)
_MAP_SHAPE = (64, 128)


class Place(NamedTuple):
    text: str
    everywhere: bool = False
    #: Whether it keeps to a few indices of some dimension.
    confined: bool = False


def locate(over: Tensor, live: Tensor, axes: dict[str, int]) -> Place:
    """`live` marks the elements that any term went into. Padding can be neither right nor wrong."""
    over = over.reshape(list(axes.values()))
    live = live.reshape(over.shape) | over
    count = int(over.count_nonzero())
    share = count / int(live.count_nonzero())
    if count == 1 and over.numel() > 1:
        index = ", ".join(f"{name} {int(i)}" for name, i in zip(axes, over.nonzero()[0], strict=True))
        return Place(f"in one element ({index})")
    parts = [part for dim, name in enumerate(axes) if (part := _along(name, _hit(over, dim), _hit(live, dim), count))]
    if parts:
        return Place("only in " + " and ".join(parts), confined=True)
    if share > 0.5:
        return Place("everywhere", everywhere=True)
    return Place(f"in {count} scattered elements ({100 * share:.2g}%)")


def _hit(mask: Tensor, dim: int) -> np.ndarray:
    return mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1).cpu().numpy()


def _along(name: str, hit: np.ndarray, live: np.ndarray, count: int) -> str | None:
    indices, size = np.flatnonzero(hit), len(hit)
    if 2 * len(indices) > live.sum():
        return None
    unbroken = indices[-1] - indices[0] + 1 == len(indices)
    if unbroken and indices[-1] == size - 1:
        if len(indices) == 1:
            return f"the last {name}"
        # Many sizes of block leave the same tail, so the guess names all of them.
        blocks = [2**power for power in range(2, 14) if indices[0] % 2**power == 0 and len(indices) < 2**power]
        sizes = " or ".join(map(str, blocks)) if len(blocks) < 3 else f"{blocks[0]} to {blocks[-1]}"
        guess = f" (perhaps the tail after blocks of {sizes})" if blocks else ""
        return f"the last {len(indices)} of {size} {name}s{guess}"
    if unbroken:
        return f"{name} {indices[0]}" if len(indices) == 1 else f"{name}s {indices[0]} to {indices[-1]}"
    for block in _BLOCKS:
        if len(indices) >= 3 and len(set(indices % block)) == 1:
            return f"{name}s {indices[0]}, {indices[1]} and others that lie a multiple of {block} apart"
    if count < 4 * len(indices):  # so few elements would leave most indices free by chance
        return None
    return f"{name}s {', '.join(map(str, indices))}" if len(indices) <= 4 else f"{len(indices)} of {size} {name}s"


class ErrorMap(NamedTuple):
    """The share of its budget that the worst element of each cell uses."""

    cells: np.ndarray
    rows: tuple[str, int]
    columns: tuple[str, int]


def error_map(used: Tensor, axes: dict[str, int]) -> ErrorMap:
    """Over the first two dimensions, with the worst of any others."""
    named = list(axes.items())
    rows, columns = [("", 1), ("", 1), *named][-2:] if len(named) < 2 else named[:2]
    flat = used.reshape(rows[1], columns[1], -1).amax(2)
    shape = min(rows[1], _MAP_SHAPE[0]), min(columns[1], _MAP_SHAPE[1])
    return ErrorMap(F.adaptive_max_pool2d(flat[None], shape)[0].clamp(max=6e4).half().cpu().numpy(), rows, columns)
