"""Programming errors: new values for a few elements of a tensor.

Draws come from `random.Random`, so a seed strikes the same elements on every device and leaves torch's RNG alone.
"""

from collections.abc import Sequence
from random import Random

import torch
from numpy.typing import ArrayLike
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def on_device(integers: ArrayLike, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """Without waiting for the device, so that a struck step does not stall a GPU."""
    return torch.as_tensor(integers, dtype=dtype, device="cpu").to(like.device, non_blocking=like.is_cuda)


def take(tensor: Tensor, positions: list[int]) -> Tensor:
    if len(positions) == 1:  # the default, which needs no index on the device
        return tensor[(*unravel(positions[0], tensor.shape), None)]
    return tensor.take(on_device(positions, tensor))


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """A row-major position as an index."""
    index = []
    for size in reversed(shape):
        position, within = divmod(position, size)
        index.append(within)
    return tuple(reversed(index))


def put(tensor: Tensor, indices: Sequence[tuple[int, ...]], values: Tensor) -> None:
    if len(indices) == 1:
        tensor[indices[0]] = values[0]
    else:
        tensor.index_put_(tuple(on_device(indices, tensor).T), values)


def _random_value(tensor: Tensor, positions: list[int], random: Random, bit: int | None) -> Tensor:
    return take(tensor, [random.randrange(tensor.numel()) for _ in positions])


def _stealthy_value(tensor: Tensor, positions: list[int], random: Random, bit: int | None) -> Tensor:
    values = tensor.flatten()
    deviation, mean = torch.std_mean(values.float(), correction=0)
    distance = (values.float() - mean).abs()
    # The nearest element always qualifies, whatever rounding or a NaN did to the deviation.
    near = values[~(distance > torch.maximum(deviation, distance.min()))]
    return _random_value(near, positions, random, bit)


def _zero(tensor: Tensor, positions: list[int], random: Random, bit: int | None) -> Tensor:
    return tensor.new_zeros(len(positions))


def _nan(tensor: Tensor, positions: list[int], random: Random, bit: int | None) -> Tensor:
    return tensor.new_full((len(positions),), torch.nan)


def _bitflip(tensor: Tensor, positions: list[int], random: Random, bit: int | None) -> Tensor:
    width, integer = 8 * tensor.element_size(), _INTEGERS[tensor.element_size()]
    bits = [random.randrange(width) if bit is None else bit for _ in positions]
    masks = [-(1 << chosen) if chosen == width - 1 else 1 << chosen for chosen in bits]
    flipped = take(tensor, positions).view(integer) ^ on_device(masks, tensor, integer)
    return flipped.view(tensor.dtype)


def flipped_bit(old: Tensor, new: Tensor) -> list[int]:
    """For each element, the bit in which the two differ."""
    integer, width = _INTEGERS[old.element_size()], 8 * old.element_size()
    return [(mask % 2**width).bit_length() - 1 for mask in (old.view(integer) ^ new.view(integer)).tolist()]


CORRUPTIONS = {"rv": _random_value, "rz": _zero, "rv_stealthy": _stealthy_value, "bitflip": _bitflip, "nan": _nan}
