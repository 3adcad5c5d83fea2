"""Under tensor parallelism a layer's operands are DTensors. The callbacks see the kernel that this rank runs on them.

The layer still runs on the DTensors, and nothing here communicates. So one rank may be observed without the others.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT, Axis, BuiltinOp
from peat_lightning.step.distributed import from_shard_like, is_sharded

#: For each dimension of the mesh: how a tensor lies on it, as a dimension that is split, "replicate" or "partial".
Placements = tuple[int | str, ...]
_REPLICATE, _PARTIAL = "replicate", "partial"


class NotLocal(Exception):
    """The ranks exchange values inside the call, so this rank's shards do not show its kernel's operands."""

    def __init__(self, returned: Any = None) -> None:
        #: What the layer returned, if it has run.
        self.returned = returned


def has_shards(call: Call) -> bool:
    return any(map(is_sharded, call.tensors.values()))


def _placements(tensor: Any) -> Placements:
    def of(placement: Any) -> int | str:
        if placement.is_replicate() or placement.is_partial():
            return _REPLICATE if placement.is_replicate() else _PARTIAL
        return placement.dim % tensor.dim()

    return tuple(map(of, tensor.placements))


class _Passage:
    """A DTensor becomes its shard, and then a DTensor again. Its gradient goes the other way, and keeps its layout."""

    def __init__(self, tensor: Tensor, expected_gradient: Placements) -> None:
        self._expected = expected_gradient
        self._like = from_shard_like(tensor)
        self._gradient: Callable[[Any], Tensor | None] | None = None
        self.shard: Any = _ToShard.apply(tensor, self)

    def to_whole(self, shard: Tensor) -> Tensor:
        # Autograd keeps this object alive, and must not keep an activation alive through it.
        self.shard = None
        return _ToWhole.apply(shard, self._like, self)

    def gradient_to_shard(self, gradient: Any) -> Tensor | None:
        """One that lies otherwise than the kernel's passes by unseen."""
        if gradient is None or not is_sharded(gradient) or _placements(gradient) != self._expected:
            self._gradient = lambda _: gradient
            return None
        self._gradient = from_shard_like(gradient)
        return gradient.to_local()

    def gradient_to_whole(self, shard: Tensor | None) -> Tensor | None:
        rebuild, self._gradient = self._gradient, None
        return rebuild(shard) if rebuild else None


class _ToShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, passage: _Passage) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.passage = passage
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return ctx.passage.gradient_to_whole(gradient), None


class _ToWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, rebuild: Callable[[Tensor], Tensor], passage: _Passage) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.passage = passage
        return rebuild(shard.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return ctx.passage.gradient_to_shard(gradient), None, None


class LocalCall:
    def __init__(self, whole: Call, native: Callable[[Call], Any], *, always_routes: bool) -> None:
        """Unless it `always_routes`, a layer that is not struck runs on the very tensors that it was given."""
        if not isinstance(whole.op, BuiltinOp) or not all(map(is_sharded, whole.tensors.values())):
            raise NotLocal
        self._whole, self._native, self._always_routes = whole, native, always_routes
        self._axes = list(_split_axes(whole))
        self._operands = {name: _Passage(t, self._placed(name, _PARTIAL)) for name, t in whole.tensors.items()}
        self._shards = {name: passage.shard for name, passage in self._operands.items()}
        self.call = whole.replace(self._shards | self._share_of_bias())

    def _placed(self, name: str, unless_split: str) -> Placements:
        """Of a result. Where the call is split and the result is not, each rank has a part of a sum."""
        return tuple(
            _REPLICATE if axis is None else axis.dims[name][0] if name in axis.dims else unless_split
            for axis in self._axes
        )

    def _share_of_bias(self) -> dict[str, Tensor]:
        """Where the ranks' outputs are summed, each adds its share of the bias."""
        if (bias := self._shards.get("bias")) is None:
            return {}
        mesh, placed = self._whole["bias"].device_mesh, self._placed(OUTPUT, _PARTIAL)
        for size in (mesh.size(dim) for dim, placement in enumerate(placed) if placement == _PARTIAL):
            bias = (bias / size).detach()
        return {"bias": bias}

    def native(self, call: Call) -> Tensor:
        is_touched = any(tensor is not self.call[name] for name, tensor in call.tensors.items())
        shards = {name: self._shards[name] if t is self.call[name] else t for name, t in call.tensors.items()}
        wholes = {name: self._operands[name].to_whole(shard) for name, shard in shards.items()}
        output = self._native(self._whole.replace(wholes) if is_touched or self._always_routes else self._whole)
        if not is_sharded(output) or _placements(output) != self._placed(OUTPUT, _PARTIAL):
            raise NotLocal(output)
        self._output = _Passage(output, self._placed(OUTPUT, _REPLICATE))
        return self._output.shard

    def to_whole(self, output: Tensor) -> Tensor:
        return self._output.to_whole(output)


def _split_axes(call: Call) -> Iterator[Axis | None]:
    """For each dimension of the mesh, the op's axis that is split over it, with the one dimension that is cut."""
    placed = {name: _placements(tensor) for name, tensor in call.tensors.items()}
    if len({tensor.device_mesh for tensor in call.tensors.values()}) > 1:  # type: ignore[attr-defined]
        raise NotLocal
    choices = [
        Axis({name: (dims[index],) for name, dims in axis.dims.items()})
        for axis in call.op.independent_axes(call)
        if not axis.counted_by
        for index in range(min(map(len, axis.dims.values())))
    ]
    for on_dimension in zip(*placed.values(), strict=True):
        split = {name: (dim,) for name, dim in zip(placed, on_dimension, strict=True) if dim != _REPLICATE}
        fitting = (axis for axis in choices if {n: d for n, d in axis.dims.items() if n in placed} == split)
        if (axis := next(fitting, None)) is None and split:
            raise NotLocal
        yield axis if split else None
