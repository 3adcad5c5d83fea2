"""Our own draws, which never touch the run's random numbers."""

import torch

#: Its multiples pick a subsample with no draw. It is prime, so they do not line up with rows or channels.
SUBSAMPLE_STRIDE = 2_654_435_761


def private_generator(seed: int = 0) -> torch.Generator:
    """After `manual_seed(0)`, a user's tensors are the first draws of seed 0. A dO that equals its input cancels."""
    return torch.Generator().manual_seed(0x9E3779B9 + seed)
