"""Moves a tensor, and its gradient, by about one rounding. How far that carries is the limit."""

from typing import Any

import torch
from torch import Tensor

from peat_lightning.checks.training.trace import Noise
from peat_lightning.step.distributed import is_sharded
from peat_lightning.support.flags import narrowing_flags
from peat_lightning.support.precisions import PRECISIONS
from peat_lightning.support.randomness import private_generator
from peat_lightning.support.tensors import is_real

_SPARE = 2**16
_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def precision_of(tensor: Tensor, *, in_convolution: bool = False) -> str:
    """Convolutions have a switch of their own."""
    flags = narrowing_flags(tensor.device, tensor.dtype) if tensor.dtype == torch.float32 else {}
    narrow = (precision for flag, precision in flags.items() if in_convolution or "matmul" in flag)
    return _NAMES.get(tensor.dtype) or next(narrow, "fp32")


def step_of(precision: str) -> float:
    return 2 * PRECISIONS[precision].unit if precision in PRECISIONS else torch.finfo(torch.float32).eps


class NoiseInjector:
    def __init__(self, noise: Noise) -> None:
        self._noise, self._generator = noise, private_generator(noise.seed)
        #: Each tensor takes a stretch of these, since drawing anew would cost as much as the model.
        self._draws = torch.empty(0, device="cpu")

    def with_noise(self, value: Any) -> Any:
        """Of a tuple only the first item is an activation. The others are mostly caches and tables."""
        if type(value) is tuple and value:
            return self.with_noise(value[0]), *value[1:]
        if not (isinstance(value, Tensor) and is_real(value) and value.layout == torch.strided and not value.is_nested):
            return value
        if is_sharded(value):  # the next plain tensor is moved
            return value
        return _AddNoise.apply(value, self)

    def moved(self, tensor: Tensor) -> Tensor:
        if len(self._draws) < tensor.numel() + _SPARE:
            count = 2 * tensor.numel() + _SPARE
            self._draws = torch.randn(count, generator=self._generator, dtype=torch.float32, device="cpu")
        self._draws = self._draws.to(tensor.device)
        start = int(torch.randint(len(self._draws) - tensor.numel(), (), generator=self._generator, device="cpu"))
        step = torch.finfo(torch.float64).eps if tensor.dtype == torch.float64 else step_of(precision_of(tensor))
        size = self._noise.size * max(step, self._noise.least_step)
        draws = self._draws[start : start + tensor.numel()].view(tensor.shape)
        moved = torch.addcmul(tensor, tensor, draws, value=size, out=torch.empty_like(tensor))
        return moved if moved.sum(dtype=torch.float32).isfinite() else moved.where(moved.isfinite(), tensor)


class _AddNoise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, injector: NoiseInjector) -> Tensor:
        ctx.injector = injector
        return injector.moved(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():  # a penalty on the gradient differentiates it again
            return ctx.injector.with_noise(gradient), None
        return ctx.injector.moved(gradient), None
