"""A micro-batch as the guard keeps it: the call that ran it, and copies of its tensors."""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.ops.function import signature
from peat_lightning.ops.trees import map_leaves, named_leaves
from peat_lightning.runtime.guard.passes import PassRecord
from peat_lightning.step.snapshot import Contents, variables_of
from peat_lightning.step.state import Circumstances
from peat_lightning.support.tensors import is_plain

#: A larger tensor is no batch, but the data set that the batch is taken from.
_MOST_BYTES = 2**28
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def copied(tree: Any) -> Any:
    """A step may take the labels out of its batch, or change it in place."""
    if isinstance(tree, Tensor):
        return tree.clone() if is_plain(tree) and not tree.requires_grad and tree.nbytes <= _MOST_BYTES else tree
    if isinstance(tree, UserDict):  # as a tokenizer's output is
        (tree := copy(tree)).data = copied(tree.data)
        return tree
    return map_leaves(lambda _, leaf: copied(leaf) if isinstance(leaf, Tensor | UserDict) else leaf, tree, "")


class MicroBatch(NamedTuple):
    function: Callable[..., Any]
    arguments: Arguments
    #: Those of the function's variables that have changed since the last call. A `lambda` gets its batch that way.
    new_variables: dict[str, Any]
    circumstances: Circumstances
    #: What the loop or a hook changed between the last micro-batch and this one.
    changes: Contents
    #: What its first run showed.
    passes: PassRecord

    def named(self, arguments: Arguments | None = None) -> dict[str, Any]:
        """Under the names that the function knows them by."""
        (args, kwargs), known = arguments or self.arguments, signature(self.function)
        names = [name for name, p in (known.parameters if known else {}).items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return dict(zip([*names, *(f"args[{i}]" for i in range(len(names), len(args)))], args, strict=False)) | kwargs

    def tensors(self, arguments: Arguments | None = None) -> dict[str, Tensor]:
        return tensors_in(self.named(arguments)) or tensors_in(self.new_variables)

    def to_store(self) -> dict[str, Tensor]:
        """A function that fetches its batch by number has only that to show."""
        numbers = {name: value for name, value in (self.new_variables | self.named()).items() if type(value) is int}
        return self.tensors() or {name: torch.tensor(value, device="cpu") for name, value in numbers.items()}

    def takes_an_iterator(self) -> bool:
        return any(isinstance(leaf, Iterator) for leaf in named_leaves(self.arguments, "").values())


def tensors_in(named: Mapping[str, Any]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, tree in named.items():
        for key, leaf in named_leaves(tree, name).items():
            if isinstance(leaf, UserDict):
                found |= tensors_in({key: leaf.data})
            elif is_plain(leaf) and not leaf.requires_grad:
                found[key] = leaf
    return found


def data_variables(function: Any) -> dict[str, Any]:
    tables = variables_of(function) if isinstance(function, FunctionType) else ()
    values = {name: value for _, table in tables for name, value in table.read().items()}
    return {name: value for name, value in values.items() if isinstance(value, Tensor | Mapping | tuple | list | int)}
