"""Gaussian noise, cut from a pool: to draw it afresh for each call would cost more than the replay."""

import random

import torch
from torch import Tensor

from peat_lightning.budgets.taped.memory import real

_LEAST_SLACK, _MOST_SLACK = 2**15, 2**19


class Noise:
    """For one batch of draws at a time. It has its own generators, and goes when the draws are done."""

    def __init__(self, seed: int, draws: int, largest: int, strength: float = 1.0) -> None:
        self.draws, self.strength = draws, strength
        self._random = random.Random(seed)
        self._slack = min(max(16 * largest, _LEAST_SLACK), _MOST_SLACK)
        self._largest = largest
        self._pools: dict[tuple[torch.device, float | None], Tensor] = {}

    def next_batch(self) -> None:
        """Cuts that mostly overlap would have the same sum in every draw."""
        if 4 * self.draws * self._largest > self._slack:
            self._pools.clear()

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
        spread = spread.to(real(values.dtype))
        return (
            values.addcmul_(noise, spread) if in_place and len(values) == self.draws else values.addcmul(noise, spread)
        )

    def per_draw(self, like: Tensor) -> Tensor:
        """One number for each draw, shaped to multiply `like`."""
        return self._cut(like.new_empty((1,) * like.dim()), None)

    def _cut(self, like: Tensor, unit: float | None) -> Tensor:
        """Laid out as `like` is, so that one pass in order combines them."""
        strides, size = [0] * (like.dim() - 1), 1
        for axis in sorted(range(like.dim() - 1), key=like.stride()[1:].__getitem__):
            strides[axis] = size
            size *= max(like.shape[axis + 1], 1)
        if size > self._largest:
            self._largest = size
            self._pools.clear()
        pool = self._pool(like.device, unit)
        start = self._random.randrange(len(pool) - self.draws * size)
        return pool.as_strided((self.draws, *like.shape[1:]), (size, *strides), start)

    def _pool(self, device: torch.device, unit: float | None) -> Tensor:
        """Unit noise, or with a `unit` the factors that it makes of it."""
        if (device, unit) not in self._pools:
            if unit is None:
                generator = torch.Generator(device).manual_seed(self._random.getrandbits(63))
                pool = torch.empty(self.draws * self._largest + self._slack, dtype=torch.float32, device=device)
                pool = pool.normal_(std=self.strength, generator=generator).to(torch.get_default_dtype())
            else:
                pool = self._pool(device, None).mul(unit).add_(1)
            self._pools[device, unit] = pool
        return self._pools[device, unit]
