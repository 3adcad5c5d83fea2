"""The arithmetic that answers and budgets are computed in, whatever the user's global flags say."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from peat_lightning.support.flags import full_fp32
from peat_lightning.support.torch_names import without_autocast, without_libraries

_DENORMAL = 1e-40


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """No autocast, no TF32, no flushed denormals, and no convolution by a transform, which loses small elements."""
    with without_autocast(), full_fp32(device), without_libraries("cudnn", "nnpack"), keeping_denormals():
        yield


@contextmanager
def keeping_denormals() -> Iterator[None]:
    with ExitStack() as restore:
        if not torch.tensor(_DENORMAL, dtype=torch.float32, device="cpu").item():  # the flag cannot be read
            torch.set_flush_denormal(False)
            restore.callback(torch.set_flush_denormal, True)
        yield
