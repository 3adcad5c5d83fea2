"""Keeps our draws, and those of users' functions that we call, out of the run's random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

#: Its multiples pick a subsample with no draw. It is prime, so they do not line up with rows or channels.
SUBSAMPLE_STRIDE = 2_654_435_761


#: Of the CPU's generator, which a model on any device may draw from, and then of the device's own.
RandomState = tuple[Tensor, ...]


def _accelerators(device: torch.device) -> list[Any]:
    module = getattr(torch, device.type, None)
    return [module] if hasattr(module, "get_rng_state") else []


def random_state(device: torch.device) -> RandomState:
    return torch.get_rng_state(), *(module.get_rng_state(device) for module in _accelerators(device))


def has_drawn_since(state: RandomState, device: torch.device) -> bool:
    return not all(map(torch.equal, state, random_state(device)))


def seeded_state(device: torch.device) -> RandomState:
    devices = [torch.device("cpu"), *(device for _ in _accelerators(device))]
    return tuple(torch.Generator(own).manual_seed(0).get_state() for own in devices)


def _set_state(state: RandomState, device: torch.device) -> None:
    torch.set_rng_state(state[0])
    for module, own in zip(_accelerators(device), state[1:], strict=False):
        module.set_rng_state(own, device)


@contextmanager
def own_randomness(device: torch.device, state: RandomState | None = None) -> Iterator[None]:
    """Whatever is drawn in here, the run's random numbers go on as if nothing had been. It draws from `state`."""
    before = random_state(device)
    try:
        if state is not None:
            _set_state(state, device)
        yield
    finally:
        _set_state(before, device)


def own_generator(seed: int = 0) -> torch.Generator:
    """After `manual_seed(0)`, a user's tensors are the first draws of seed 0. A dO that equals its input cancels."""
    return torch.Generator().manual_seed(0x9E3779B9 + seed)
