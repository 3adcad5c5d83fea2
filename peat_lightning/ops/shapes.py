"""Shapes that several ops share: cropping, and the names of dimensions."""

from collections.abc import Sequence

from torch import Tensor


def crop(tensor: Tensor | None, sizes: Sequence[int]) -> Tensor | None:
    """The leading part of each of the first dimensions."""
    return None if tensor is None else tensor[tuple(slice(size) for size in sizes)].contiguous()


def row_axes(tensor: Tensor, columns: int) -> dict[str, int]:
    return {"row": tensor.numel() // columns, "column": columns}


def image_axes(tensor: Tensor, first: Sequence[str] = ("sample", "channel")) -> dict[str, int]:
    spatial = tensor.dim() - len(first)
    names = {1: ["position"], 2: ["row", "column"], 3: ["plane", "row", "column"]}.get(spatial, [])
    names = names or [f"dimension {len(first) + dim}" for dim in range(spatial)]
    return dict(zip([*first, *names], tensor.shape, strict=False))
