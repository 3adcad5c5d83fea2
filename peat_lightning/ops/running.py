"""The one way to run a call forward and backward. Faults, playback, references and kernels under test share it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.call import Call, Operand, Results
from peat_lightning.step.state import isolated_rng


def current_autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def under_autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Exactly this autocast, or with None none, whatever surrounds it."""
    if dtype is None and current_autocast(device) is None:
        return nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value[0].detach()  # not an input and not a view, so a later in-place op is allowed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def graft(value: Tensor, gradient_to: Tensor) -> Tensor:
    """A tensor with `value`'s numbers, whose gradient flows on to `gradient_to`."""
    return _Graft.apply(gradient_to, [value])


def alias(tensor: Tensor) -> Tensor:
    """The same memory, as a tensor that is no leaf."""
    return graft(tensor, gradient_to=tensor)


class Pass:
    """A forward pass, of the op's own function or of a kernel, that awaits its backward pass.

    It runs on the call's very tensors, so the caller copies what must not change.
    """

    def __init__(
        self, call: Call, operands: Sequence[Operand] = (), kernel: Callable | None = None, writable: Collection = ()
    ) -> None:
        """`operands` get gradients. A `writable` one is no leaf: a copy, or for a kernel the same memory."""
        copy = alias if kernel else Tensor.clone
        self._leaves = {operand.gradient: call[operand.argument].requires_grad_() for operand in operands}
        self._device = device = call.device
        drawing = nullcontext() if call.random_state is None else isolated_rng(device, call.random_state)
        with torch.set_grad_enabled(bool(operands)), under_autocast(device, call.autocast), drawing:
            #: What the function was given.
            self.call = call.replace({name: copy(call[name]) for name in writable}) if writable else call
            self.returned = self.call.through(kernel) if kernel else call.op.compute(self.call)
        self.outputs = call.op.outputs_in(self.returned, call)

    def backward(self, grad_outputs: Mapping[str, Tensor], *, retain_graph: bool = False) -> dict[str, Tensor | None]:
        """Each operand's gradient, or None if autograd gave it none."""
        outputs = {name: self.outputs[name] for name in grad_outputs if self.outputs[name].requires_grad}
        if not (outputs and self._leaves):
            return dict.fromkeys(self._leaves)
        incoming = [grad_outputs[name].to(output.dtype) for name, output in outputs.items()]
        with under_autocast(self._device, None):
            leaves = list(self._leaves.values())
            gradients = torch.autograd.grad(list(outputs.values()), leaves, incoming, retain_graph, allow_unused=True)
        return dict(zip(self._leaves, gradients, strict=True))


def run(call: Call, operands: Sequence[Operand] | None = None) -> Results:
    """The outputs, and if there is a dO the gradients of `operands`, by default all. No argument is changed."""
    operands = (call.differentiable if operands is None else operands) if call.grad_outputs else ()
    ran = Pass(call.map(Tensor.detach), operands, writable=call.op.written(call))
    results = {name: output.detach() for name, output in ran.outputs.items()}
    for operand, gradient in zip(operands, ran.backward(call.grad_outputs).values(), strict=True):
        results[operand.gradient] = torch.zeros_like(call[operand.argument]) if gradient is None else gradient
    return results
