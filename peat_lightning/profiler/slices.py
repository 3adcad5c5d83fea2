"""A struck element reaches only a row, a channel or a sample of a result. Only that slice is computed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peat_lightning.faults.corruption import CORRUPTIONS, on_device, take
from peat_lightning.faults.strike import Strike
from peat_lightning.ops.base import GRAD_OUTPUT, OUTPUT, Axis
from peat_lightning.profiler.kernels import Inputs

Index = tuple[slice | Tensor, ...]
#: The slices that are hit, the elements' indices among those slices, and their new values.
Draw = tuple[np.ndarray, np.ndarray, Tensor]


class Patch(NamedTuple):
    """The part `where` of a result, struck and unstruck.

    A slice alone is rounded otherwise than within the whole, so it is compared only with its own unstruck twin.
    """

    where: Index
    struck: Tensor
    unstruck: Tensor

    def over(self, clean: Tensor) -> Tensor:
        """The new `clean[where]`, which keeps its own bits wherever the strike does not reach."""
        return clean[self.where].where(self.struck == self.unstruck, self.struck.to(clean.dtype))


class Slicer:
    def __init__(self, inputs: Inputs, axis: Axis, phase: str, struck: str, target: str, output: str) -> None:
        self._inputs, self._axis, self._phase, self._struck, self._target = inputs, axis, phase, struck, target
        self._tensor = self._struck_in(inputs)
        self._dims = axis.dims[struck]
        self._sizes = [self._tensor.shape[dim] for dim in self._dims]
        #: The name of the result, and how many slices it has.
        self.output, self.length = output, int(np.prod(self._sizes))

    @classmethod
    def for_strike(cls, inputs: Inputs, strike: Strike) -> "Slicer | None":
        """None where the strike may reach most of the result."""
        call, tensor = inputs.call, inputs.get(strike.operand)
        produced = inputs.differentiated([strike.phase])
        if strike.error not in CORRUPTIONS or tensor is None or not tensor.numel() or len(produced) > 1:
            return None
        declared = call.op.operand(strike.operand or GRAD_OUTPUT)
        struck = declared.argument if declared else OUTPUT
        target, output = (produced[0].argument, produced[0].gradient) if produced else (OUTPUT, OUTPUT)
        axis = next(
            (axis for axis in call.op.independent_axes(call) if axis.dims.get(struck) and axis.dims.get(target)), None
        )
        slicer = axis and cls(inputs, axis, strike.phase, struck, target, output)
        return slicer if slicer and 2 * strike.num_pos <= slicer.length else None

    def patches(self, strikes: Sequence[Strike], dtype: torch.dtype | None = None) -> list[Patch | None]:
        """One patch for each strike, alone, computed in one batch. None if the strike changes no value."""
        drawn = [self._draw(strike) for strike in strikes]
        live = [draw for draw in drawn if draw]
        patches = iter(self._compute(live, dtype) if live else ())
        return [next(patches) if draw else None for draw in drawn]

    def _compute(self, live: Sequence[Draw], dtype: torch.dtype | None) -> list[Patch]:
        counts = [len(keys) for keys, _, _ in live]
        keys = np.concatenate([keys for keys, _, _ in live])
        clean = self._cut(keys)
        sliced = self._struck_in(clean).clone()
        for offset, (_, indices, values) in zip(np.cumsum([0, *counts]), live, strict=False):
            indices[self._dims[0]] += offset
            sliced.index_put_(tuple(on_device(indices, sliced)), values)
        struck = (
            replace(clean, grad_output=sliced)
            if self._struck == OUTPUT
            else replace(clean, call=clean.call.replace(**{self._struck: sliced}))
        )
        results = (self._run(inputs.to(dtype) if dtype else inputs) for inputs in (struck, clean))
        parts = (result.split(counts, self._axis.dims[self._target][0]) for result in results)
        places = (self._index(self._target, self._coordinates(keys)) for keys, _, _ in live)
        return [Patch(*fields) for fields in zip(places, *parts, strict=True)]

    def _run(self, inputs: Inputs) -> Tensor:
        if inputs.grad_output is not None and inputs.autocast is None:
            (operand,), call = inputs.differentiated([self._phase]), inputs.call.map(Tensor.detach)
            with torch.autocast(self._tensor.device.type, enabled=False):
                gradient = call.op.gradient(call, operand, inputs.grad_output)
            if gradient is not None:
                return gradient
        return inputs.run([self._phase])[self.output]

    def _struck_in(self, inputs: Inputs) -> Tensor:
        return {**inputs.call.arguments, OUTPUT: inputs.grad_output}[self._struck]

    def _draw(self, strike: Strike) -> Draw | None:
        positions, values = strike.draw(self._tensor)
        if self._tensor.is_cpu and torch.equal(values, take(self._tensor, positions)):
            return None
        indices = np.stack(np.unravel_index(positions, self._tensor.shape))
        first, last = self._dims[0], self._dims[-1] + 1
        keys, within = np.unique(np.ravel_multi_index(tuple(indices[first:last]), self._sizes), return_inverse=True)
        return keys, np.concatenate([indices[:first], within[None], indices[last:]]), values

    def _coordinates(self, keys: np.ndarray) -> tuple[Tensor, ...]:
        axes = np.unravel_index(keys, self._sizes) if len(self._sizes) > 1 else (keys,)
        return tuple(on_device(np.ascontiguousarray(axis), self._tensor) for axis in axes)

    def _index(self, name: str, coordinates: tuple[Tensor, ...]) -> Index:
        return (*[slice(None)] * self._axis.dims[name][0], *coordinates)

    def _cut(self, keys: np.ndarray) -> Inputs:
        call, grad_output, dims = self._inputs.call, self._inputs.grad_output, self._axis.dims
        where = self._coordinates(keys)
        cut = {name: tensor.detach()[self._index(name, where)] for name, tensor in call.tensors.items() if name in dims}
        if self._phase == "fwd":
            grad_output = None
        elif grad_output is not None and OUTPUT in dims:
            grad_output = grad_output[self._index(OUTPUT, where)]
        counted = dict.fromkeys(self._axis.counted_by, len(keys))
        return Inputs(call.replace(**cut, **counted), grad_output, self._inputs.autocast)
