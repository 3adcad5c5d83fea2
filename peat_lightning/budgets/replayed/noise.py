"""Gaussian noise, cut from a pool: to draw it afresh for each call would cost more than the replay."""

import torch
from torch import Tensor

from peat_lightning.support.randomness import private_generator

_LEAST_SLACK, _MOST_SLACK = 2**12, 2**19


class NoisePool:
    """For one batch of draws. What a draw gets at a site follows from the seed, whatever batch it is in."""

    def __init__(self, seed: int, draws: range, largest: int, strength: float = 1.0) -> None:
        self.draws, self.strength = len(draws), strength
        self._seed, self._numbers, self._largest = seed, draws, largest
        self._pools: dict[tuple[torch.device, float | None], Tensor] = {}
        self.at(0)

    def at(self, *site: float, stride: tuple[int, ...] = ()) -> None:
        """Says which value gets the next noise. It is laid out as that value was taped, so one pass combines them."""
        self._site, self._stride = hash((self._seed, *site)), stride

    def scaled(self, values: Tensor, unit: float, in_place: bool = False) -> Tensor:
        """`values` with a relative error of about `unit`. An infinity stays as it is."""
        factor = self._cut(values, unit)
        if values.is_complex():
            return values * torch.complex(factor, self._cut(values, unit) - 1)
        return values.mul_(factor) if in_place and len(values) == self.draws else values * factor

    def shifted(self, values: Tensor, spread: Tensor | float, in_place: bool = False) -> Tensor:
        """`values` with an error of about `spread`."""
        noise = self._cut(values, None)
        if values.is_complex():
            noise = torch.complex(noise, self._cut(values, None))
        if not isinstance(spread, Tensor):
            return values.add(noise, alpha=spread)
        spread = spread.to(values.dtype.to_real())
        return (values.addcmul_ if in_place and len(values) == self.draws else values.addcmul)(noise, spread)

    def per_draw(self, like: Tensor) -> Tensor:
        """One number for each draw, shaped to multiply `like`."""
        return self._cut(like.new_empty((1,) * like.dim()), None)

    def _cut(self, like: Tensor, unit: float | None) -> Tensor:
        strides, size = [0] * (like.dim() - 1), 1
        taped = self._stride if len(self._stride) == len(strides) else range(len(strides), 0, -1)
        for axis in sorted(range(len(strides)), key=taped.__getitem__):
            strides[axis] = size
            size *= max(like.shape[axis + 1], 1)
        if size > self._largest:
            self._largest = size
            self._pools.clear()
        pool, self._site = self._pool(like.device, unit), hash((self._site, 1))
        start = (self._site >> 16) % (pool.shape[1] - size)
        return pool.as_strided((self.draws, *like.shape[1:]), (pool.shape[1], *strides), start)

    def _pool(self, device: torch.device, unit: float | None) -> Tensor:
        """A row of unit noise for each draw, or with a `unit` the factors that it makes of it."""
        if (device, unit) not in self._pools and unit is not None:
            self._pools[device, unit] = self._pool(device, None).mul(unit).add_(1)
        elif (device, unit) not in self._pools:
            length = self._largest + min(max(2 * self._largest, _LEAST_SLACK), _MOST_SLACK)
            pool = torch.empty(self.draws, length, dtype=torch.float32, device="cpu")  # the same on every device
            for row, number in zip(pool, self._numbers, strict=True):
                row.normal_(std=self.strength, generator=private_generator(hash((self._seed, number, 1)) % 2**31))
            self._pools[device, unit] = pool.to(device).to(torch.get_default_dtype())
        return self._pools[device, unit]
