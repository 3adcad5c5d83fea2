"""What every op declares, and one call of an op."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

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


ACTIVATION = Operand("activation", "input", "dA", "input_grad")
WEIGHT = Operand("weight", "weight", "dW", "weight_grad")
BIAS = Operand("bias", "bias", "dB", "weight_grad", strikable=False)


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

    def bind(self, *args: Any, **kwargs: Any) -> Call:
        given = dict(zip(self.arguments, args, strict=False)) | kwargs
        return Call(self, self.normalise({name: given.get(name, default) for name, default in self.arguments.items()}))

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """One spelling for each argument, which means the same in every dtype."""
        return arguments

    def compute(self, call: Call) -> Tensor:
        return call.through(self.function)

    def formulas(self, module: nn.Module) -> Iterator[Formula]:
        """What a module that spells this op out by hand might compute. Each guess is checked numerically."""
        return iter(())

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

    def __getitem__(self, argument: str) -> Any:
        return self.arguments[argument]

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self[name] for name in self.op.arguments if name not in self.op.keyword_only)

    @property
    def kwargs(self) -> dict[str, Any]:
        return {name: self[name] for name in self.op.keyword_only}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    @property
    def operands(self) -> list[Operand]:
        """The op's operands that this call has. A layer may lack a weight or a bias."""
        floating = {name for name, tensor in self.tensors.items() if tensor.is_floating_point()}
        return [operand for operand in self.op.operands if operand.argument in floating]

    @property
    def input(self) -> Tensor:
        return self[self.op.operands[0].argument]

    def through(self, kernel: Callable[..., Tensor]) -> Tensor:
        return kernel(*self.args, **self.kwargs)

    def replace(self, **arguments: Any) -> Call:
        return Call(self.op, {**self.arguments, **arguments})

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
