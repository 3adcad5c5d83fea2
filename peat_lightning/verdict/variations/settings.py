"""Other settings, read off the reference's signature. A kernel may take an argument and ignore it."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, get_args, get_origin

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.call import Call, Form
from peat_lightning.ops.function import FunctionOp
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.verdict.memory import same_bits
from peat_lightning.verdict.variations.integers import IGNORED, is_integral, lengths_in
from peat_lightning.verdict.variations.variation import Variation, rehearsed, varied

#: Words that stand for each other.
_CHOICES = (("mean", "sum", "none", "batchmean"), ("none", "tanh"))
#: A setting of None is tried as a number where its name or its annotation says that it is one.
_NUMERIC_NAME = re.compile(r"scale|cap|eps")
_EPS_NAME = re.compile(r"eps")


def settings(call: Call) -> Iterator[Variation]:
    for name, (value, annotation) in _settings_of(call).items():
        if isinstance(value, Blueprint):
            mode = "eval" if value.attributes.get("training") else "training"
            yield Variation(f"the module in {mode} mode", partial(_if_it_matters, call, name, _in_mode(value, mode)))
        for label, other in _others(call, name, value, annotation):
            yield Variation(label, partial(_if_it_matters, call, name, other))


def _settings_of(call: Call) -> dict[str, tuple[Any, Any]]:
    """Each with its annotation. Those that the call leaves at their defaults count too."""
    signature = call.op.signature if isinstance(call.op, FunctionOp) else None
    known = signature.parameters if signature else {}
    defaults = {n: p.default for n, p in known.items() if p.default is not p.empty and p.kind is not p.POSITIONAL_ONLY}
    given = {name: value for name, value in (defaults | dict(call.arguments)).items() if name not in call.tensors}
    return {name: (value, known[name].annotation if name in known else None) for name, value in given.items()}


def _others(call: Call, name: str, value: Any, annotation: Any) -> Iterator[tuple[str, Any]]:
    another = f"another {name}"
    if isinstance(value, bool):
        yield f"{name}={not value}", not value
    elif isinstance(value, str):
        own = get_args(annotation) if get_origin(annotation) is Literal else ()
        words = dict.fromkeys((*own, *(word for choices in _CHOICES if value in choices for word in choices)))
        yield from ((f"{name}={word!r}", word) for word in words if word != value)
    elif isinstance(value, float):
        yield another, _moved(name, value)
    elif value == IGNORED and isinstance(value, int):
        indices = next((tensor for tensor in call.tensors.values() if is_integral(tensor) and tensor.numel()), None)
        yield from [(another, int(indices.max()))] if indices is not None else ()
    elif isinstance(value, int) and value not in lengths_in(call):  # what equals a length stays equal to it
        yield another, 0 if value == -1 and "dim" in name else value + 1
    elif isinstance(value, tuple | list) and value and all(isinstance(item, float) for item in value):
        yield another, type(value)(_moved(name, item) for item in value)
    elif (
        value is None and isinstance(call.op, FunctionOp) and (_NUMERIC_NAME.search(name) or "float" in str(annotation))
    ):
        yield another, 0.3


def _moved(name: str, value: float) -> float:
    """Far enough to show in any dtype, and staying between 0 and 1 if it was there."""
    if _EPS_NAME.search(name) and value < 0.1:
        return 0.5
    return 0.1 if value == 0 else 0.6 * value if abs(value) > 0.05 else 0.1


def _in_mode(module: Blueprint, mode: str) -> Blueprint:
    children = {name: child and _in_mode(child, mode) for name, child in module.children.items()}
    attributes = {**module.attributes, "training": mode == "training"}
    return Blueprint(module.kind, attributes, module.parameters, module.buffers, children)


def _if_it_matters(call: Call, name: str, value: Any) -> Call | None:
    """A setting that the reference ignores may mean something else to the kernel. A module's mode always matters."""
    is_passed = name in call.arguments
    changed = call.replace({name: value}).but(
        form=call.form if is_passed else Form(call.form[0], (*call.form[1], name))
    )
    if isinstance(call.op, BuiltinOp) and call.op.may_be_random(changed):
        return None
    before, after = rehearsed(call), rehearsed(changed)
    if before is None or after is None:
        return None
    results = [{**each.outputs, **each.updated} for each in (before, after)]
    is_same = all(name in results[1] and same_bits(tensor, results[1][name]) for name, tensor in results[0].items())
    is_mode = isinstance(value, Blueprint) or name == "training"
    return None if is_same and not is_mode else varied(changed)
