"""Sees a layer's calls of its op, by standing in for the instance's `forward` during one step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from peat_lightning.faults.strike import Strike
from peat_lightning.messages import one_line, warn
from peat_lightning.ops.base import Call, Formula, Op
from peat_lightning.ops.recognition import Layer, verify_reference
from peat_lightning.profiler.kernels import Inputs
from peat_lightning.training.capture import SampleCapture, StepCapture
from peat_lightning.training.injection import Injection, graft, watch_gradient
from peat_lightning.training.override import Override

Native = Callable[[Call], Tensor]


@dataclass
class Plan:
    """What one callback wants of one layer in one micro-batch."""

    layer: Layer
    strikes: list[Strike] = field(default_factory=list)
    on_fire: Callable[[str, Strike], None] = lambda layer, strike: None
    #: Strikes of later steps, to be checked now against the shapes of the operands.
    checks: list[Strike] = field(default_factory=list)
    capture: StepCapture | None = None
    #: A kernel to run in place of the module's own.
    kernel: Native | None = None
    #: Whether a registered op's reference is to be checked against the module.
    verify: bool = False
    is_live: Callable[[], bool] = lambda: True


class _Innermost(threading.local):
    """The intercepted module that is running, so that a layer never takes its child's calls for its own."""

    interceptor: "Interceptor | None" = None


_innermost = _Innermost()


class _Watch(TorchFunctionMode):
    def __init__(self, interceptor: "Interceptor", op: Op, plans: Sequence[Plan]) -> None:
        super().__init__()
        self._interceptor, self._op, self._plans = interceptor, op, plans

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not self._op.function or _innermost.interceptor is not self._interceptor:
            return func(*args, **kwargs)
        call = self._op.bind(*args, **kwargs)
        return _handle(self._plans, call, lambda now: func(*args, **kwargs) if now is call else now.through(func))


class Interceptor(Override[Plan | None]):
    """A member of None only marks the module as another layer's child."""

    attribute = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _uncompiled_intercept(self, args, kwargs)

    def intercept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plans = [plan for plan in self.members if plan and plan.is_live()]
        outer, _innermost.interceptor = _innermost.interceptor, self
        try:
            forward = self.__wrapped__
            # Callbacks may take one module for different ops: a registered one, and a built-in one inside it.
            for op in sorted(dict.fromkeys(plan.layer.op for plan in plans), key=lambda op: op.estimated):
                forward = partial(self._as_op, [plan for plan in plans if plan.layer.op is op], forward)
            return forward(*args, **kwargs)
        finally:
            _innermost.interceptor = outer

    def _as_op(self, plans: list[Plan], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layer = plans[0].layer
        if (formula := layer.formula) is None:
            with _Watch(self, layer.op, plans):
                return forward(*args, **kwargs)
        try:
            if layer.op.estimated:
                call = formula.bind(self.owner, *args, **kwargs)
            else:
                call = formula.bind(self.owner, *(value for value in (*args, *kwargs.values()) if value is not None))
        except (TypeError, AttributeError) as error:
            warn(f"a call of {layer.name!r} is skipped, since it is not plain {layer.op.name} ({one_line(error)})")
            return forward(*args, **kwargs)

        def native(tapped: Call) -> Tensor:
            changed = {name: tensor for name, tensor in tapped.tensors.items() if tensor is not call[name]}
            inputs = {id(call[name]): tensor for name, tensor in changed.items() if name not in formula.parameters}
            with _routed_parameters(self.owner, formula, changed):
                output = forward(
                    *(inputs.get(id(value), value) for value in args),
                    **{key: inputs.get(id(value), value) for key, value in kwargs.items()},
                )
            if layer.op.estimated and any(plan.verify for plan in plans):
                verify_reference(layer, call, output)
            return output

        return _handle(plans, call, native)


_uncompiled_intercept = torch.compiler.disable(Interceptor.intercept)


@contextmanager
def _routed_parameters(module: nn.Module, formula: Formula, tapped: dict[str, Tensor]) -> Iterator[None]:
    """The module computes with its own parameters' values, and their gradients pass through the taps."""
    paths = {argument: path.rpartition(".") for argument, path in formula.parameters.items() if argument in tapped}
    slots = {argument: (module.get_submodule(owner)._parameters, name) for argument, (owner, _, name) in paths.items()}
    originals = {argument: table[name] for argument, (table, name) in slots.items()}
    try:
        for argument, (table, name) in slots.items():
            tap = tapped[argument].t() if formula.transposed else tapped[argument]
            table[name] = graft(originals[argument], gradient_to=tap)  # type: ignore[assignment,arg-type]
        yield
    finally:
        for argument, (table, name) in slots.items():
            table[name] = originals[argument]


def attach(plan: Plan) -> list[Callable[[], None]]:
    """Returns the functions that detach it."""
    module = plan.layer.module
    children = [child for child in module.modules() if child is not module]
    return [Interceptor.join(module, plan), *(Interceptor.join(child, None) for child in children)]


def _handle(plans: Sequence[Plan], call: Call, native: Native) -> Tensor:
    layer = plans[0].layer
    if torch._C._are_functorch_transforms_active():
        warn(f"calls of {layer.name!r} inside torch.vmap or torch.func are skipped: their tensors cannot be read")
        return native(call)
    captures = [opened for plan in plans if plan.capture and (opened := plan.capture.open(layer.name, call))]
    strikes = [_reporting_result(strike, captures) for plan in plans for strike in plan.strikes]

    def on_fire(strike: Strike) -> None:
        for plan in plans:
            plan.on_fire(layer.name, strike)
        for capture in captures:
            capture.keep_strike(strike)

    kernel = next((plan.kernel for plan in plans if plan.kernel), None)
    native = kernel or native
    if strikes:
        # Attention counts too: torch picks among its kernels by what needs a gradient.
        hand_written = bool(layer.formula or kernel) or not layer.op.by_default
        output = Injection(strikes, on_fire, hand_written=hand_written).run(call, native)
    else:
        output = native(call)
    for strike in (strike for plan in plans for strike in plan.checks):
        if (operand := Inputs(call, grad_output=output).get(strike.operand)) is not None and operand.numel():
            strike.check(operand, layer.name)
    for capture in captures if output.requires_grad else ():
        output = watch_gradient(output, capture.keep_grad_output)
    return output


def _reporting_result(strike: Strike, captures: Sequence[SampleCapture]) -> Strike:
    """A user's function cannot be stored, so the captures keep what it returns."""
    if strike.function is None or not captures:
        return strike

    def function(tensor: Tensor, generator: torch.Generator) -> Tensor:
        struck = strike.corrupt(tensor)
        for capture in captures:
            capture.keep_custom_result(strike, struck)
        return struck

    return replace(strike, function=function)
