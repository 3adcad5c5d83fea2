"""Judges a port's gradients against the original's, through the matching of their weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.budgets.thresholds import FURTHER, NOISE_MARGIN
from peat_lightning.checks.model.port.weights import Key, Matching, sketch_of
from peat_lightning.checks.model.rounding_noise import RoundingNoiseMode
from peat_lightning.checks.training.trace import Noise
from peat_lightning.ops.trees import named_tensors
from peat_lightning.step.module_calls import without_checkpointing
from peat_lightning.support.messages import one_line
from peat_lightning.support.randomness import private_generator

#: Runs a side, and gives its outputs that are compared.
Forward = Callable[[int], list[Tensor]]


class RaisesInBackward(Exception):
    """The port does."""


class JudgedGradient(NamedTuple):
    keys: Sequence[Key]
    #: The difference as a share of the limit, and of the original's gradient; and how long the port's is against that.
    used: float
    share: float
    factor: float


class PortGradients:
    def __init__(
        self, models: Sequence[nn.Module], batch: Any, forward: Forward, matching: Matching, steps: tuple[float, float]
    ) -> None:
        """`steps` are those of the coarsest dtype that is computed in, and that a table was rounded to."""
        self._models, self._batch, self._forward, self._matching = models, batch, forward, matching
        self._step, self._table_step = steps
        self._weights = {
            (side, name): parameter for side, model in enumerate(models) for name, parameter in model.named_parameters()
        }
        trains = {key for key, weight in self._weights.items() if weight.requires_grad}
        self._groups = [group for group in matching.groups if trains.issuperset(group)]
        self._constants = [key for key in matching.constant if key in trains]
        self._wanted = {*self._constants, *(key for group in self._groups for key in group)}
        given = (tensor for tensor in named_tensors(batch, "").values() if tensor.requires_grad)
        self._inputs = {f"input {index}": tensor for index, tensor in enumerate(given)}
        self._groups += [[(0, name), (1, name)] for name in self._inputs]

    def judged(self) -> list[JudgedGradient]:
        """Rounding alone can flip a ReLU or a router. So before a difference stands, two larger draws look for one."""
        original = self._sketches(0)
        try:
            port = self._sketches(1)
        except Exception as error:
            raise RaisesInBackward(one_line(error)[:300]) from error
        draws = [self._sketches(0, Noise(seed, least_step=self._step)) for seed in (1, 2)]
        found = list(self._compared(original, port, draws, ()))
        if any(result.used > 1 for result in found) and self._step < 1e-6:
            further = [self._sketches(0, Noise(0, sign * FURTHER)) for sign in (1, -1)]
            found = list(self._compared(original, port, draws, further))
        return found

    def _sketches(self, side: int, noise: Noise | None = None) -> dict[Key, Tensor]:
        """A constant weight tells its elements by no value, so its gradient's values are sorted."""
        model, generator = self._models[side], private_generator()
        noisy = RoundingNoiseMode(model, [self._batch], noise, self._table_step) if noise else nullcontext()
        with torch.enable_grad(), without_checkpointing(), noisy:
            outputs = self._forward(side)
            draws = [torch.randn(output.shape, generator=generator, device="cpu").to(output) for output in outputs]
            total = sum(
                ((output * draw).nan_to_num(0, 0, 0).sum() for output, draw in zip(outputs, draws, strict=True)),
                torch.zeros(()),
            )
            keys = [key for key in self._wanted if key[0] == side]
            leaves = [*(self._weights[key] for key in keys), *self._inputs.values()]
            gradients = list(
                torch.autograd.grad(total, leaves, allow_unused=True)
                if total.requires_grad and leaves
                else [None] * len(leaves)
            )
        found = {}
        for key, weight in zip([*keys, *((side, name) for name in self._inputs)], leaves, strict=True):
            gradient = torch.zeros_like(weight) if (computed := gradients.pop(0)) is None else computed.to_dense()
            if key[1] in self._inputs:
                found[key] = gradient.reshape(-1).cpu().double()
                continue
            is_constant = key in self._constants
            found[key] = (
                _sorted([gradient]) if is_constant else sketch_of(gradient, weight, self._matching.masks.get(key))
            )
        return found

    def _compared(
        self,
        original: Mapping[Key, Tensor],
        port: Mapping[Key, Tensor],
        draws: Sequence[Mapping[Key, Tensor]],
        further: Sequence[Mapping[Key, Tensor]],
    ) -> Iterator[JudgedGradient]:
        def judge(keys: Sequence[Key], join: Callable[[list[Tensor]], Tensor]) -> JudgedGradient:
            def of(table: Mapping[Key, Tensor]) -> Tensor:
                return join([table[key] for key in keys if key in table])

            ours, size = of(original), float(of(original).norm())
            limit = NOISE_MARGIN * max(self._step * size, *(float((of(draw) - ours).norm()) for draw in draws), 1e-30)
            limit = max([limit, *(2 * float((of(draw) - ours).norm()) for draw in further)])
            apart = float((of(port) - ours).norm().nan_to_num(torch.inf))
            return JudgedGradient(keys, apart / limit, apart / (size or 1), float(of(port).norm()) / (size or 1))

        yield from (judge(group, lambda parts: torch.stack(parts).sum(0)) for group in self._groups)
        left = [[key for key in self._constants if key[0] == side] for side in (0, 1)]
        for key in list(left[0]):
            fitting = (judge((key, other), _sorted) for other in left[1] if len(port[other]) == len(original[key]))
            if (best := min(fitting, key=lambda result: result.used, default=None)) and best.used <= 1:
                left[0].remove(key)
                left[1].remove(best.keys[1])
                yield best
        # Those that are left may be fused, or wrong.
        if left[0] and sum(len(original[key]) for key in left[0]) == sum(len(port[key]) for key in left[1]):
            yield judge([*left[0], *left[1]], _sorted)


def _sorted(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.detach().reshape(-1).cpu().double() for part in parts]).sort().values
