"""Any function or module as an op. Its operands are the floating tensors that a call happens to hold."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.ops.blueprint import Blueprint, enclosed_functions
from peat_lightning.ops.call import GRAD_OUTPUT, Call, Form, Operand
from peat_lightning.ops.op import Op, Site
from peat_lightning.ops.trees import Slot, map_leaves
from peat_lightning.support.messages import PeatError

#: The argument that holds the module, in a call of a whole module.
SELF = "self"
_PAPER_GRADIENTS = {"input": "dA", "weight": "dW", "bias": "dB"}


class FunctionOp(Op):
    """It is called as its caller called it: the same arguments by position, and the same by keyword."""

    #: Whether a module among the arguments keeps its forward hooks, and a `forward` that was set on the instance.
    keeps_patches = False

    def __init__(self, name: str, function: Callable[..., Any], signature_of: Callable[..., Any] | None = None) -> None:
        self.name, self.function = name, function
        self.signature = signature(signature_of or function)
        listed = self.signature.parameters.values() if self.signature else ()
        self._positional = [p.name for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._rest = next((p.name for p in listed if p.kind is p.VAR_POSITIONAL), "args")

    def bind(self, /, *args: Any, **kwargs: Any) -> Call:
        names = [*self._positional, *(f"{self._rest}[{index}]" for index in range(len(args)))][: len(args)]
        return self.call(dict(zip(names, args, strict=True)) | kwargs, Form(tuple(names), tuple(kwargs)))

    def call(self, given: Mapping[str, Any], form: Form) -> Call:
        tensors: dict[str, Tensor] = {}

        def take(name: str, leaf: Any) -> Any:
            if isinstance(leaf, nn.Module):
                blueprint, module_tensors = Blueprint.of(
                    leaf, "" if name == SELF else f"{name}.", as_it_is=self.keeps_patches
                )
                if clash := module_tensors.keys() & given.keys():
                    raise PeatError(f"{min(clash)!r} names both an argument of {self.name} and a tensor of its module")
                tensors.update(module_tensors)
                return blueprint
            if isinstance(leaf, Tensor):
                tensors[name] = leaf
                return Slot(name)
            return leaf

        arguments = {name: map_leaves(take, value, name) for name, value in given.items()}
        settings = {name: value for name, value in arguments.items() if name not in tensors}
        wanted = frozenset(name for name, tensor in tensors.items() if tensor.requires_grad)
        return Call(self, tensors | settings, form, wanted, self.parameters_among(tensors))

    def parameters_among(self, tensors: Mapping[str, Tensor]) -> frozenset[str]:
        """Their gradients belong to the phase `weight_grad`."""
        return frozenset(n for n, t in tensors.items() if isinstance(t, nn.Parameter) or n in ("weight", "bias"))

    def operands(self, call: Call) -> list[Operand]:
        names = [name for name, tensor in call.tensors.items() if tensor.is_floating_point() or tensor.is_complex()]
        first = call.form.positional[:1]
        operands = []
        for name in names:
            phase, is_real = "weight_grad" if name in call.parameters else "input_grad", not call[name].is_complex()
            may_be_constant = (name,) != first or call[name].element_size() == 1
            operands.append(Operand(name, name, self.gradient_name(name), phase, is_real, may_be_constant))
        return operands

    def gradient_name(self, argument: str) -> str:
        return _PAPER_GRADIENTS.get(argument, f"d{argument}" if argument.isidentifier() else f"d({argument})")

    def sites(self, call: Call) -> list[Site]:
        """Nothing is known of what its backward pass reads, so each phase may read every operand."""
        operands = [operand.name for operand in call.operands if operand.strikable]
        later = [GRAD_OUTPUT + name.removeprefix(self.output) for name in list(call.grad_outputs)[1:]]
        sites = [("fwd", name) for name in operands]
        for phase in ("input_grad", "weight_grad"):
            if any(operand.phase == phase for operand in call.operands):
                sites += [(phase, name) for name in (GRAD_OUTPUT, *later, *operands)]
        return sites

    def written(self, call: Call) -> Collection[str]:
        return call.tensors.keys()

    def may_be_random(self, call: Call) -> bool:
        return True


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def module_signature(kind: type[nn.Module]) -> Callable[..., Any]:
    """A stand-in for `forward` whose first argument is `self`, whatever the class calls it."""

    def forward() -> None: ...

    parameters: Sequence[inspect.Parameter] = list(inspect.signature(kind.forward).parameters.values())
    rest = parameters if parameters[0].kind is inspect.Parameter.VAR_POSITIONAL else parameters[1:]
    first = inspect.Parameter(SELF, inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = inspect.Signature([first, *rest])  # type: ignore[attr-defined]
    return forward


def signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """None for torch's functions in C++."""
    try:
        return inspect.signature(function)
    except (ValueError, TypeError):
        return None


def plain_function(target: Callable[..., Any]) -> Callable[..., Any]:
    """With `kernels` installed, Hugging Face wraps a function such as its RoPE in a module that holds nothing else."""
    is_wrapper = isinstance(target, nn.Module) and not target.state_dict() and type(target).__name__ == "Func"
    enclosed = enclosed_functions(type(target)) if is_wrapper else []  # type: ignore[arg-type]
    return enclosed[0] if len(enclosed) == 1 else target


class AppliedFunction:
    """An `autograd.Function`, whose `apply` may take no keywords."""

    def __init__(self, function: type[torch.autograd.Function]) -> None:
        self.function, self.__name__ = function, function.__name__
        parameters = list(inspect.signature(function.forward).parameters.values())
        has_context = function.setup_context is torch.autograd.Function.setup_context
        takes_context = has_context and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
        self.__signature__ = inspect.Signature(parameters[takes_context:])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Its backward pass returns a gradient for each parameter, so those with defaults are passed too.
        (bound := self.__signature__.bind(*args, **kwargs)).apply_defaults()
        return self.function.apply(*bound.args, **bound.kwargs)


def as_function(given: Any, role: str) -> Callable[..., Any]:
    if isinstance(given, type) and issubclass(given, torch.autograd.Function):
        return AppliedFunction(given)
    if isinstance(given, type) and issubclass(given, nn.Module):
        raise PeatError(f"{role}={given.__name__} is a class; pass an instance of it")
    if not callable(given):
        raise PeatError(f"{role}={given!r} is not a function")
    return given


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else plain_function(function)
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "function"
