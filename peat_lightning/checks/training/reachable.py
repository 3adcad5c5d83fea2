"""The objects that a side's running functions hold. An average of the weights and a scheduler are found among them."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from traceback import walk_stack
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from peat_lightning.step.generators import is_generator
from peat_lightning.support.code import captured_by, is_installed
from peat_lightning.support.torch_names import MODULE_TABLES, tables_of

_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS, _MOST_IN_DATA = 7, 256, 20_000, 600
_ENDS = (type, ModuleType, str, bytes, int, float, type(None), Optimizer, FrameType)
#: Their objects lead to all of the process, and to nothing of a run's.
_PLUMBING = ("logging", "threading", "_pytest", "pluggy", "peat_lightning.checks", "peat_lightning.step", "contextlib")


class Found(NamedTuple):
    value: Any
    name: str
    holder: "Found | None"


def frames_of_the_side() -> list[FrameType]:
    """The outermost first. A frame that is kept still has its variables after it has returned."""
    frames = []
    for frame, _ in walk_stack(inspect.currentframe()):
        if not str(frame.f_globals.get("__name__")).startswith(("peat_lightning.checks", "peat_lightning.step")):
            frames.append(frame)
        elif frame.f_code.co_name in ("run_side", "run_life"):
            break
    return frames[::-1]


def variables_in(frame: FrameType) -> dict[str, Any]:
    return {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals} | dict(
        frame.f_locals
    )


def reachable(frames: Sequence[FrameType]) -> Iterator[Found]:
    """The nearest first."""
    return _reached(
        (item for frame in frames for item in variables_in(frame).items()), _MOST_OBJECTS, enters_data=False
    )


def generators_held_by(variables: Mapping[str, Any]) -> dict[str, Any]:
    """By data sets and the like."""
    reached = _reached(variables.items(), _MOST_IN_DATA, enters_data=True)
    return {found.name: found.value for found in reached if is_generator(found.value)}


def _reached(variables: Iterable[tuple[str, Any]], most: int, *, enters_data: bool) -> Iterator[Found]:
    waiting = deque((Found(value, name, None), 0) for name, value in variables)
    seen: dict[int, Any] = {}
    while waiting and len(seen) < most:
        found, depth = waiting.popleft()
        if id(found.value) not in seen and not _is_an_end(type(found.value)):  # type: ignore[arg-type]
            seen[id(found.value)] = found.value
            yield found
            is_entered = depth < _DEEPEST and (enters_data or not issubclass(type(found.value), DataLoader | Dataset))
            parts = _parts(found.value) if is_entered else ()
            waiting += [(Found(part, found.name + step, found), depth + 1) for step, part in parts]


@cache
def _is_an_end(kind: type) -> bool:
    return issubclass(kind, _ENDS) or str(kind.__module__).startswith(_PLUMBING)


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, Tensor):
        return []
    if issubclass(kind, dict | list | tuple):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        return (
            [(f"[{key!r}]", item) for key, item in items if type(item) is not Tensor]
            if len(value) <= _MOST_ITEMS
            else []
        )
    if issubclass(kind, MethodType):
        return [("", value.__self__)]
    if issubclass(kind, FunctionType):
        return [] if is_installed(value.__module__ or "") else [("", part) for part in captured_by(value)]
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError, ValueError):
        return []
    if issubclass(kind, nn.Module) and "_modules" in attributes:
        attributes = {name: attributes[name] for name in attributes if name not in MODULE_TABLES} | dict(
            tables_of(value)[2].items()
        )
    return [(f".{name}", part) for name, part in attributes.items()]
