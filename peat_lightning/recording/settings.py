"""A call's arguments that are no tensors, as JSON. What is written reads back equal, and the rest is refused.

An array is a tuple. What JSON lacks is an object with one key, which names the type: `{"float": "inf"}`.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.trees import MAX_DEPTH, Slot
from peat_lightning.support.messages import PeatError, without_warnings

#: The only functions that a stored module may name: activations and their kin, which do nothing but compute.
_FUNCTIONS = {f"torch.{n}": getattr(torch, n) for n in ("relu", "sigmoid", "tanh", "exp", "sin", "square", "abs")}
_HOMES = (F.__name__, "torch._C._nn")
_FUNCTIONS |= {f"F.{n}": f for n, f in vars(F).items() if n[0] != "_" and getattr(f, "__module__", None) in _HOMES}
_FUNCTION_NAMES = {id(function): name for name, function in _FUNCTIONS.items()}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
#: A module's parts nest too.
_MAX_LEVELS = 4 * MAX_DEPTH


class Unstorable(PeatError):
    """A value that would not read back equal."""


def encode(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_LEVELS:
        raise Unstorable(f"it is nested more than {_MAX_LEVELS} deep")

    def each(values: Any) -> list[Any]:
        return [encode(item, depth + 1) for item in values]

    match value:
        case np.generic() if not isinstance(value.item(), np.generic):
            return encode(value.item(), depth)
        case None | bool():
            return value
        case int():
            return int(value) if abs(value) < 2**63 else {"int": hex(value)}
        case float():
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        case complex():
            return {"complex": each((value.real, value.imag))}
        case str() if not any("\ud800" <= character <= "\udfff" for character in value):
            return str.__str__(value)
        case tuple():
            return each(value)
        case list():
            return {"list": each(value)}
        case dict():
            return {"dict": each(value.items())}
        case slice():
            return {"slice": each((value.start, value.stop, value.step))}
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
        case torch.device():
            return {"device": str(value)}
        case Slot():
            return {"tensor": value.name}
        case Blueprint():
            tables = map(dict, (value.parameters, value.buffers, value.children))
            return {"module": [value.name, _attributes(value.attributes, depth + 1), *each(tables)]}
        case _ if id(value) in _FUNCTION_NAMES:
            return {"function": _FUNCTION_NAMES[id(value)]}
    raise Unstorable(f"a {type(value).__name__} cannot be stored")


def _attributes(attributes: Mapping[str, Any], depth: int, *, open_objects: bool = True) -> dict[str, Any]:
    """Those that can be stored. Of an object, such as a config, they are its own plain ones.

    Whether the module needs any of the others shows when it is built again, which the recorder tries.
    """
    pairs = []
    for name, value in attributes.items():
        try:
            pairs.append([name, encode(value, depth + 1)])
        except Unstorable:
            if open_objects and hasattr(value, "__dict__") and not callable(value):
                pairs.append([name, {"object": _attributes(_readable(value), depth + 1, open_objects=False)}])
    return {"dict": pairs}


def _readable(holder: object) -> dict[str, Any]:
    found = {}
    with without_warnings():
        for name in dir(holder):
            with suppress(Exception):  # a property may refuse
                found[name] = getattr(holder, name)
    return {name: value for name, value in found.items() if not name.startswith("__")}


_DECODERS: dict[str, Callable[[Any], Any]] = {"float": float, "list": list, "dict": dict, "tensor": Slot}
_DECODERS |= {"int": lambda digits: int(digits, 16), "complex": lambda parts: complex(*parts), "device": torch.device}
_DECODERS |= {"dtype": _DTYPES.__getitem__, "function": _FUNCTIONS.__getitem__, "slice": lambda parts: slice(*parts)}
_DECODERS |= {"module": lambda parts: Blueprint(*parts), "object": lambda attributes: SimpleNamespace(**attributes)}


def decode(stored: Any) -> Any:
    """Raises `ValueError` for what `encode` cannot have written."""
    if isinstance(stored, list):
        return tuple(map(decode, stored))
    if not isinstance(stored, dict):
        return stored
    try:
        ((kind, content),) = stored.items()
        return _DECODERS[kind](decode(content))
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise ValueError(f"{str(stored)[:60]!r} is not a setting") from None
