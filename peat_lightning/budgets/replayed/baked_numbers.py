"""Noise for the numbers that a reference takes out of its tensors and puts back in."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from peat_lightning.budgets.replayed.noise import NoisePool
from peat_lightning.budgets.taped.calls import TapedCall
from peat_lightning.budgets.taped.memory import leaves, mapped
from peat_lightning.budgets.taped.replay import evaluate_draws

_NUDGES = {torch.float64: 2.0**-20, torch.float32: 2.0**-10}


class BakedNumbers:
    """A Python float from `.item()` was rounded, and so is every number computed from it, out of the tape's sight.

    Any later number that does not look typed in is taken to be as doubtful as the worst of them.
    """

    def __init__(self, noise: NoisePool) -> None:
        self._noise = noise
        self._doubt: Tensor | None = None
        self._items: set[float] = set()

    def note(self, number: float, drawn: Tensor) -> None:
        doubt = (drawn.flatten() / number - 1).abs().nan_to_num_(0.0, 0.0).clamp_(max=1).cpu()
        self._items.add(abs(number))
        if self._noise.strength == 1 and doubt.any():
            self._doubt = doubt if self._doubt is None else torch.maximum(self._doubt, doubt)

    def doubted(self, call: TapedCall, operands: list[Tensor], values: list[Tensor]) -> list[Tensor]:
        if self._doubt is None:
            return values
        if call.literal:
            return [values[0] * (1 + self._error(float(values[0].flatten()[0]), values[0]))]
        for number in dict.fromkeys(filter(self._is_computed, leaves(float, call.arguments))):
            arguments = mapped(partial(_nudged, number), float, call.arguments)
            nudged, plain = evaluate_draws(replace(call, arguments=arguments), operands), evaluate_draws(call, operands)
            for index in (index for index, value in enumerate(values) if value.is_floating_point()):
                slope = ((nudged[index] - plain[index]) / _NUDGES[values[index].dtype]).nan_to_num_(0.0, 0.0, 0.0)
                values[index] = values[index] + slope * self._error(number, values[index])
        return values

    def _is_computed(self, number: float) -> bool:
        return abs(number) in self._items or float(f"{number:.5g}") != number

    def _error(self, number: float, like: Tensor) -> Tensor:
        assert self._doubt is not None
        self._noise.at(0 if math.isnan(number) else number, 0, 0, 0)
        error = self._doubt * self._noise.per_draw(self._doubt).sign()
        return error.to(like.device).view(-1, *[1] * (like.dim() - 1))


def _nudged(chosen: float, number: float) -> float:
    return number * (1 + _NUDGES[torch.get_default_dtype()]) if number == chosen else number
