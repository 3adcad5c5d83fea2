"""Keeps our draws, and those of users' functions that we call, out of the run's random numbers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

#: Its multiples pick a subsample with no draw. It is prime, so they do not line up with rows or channels.
SUBSAMPLE_STRIDE = 2_654_435_761


def own_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Whatever is drawn in here, the run's random numbers go on as if nothing had been."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def seeded_state(device: torch.device) -> Tensor:
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(0).get_state()


@contextmanager
def drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    """The draws that followed `state` are made again, without using up any more."""
    with own_randomness(device):
        torch.cuda.set_rng_state(state, device) if device.type == "cuda" else torch.set_rng_state(state)
        yield


def own_generator(seed: int = 0) -> torch.Generator:
    """After `manual_seed(0)`, a user's tensors are the first draws of seed 0. A dO that equals its input cancels."""
    return torch.Generator().manual_seed(0x9E3779B9 + seed)
