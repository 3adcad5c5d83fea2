"""Other settings, read off the reference's signature. A kernel may take an argument and ignore it."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.call import Call, Form
from peat_lightning.ops.function import FunctionOp
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import run
from peat_lightning.support.tensors import same_bits
from peat_lightning.verdict.variations.integers import IGNORED, is_integral, lengths_in
from peat_lightning.verdict.variations.variation import Pairing, Variation, gives_the_same, varied

#: A setting of None is tried as a number where its name or its annotation says that it is one.
_NUMERIC_NAME = re.compile(r"scale|cap|eps")
_EPS_NAME, _INDEX_NAME = re.compile(r"eps"), re.compile(r"(idx|index)$")
_WHOLE_NUMBER = re.compile(r"int \| None|(typing\.)?Optional\[int\]")


def settings(call: Call) -> Iterator[Variation]:
    for name, (value, annotation) in settings_of(call).items():
        if isinstance(value, Blueprint):
            mode = "eval" if value.attributes.get("training") else "training"
            make = partial(if_it_matters, call, name, _in_mode(value, mode))
            yield Variation(
                f"option.mode={mode}", f"the module in {mode} mode", make, pairing=Pairing.LEAD, factor=name
            )
        for key, label, other in _others(call, name, value, annotation):
            yield Variation(key, label, partial(if_it_matters, call, name, other), pairing=Pairing.LEAD, factor=name)
        for other in _further_numbers(call, name, value, annotation):
            make, words = partial(if_it_matters, call, name, other), f"{name}={other!r}"
            yield Variation(f"option.{words}", words, make, pairing=Pairing.RANDOM, factor=name, is_single=False)


def never_given(call: Call) -> list[str]:
    """The reference's optional arguments that are None, and that nothing suggests a value for."""
    settings = settings_of(call).items() if isinstance(call.op, FunctionOp) else ()
    return [name for name, (value, kind) in settings if value is None and not any(_others(call, name, value, kind))]


def settings_of(call: Call) -> dict[str, tuple[Any, Any]]:
    """Each with its annotation. Those that the call leaves at their defaults count too."""
    signature = call.op.signature if isinstance(call.op, FunctionOp) else None
    known = signature.parameters if signature else {}
    defaults = {n: p.default for n, p in known.items() if p.default is not p.empty and p.kind is not p.POSITIONAL_ONLY}
    given = {name: value for name, value in (defaults | dict(call.arguments)).items() if name not in call.tensors}
    return {name: (value, known[name].annotation if name in known else None) for name, value in given.items()}


def _others(call: Call, name: str, value: Any, annotation: Any) -> Iterator[tuple[str, str, Any]]:
    for other in _other_values(call, name, value, annotation):
        is_named = isinstance(other, bool | str) or not isinstance(call.op, BuiltinOp)
        key = f"{name}={other!r}" if is_named else name
        yield f"option.{key}", key if is_named else f"another {name}", other


def _other_values(call: Call, name: str, value: Any, annotation: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [_moved(name, value)]
    if value == IGNORED and isinstance(value, int):
        return [int(tensor.max()) for tensor in call.tensors.values() if is_integral(tensor) and tensor.numel()][:1]
    if isinstance(value, int) and value not in lengths_in(call):  # what equals a length stays equal to it
        far = [value * 3 // 4 - 1] if value >= 8 else []
        if value <= 0 and "dim" not in name:  # it may mean none, or be an offset that can pass a whole tile
            far = [7, *(length * 2 // 3 for length in [max(lengths_in(call))] if length >= 16)]
        return [0 if value == -1 and "dim" in name else value + 1, *far]
    if isinstance(call.op, FunctionOp) and isinstance(value, tuple | list) and {*map(type, value)} == {int}:
        if "dim" in name:
            return [type(value)(axes) for axes in ([0], range(call.input.dim()))]
        is_setting = isinstance(value, tuple) and not {*value} & {*lengths_in(call)}
        return [(*value[:-1], value[-1] + 1)] if is_setting else []
    if isinstance(value, tuple | list) and value and all(isinstance(item, float) for item in value):
        return [type(value)(_moved(name, item) for item in value)]
    if value is not None or not isinstance(call.op, FunctionOp) or "Tensor" in str(annotation):
        return []
    if _NUMERIC_NAME.search(name) or "float" in str(annotation):
        return [0.3]
    if _INDEX_NAME.search(name):
        return [0, 3]  # `if index:` takes 0 for None
    return [7] if _WHOLE_NUMBER.fullmatch(str(annotation)) and "dim" not in name else []


def _further_numbers(call: Call, name: str, value: Any, annotation: Any) -> list[Any]:
    """For whole numbers that may be changed at all: small ones, and some on either side."""
    others = _other_values(call, name, value, annotation)
    if not (isinstance(call.op, FunctionOp) and others) or "dim" in name or value == IGNORED:
        return []
    if type(others[0]) is int:
        return _around(value or 0)
    if type(others[0]) is not tuple or type(value[0]) is not int:
        return []
    return [(*value[:at], number, *value[at + 1 :]) for at in range(len(value)) for number in _around(value[at])]


def _around(value: int) -> list[int]:
    near = [value - 1, value // 2, 2 * value] if value > 1 else []
    return [number for number in dict.fromkeys([1, 2, 3, 8, *near]) if number != value]


def _moved(name: str, value: float) -> float:
    """Far enough to show in any dtype, and staying between 0 and 1 if it was there."""
    if _EPS_NAME.search(name) and value < 0.1:
        return 0.5
    return 0.1 if value == 0 else float(f"{0.6 * value:.4g}") if abs(value) > 0.05 else 0.1


def _in_mode(module: Blueprint, mode: str) -> Blueprint:
    children = {name: child and _in_mode(child, mode) for name, child in module.children.items()}
    attributes = {**module.attributes, "training": mode == "training"}
    return Blueprint(module.kind, attributes, module.parameters, module.buffers, children)


def with_setting(call: Call, name: str, value: Any) -> Call:
    form = call.form if name in call.arguments else Form(call.form.positional, (*call.form.keywords, name))
    return call.replace({name: value}).but(form=form)


def if_it_matters(call: Call, name: str, value: Any) -> Call | None:
    """A setting that the reference ignores may mean something else to the kernel. A module's mode always matters."""
    changed = with_setting(call, name, value)
    if isinstance(call.op, BuiltinOp) and call.op.may_be_random(changed):
        return None
    is_same = gives_the_same(call, changed)
    is_mode = isinstance(value, Blueprint) or name == "training"
    found = varied(changed)
    if is_mode or not is_same:
        return found
    try:  # as `padding_idx` does, it may change only a gradient
        ours, theirs = run(found), run(call)
    except RuntimeError:
        return None
    return None if all(name in ours and same_bits(ours[name], theirs[name]) for name in theirs) else found


VARIES = {"option": settings}
