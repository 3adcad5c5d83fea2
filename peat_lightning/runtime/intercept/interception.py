"""Sees a layer's calls of its op, by standing in for the instance's `forward` during one step."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp, Op
from peat_lightning.ops.running import graft
from peat_lightning.runtime.intercept.finders import Formula
from peat_lightning.runtime.intercept.function_calls import FunctionCalls
from peat_lightning.runtime.intercept.handling import Intercepted, Plan, handle
from peat_lightning.runtime.intercept.quiet import is_quiet
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.step.patching import Override, around, replaced_item
from peat_lightning.step.stand_ins import StandIn
from peat_lightning.support.messages import PeatError, one_line, warn
from peat_lightning.support.torch_names import next_node_number, without_function_modes


class _Innermost(threading.local):
    """The intercepted module that is running, so that a layer never takes its child's calls for its own."""

    interceptor: "Interceptor | None" = None


_innermost = _Innermost()


def intercept(plan: Plan) -> list[Callable[[], None]]:
    """Returns the functions that undo it."""
    if isinstance(target := plan.target, FunctionCalls):
        return [StandIn.join(target.op.target, target.holders, plan, _uncompiled_function_call)]
    children = [] if target.formula else [child for child in target.module.modules() if child is not target.module]
    return [Interceptor.join(target.module, plan), *(Interceptor.join(child, None) for child in children)]


def is_displaced(plan: Plan) -> bool:
    """Whether something has put another `forward` in our place, and not around us."""
    if not isinstance(plan.target, Layer):
        return False
    forward = vars(plan.target.module).get("forward")
    while forward is not None and not isinstance(forward, Interceptor):
        forward = getattr(forward, "__wrapped__", None)
    return forward is None


class _Watch(TorchFunctionMode):
    def __init__(self, interceptor: "Interceptor", op: Op, plans: Sequence[Plan]) -> None:
        super().__init__()
        self._interceptor, self._op, self._plans = interceptor, op, plans

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return self.see(func, *args, **kwargs) if func is self._op.function else func(*args, **kwargs)

    def see(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _innermost.interceptor is not self._interceptor or is_quiet():
            return func(*args, **kwargs)
        with without_function_modes(_Watch):  # those of the layers around it would make a compiled kernel fall back
            return _handle_function(self._plans, self._plans[0].target.name, func, *args, **kwargs)


def _seeing_replacement(op: Op, watch: _Watch) -> AbstractContextManager[object]:
    """ZeRO 3 puts a function of its own in the place of `F.linear`, and no function mode hears of its calls."""
    is_replaced = op.layer is not None and getattr(F, op.name, op.function) is not op.function
    return around(F, op.name, watch.see) if is_replaced else nullcontext()


def _handle_function(plans: Sequence[Plan], layer: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = plans[0].target.op.bind(*args, **kwargs)

    def native(now: Call) -> Any:
        return function(*args, **kwargs) if now.arguments is call.arguments else now.through(function)

    is_replaced = isinstance(call.op, BuiltinOp) and function is not call.op.function
    return handle(plans, Intercepted(layer, call, native, next_node_number(), is_replaced=is_replaced))


def _function_call(members: Sequence[Plan], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    by_op: dict[tuple[Op, str], list[Plan]] = {}
    for plan in members if not is_quiet() else ():
        assert isinstance(plan.target, FunctionCalls)
        if plan.is_live() and (layer := plan.target.caller((args, kwargs))) is not None:
            by_op.setdefault((plan.target.op, layer), []).append(plan)
    for (_, layer), plans in by_op.items():  # more than one, if the function is registered under several names
        function = partial(_handle_function, plans, layer, function)
    return function(*args, **kwargs)


class Interceptor(Override[Plan | None]):
    """A member of None only marks the module as another layer's child."""

    attribute = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _uncompiled_intercept(self, args, kwargs)

    def intercept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plans = [plan for plan in self.members if plan and plan.is_live() and not is_quiet()]
        outer, _innermost.interceptor = _innermost.interceptor, self
        try:
            forward, ops = self.__wrapped__, dict.fromkeys(plan.target.op for plan in plans)
            # Callbacks may take one module for different ops: a registered one, and a built-in one inside it.
            for op in sorted(ops, key=lambda op: not isinstance(op, BuiltinOp)):
                forward = partial(self._as_op, [plan for plan in plans if plan.target.op is op], forward)
            return forward(*args, **kwargs)
        finally:
            _innermost.interceptor = outer

    def _as_op(self, plans: list[Plan], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layer, first_node = plans[0].target, next_node_number()
        assert isinstance(layer, Layer)
        if (formula := layer.formula) is None:
            with _Watch(self, layer.op, plans) as watch, _seeing_replacement(layer.op, watch):
                return forward(*args, **kwargs)
        try:
            call = formula.bind(self.owner, *args, **kwargs)
        except (TypeError, AttributeError, PeatError) as error:
            warn(f"a call of {layer.name!r} is skipped, since it is not plain {layer.op.name} ({one_line(error)})")
            return forward(*args, **kwargs)

        def native(tapped: Call) -> Any:
            if tapped.arguments is call.arguments:
                return forward(*args, **kwargs)
            changed = {name: tensor for name, tensor in tapped.tensors.items() if tensor is not call[name]}
            module_args, module_kwargs = formula.unbind(tapped, args, kwargs)
            with _routed_parameters(self.owner, formula, changed):
                return forward(*module_args, **module_kwargs)

        return handle(plans, Intercepted(layer.name, call, native, first_node, layer))


_uncompiled_intercept = torch.compiler.disable(Interceptor.intercept)
_uncompiled_function_call = torch.compiler.disable(_function_call)


@contextmanager
def _routed_parameters(module: nn.Module, formula: Formula, tapped: Mapping[str, Tensor]) -> Iterator[None]:
    """The module computes with its own parameters' values, and their gradients pass through the taps."""
    with ExitStack() as routed:
        for path, argument in formula.parameters.items():
            if argument in tapped:
                owner, _, name = path.rpartition(".")
                table = module.get_submodule(owner)._parameters
                tap = tapped[argument].t() if formula.transposed else tapped[argument]
                routed.enter_context(replaced_item(table, name, graft(table[name], gradient_to=tap)))  # type: ignore[arg-type]
        yield
