"""The known ops: the built-in ones, and those that `register_op` makes of a function or a module class."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from peat_lightning.ops import builtin
from peat_lightning.ops.call import Call, Form
from peat_lightning.ops.function import FunctionOp, call_module, module_signature, plain_function, signature
from peat_lightning.ops.op import BuiltinOp, Op
from peat_lightning.support.messages import PeatError, listing, require_choice
from peat_lightning.support.names import modules_in
from peat_lightning.support.selection import Names, as_names

OPS: dict[str, Op] = {op.name: op for module in modules_in(builtin) for op in getattr(module, "BUILT_IN", ())}


def choose_ops(op: Names) -> list[Op]:
    """By default, those that are layers in `torch.nn`."""
    names = as_names("op", op)
    if names is None:
        return [known for known in OPS.values() if known.layer]
    for name in names:
        require_choice("op", name, [*OPS, "all"])
    return [known for known in OPS.values() if known.name in names or "all" in names]


def register_op(
    target: type[nn.Module] | Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    attributes: Mapping[str, str] | None = None,
) -> str:
    """Makes a function or a module class an op that can be recorded, struck, played back and checked.

    Returns the op's name.

    Args:
        target: The function, or the class.
        reference: The op in plain PyTorch. The default is the target itself. For a function it takes the same
            arguments. For a class it takes `forward`'s inputs first, in order, and then whichever of the module's
            parameters and settings it needs, by their names. A kernel for the op has the reference's signature.
        name: What `op=` calls it. The default is the function's name, or for a class its reference's or its own.
        attributes: The module's attribute for any argument that is named otherwise, such as `{"w1": "up.weight"}`.
    """
    is_class = isinstance(target, type) and issubclass(target, nn.Module)
    if not callable(target) or not (reference is None or callable(reference)) or isinstance(target, type) != is_class:
        raise PeatError(f"register_op takes a function or a module class, and received {target!r} and {reference!r}")
    if isinstance(plain_function(target), nn.Module):
        raise PeatError(f"register_op received an instance of {type(target).__name__}; pass the class")
    if attributes and not (is_class and reference):
        raise PeatError("attributes= maps a reference's arguments to a module's; pass a class and a reference with it")
    name = name or getattr(reference if is_class and reference else plain_function(target), "__name__", "")
    if not name.isidentifier() or name == "all" or isinstance(OPS.get(name), BuiltinOp):
        raise PeatError(f"{name!r} cannot name a new op; pass name= with an identifier that no built-in op has")
    if not isinstance(target, type):
        OPS[name] = RegisteredFunction(name, target, reference)
    elif reference is None:
        OPS[name] = WholeModule(name, target)
    else:
        OPS[name] = ModuleWithReference(name, target, reference, attributes or {})
    return name


class RegisteredFunction(FunctionOp):
    def __init__(self, name: str, target: Callable[..., Any], reference: Callable[..., Any] | None) -> None:
        super().__init__(name, plain_function(reference or target))
        self.target = target


class WholeModule(FunctionOp):
    """Its first argument is the module, as `forward`'s is."""

    def __init__(self, name: str, module: type[nn.Module]) -> None:
        super().__init__(name, call_module, module_signature(module))
        self.module = module


class ModuleWithReference(FunctionOp):
    """Its call holds every argument of the reference, by position wherever that is allowed."""

    def __init__(self, name: str, module: type[nn.Module], reference: Callable, attributes: Mapping[str, str]) -> None:
        super().__init__(name, reference)
        self.module, parameters = module, _named_parameters(reference)
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.form = Form(*(tuple(p.name for p in parameters if (p.kind is p.KEYWORD_ONLY) == k) for k in (False, True)))
        names = [p.name for p in parameters]
        if unknown := attributes.keys() - set(names):
            raise PeatError(f"attributes names {listing(unknown)}, and {name} takes only {listing(names)}")
        inputs = [p.name for p in _named_parameters(module.forward)][1:]
        #: Where each argument comes from: an input of `forward`, or an attribute of the module.
        self.inputs = dict(zip([key for key in names if key not in attributes], inputs, strict=False))
        self.attributes = {key: attributes.get(key, key) for key in names if key not in self.inputs}

    def bind(self, /, *args: Any, **kwargs: Any) -> Call:
        given = self.defaults | dict(zip(self.form.positional, args, strict=False)) | kwargs
        return self.call({name: given.get(name) for names in self.form for name in names}, self.form)

    def parameters_among(self, tensors: Mapping[str, Tensor]) -> frozenset[str]:
        return frozenset(name for name in tensors if name.partition("[")[0].partition(".")[0] in self.attributes)


def _named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if (known := signature(function)) is None:
        raise PeatError(f"{function!r} has no signature to read; wrap it in a function with named arguments")
    return [p for p in known.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
