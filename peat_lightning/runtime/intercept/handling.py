"""What the callbacks do with one intercepted call: capture it, swap its kernel, strike it, and check it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.faults.strike import Strike
from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.registry import ModuleWithReference
from peat_lightning.ops.running import current_autocast
from peat_lightning.ops.trees import Slot, named_leaves, named_tensors, with_tensors
from peat_lightning.runtime.intercept.capture import SampleCapture, StepCapture
from peat_lightning.runtime.intercept.injection import Injection
from peat_lightning.runtime.intercept.layers import Target
from peat_lightning.runtime.intercept.recognition import Layer, verify_reference
from peat_lightning.runtime.intercept.shards import LocalCall, NotLocal, has_shards
from peat_lightning.step.distributed import is_absent, is_sharded
from peat_lightning.step.state import random_state
from peat_lightning.support.messages import PeatError, warn
from peat_lightning.support.torch_names import in_function_transform, next_node_number


class Intercepted(NamedTuple):
    layer: str
    call: Call
    #: Runs what the model would have run, on the call's tensors.
    native: Callable[[Call], Any]
    #: The number of the first node that autograd made for the call.
    first_node: int
    #: The layer, if it is a module that writes its op out.
    written_out: Layer | None = None
    #: Whether another library has put its own function in the place of torch's.
    is_replaced: bool = False

    @property
    def cast(self) -> torch.dtype | None:
        """The dtype that autocast gives a built-in op's operands, if it touches them."""
        op, autocast = self.call.op, self.call.autocast
        if autocast is None or not isinstance(op, BuiltinOp):
            return None
        return op.cast_by(autocast, self.call.device.type, hand_written=self.written_out is not None)


@dataclass
class Plan:
    """One thing that a callback wants of one layer in one micro-batch."""

    target: Target
    #: From the layer's name and the call.
    strikes: Callable[[str, Call], Sequence[Strike]] | None = None
    on_fire: Callable[[Strike], None] | None = None
    #: Raises unless the strikes of later steps fit the call, which has its outputs in the place of dO.
    check: Callable[[str, Call], None] | None = None
    capture: StepCapture | None = None
    #: Runs a kernel in place of the model's own.
    kernel: Callable[[Intercepted, Call], Any] | None = None
    #: Whether this is the run's first step, in which bad input is an error.
    is_first: bool = False
    is_live: Callable[[], bool] = lambda: True


def handle(plans: Sequence[Plan], seen: Intercepted) -> Any:
    is_first = any(plan.is_first for plan in plans)
    if not seen.call.operands or _is_skipped(seen, is_first):
        return seen.native(seen.call)
    return _handle_shards(plans, seen, is_first) if has_shards(seen.call) else _handle(plans, seen, is_first)


def _handle_shards(plans: Sequence[Plan], seen: Intercepted, is_first: bool) -> Any:
    try:
        if any(plan.kernel for plan in plans):
            raise NotLocal
        # A written-out layer may read an operand twice, and a node of ours would reorder the sum of its gradient.
        local = LocalCall(seen.call, seen.native, always_routes=seen.written_out is None)
        shards = seen._replace(call=local.call, native=local.native, first_node=next_node_number(), is_replaced=True)
        return local.to_whole(_handle(plans, shards, is_first))
    except NotLocal as refusal:
        warn(
            f"calls of {seen.layer!r} are skipped: their operands are DTensors. Those are supported for a built-in op "
            "that each rank computes from its own shards, and not for a Swap"
        )
        return seen.native(seen.call) if refusal.returned is None else refusal.returned


