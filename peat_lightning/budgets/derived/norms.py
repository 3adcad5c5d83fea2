"""The rounding budget of the norms, which differ only in which elements share a statistic and a parameter.

Each sees its input as four dimensions: (sample, group, channel in the group, position).
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.answer import answer
from peat_lightning.budgets.budget import FP32_UNIT, Budget, Terms
from peat_lightning.budgets.derived.rounding import Rounding
from peat_lightning.ops.builtin.norm import Norm, NormLayout
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT
from peat_lightning.ops.running import Pass

_PARAMETER_DIMS = (0, 3)
#: Equal terms round the same way in a serial sum: each by up to 0.72 u of a partial sum, half the whole on average.
_LEAN = 0.36
#: A budget's limit beyond the result's own rounding, its summation and its scale.
_Parts = tuple[Tensor, Tensor, Tensor]


class _Sum(NamedTuple):
    value: Tensor
    error: Tensor
    root: Tensor


def norm_terms(call: Call, whole: Call, rounding: Rounding) -> dict[str, Terms]:
    assert isinstance(call.op, Norm)
    layouts = call.op.layout(call), call.op.layout(whole)
    terms = _NormBudget(call, *layouts, rounding).terms(answer(call))
    if call.arguments.get("training") and call.op.written(call):
        terms |= _NormBudget(call, *layouts, rounding.of_state or rounding).running_statistics()
    return terms


class _NormBudget:
    def __init__(self, call: Call, layout: NormLayout, whole: NormLayout, rounding: Rounding) -> None:
        """`call` is a tile that holds whole statistics. `whole` is the layout of all tiles together."""
        self.call, self.layout, self.whole, self.rounding = call, layout, whole, rounding
        self.x = call.input.reshape(layout.shape)
        self.count = math.prod(layout.shape[dim] for dim in layout.dims)
        self.weight, self.bias = self._parameter("weight", 1.0), self._parameter("bias", 0.0)
        self._statistics()
        self.normalised = (self.x - self.mean) * self.rstd
        unit = rounding.unit
        # How far the mean moves the normalised values: from its sum, and from being held in the dtype.
        self.shift_summation = (self.mean_error + 4 * FP32_UNIT * self.mean.abs()) * self.rstd
        self.shift = self.shift_summation + 3 * unit * self.mean.abs() * self.rstd
        self.normalised_error = (3 * unit + self.rstd_error) * self.normalised.abs() + self.shift + rounding.step

    def terms(self, answers: Mapping[str, Tensor]) -> dict[str, Terms]:
        statistics = math.prod(self.whole.shape) // self.count if self.layout.dims else self.whole.shape[1]

        def budget(parts: Callable[..., _Parts], value: Tensor, *sums: Tensor) -> Budget:
            limit, summation, scale = (part.reshape(value.shape) for part in parts(*sums))
            return Budget(self.rounding.result(value).add_(limit), summation, scale, statistics)

        found = {OUTPUT: Terms(answers[OUTPUT], [], partial(budget, self._output))}
        if (grad_output := self.call.grad_output) is not None:
            gradient = grad_output.reshape(self.layout.shape)
            if "dA" in answers:
                found["dA"] = Terms(answers["dA"], [], partial(budget, partial(self._input_gradient, gradient)))
            if "dW" in answers:
                found["dW"] = Terms(answers["dW"], self._weight_sums(gradient), partial(budget, self._weight_gradient))
            if "dB" in answers:
                sums = _sums(gradient, _PARAMETER_DIMS)
                found["dB"] = Terms(answers["dB"], [sums], partial(budget, self._bias_gradient))
        return found

    def running_statistics(self) -> dict[str, Terms]:
        """Each as it is afterwards, and how far it may be off."""
        unit, momentum = self.rounding.unit, self.call["momentum"]
        variance = self.variance * self.count / max(self.count - 1, 1)
        errors = {
            "running_mean": self.mean_error + 4 * unit * self.mean.abs(),
            "running_var": (2 * self.rstd_error + 4 * unit) * (variance + self.call["eps"]),
        }
        after, found = Pass(self.call, writable=self.call.op.written(self.call)).call, {}
        for name in self.call.op.written(self.call):
            limit = momentum * errors[name].flatten() + 4 * unit * self.call[name].abs() + self.rounding.step
            found[name] = Terms.complete(after[name], Budget(limit, limit, after[name].abs()))
        return found

    def _parameter(self, name: str, absent: float) -> Tensor:
        value = self.call.arguments.get(name)
        return self.x.new_tensor(absent) if value is None else value.reshape(1, *self.layout.shape[1:3], 1)

    def _sum(self, sums: Tensor, count: int) -> _Sum:
        value, squares, sizes, pairs = sums
        root, equal_terms = squares.sqrt(), (pairs * count).sqrt_()
        error = self.rounding.fp32_sum(count, value, sizes, root)
        return _Sum(value, error.addcmul_(equal_terms, value.abs(), value=_LEAN * FP32_UNIT), root)

    def _mean(self, terms: Tensor) -> _Sum:
        return _Sum(*(part / self.count for part in self._sum(_sums(terms, self.layout.dims), self.count)))

    def _statistics(self) -> None:
        zero = self.x.new_zeros(())
        self.mean, self.mean_error, variance_error = zero, zero, zero
        if not self.layout.dims:
            self.mean, self.variance = self._parameter("running_mean", 0.0), self._parameter("running_var", 1.0)
        else:
            if self.layout.centred:
                self.mean, self.mean_error, _ = self._mean(self.x)
            self.variance, variance_error, _ = self._mean((self.x - self.mean).square_())
            # Welford's update loses precision in proportion to mean / spread. E[x^2] - E[x]^2 loses its square.
            variance_error += self.mean_error * (self.variance.sqrt() + self.mean_error)
        self.rstd = (self.variance + self.call["eps"]).rsqrt()
        self.rstd_error = variance_error * self.rstd.square() / 2 + 4 * FP32_UNIT

    def _output(self) -> _Parts:
        weight, scaled = self.weight.abs(), (self.weight * self.normalised).abs_()
        limit = weight * self.normalised_error + self.rounding.unit * (scaled + self.bias.abs())
        summation = self.rstd_error * scaled + weight * self.shift_summation
        scale = scaled + self.bias.abs() + weight * self.mean.abs() * self.rstd
        return limit, summation, scale

    def _input_gradient(self, grad_output: Tensor) -> _Parts:
        """dA = rstd * (g - mean(g) - normalised * mean(g * normalised)), where g = dO * weight."""
        unit, g, size = self.rounding.unit, grad_output * self.weight, self.normalised.abs()
        terms = g.abs()
        summation, held = self.rstd_error * terms, torch.full_like(terms, self.rounding.step)
        if self.layout.dims:
            projection = self._mean(g * self.normalised)
            offset = self._mean(g) if self.layout.centred else _Sum(*[g.new_zeros(())] * 3)
            # A kernel may sum g * x, and take the mean out afterwards.
            projection_error = projection.error + 2 * self.mean.abs() * self.rstd * offset.error
            projection_error += 3 * self.rstd_error * projection.value.abs()
            offset_size, projection_size = offset.value.abs(), projection.value.abs()
            summation += offset.error + self.rstd_error * offset_size + size * projection_error
            held += 4 * unit * (offset_size + offset.root) + projection_size * self.normalised_error
            in_projection = 4 * unit * (projection_size + projection.root) + offset_size * self.shift
            held += size * (in_projection + self.rounding.step)
            terms += offset_size + offset.root + size * (projection_size + projection.root)
        limit = self.rstd * (held + summation + 3 * unit * g.abs())
        return limit, self.rstd * summation, self.rstd * terms

    def _weight_sums(self, grad_output: Tensor) -> list[Tensor]:
        """Terms that share a statistic share its error. Separate statistics err apart."""
        terms, shared = grad_output * self.normalised, tuple(d for d in _PARAMETER_DIMS if self.rstd.shape[d] == 1)
        by_statistic, gradient = terms.sum(shared, keepdim=True).abs_(), grad_output.sum(shared, keepdim=True).abs_()
        others = grad_output.square(), self.rstd_error * by_statistic, (self.shift * gradient) ** 2, by_statistic**2
        return [
            _sums(terms, _PARAMETER_DIMS),
            _sums(grad_output * self.mean * self.rstd, _PARAMETER_DIMS),
            torch.stack([part.sum(_PARAMETER_DIMS, keepdim=True) for part in others]),
        ]

    def _weight_gradient(self, terms: Tensor, uncentred_terms: Tensor, others: Tensor) -> _Parts:
        unit, count = self.rounding.unit, self.whole.shape[0] * self.whole.shape[3]
        weight, uncentred = self._sum(terms, count), self._sum(uncentred_terms, count)
        gradient_squares, from_rstd, shift_squares, statistic_squares = others
        summation = weight.error + 2 * uncentred.error + from_rstd
        underflow = self.rounding.step * (math.sqrt(count) + gradient_squares.sqrt())
        shares_rstd = any(self.whole.shape[d] > 1 for d in _PARAMETER_DIMS if d in (self.whole.dims or _PARAMETER_DIMS))
        held_rstd = 2 * unit * statistic_squares.sqrt() * shares_rstd
        limit = summation + shift_squares.sqrt() + underflow + held_rstd + 4 * unit * weight.root
        return limit, summation, weight.root

    def _bias_gradient(self, terms: Tensor) -> _Parts:
        bias = self._sum(terms, self.whole.shape[0] * self.whole.shape[3])
        return bias.error + 4 * self.rounding.operand_unit * bias.root, bias.error, bias.root


def _sums(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Of the terms, their squares and their magnitudes, and how many equal a neighbour, as in a constant channel."""
    longest = max(dims, key=terms.shape.__getitem__)
    pairs = (terms == terms.roll(1, longest)) & (terms != 0) & (terms.shape[longest] > 1)  # zeros add no error
    parts = (terms, terms.square(), terms.abs(), pairs)
    return torch.stack([part.sum(dims, keepdim=True, dtype=terms.dtype) for part in parts])
