"""Arguments and results are pytrees. Each tensor in one has a name that spells its place: `O[1]`, `batch.mask`."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from peat_lightning.support.messages import PeatError
from peat_lightning.support.torch_names import tree_flatten, tree_unflatten

MAX_DEPTH = 16


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in a tree for the tensor of that name."""

    name: str


class Named(dict[str, Tensor]):
    """Tensors that have their names already."""


def map_leaves(change: Callable[[str, Any], Any], tree: Any, name: str, depth: int = 0) -> Any:
    """`change` gets each leaf's name and value. Containers are made anew, so nobody can change the caller's."""
    if tree is None or isinstance(tree, Tensor | Slot | int | float | str):
        return change(name, tree)
    if depth > MAX_DEPTH:
        raise PeatError(f"{name[:40]!r}... is nested more than {MAX_DEPTH} deep, or holds itself; flatten it")
    children, rebuild = _open(tree)
    if children is None:
        return change(name, tree)
    return rebuild([map_leaves(change, child, name + _step(key), depth + 1) for key, child in children])


def named_leaves(tree: Any, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(lambda key, leaf: found.setdefault(key, leaf), tree, name)
    return found


def named_tensors(tree: Any, name: str) -> dict[str, Tensor]:
    if isinstance(tree, Tensor):
        return {name: tree}
    if isinstance(tree, Named):
        return dict(tree)
    return {key: leaf for key, leaf in named_leaves(tree, name).items() if isinstance(leaf, Tensor)}


def lookups(tree: Any, name: str, source: str = "") -> Iterator[tuple[str, str]]:
    """Each leaf's name, with the Python that picks it from the tree. A key enters that only as a literal."""
    children = None if isinstance(tree, Tensor) else _open(tree)[0]
    if children is None:
        yield name, source
    for index, (key, child) in enumerate(children or ()):
        if isinstance(tree, Mapping):
            lookup = f"[{key!r}]" if _is_literal(key) else f"[list(output{source})[{index}]]"
        else:
            lookup = f"[{index}]" if isinstance(tree, tuple | list) else f".{key}"
        yield from lookups(child, name + _step(key), source + lookup)


def _is_literal(key: object) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else type(key) in (str, int, bool, type(None))


def with_tensors(tree: Any, name: str, tensors: Mapping[str, Tensor]) -> Any:
    """The tree, with these tensors in place of those of the same names."""
    return map_leaves(tensors.get, tree, name)


def _open(tree: Any) -> tuple[list[tuple[Any, Any]] | None, Callable[[list[Any]], Any]]:
    """One level: each child with its key, and the way back. A leaf has no children."""
    opened: list[Any] = []

    def is_child(node: Any) -> bool:
        opened.append(node)
        return len(opened) > 1

    children, spec = tree_flatten(tree, is_leaf=is_child)
    if not spec.is_leaf():
        keys = list(tree) if isinstance(tree, Mapping) else getattr(tree, "_fields", ())
        steps = keys if len(keys) == len(children) else range(len(children))
        return list(zip(steps, children, strict=True)), lambda values: tree_unflatten(values, spec)
    fields = dataclasses.fields(tree) if dataclasses.is_dataclass(tree) and not isinstance(tree, type) else ()
    held = {field.name: value for field in fields if (value := getattr(tree, field.name, None)) is not None}
    if not any(isinstance(value, Tensor | Slot | tuple | list) for value in held.values()):
        return None, list

    def rebuild(values: list[Any]) -> Any:
        twin = copy.copy(tree)
        for key, value in zip(held, values, strict=True):
            object.__setattr__(twin, key, value)
        return twin

    return list(held.items()), rebuild


def _step(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"
