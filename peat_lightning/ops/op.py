"""An op says what a function is: how it is called, what its operands are, and how to compute it.

A built-in op is one file in `builtin/`. It may also have a derived budget, which is only faster than the replayed one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.ops.call import GRAD_OUTPUT, Call, Form, Operand, Results
from peat_lightning.ops.trees import named_tensors
from peat_lightning.support.torch_names import is_on_autocast_list

#: The output of an op that returns one tensor, as every built-in op does.
OUTPUT = "O"

ACTIVATION = Operand("activation", "input", "dA", "input_grad")
WEIGHT = Operand("weight", "weight", "dW", "weight_grad")
BIAS = Operand("bias", "bias", "dB", "weight_grad", strikable=False)

#: A phase and an operand that a fault can strike.
Site = tuple[str, str]


class Axis(NamedTuple):
    """Along it, the op splits into parts that are computed apart from each other."""

    #: The dimensions that it spans in each argument that it runs through, and under `OUTPUT` in O and dO.
    dims: Mapping[str, tuple[int, ...]]
    #: Settings that must equal the number of parts.
    counted_by: tuple[str, ...] = ()


class Op(ABC):
    name: str
    function: Callable[..., Any]
    #: The class in `torch.nn` whose `forward` calls the function. The callbacks choose such ops by default.
    layer: type[nn.Module] | None = None
    #: The name of what it returns, with which the name of each output starts.
    output = OUTPUT
    #: Whether a kernel may reach the tensors that `function` reads beside its arguments.
    shares_globals = True

    @abstractmethod
    def bind(self, /, *args: Any, **kwargs: Any) -> Call: ...

    @abstractmethod
    def operands(self, call: Call) -> list[Operand]: ...

    @abstractmethod
    def sites(self, call: Call) -> list[Site]: ...

    @abstractmethod
    def written(self, call: Call) -> Collection[str]:
        """The tensors that the function may change in place."""

    @abstractmethod
    def may_be_random(self, call: Call) -> bool: ...

    def compute(self, call: Call) -> Any:
        return call.through(self.function)

    def outputs_in(self, returned: Any, call: Call) -> Results:
        return named_tensors(returned, self.output)

    def shortcut(self, call: Call, wanted: Collection[str]) -> Results | None:
        """These results without autograd, if there is a faster way to them. It may sum in another order."""
        return None

    def independent_axes(self, call: Call) -> Iterator[Axis]:
        """They say what one element of an operand can reach. With none, it can reach every result."""
        return iter(())

    def phase_of(self, result: str, call: Call) -> str:
        return next((operand.phase for operand in call.operands if operand.gradient == result), "fwd")

    def replayable(self, call: Call) -> Call:
        """The call without what cannot be repeated, such as dropout."""
        return call

    def rounded(self, argument: str, tensor: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        """An argument in a narrower format."""
        return rounding(tensor)

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        """A name and a size for each dimension of a result, to say where an error lies. Dimensions may merge."""
        return row_axes(tensor, tensor.shape[-1] if tensor.dim() else 1)


class BuiltinOp(Op):
    """A function of `torch.nn.functional`, which returns one tensor and is always called in one form."""

    #: Every argument in order, with its default.
    arguments: Mapping[str, Any]
    keyword_only: tuple[str, ...] = ()
    declared: tuple[Operand, ...] = (ACTIVATION, WEIGHT, BIAS)
    #: Arguments that it updates in place.
    state: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.form = Form(tuple(name for name in self.arguments if name not in self.keyword_only), self.keyword_only)

    def bind(self, /, *args: Any, **kwargs: Any) -> Call:
        given = dict(zip(self.arguments, args, strict=False)) | kwargs
        arguments = self.normalise({name: given.get(name, default) for name, default in self.arguments.items()})
        wanted = frozenset(name for name, value in arguments.items() if getattr(value, "requires_grad", False))
        return Call(self, arguments, self.form, wanted)

    def compute(self, call: Call) -> Any:
        """Its arguments hold no slots, and a struck step would look for them twice in each layer."""
        arguments, (positional, keywords) = call.arguments, call.form
        return self.function(*[arguments[name] for name in positional], **{name: arguments[name] for name in keywords})

    def normalise(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """One spelling for each argument, which means the same in every dtype."""
        return arguments

    def operands(self, call: Call) -> list[Operand]:
        """A layer may lack a weight or a bias."""
        return [o for o in self.declared if isinstance(t := call[o.argument], Tensor) and t.is_floating_point()]

    def sites(self, call: Call | None = None) -> list[Site]:
        """The paper's six, for an op with one input and a weight."""
        strikable = [operand for operand in self.declared if operand.strikable]
        sites = [("fwd", operand.name) for operand in strikable]
        for phase in ("input_grad", "weight_grad"):
            if produced := [operand for operand in strikable if operand.phase == phase]:
                sites.append((phase, GRAD_OUTPUT))
                sites += [(phase, operand.name) for operand in strikable if [operand] != produced]
        return sites

    def written(self, call: Call) -> Sequence[str]:
        return [name for name in self.state if call[name] is not None]

    def may_be_random(self, call: Call) -> bool:
        return False

    def cast_by(self, autocast: torch.dtype | None, device: str, *, hand_written: bool = False) -> torch.dtype | None:
        """The dtype that autocast gives every operand. None where the op is on no list of this device's."""
        return autocast if autocast and is_on_autocast_list(self.name, device) else None


def crop(tensor: Tensor | None, sizes: Sequence[int]) -> Tensor | None:
    """The leading part of each of the first dimensions."""
    return None if tensor is None else tensor[tuple(slice(size) for size in sizes)].contiguous()


def row_axes(tensor: Tensor, columns: int) -> dict[str, int]:
    return {"row": tensor.numel() // columns, "column": columns}


def image_axes(tensor: Tensor, first: Sequence[str] = ("sample", "channel")) -> dict[str, int]:
    spatial = tensor.dim() - len(first)
    names = {1: ["position"], 2: ["row", "column"], 3: ["plane", "row", "column"]}.get(spatial, [])
    names = names or [f"dimension {len(first) + dim}" for dim in range(spatial)]
    return dict(zip([*first, *names], tensor.shape, strict=False))
