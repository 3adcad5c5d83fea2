"""Follows each NaN and infinity from op to op, to find where those in a step's results were made."""

import inspect
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, wraps
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from peat_lightning.runtime.guard.attempt import StepAttempt
from peat_lightning.runtime.guard.batches import Arguments
from peat_lightning.runtime.guard.causes import CallSite, NanSource, classified
from peat_lightning.runtime.guard.failed_op import FaultyCall, floats_in
from peat_lightning.runtime.guard.journal import Journal, storage_of
from peat_lightning.runtime.guard.naming import IncidentCause, Names, kind_of, spoilt_input
from peat_lightning.step.events import Listener, listening
from peat_lightning.step.patching import replaced
from peat_lightning.support import torch_names as names
from peat_lightning.support.code import is_users
from peat_lightning.support.tensors import is_plain

_COMMUNICATION = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp", "profiler")
_TRAINERS = ("lightning", "pytorch_lightning", "accelerate")


def _spoilt(tree: Any) -> list[Tensor]:
    """A sum is quick, and it is finite for nearly all that is."""
    return [
        tensor
        for tensor in floats_in(tree)
        if not (tensor.sum(dtype=torch.float32).isfinite() or tensor.isfinite().all())
    ]


class Origins(names.DispatchMode, Listener):
    def __init__(self, attempt: StepAttempt, known: Names, journal: Journal) -> None:
        super().__init__()
        self._batches, self._layers, self._journal, self._is_ours = attempt.batches, known.modules, journal, False
        self._micro_batch, self._harmless = 0, attempt.patterns.harmless
        self._tainted: dict[StorageWeakRef, NanSource] = {}
        self.made: list[NanSource] = []
        #: The first of those that reached a gradient or a statistic.
        self.behind: NanSource | None = None
        #: By autograd's number for a node: where its forward op ran, and a custom function's call.
        self._numbers: list[int] = []
        self._places: list[CallSite] = []
        self._calls: dict[int, FaultyCall] = {}
        self._of_the_losses: list[NanSource] = []
        entries = ((name, value) for table in attempt.start.values() for name, value in table.items())
        held = ((name, value if type(value) is tuple else (value,)) for name, value in entries if isinstance(name, str))
        self._variables = {storage_of(t): name for name, values in held for t in values if is_plain(t)}
        for parameter in attempt.parameters():
            for tensor in _spoilt(parameter):
                detail = f"{known.of_tensor(parameter)} held {kind_of(tensor)} before the step began"
                detail += ", so go back to a checkpoint"
                detail += ", and keep the weights in FP32: an optimizer's eps may be 0 in FP16" * (
                    tensor.dtype == torch.float16
                )
                self._begin_as_given(tensor, IncidentCause("input", None, detail), CallSite(known.of_owner(parameter)))

    @contextmanager
    def following(self, micro_batch: int, arguments: Arguments) -> Iterator[None]:
        self._micro_batch = micro_batch
        tensors = self._batches[micro_batch].tensors(arguments).items()
        for name, tensor in sorted(tensors, key=lambda item: item[0] in self._harmless):
            if finding := spoilt_input(name, tensor, micro_batch, is_one_of_several=len(self._batches) > 1):
                self._begin_as_given(tensor, finding, CallSite())
        with ExitStack() as inside:
            for kind in _custom_functions():
                for name, wrapper in (("forward", self._forward_of), ("backward", self._backward_of)):
                    method = getattr(kind, name)
                    inside.enter_context(
                        replaced(kind, name, staticmethod(wraps(method)(partial(wrapper, kind, method))))
                    )
            inside.enter_context(listening(self))
            inside.enter_context(self)
            yield

    def follow_to(self, results: Sequence[Tensor | None]) -> None:
        """A NaN loss often leaves the gradients finite, so its origin counts only if theirs is not found."""
        self.behind = self._inherited(_spoilt(list(results))) or next(iter(self._of_the_losses), None)
        in_losses = [
            origin for origin in self._of_the_losses if self.behind and origin.micro_batch == self.behind.micro_batch
        ]
        # A backward pass makes NaN of the saved operands that made the loss NaN, as in 0 / 0.
        self.behind = in_losses[0] if in_losses else self.behind

    def before_backward(self, losses: list[Tensor]) -> None:
        with self._unseen():
            self._of_the_losses += filter(None, [self._inherited(_spoilt(losses))])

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
        place, operands = self._place(), (args, {key: value for key, value in kwargs.items() if key != "out"})
        spoilt, in_place = _spoilt(operands), name.endswith("_") and args and isinstance(args[0], Tensor)
        origin, has_nan = self._inherited(spoilt), any(tensor.isnan().any() for tensor in spoilt)
        before = (args[0].clone(), *args[1:]) if in_place else args
        result = op(*args, **kwargs)
        origin = origin or self._from_outside(spoilt, result)
        if origin and origin.given and origin.place.layer is None:
            origin.place = place
        for tensor in _spoilt(_main_results(op, result, self._phase())):
            is_meant = bool(spoilt) or any(
                isinstance(leaf, float) and not math.isfinite(leaf) for leaf in names.tree_leaves(operands)
            )
            if origin:
                self._tainted[storage_of(tensor)] = origin
            elif not is_meant or (not has_nan and is_meant and kind_of(tensor) == "NaN" and "fill" not in name):
                self._begin(tensor, classified(op, FaultyCall(op, before, kwargs), tensor, place, self._phase()))
        return result

    def _from_outside(self, spoilt: Sequence[Tensor], result: Any) -> NanSource | None:
        """A carried state, or a data set that the step indexes for itself. A mask holds no more than -inf."""
        for tensor in spoilt if self._phase() == "forward" and spoilt and _spoilt(result) else ():
            if not self._journal.is_new(tensor) and not (tensor < math.inf).all():
                name = self._variables.get(storage_of(tensor), "a tensor that the step reads")
                finding = IncidentCause(
                    "input", None, f"{name} held {kind_of(tensor)} before the step began", phase="forward"
                )
                return self._begin_as_given(tensor, finding._replace(micro_batch=self._micro_batch), CallSite())
        return None

    def _begin_as_given(self, tensor: Tensor, finding: IncidentCause, place: CallSite) -> NanSource:
        return self._begin(tensor, NanSource("input", "", "forward", place, "", given=finding))

    def _inherited(self, spoilt: Sequence[Tensor]) -> NanSource | None:
        found = (self._tainted.get(storage_of(tensor)) for tensor in spoilt)
        return min(filter(None, found), key=lambda origin: origin.order, default=None)

    def _begin(self, tensor: Tensor, origin: NanSource) -> NanSource:
        self.made.append(origin := replace(origin, order=len(self.made), micro_batch=self._micro_batch))
        self._tainted[storage_of(tensor)] = origin
        return origin

    def _phase(self) -> str:
        return "backward" if names.in_backward_pass() and not torch.is_grad_enabled() else "forward"

    def _place(self) -> CallSite:
        """In the backward pass, that of the forward op which it belongs to."""
        if self._phase() == "backward":
            index = bisect_right(self._numbers, names.running_node_number()) - 1
            return self._places[index] if index >= 0 else CallSite()
        layer = next((self._layers[module] for module in names.running_modules() if module in self._layers), None)
        frames = (entry for entry in walk_stack(inspect.currentframe()) if _is_the_users(entry[0]))
        place = CallSite(layer, next((f"{frame.f_code.co_filename}:{line}" for frame, line in frames), ""))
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
            self._calls[number] = FaultyCall(kind, args[has_context:], kwargs)
        returned = forward(*args, **kwargs)
        with self._unseen():
            self._blame(self._calls.get(number), returned, earlier)
        return returned

    def _backward_of(self, kind: Any, backward: Any, node: Any, *incoming: Any) -> Any:
        with self._unseen():
            spoilt, faulty_call = _spoilt(incoming), self._calls.get(names.running_node_number())
        returned = backward(node, *incoming)
        with self._unseen():
            self._blame(
                faulty_call._replace(incoming=incoming) if faulty_call and not spoilt else None,
                returned,
                self._inherited(spoilt),
            )
        return returned

    def _blame(self, faulty_call: FaultyCall | None, returned: Any, earlier: NanSource | None) -> None:
        for tensor in _spoilt(returned):
            inner = self._inherited([tensor])
            if faulty_call and not (inner and inner.cause == "kernel"):
                detail = f"it gives {kind_of(tensor)} from finite operands" + " and a finite dO" * bool(
                    faulty_call.incoming
                )
                origin = NanSource(
                    "kernel",
                    faulty_call.function.__name__,
                    self._phase(),
                    self._place(),
                    detail,
                    faulty_call=faulty_call,
                )
                self._begin(tensor, origin)
            elif earlier and not inner:
                self._tainted[storage_of(tensor)] = earlier


def _main_results(op: Any, result: Any, phase: str) -> Any:
    """While its first result is finite, the others of a forward op may be padded with anything.

    CUDA's memory-efficient attention pads its log-sum-exp with infinity.
    """
    is_attention = phase == "forward" and "attention" in names.name_of(op) and isinstance(result, tuple)
    return result[0] if is_attention and not _spoilt(result[0]) else result


def _custom_functions(base: Any = torch.autograd.Function) -> set[Any]:
    every = {kind for subclass in base.__subclasses__() for kind in (subclass, *_custom_functions(subclass))}
    return {kind for kind in every if is_users(str(kind.__module__)) and kind.__name__ != "CheckpointFunction"}


def _is_the_users(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return is_users(module) and module.partition(".")[0] not in _TRAINERS
