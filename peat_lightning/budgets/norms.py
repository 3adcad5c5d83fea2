"""The rounding budget of the norms, which differ only in which elements share a statistic and a parameter.

Each sees its input as four dimensions: (sample, group, channel in the group, position).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT, Budget
from peat_lightning.budgets.rounding import Rounding
from peat_lightning.ops.call import Call
from peat_lightning.ops.norm import NormLayout
from peat_lightning.ops.op import OUTPUT

_PARAMETER_DIMS = (0, 3)
#: Equal terms round the same way in a serial sum: each by up to 0.72 u of a partial sum, half the whole on average.
_LEAN = 0.36


class _Sum(NamedTuple):
    value: Tensor
    error: Tensor
    root: Tensor


class NormBudget:
    def __init__(self, call: Call, layout: NormLayout, rounding: Rounding) -> None:
        self.call, self.layout, self.rounding = call, layout, rounding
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

    def budgets(self, results: Mapping[str, Tensor]) -> dict[str, Budget]:
        parts: dict[str, tuple[Tensor, ...]] = {OUTPUT: self._output()}
        if (grad_output := self.call.grad_output) is not None:
            gradient = grad_output.reshape(self.layout.shape)
            parts |= {"dA": self._input_gradient(gradient), **self._parameter_gradients(gradient)}
        budgets = {}
        for name, value in results.items():
            limit, summation, scale = (part.reshape(value.shape) for part in parts[name])
            budgets[name] = Budget(self.rounding.result(value).add_(limit), summation, scale, self.rstd.numel())
        return budgets

    def running_statistics(self) -> dict[str, Tensor]:
        """How far each updated running statistic may be off."""
        unit, momentum = self.rounding.unit, self.call["momentum"]
        variance = self.variance * self.count / max(self.count - 1, 1)
        errors = {
            "running_mean": self.mean_error + 4 * unit * self.mean.abs(),
            "running_var": (2 * self.rstd_error + 4 * unit) * (variance + self.call["eps"]),
        }
        return {
            name: momentum * error.flatten() + 4 * unit * self.call[name].abs() + self.rounding.step
            for name, error in errors.items()
            if self.call[name] is not None
        }

    def _parameter(self, name: str, absent: float) -> Tensor:
        value = self.call.arguments.get(name)
        return self.x.new_tensor(absent) if value is None else value.reshape(1, *self.layout.shape[1:3], 1)

    def _sum(self, terms: Tensor, dims: tuple[int, ...]) -> _Sum:
        value, root = terms.sum(dims, keepdim=True), terms.square().sum(dims, keepdim=True).sqrt_()
        count, sizes = terms.numel() // value.numel(), terms.abs()
        error = self.rounding.fp32_sum(count, value, sizes.sum(dims, keepdim=True), root)
        return _Sum(value, error.addcmul_(_equal_terms(terms, dims), value.abs(), value=_LEAN * FP32_UNIT), root)

    def _mean(self, terms: Tensor) -> _Sum:
        return _Sum(*(part / self.count for part in self._sum(terms, self.layout.dims)))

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

    def _output(self) -> tuple[Tensor, ...]:
        weight, scaled = self.weight.abs(), (self.weight * self.normalised).abs_()
        limit = weight * self.normalised_error + self.rounding.unit * (scaled + self.bias.abs())
        summation = self.rstd_error * scaled + weight * self.shift_summation
        scale = scaled + self.bias.abs() + weight * self.mean.abs() * self.rstd
        return limit, summation, scale

    def _input_gradient(self, grad_output: Tensor) -> tuple[Tensor, ...]:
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
            held += size * (
                4 * unit * (projection_size + projection.root) + offset_size * self.shift + self.rounding.step
            )
            terms += offset_size + offset.root + size * (projection_size + projection.root)
        limit = self.rstd * (held + summation + 3 * unit * g.abs())
        return limit, self.rstd * summation, self.rstd * terms

    def _parameter_gradients(self, grad_output: Tensor) -> dict[str, tuple[Tensor, ...]]:
        unit, terms = self.rounding.unit, grad_output * self.normalised
        bias, weight = self._sum(grad_output, _PARAMETER_DIMS), self._sum(terms, _PARAMETER_DIMS)
        uncentred = self._sum(grad_output * self.mean * self.rstd, _PARAMETER_DIMS)
        # Terms that share a statistic share its error. Separate statistics err apart.
        shared = tuple(dim for dim in _PARAMETER_DIMS if self.rstd.shape[dim] == 1)
        by_statistic, gradient = terms.sum(shared, keepdim=True).abs_(), grad_output.sum(shared, keepdim=True).abs_()

        def apart(errors: Tensor) -> Tensor:
            return errors.square().sum(_PARAMETER_DIMS, keepdim=True).sqrt_()

        summation = weight.error + 2 * uncentred.error
        summation += (self.rstd_error * by_statistic).sum(_PARAMETER_DIMS, keepdim=True)
        underflow = self.rounding.step * (math.sqrt(terms.numel() / weight.value.numel()) + bias.root)
        always = summation + apart(self.shift * gradient) + underflow
        held_rstd = 2 * unit * apart(by_statistic) * any(self.layout.shape[dim] > 1 for dim in shared)
        limit = always + held_rstd + 4 * unit * weight.root
        bias_limit = bias.error + 4 * self.rounding.operand_unit * bias.root
        return {"dW": (limit, summation, weight.root), "dB": (bias_limit, bias.error, bias.root)}


def _equal_terms(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """About how many terms share their commonest value, as in a constant channel. Zeros add no error."""
    longest = max(dims, key=terms.shape.__getitem__)
    if terms.shape[longest] < 2:
        return terms.new_zeros(())
    pairs = (terms == terms.roll(1, longest)) & (terms != 0)
    return pairs.sum(dims, keepdim=True, dtype=terms.dtype).mul_(math.prod(terms.shape[dim] for dim in dims)).sqrt_()