def _handle(plans: Sequence[Plan], seen: Intercepted, is_first: bool) -> Any:
    seen = seen._replace(call=(call := _in_context(seen.call)))
    captures = [opened for plan in plans if plan.capture and (opened := _open(plan.capture, seen))]
    strikes = [_reporting(s, captures) for plan in plans if plan.strikes for s in plan.strikes(seen.layer, call)]
    kernel = next((plan.kernel for plan in plans if plan.kernel), None)
    native = partial(kernel, seen) if kernel else seen.native
    if is_first and not kernel and not isinstance(call.op, BuiltinOp):
        native = partial(verify_reference, seen.layer, native)
    if strikes:
        # Attention counts too: torch picks among its kernels by what needs a gradient.
        hand_written = bool(seen.written_out or kernel) or seen.is_replaced or not call.op.layer
        injection = Injection(strikes, partial(_note_firing, plans, captures), hand_written=hand_written)
        native = partial(injection.run, native, seen.first_node)
    returned = native(call)
    outputs = watched = named_tensors(returned, call.op.output)
    for plan in plans:
        if plan.check:
            plan.check(seen.layer, call.but(grad_outputs={n: t for n, t in outputs.items() if t.is_floating_point()}))
    for capture in captures:
        watched = capture.watch(call, watched, seen.first_node)
    is_same = all(watched[name] is output for name, output in outputs.items())
    return returned if is_same else with_tensors(returned, call.op.output, watched)


def _in_context(call: Call) -> Call:
    device = call.device
    autocast, state = current_autocast(device), random_state(device) if call.op.may_be_random(call) else None
    return call if autocast is None and state is None else call.but(autocast=autocast, random_state=state)


def _is_skipped(seen: Intercepted, is_first: bool) -> bool:
    if in_function_transform():
        warn(f"calls of {seen.layer!r} inside torch.vmap or torch.func are skipped: their tensors cannot be read")
        return True
    for problem in _problems(seen):
        if is_first:
            raise PeatError(problem)
        warn(f"a call is skipped: {problem}")
        return True
    return False


def _problems(seen: Intercepted) -> Iterator[str]:
    for name, kind in _objects(seen.call):
        yield (
            f"{seen.call.op.name} gets a {kind} as {name!r} in {seen.layer!r}, which a second run of the call might "
            "change; leave it out, as use_cache=False does a cache, or register a class with a reference that lacks it"
        )
    for name in (name for name, tensor in seen.call.tensors.items() if is_absent(tensor)):
        yield (
            f"ZeRO 3 has not gathered {name!r} when {seen.layer!r} is called; choose the layers inside it, "
            "or pass its class to deepspeed.utils.set_z3_leaf_modules"
        )


def _objects(call: Call) -> Iterator[tuple[str, str]]:
    """Arguments that may hold state. A reference that the user wrote for a class takes only what it means to."""
    if not isinstance(call.op, BuiltinOp | ModuleWithReference):
        for argument, value in call.arguments.items():
            for name, leaf in named_leaves(value, argument).items():
                is_known = isinstance(leaf, Tensor | Slot | Blueprint | Enum) or callable(leaf)
                if not is_known and hasattr(leaf, "__dict__"):
                    yield name, type(leaf).__name__


def _open(capture: StepCapture, seen: Intercepted) -> SampleCapture | None:
    layer, sources = seen.written_out, {}
    if layer and layer.formula and capture.keeps_results and isinstance(layer.op, BuiltinOp):
        sources = {argument: layer.module._parameters[path] for path, argument in layer.formula.parameters.items()}
        sources = {argument: source for argument, source in sources.items() if not is_sharded(source)}
    return capture.open(seen.layer, seen.call, seen.cast, sources, transposed=bool(layer and layer.is_transposed))


def _note_firing(plans: Sequence[Plan], captures: Sequence[SampleCapture], strike: Strike) -> None:
    for plan in plans:
        if plan.on_fire:
            plan.on_fire(strike)
    for capture in captures:
        capture.keep_strike(strike)


def _reporting(strike: Strike, captures: Sequence[SampleCapture]) -> Strike:
    """A user's function cannot be stored, so the captures keep what it returns."""
    if strike.function is None or not captures:
        return strike

    def function(tensor: Tensor, generator: torch.Generator) -> Tensor:
        struck = strike.corrupt(tensor)
        for capture in captures:
            capture.keep_custom_result(strike, struck)
        return struck

    return replace(strike, function=function, witness=None)
