"""Where each op is found in a model: guesses at modules that write it out, and at those that call attention."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import modules  # Liger replaces classes in `torch.nn` itself

from peat_lightning.ops.call import Call
from peat_lightning.ops.op import Op
from peat_lightning.ops.registry import OPS, ModuleWithReference, WholeModule
from peat_lightning.support.messages import PeatError, listing
from peat_lightning.support.names import class_names

# The name only nominates: T5LayerNorm is an RMS norm, and Gemma's multiplies by `1 + weight`.
_NORM_NAME = re.compile(r"(RMS|Layer)_?Norm", re.IGNORECASE)
_EPS_ATTRIBUTES = ("eps", "variance_epsilon", "epsilon", "_eps")
_WEIGHT_ATTRIBUTES = ("weight", "scale", "gamma")
_ATTENTION_NAME = re.compile(r"Attention|Attn")
# Hugging Face's models look the function up in this table.
_ATTENTION_IN_CODE = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
_HELPER_DEPTH = 3

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def _one_input(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    def swapped(value: Any) -> Any:
        return None if value is None else call["input"]

    return tuple(map(swapped, args)), {key: swapped(value) for key, value in kwargs.items()}


@dataclass(frozen=True)
class Formula:
    """How a module that never calls the op's function maps onto the op."""

    #: From the module and its inputs to the call. Raises `TypeError` for inputs that the op has no place for.
    bind: Callable[..., Call]
    #: For the path of each parameter that the call holds, the call's argument.
    parameters: Mapping[str, str] = field(default_factory=lambda: {"weight": "weight"})
    #: From a call with other tensors, and the module's inputs, to the inputs with those tensors.
    unbind: Callable[[Call, tuple[Any, ...], dict[str, Any]], Inputs] = _one_input
    #: Whether the module holds its weight transposed.
    transposed: bool = False

    @property
    def weight_path(self) -> str | None:
        return next((path for path, argument in self.parameters.items() if argument == "weight"), None)


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """Unbound. Liger and `kernelize` bind another one to the instance."""
    on_instance = vars(module).get("forward")
    return (
        on_instance.__func__
        if isinstance(on_instance, MethodType) and on_instance.__self__ is module
        else type(module).forward
    )


def guesses(module: nn.Module) -> Iterator[tuple[Op, Formula]]:
    """What a module with arithmetic of its own might compute. Each guess is checked numerically."""
    linear = OPS["linear"]
    if isinstance(module, modules.Linear):
        yield linear, Formula(_of_one_input(lambda layer, x: linear.bind(x, layer.weight, layer.bias)))
    elif "Conv1D" in class_names(module):
        bind = _of_one_input(lambda layer, x: linear.bind(x, layer.weight.t(), layer.bias))
        yield linear, Formula(bind, transposed=True)
    if _NORM_NAME.search(f"{type(module).__name__} {getattr(vars(module).get('forward'), '__qualname__', '')}"):
        weight = next((name for name in _WEIGHT_ATTRIBUTES if module._parameters.get(name) is not None), None)
        values = [getattr(module, name, None) for name in _EPS_ATTRIBUTES]
        eps = next((value for value in values if isinstance(value, float)), 1e-5)
        for op in (OPS["layer_norm"], OPS["rms_norm"]):
            for plus_one in (False, True) if weight else (False,):
                bind = _of_one_input(partial(_bind_norm, op, weight, plus_one, eps))
                yield op, Formula(bind, {weight: "weight"} if weight else {})


def _of_one_input(bind: Callable[..., Call]) -> Callable[..., Call]:
    return lambda module, /, *args, **kwargs: bind(module, *(v for v in (*args, *kwargs.values()) if v is not None))


def _bind_norm(op: Op, name: str | None, plus_one: bool, eps: float, module: nn.Module, x: Tensor) -> Call:
    weight = getattr(module, name) if name else None
    if weight is None:
        return op.bind(x, x.shape[-1:], eps=eps)
    if x.shape[x.dim() - weight.dim() :] != weight.shape:
        raise TypeError(f"its input {tuple(x.shape)} does not end in its weight's shape {tuple(weight.shape)}")
    if plus_one:  # in FP32 at least, as Gemma adds it
        weight = 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
    return op.bind(x, weight.shape, weight=weight, bias=getattr(module, "bias", None), eps=eps)


def registered_formula(op: Op, module: nn.Module) -> Formula | None:
    if isinstance(op, WholeModule) and isinstance(module, op.module):
        first = {id(parameter): path for path, parameter in module.named_parameters()}
        paths = {path: first[id(parameter)] for path, parameter in module.named_parameters(remove_duplicate=False)}
        return Formula(op.bind, paths, lambda call, args, kwargs: (call.args[1:], call.kwargs))
    if isinstance(op, ModuleWithReference) and isinstance(module, op.module):
        return _by_reference(op, module)
    return None


def _by_reference(op: ModuleWithReference, module: nn.Module) -> Formula:
    paths = {key: path for key, path in op.attributes.items() if _has(module, path)}
    if missing := op.attributes.keys() - paths.keys() - op.defaults.keys():
        raise PeatError(
            f"{op.name} takes {listing(sorted(missing))}, which is neither an input of "
            f"{type(module).__name__}.forward nor an attribute; map it with attributes="
        )
    signature = inspect.signature(op.module.forward)

    def bind(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Call:
        given = signature.bind(layer, *args, **kwargs)
        given.apply_defaults()
        inputs = {key: given.arguments[source] for key, source in op.inputs.items()}
        return op.bind(**inputs, **{key: attrgetter(path)(layer) for key, path in paths.items()})

    def unbind(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        given, values = signature.bind(module, *args, **kwargs), dict(zip(op.form.positional, call.args, strict=True))
        values |= call.kwargs
        given.arguments.update({name: values[key] for key, name in op.inputs.items() if name in given.arguments})
        return given.args[1:], given.kwargs

    held = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    inside = ((key, path, name) for key, path in paths.items() for name in held if f"{name}.".startswith(f"{path}."))
    return Formula(bind, {name: key + name.removeprefix(path) for key, path, name in inside}, unbind)


def _has(module: nn.Module, path: str) -> bool:
    try:
        attrgetter(path)(module)
    except AttributeError:
        return False
    return True


def calls_attention(module: nn.Module) -> bool:
    """Its code reaches the function, or it is named for attention and holds nothing nearer to it."""
    if _reaches_attention(type(module).forward, module, _HELPER_DEPTH):
        return True
    inner = (child for child in module.modules() if child is not module)
    holds_one = (isinstance(child, nn.MultiheadAttention) or calls_attention(child) for child in inner)
    return bool(_ATTENTION_NAME.search(type(module).__name__)) and not any(holds_one)


def _reaches_attention(function: Any, module: nn.Module, depth: int) -> bool:
    """Follows the names in a function's code to its globals, its closure and the module's own attributes."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if function is F.scaled_dot_product_attention:
        return True
    if not inspect.isfunction(function) or not depth or (function.__module__ or "").startswith("torch."):
        return False
    names = function.__code__.co_names
    if _ATTENTION_IN_CODE & set(names):
        return True
    named = [scope.get(name) for name in names for scope in (function.__globals__, vars(module))]
    methods = [inspect.getattr_static(type(module), name, None) for name in names if name != "forward"]
    enclosed = inspect.getclosurevars(function).nonlocals.values()
    helpers = (value for value in (*named, *methods, *enclosed) if inspect.isroutine(value))
    return any(_reaches_attention(helper, module, depth - 1) for helper in helpers)
