"""A struck element reaches only a row, a channel or a sample of a result. Only that slice is computed."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.faults.corruption import CORRUPTIONS, on_device, put, unravel
from peat_lightning.faults.strike import Strike
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT, Axis
from peat_lightning.ops.running import run, under_autocast

Index = tuple[int | slice | Tensor, ...]
#: A slice's place in the dimensions that its axis spans.
Key = tuple[int, ...]


class Draw(NamedTuple):
    """The slices that a strike hits, its elements' indices among those slices, and their new values."""

    keys: list[Key]
    indices: list[tuple[int, ...]]
    values: Tensor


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
    def __init__(self, call: Call, axis: Axis, strike: Strike, struck: str, target: str, output: str) -> None:
        self._call, self._axis, self._struck, self._target = call, axis, struck, target
        self._phase = strike.phase
        #: What a call works out on first use, and a slice of it need not work out again.
        self._same = {"operands": call.operands, "device": call.device}
        self._tensor, self._dims = self._struck_in(call), axis.dims[struck]
        #: The name of the result, and how many slices it has.
        self.output, self.length = output, math.prod(self._tensor.shape[dim] for dim in self._dims)

    @classmethod
    def for_strike(cls, call: Call, strike: Strike) -> "Slicer | None":
        """None where the strike may reach most of the result."""
        tensor, produced = call.get(strike.operand), call.produced_by([strike.phase])
        if strike.error not in CORRUPTIONS or tensor is None or not tensor.numel() or len(produced) > 1:
            return None
        struck = next((operand.argument for operand in call.operands if operand.name == strike.operand), OUTPUT)
        target, output = (produced[0].argument, produced[0].gradient) if produced else (OUTPUT, OUTPUT)
        axes = (axis for axis in call.op.independent_axes(call) if axis.dims.get(struck) and axis.dims.get(target))
        axis = next(axes, None)
        slicer = axis and cls(call, axis, strike, struck, target, output)
        return slicer if slicer and 2 * strike.num_pos <= slicer.length else None

    def patches(self, strikes: Sequence[Strike], dtype: torch.dtype | None = None) -> list[Patch | None]:
        """One patch for each strike, alone, computed in one batch. None if the strike changes no value."""
        drawn = [self._draw(strike) for strike in strikes]
        live = [draw for draw in drawn if draw]
        patches = iter(self._compute(live, dtype) if live else ())
        return [next(patches) if draw else None for draw in drawn]

    def _compute(self, live: Sequence[Draw], dtype: torch.dtype | None) -> list[Patch]:
        counts = [len(draw.keys) for draw in live]
        clean = self._cut([key for draw in live for key in draw.keys])
        sliced, first = self._struck_in(clean).clone(), self._dims[0]
        places = [
            (*index[:first], offset + index[first], *index[first + 1 :])
            for offset, draw in zip(accumulate(counts, initial=0), live, strict=False)
            for index in draw.indices
        ]
        put(sliced, places, torch.cat([draw.values for draw in live]) if len(live) > 1 else live[0].values)
        changed = {"grad_outputs": {OUTPUT: sliced}}
        if self._struck != OUTPUT:
            changed = {"arguments": {**clean.arguments, self._struck: sliced}}
        struck = clean.but(**changed, **self._same)
        calls = (call.to(dtype) if dtype else call for call in (struck, clean))
        with torch.no_grad(), under_autocast(self._tensor.device, None):
            results = [self._result(call) for call in calls]
        dim = self._axis.dims[self._target][0]
        parts = (result.split_with_sizes(counts, dim) if len(live) > 1 else [result] for result in results)
        wheres = (self._index(self._target, self._coordinates(draw.keys)) for draw in live)
        return [Patch(*fields) for fields in zip(wheres, *parts, strict=True)]

    def _result(self, call: Call) -> Tensor:
        """A shortcut may round its sums otherwise than torch's function would."""
        results = call.op.shortcut(call, [self.output]) if call.autocast is None else None
        return (results or run(call, call.produced_by([self._phase])))[self.output]

    def _struck_in(self, call: Call) -> Tensor:
        return call.grad_outputs[OUTPUT] if self._struck == OUTPUT else call[self._struck]

    def _draw(self, strike: Strike) -> Draw | None:
        positions, old, values = strike.draw(self._tensor)
        if self._tensor.is_cpu and torch.equal(values, old):
            return None
        keys: dict[Key, int] = {}
        first, last, indices = self._dims[0], self._dims[-1] + 1, []
        for index in (unravel(position, self._tensor.shape) for position in positions):
            indices.append((*index[:first], keys.setdefault(index[first:last], len(keys)), *index[last:]))
        return Draw(list(keys), indices, values)

    def _coordinates(self, keys: Sequence[Key]) -> Index:
        if len(keys) == 1:  # a view, which spares a gather and a copy to the device
            *outer, inner = keys[0]
            return (*outer, slice(inner, inner + 1))
        return tuple(on_device(axis, self._tensor) for axis in zip(*keys, strict=True))

    def _index(self, name: str, coordinates: Index) -> Index:
        return (*[slice(None)] * self._axis.dims[name][0], *coordinates)

    def _cut(self, keys: Sequence[Key]) -> Call:
        call, grad_output, dims = self._call, self._call.grad_output, self._axis.dims
        where = self._coordinates(keys)

        def cut(name: str, tensor: Tensor) -> Tensor:
            # A copy, as its struck twin will be: a kernel's rounding may follow the strides and the alignment.
            part = tensor.detach()[self._index(name, where)]
            return part.clone() if len(keys) == 1 else part

        parts = {name: cut(name, tensor) for name, tensor in call.tensors.items() if name in dims}
        if self._phase == "fwd":
            grad_output = None
        elif grad_output is not None and OUTPUT in dims:
            grad_output = cut(OUTPUT, grad_output)
        counted = dict.fromkeys(self._axis.counted_by, len(keys))
        grad_outputs = {} if grad_output is None else {OUTPUT: grad_output}
        return call.but(arguments={**call.arguments, **parts, **counted}, grad_outputs=grad_outputs, **self._same)
