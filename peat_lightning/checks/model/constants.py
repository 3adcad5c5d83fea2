"""A new model's ones and zeros hide bugs: a norm that forgets its weight, or anything behind a zeroed projection."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from peat_lightning.checks.model.model_pair import Side
from peat_lightning.support.randomness import private_generator

_SHARE = 0.25


def constant_parameters(reference: Side, changed: Side) -> list[str]:
    """Only those that both models train under one name, so that an optimizer would move them alike."""
    trained = changed.trained & reference.trained
    return [name for name in changed.tensors if name in trained and _is_new(reference, name)]


def _is_new(side: Side, name: str) -> bool:
    values = side.tensors[name].detach()
    if not (values.is_floating_point() and values.numel()):
        return False
    least, most = map(float, values.float().aminmax())
    return least == most and math.isfinite(most) and (values.numel() > 1 or most in (0, 1))


@contextmanager
def moved(names: list[str], reference: Side, changed: Side) -> Iterator[None]:
    """They are put back, since `change` may return a model of the user's own."""
    generator = private_generator()
    with ExitStack() as restore:
        for name in names:
            original = reference.tensors[name]
            value = float(original.detach().flatten()[0])
            scale = _SHARE * (abs(value) or math.prod(original.shape[1:]) ** -0.5)
            values = (
                torch.rand(original.shape, generator=generator, device="cpu").mul_(2).sub_(1).mul_(scale).add_(value)
            )
            for tensor in (original, changed.tensors[name]):
                restore.callback(_write, tensor, tensor.detach().clone())
            _write(original, values)
            _write(changed.tensors[name], original)
        yield


def _write(tensor: Tensor, values: Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(values)
    torch.clear_autocast_cache()
