"""Follows each NaN and infinity from op to op, to find where those in a step's results were made."""

import inspect
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from peat_lightning.runtime.guard.passes import MicroBatch
from peat_lightning.runtime.guard.tripwire import local
from peat_lightning.support import torch_names as names
from peat_lightning.support.code import is_users
from peat_lightning.support.tensors import fp64_device

_COMMUNICATION = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp", "profiler")
_TRAINERS = ("lightning", "pytorch_lightning", "accelerate")


class Place(NamedTuple):
    layer: str | None = None
    line: str = ""


class Guilty(NamedTuple):
    """A call, as a recording would hold it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    incoming: Sequence[Tensor | None] = ()


@dataclass
class Origin:
    cause: str
    op: str
    phase: str
    place: Place
    #: What happened there, to follow a colon.
    detail: str
    dtype: str = ""
    guilty: Guilty | None = None
    order: int = 0


def _floats(tree: Any) -> list[Tensor]:
    tensors = (
        local(leaf.detach()) for leaf in names.tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_nested
    )
    return [
        t for t in tensors if t.is_floating_point() and t.itemsize > 1 and t.layout == torch.strided and not t.is_meta
    ]


def _spoilt(tree: Any) -> list[Tensor]:
    """A sum is quick, and it is finite for nearly all that is."""
    return [own for own in _floats(tree) if not (own.sum(dtype=torch.float32).isfinite() or own.isfinite().all())]


def _kind(tensor: Tensor) -> str:
    return "NaN" if tensor.isnan().any() else "an infinity"


class Origins(names.DispatchMode):
    def __init__(self, layers: Mapping[nn.Module, str], parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._layers, self._is_ours = layers, False
        self._tainted: dict[StorageWeakRef, Origin] = {}
        self.made: list[Origin] = []
        #: By autograd's number for a node: where its forward op ran, and a custom function's call.
        self._numbers: list[int] = []
        self._places: list[Place] = []
        self._calls: dict[int, Guilty] = {}
        self._of_the_losses: list[Origin] = []
        for name, parameter in parameters.items():
            for tensor in _spoilt(parameter):
                detail = f"{name} held {_kind(tensor)} before the step began, so go back to a checkpoint"
                self._begin(tensor, Origin("input", "", "forward", Place(name.rpartition(".")[0]), detail))

    @contextmanager
    def following(self, batch: MicroBatch, arguments: Any, label: str) -> Iterator[None]:
        for name, tensor in batch.tensors(arguments).items():
            # Zeros and -inf alone are an attention mask.
            if _spoilt(tensor) and not ((tensor == 0) | (tensor == -math.inf)).all():
                row = f", in row {int((~tensor.isfinite()).nonzero()[0, 0])}" if tensor.dim() else ""
                self._begin(
                    tensor, Origin("input", "", "forward", Place(), f"{name} holds {_kind(tensor)}{row}{label}")
                )
        with ExitStack() as inside:
            for kind in _custom_functions():
                for name, wrapper in (("forward", self._forward_of), ("backward", self._backward_of)):
                    own = getattr(kind, name)
                    inside.enter_context(
                        patch.object(kind, name, staticmethod(wraps(own)(partial(wrapper, kind, own))))
                    )
            inside.enter_context(
                patch.object(torch.autograd, "backward", partial(self._backward, torch.autograd.backward))
            )
            inside.enter_context(self)
            yield

    def behind(self, results: Sequence[Tensor | None]) -> Origin | None:
        """Of those that reached a loss or one of these, the first."""
        return self._of_the_losses[0] if self._of_the_losses else self._inherited(_spoilt(list(results)))

    def _backward(self, backward: Any, losses: Any, *args: Any, **kwargs: Any) -> None:
        with self._unseen():
            self._of_the_losses += filter(
                None, [None if names.in_backward_pass() else self._inherited(_spoilt(losses))]
            )
        backward(losses, *args, **kwargs)

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        before, self._is_ours = self._is_ours, True
        try:
            yield
        finally:
            self._is_ours = before

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # it comes again, with this rank's shards
        kwargs, name = kwargs or {}, names.name_of(op)
        if self._is_ours or op.is_view or op.namespace in _COMMUNICATION or "empty" in name:
            return op(*args, **kwargs)
        place, operands = self._place(), (args, {key: own for key, own in kwargs.items() if key != "out"})
        spoilt, in_place = _spoilt(operands), name.endswith("_") and args and isinstance(args[0], Tensor)
        origin, has_nan = self._inherited(spoilt), any(tensor.isnan().any() for tensor in spoilt)
        before = (args[0].clone(), *args[1:]) if in_place else args
        result = op(*args, **kwargs)
        if origin and origin.cause == "input" and origin.place.layer is None:
            origin.place = place
        for tensor in _spoilt(result):
            is_meant = bool(spoilt) or any(
                isinstance(own, float) and not math.isfinite(own) for own in names.tree_leaves(operands)
            )
            if origin:
                self._tainted[StorageWeakRef(tensor.untyped_storage())] = origin
            elif not is_meant or (not has_nan and is_meant and _kind(tensor) == "NaN" and "fill" not in name):
                self._begin(tensor, _classified(op, Guilty(op, before, kwargs), tensor, place, self._phase()))
        return result

    def _inherited(self, spoilt: Sequence[Tensor]) -> Origin | None:
        found = (self._tainted.get(StorageWeakRef(tensor.untyped_storage())) for tensor in spoilt)
        return min(filter(None, found), key=lambda origin: origin.order, default=None)

    def _begin(self, tensor: Tensor, origin: Origin) -> None:
        self.made.append(origin := replace(origin, order=len(self.made)))
        self._tainted[StorageWeakRef(tensor.untyped_storage())] = origin

    def _phase(self) -> str:
        return "backward" if names.in_backward_pass() and not torch.is_grad_enabled() else "forward"

    def _place(self) -> Place:
        """In the backward pass, that of the forward op which it belongs to."""
        if self._phase() == "backward":
            index = bisect_right(self._numbers, names.running_node_number()) - 1
            return self._places[index] if index >= 0 else Place()
        layer = next((self._layers[module] for module in names.running_modules() if module in self._layers), None)
        frames = (own for own in walk_stack(inspect.currentframe()) if _is_the_users(own[0]))
        place = Place(layer, next((f"{frame.f_code.co_filename}:{line}" for frame, line in frames), ""))
        if not self._numbers or self._numbers[-1] < names.next_node_number() - 1:
            self._numbers.append(names.next_node_number() - 1)
            self._places.append(place)
        return place

    def _forward_of(self, kind: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Dispatch does not see what Triton or an extension writes."""
        number, has_context = names.next_node_number() - 1, kind.setup_context is torch.autograd.Function.setup_context
        with self._unseen():
            self._place()
            earlier = self._inherited(_spoilt(args[has_context:]))
        if earlier is None:
            self._calls[number] = Guilty(kind, args[has_context:], kwargs)
        returned = forward(*args, **kwargs)
        with self._unseen():
            self._blame(self._calls.get(number), returned, earlier)
        return returned

    def _backward_of(self, kind: Any, backward: Any, node: Any, *incoming: Any) -> Any:
        with self._unseen():
            spoilt, guilty = _spoilt(incoming), self._calls.get(names.running_node_number())
        returned = backward(node, *incoming)
        with self._unseen():
            self._blame(
                guilty._replace(incoming=incoming) if guilty and not spoilt else None, returned, self._inherited(spoilt)
            )
        return returned

    def _blame(self, guilty: Guilty | None, returned: Any, earlier: Origin | None) -> None:
        for tensor in _spoilt(returned):
            inner = self._inherited([tensor])
            if guilty and not (inner and inner.cause == "kernel"):
                detail = f"it gives {_kind(tensor)} from finite operands" + " and a finite dO" * bool(guilty.incoming)
                origin = Origin("kernel", guilty.function.__name__, self._phase(), self._place(), detail, guilty=guilty)
                self._begin(tensor, origin)
            elif earlier and not inner:
                self._tainted[StorageWeakRef(tensor.untyped_storage())] = earlier


