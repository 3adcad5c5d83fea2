"""One call of an op: its arguments, and the dO that came back for each of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.interpreter.launches import Launch, Launches
from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.trees import Slot, map_leaves
from peat_lightning.step.state import RandomState

if TYPE_CHECKING:
    from peat_lightning.ops.op import Op

#: The operand that is the first dO. The dO of `O[1]` is also `grad_output[1]`.
GRAD_OUTPUT = "grad_output"
#: Tensors by name: outputs (`O`, `O[1]`) and gradients (`dA`, `dW`).
Results = dict[str, Tensor]


@dataclass(frozen=True)
class Operand:
    """A floating tensor among a call's arguments."""

    #: What a `Fault` calls it.
    name: str
    argument: str
    #: The name of its gradient, and the phase that computes it.
    gradient: str
    phase: str
    strikable: bool = True
    #: Whether it has a gradient only where the caller asked for one, as a mask does.
    may_be_constant: bool = False


class Form(NamedTuple):
    """Which arguments are passed by position, and which by keyword."""

    positional: tuple[str, ...]
    keywords: tuple[str, ...] = ()


class Known(NamedTuple):
    """What a check knows of the kernel, which its variations heed."""

    #: What the given call launched in Triton.
    launches: Launches | None = None
    #: Lengths that the kernel's module was built for.
    fixed: frozenset[int] = frozenset()
    #: Tensors that we added, for which it need give no gradient.
    optional: frozenset[str] = frozenset()
    #: Arguments that are no counts or offsets, though at another size their numbers may add up by chance.
    no_partitions: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Call:
    op: Op
    #: Each tensor under its own name, however deep it lies. A nested argument has a `Slot` in its place.
    arguments: Mapping[str, Any]
    form: Form
    #: The tensors whose gradients the caller asked for, and those that are a model's parameters.
    requires_grad: frozenset[str] = frozenset()
    parameters: frozenset[str] = frozenset()
    #: By output, as the kernel received them: multiplied by `loss_scale`. Empty if there is no backward pass.
    grad_outputs: Mapping[str, Tensor] = field(default_factory=dict)
    loss_scale: float = 1.0
    autocast: torch.dtype | None = None
    #: If the op draws random numbers, the generators' state before it.
    random_state: RandomState | None = None
    #: Operands that get no gradient, even if the op's would always have one.
    constants: frozenset[str] = frozenset()
    launch: Launch = Launch()  # noqa: RUF009
    known: Known = Known()  # noqa: RUF009

    def __getitem__(self, argument: str) -> Any:
        return self.arguments[argument]

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(filled(self[name], self.tensors) for name in self.form.positional)

    @property
    def kwargs(self) -> dict[str, Any]:
        return {name: filled(self[name], self.tensors) for name in self.form.keywords}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    @cached_property
    def operands(self) -> list[Operand]:
        return self.op.operands(self)

    @cached_property
    def differentiable(self) -> list[Operand]:
        wanted = (o for o in self.operands if not o.may_be_constant or o.argument in self.requires_grad)
        return [operand for operand in wanted if operand.argument not in self.constants]

    @cached_property
    def input(self) -> Tensor:
        """It gives the call its dtype: the first floating tensor that is no parameter, if there is one."""
        for operand in self.operands:
            if operand.phase == "input_grad":
                return self[operand.argument]
        return self[self.operands[0].argument] if self.operands else next(iter(self.tensors.values()))

    @cached_property
    def device(self) -> torch.device:
        """Some tensors of a call on an accelerator may lie on the CPU, as the `lengths` of a packed sequence must."""
        return next((tensor.device for tensor in self.tensors.values() if not tensor.is_cpu), self.input.device)

    @property
    def dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys(self[operand.argument].dtype for operand in self.operands))

    @property
    def grad_output(self) -> Tensor | None:
        """The first dO."""
        return next(iter(self.grad_outputs.values()), None)

    def describe(self) -> str:
        shapes = [f"{name} {tuple(tensor.shape)}" for name, tensor in self.tensors.items()]
        return ", ".join(shapes[:8]) + (", ..." if len(shapes) > 8 else "")

    def as_asked(self) -> Call:
        """With only the gradients that the caller asked for."""
        return self.but(constants=frozenset(self.tensors.keys() - self.requires_grad))

    def through(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)

    def phase_of(self, result: str) -> str:
        return self.op.phase_of(result, self)

    def produced_by(self, phases: Collection[str]) -> list[Operand]:
        """The operands whose gradients a fault in these phases changes. The bias's belongs to no fault."""
        return [operand for operand in self.differentiable if operand.strikable and operand.phase in phases]

    def but(self, **fields: Any) -> Call:
        """`dataclasses.replace`, in a quarter of its time: a struck step makes a dozen calls for each layer."""
        changed = object.__new__(Call)
        vars(changed).update(zip(_FIELDS, _values_of(self), strict=True), **fields)
        return changed

    def replace(self, arguments: Mapping[str, Any] = {}, /, **more: Any) -> Call:
        return self.but(arguments={**self.arguments, **arguments, **more})

    def map(self, change: Callable[[Tensor], Tensor]) -> Call:
        """Changes every tensor, dO too."""
        arguments = {**self.arguments, **{name: change(tensor) for name, tensor in self.tensors.items()}}
        return self.but(arguments=arguments, grad_outputs={name: change(t) for name, t in self.grad_outputs.items()})

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> Call:
        """Every floating tensor in `dtype`, with autocast off."""

        def cast(tensor: Tensor) -> Tensor:
            moved = tensor if tensor.is_cpu else tensor.to(device or tensor.device)
            return moved.to(dtype) if tensor.is_floating_point() else moved

        return self.map(cast).but(autocast=None)

    def get(self, operand: str | None) -> Tensor | None:
        """The tensor that a fault of this operand strikes, if the call has it."""
        if declared := self._declared(operand):
            return self[declared.argument]
        return self.grad_outputs.get(self._output_of(operand))

    def set(self, operand: str | None, tensor: Tensor) -> Call:
        if declared := self._declared(operand):
            return self.replace({declared.argument: tensor})
        return self.but(grad_outputs={**self.grad_outputs, self._output_of(operand): tensor})

    def _declared(self, name: str | None) -> Operand | None:
        return next((operand for operand in self.operands if operand.name == name and operand.strikable), None)

    def _output_of(self, operand: str | None) -> str:
        if operand == GRAD_OUTPUT:
            return next(iter(self.grad_outputs), "")
        return (operand or "").replace(GRAD_OUTPUT, self.op.output, 1) if is_grad_output(operand) else ""


_FIELDS = tuple(Call.__dataclass_fields__)
_values_of = attrgetter(*_FIELDS)


def is_grad_output(operand: str | None) -> bool:
    return operand == GRAD_OUTPUT or (operand or "").startswith((GRAD_OUTPUT + "[", GRAD_OUTPUT + "."))


def filled(argument: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The argument as the function takes it."""

    def fill(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Blueprint):
            return leaf.build(tensors)
        return tensors[leaf.name] if isinstance(leaf, Slot) else leaf

    is_plain = isinstance(argument, tuple) and all(isinstance(item, int) for item in argument)  # sizes, mostly
    return argument if is_plain else map_leaves(fill, argument, "")
