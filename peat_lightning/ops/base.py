"""What every op declares, and one call of an op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.ops.rounding import Budget, Rounding
from peat_lightning.ops.shapes import row_axes

OUTPUT = "O"
GRAD_OUTPUT = "grad_output"


@dataclass(frozen=True)
class Operand:
    """A tensor argument that has a gradient."""

    name: str
    argument: str
    gradient: str
    phase: str
    strikable: bool = True
    #: Whether it has a gradient only where training asked for one, as a mask does.
    may_be_constant: bool = False


ACTIVATION = Operand("activation", "input", "dA", "input_grad")
WEIGHT = Operand("weight", "weight", "dW", "weight_grad")
BIAS = Operand("bias", "bias", "dB", "weight_grad", strikable=False)


class Axis(NamedTuple):
    """Along it, the op splits into parts that are computed apart from each other."""

    #: The dimensions that it spans in each argument that it runs through, and under `OUTPUT` in O and dO.
    dims: Mapping[str, tuple[int, ...]]
    #: Settings that must equal the number of parts.
    counted_by: tuple[str, ...] = ()


class Op:
    """A kind of kernel. One subclass says all that is particular to it."""

    name: str
    function: Callable[..., Tensor]
    #: The fixed call: every argument in order, with its default.
    arguments: Mapping[str, Any]
    keyword_only: tuple[str, ...] = ()
    operands: tuple[Operand, ...] = (ACTIVATION, WEIGHT, BIAS)
    #: Arguments that the kernel may update in place.
    state: tuple[str, ...] = ()
    #: Module classes whose `forward` calls `function`.
    modules: tuple[type[nn.Module], ...] = ()
    #: Whether `op=None` selects it. A new op never does, so that old programs keep their meaning.
    by_default: bool = False
    #: Whether autocast narrows its operands. A norm runs in FP32 there.
    autocasts: bool = True
    #: Whether `budgets` is an estimate rather than derived.
    estimated: bool = False

    def bind(self, /, *args: Any, **kwargs: Any) -> Call:
        given = dict(zip(self.arguments, args, strict=False)) | kwargs
        arguments = self.normalise({name: given.get(name, default) for name, default in self.arguments.items()})
        return self.call(
            arguments, {name for name, value in arguments.items() if getattr(value, "requires_grad", False)}
        )

    def call(self, arguments: Mapping[str, Any], requires_grad: Collection[str]) -> Call:
        optional = (operand.argument for operand in self.operands if operand.may_be_constant)
        return Call(self, arguments, frozenset(optional).difference(requires_grad))

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """One spelling for each argument, which means the same in every dtype."""
        return arguments

    def compute(self, call: Call) -> Tensor:
        return call.through(self.function)

    def is_called_by(self, module: nn.Module) -> bool:
        """For a module of a class that `modules` does not list."""
        return False

    def obstacle(self, module: nn.Module) -> str | None:
        """Why this module's calls of the op cannot be seen, if they cannot."""
        return None

    def formulas(self, module: nn.Module) -> Iterator[Formula]:
        """What a module that spells this op out by hand might compute. Each guess is checked numerically."""
        return iter(())

    def replayable(self, call: Call) -> Call:
        """The call without what cannot be repeated, such as dropout."""
        return call

    def is_random(self, call: Call) -> bool:
        return False

    def rounded(self, argument: str, tensor: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        """An argument in a narrower format."""
        return rounding(tensor)

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        """They tell which results one operand element can reach. With none, it can reach all."""
        return iter(())

    def shortcut(self, call: Call, outputs: Collection[str], grad_output: Tensor | None) -> dict[str, Tensor] | None:
        """These results without autograd, if the op has a faster way to them. It may sum in another order."""
        return None

    def reference(self, call: Call, grad_output: Tensor | None) -> dict[str, Tensor]:
        """The output, and every gradient if there is a dO, of a call in FP64."""
        return call.differentiate(call.differentiable, grad_output)

    def budgets(
        self, call: Call, grad_output: Tensor | None, results: Mapping[str, Tensor], rounding: Rounding
    ) -> dict[str, Budget]:
        """How far rounding may move each element of the `reference` results."""
        raise NotImplementedError

    def state_limits(self, call: Call, rounding: Rounding) -> dict[str, Tensor]:
        """For each `state` argument that the call updates, how far the update may be off."""
        return {}

    def cropped(self, call: Call) -> Call:
        """The call on a part of its data, with odd sizes wherever it can have them."""
        return call

    def variations(self, call: Call) -> Iterator[tuple[str, Call]]:
        """Named calls on the same data, with settings or values that this op's bugs hide behind."""
        return iter(())

    def axes(self, output: str, tensor: Tensor, call: Call) -> dict[str, int]:
        """A name and a size for each dimension of an output, to say where an error lies. Dimensions may merge."""
        return row_axes(tensor, tensor.shape[-1] if tensor.dim() else 1)

    def operand(self, name: str) -> Operand | None:
        return next((operand for operand in self.operands if operand.name == name and operand.strikable), None)

    def gradients(self, phase: str) -> list[Operand]:
        """The operands whose gradients a fault in `phase` changes."""
        return [operand for operand in self.operands if operand.phase == phase and operand.strikable]

    def sites(self) -> list[tuple[str, str]]:
        """Every (phase, operand) pair that can be struck: the paper's six, for an op with one input and a weight."""
        strikable = [operand for operand in self.operands if operand.strikable]
        sites = [("fwd", operand.name) for operand in strikable]
        for phase in ("input_grad", "weight_grad"):
            if produced := self.gradients(phase):
                sites.append((phase, GRAD_OUTPUT))
                sites += [(phase, operand.name) for operand in strikable if [operand] != produced]
        return sites


@dataclass(frozen=True, eq=False)
class Call:
    """An op with its arguments."""

    op: Op
    arguments: Mapping[str, Any]
    #: Operands that have no gradient in this call.
    constants: frozenset[str] = frozenset()

    def __getitem__(self, argument: str) -> Any:
        return self.arguments[argument]

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self[name] for name in self.op.arguments if name not in self.op.keyword_only)

    @property
    def kwargs(self) -> dict[str, Any]:
        return {name: self[name] for name in self.op.keyword_only}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    @cached_property
    def operands(self) -> list[Operand]:
        """The op's operands that this call has. A layer may lack a weight or a bias."""
        floating = {name for name, tensor in self.tensors.items() if tensor.is_floating_point()}
        return [operand for operand in self.op.operands if operand.argument in floating]

    @cached_property
    def differentiable(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.argument not in self.constants]

    @cached_property
    def input(self) -> Tensor:
        """The first floating operand, which gives the call its dtype and device."""
        values = (self[operand.argument] for operand in self.op.operands)
        return next(value for value in values if isinstance(value, Tensor) and value.is_floating_point())

    def through(self, kernel: Callable[..., Tensor]) -> Tensor:
        return kernel(*self.args, **self.kwargs)

    def differentiate(
        self, operands: Sequence[Operand], grad_output: Tensor | None, autocast: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        """The output, and the gradients of `operands`. No argument is changed."""
        call = self.map(Tensor.detach).with_own_state()
        operands = () if grad_output is None else operands
        leaves = [call[operand.argument].requires_grad_() for operand in operands]
        device = call.input.device.type
        with torch.enable_grad():
            with torch.autocast(device, autocast, enabled=autocast is not None, cache_enabled=False):
                output = call.op.compute(call)
            if not leaves or grad_output is None:
                return {OUTPUT: output.detach()}
            with torch.autocast(device, enabled=False):
                gradients = torch.autograd.grad(output, leaves, grad_output.to(output.dtype), materialize_grads=True)
        return {OUTPUT: output.detach(), **{o.gradient: g for o, g in zip(operands, gradients, strict=True)}}

    def replace(self, /, **arguments: Any) -> Call:
        return Call(self.op, {**self.arguments, **arguments}, self.constants)

    def map(self, change: Callable[[Tensor], Tensor]) -> Call:
        return self.replace(**{name: change(tensor) for name, tensor in self.tensors.items()})

    def with_own_state(self) -> Call:
        """A call that can run without touching the model's running statistics."""
        return self.replace(**{name: self[name].clone() for name in self.op.state if self[name] is not None})


@dataclass(frozen=True)
class Formula:
    """How a module that never calls the op's function maps onto the op."""

    #: From the module and its inputs to the call. Raises `TypeError` for inputs that the op has no place for.
    bind: Callable[..., Call]
    #: The op's arguments that come from the module's parameters, and those parameters' names.
    parameters: Mapping[str, str] = field(default_factory=lambda: {"weight": "weight"})
    #: Whether the module holds its weight transposed.
    transposed: bool = False