def _custom_functions(base: Any = torch.autograd.Function) -> set[Any]:
    every = {kind for own in base.__subclasses__() for kind in (own, *_custom_functions(own))}
    return {kind for kind in every if is_users(str(kind.__module__)) and kind.__name__ != "CheckpointFunction"}


def _is_the_users(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return is_users(module) and module.partition(".")[0] not in _TRAINERS


def _classified(op: Any, guilty: Guilty, result: Tensor, place: Place, phase: str) -> Origin:
    """By what the same op gives in FP64."""
    name = names.running_node_name() if phase == "backward" else names.name_of(op).strip("_")
    dtype, origin = (
        str(result.dtype).removeprefix("torch."),
        partial(Origin, op=name, phase=phase, place=place, guilty=guilty),
    )
    if op.namespace != "aten":
        return origin("kernel", detail=f"it gives {_kind(result)} from finite operands")
    wide: list[Tensor] = []
    with suppress(RuntimeError):  # some kernels have no FP64
        args, kwargs = names.tree_map(_widened, (guilty.args, guilty.kwargs))
        wide = [own for own in _floats(op(*args, **kwargs)) if own.shape == result.shape][:1]
    if wide and wide[0].isfinite().all():
        largest, limit = float(wide[0].abs().max()), torch.finfo(result.dtype).max
        detail = f"{_number(largest)} is over {_number(limit)}" if largest > limit else "a value inside it is too large"
        return origin("overflow", detail=detail, dtype=dtype)
    if not wide and result.itemsize == 2:
        return origin("kernel", detail=f"it gives {_kind(result)} from finite operands")
    return origin(
        "math", detail=f"these operands give {_kind(result)} in FP64 too{_usual_reason(name.lower(), guilty)}"
    )


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.to(fp64_device(value.device))
        return value.to(torch.float64, copy=True) if value.is_floating_point() else value
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _number(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"


def _usual_reason(op: str, guilty: Guilty) -> str:
    first = next(iter(_floats(guilty.args)), torch.zeros(()))
    if "softmax" in op and (first == -math.inf).all(-1).any():
        return ", since a row is fully masked; let each row keep one position, or mask with finfo.min"
    if "nll" in op:
        return ", since every label is ignored; drop such samples, or divide a summed loss by at least 1"
    if op == "div" and not first.dim() and first == 0:
        return ", from 0 / 0, as when every label is ignored; drop such samples, or divide by at least 1"
    if "sqrt" in op or "pow" in op:
        return "; a root has no slope at 0 and no value below it, so add a small eps inside"
    if op.startswith("log"):  # an eps would hide an underflow, and leave no gradient
        return "; if a softmax or a sigmoid before it gave 0, use log_softmax or logsigmoid, or else add a small eps"
    return "; add a small eps, or clamp its operand" if op.startswith(("div", "acos", "recip")) else ""
