"""Cuts large tensors into tiles, so that memory follows the tile and the work stays in the cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

Where = tuple[slice, ...]
#: In elements. An accelerator needs larger tiles, to spread the cost of a launch.
HOST_TILE, ACCELERATOR_TILE = 2**20, 2**24


def tile_size(device: torch.device) -> int:
    return HOST_TILE if device.type == "cpu" else ACCELERATOR_TILE


def blocks(shape: Sequence[int], most: int) -> Iterator[Where]:
    """Runs of consecutive elements in row-major order, each of at most `most`."""
    if math.prod(shape) <= most:
        yield tuple(slice(0, size) for size in shape)
    elif (inner := math.prod(shape[1:])) <= most:
        rest, step = tuple(slice(0, size) for size in shape[1:]), most // inner
        yield from ((slice(start, min(start + step, shape[0])), *rest) for start in range(0, shape[0], step))
    else:
        yield from ((slice(index, index + 1), *rest) for index in range(shape[0]) for rest in blocks(shape[1:], most))


def flat_positions(indices: Tensor, where: Where, shape: Sequence[int]) -> Tensor:
    """From flat indices in a tile to those in the whole."""
    positions, stride = torch.zeros_like(indices), 1
    for part, size in zip(reversed(where), reversed(shape), strict=True):
        positions += (indices % (part.stop - part.start) + part.start) * stride
        indices, stride = indices // (part.stop - part.start), stride * size
    return positions


class Cut(NamedTuple):
    """Along it, some work falls into `length` parts that are computed apart from each other."""

    length: int
    #: Its dimension in each tensor that it runs through. A part may span several indices there, as grouped heads do.
    dims: Mapping[str, int]
    #: Settings that must equal the number of parts.
    counted_by: tuple[str, ...] = ()


class Grid:
    """Halves the parts until no tensor's tile is over `most` elements, as far as the cuts reach. The first cut is the
    outermost loop. A cell has a range of parts for each cut.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]], cuts: Sequence[Cut], most: int) -> None:
        self.shapes, self.cuts = shapes, cuts
        self._steps = [cut.length for cut in cuts]
        while halvable := [
            index
            for index, cut in enumerate(cuts)
            if self._steps[index] > 1 and any(self.tile_elements(name) > most for name in cut.dims if name in shapes)
        ]:
            longest = max(halvable, key=self._steps.__getitem__)
            self._steps[longest] = math.ceil(self._steps[longest] / 2)
        self._ranges = [
            [range(start, min(start + step, cut.length)) for start in range(0, cut.length, step)]
            for cut, step in zip(cuts, self._steps, strict=True)
        ]

    def __iter__(self) -> Iterator[tuple[range, ...]]:
        return product(*self._ranges)

    def tile_elements(self, name: str) -> int:
        return math.prod(part.stop for part in self.where(name, [range(step) for step in self._steps]))

    def where(self, name: str, cell: Sequence[range]) -> Where:
        where = [slice(0, size) for size in self.shapes[name]]
        for cut, parts in zip(self.cuts, cell, strict=True):
            if (dim := cut.dims.get(name)) is not None:
                width = self.shapes[name][dim] // cut.length
                where[dim] = slice(parts.start * width, parts.stop * width)
        return tuple(where)

    def cells_sharing(self, name: str) -> int:
        """How many cells have the same tile of this tensor."""
        return math.prod(len(parts) for cut, parts in zip(self.cuts, self._ranges, strict=True) if name not in cut.dims)
