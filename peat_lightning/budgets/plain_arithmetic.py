"""The arithmetic that answers and budgets are computed in, whatever the user's global flags say."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from peat_lightning.ops.running import full_fp32
from peat_lightning.torch_names import without_autocast, without_transformed_convolutions

_DENORMAL = 1e-40


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """No autocast, no TF32, no flushed denormals, and no convolution by a transform, which loses small elements."""
    with ExitStack() as inside:
        inside.enter_context(without_autocast())
        inside.enter_context(full_fp32(device))
        inside.enter_context(without_transformed_convolutions())
        if _flushes_denormals():
            torch.set_flush_denormal(False)
            inside.callback(torch.set_flush_denormal, True)
        yield


def _flushes_denormals() -> bool:
    """The flag cannot be read."""
    return not torch.tensor(_DENORMAL, dtype=torch.float32, device="cpu").item()
