"""Keeps our draws, and those of users' functions that we call, out of the run's random numbers."""

from contextlib import AbstractContextManager

import torch

#: Its multiples pick a subsample with no draw. It is prime, so they do not line up with rows or channels.
SUBSAMPLE_STRIDE = 2_654_435_761


def own_randomness(device: torch.device) -> AbstractContextManager[None]:
    """Whatever is drawn in here, the run's random numbers go on as if nothing had been."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
