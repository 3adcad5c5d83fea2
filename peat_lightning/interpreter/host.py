"""The tensors that would lie on the CPU beside a GPU: those made with no `device=`, and what follows from them.

A `device="cpu"` is not held against a kernel, since a device that was chosen on import reads so here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from peat_lightning.support.tensors import is_plain
from peat_lightning.support.torch_names import DispatchMode, tree_leaves

_storages = WeakIdKeyDictionary()


def is_on_the_host(tensor: object) -> bool:
    return bool(_storages) and is_plain(tensor) and tensor.untyped_storage() in _storages


def _place(tree: Any, *, on_the_host: bool) -> Any:
    for tensor in filter(is_plain, tree_leaves(tree)):
        _storages.pop(tensor.untyped_storage(), None)
        _storages.update([(tensor.untyped_storage(), None)] * on_the_host)
    return tree


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]


class _Following(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_hosted = bool(_storages) and (given := _tensors(args, kwargs)) and all(map(is_on_the_host, given))
        return _place(result, on_the_host=True) if is_hosted else result


@contextmanager
def following_the_host() -> Iterator[None]:
    try:
        with _Following():
            yield
    finally:
        _storages.clear()


def making(factory: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        made, models = factory(*args, **kwargs), [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        is_placed = kwargs.get("device") is not None or any(isinstance(value, str | torch.device) for value in args)
        is_hosted = not (is_placed or kwargs.get("pin_memory")) and all(map(is_on_the_host, models))
        return _place(made, on_the_host=is_hosted)

    return call


def moving(move: Callable[..., Any], *, may_cast: bool = True) -> Callable[..., Any]:
    """Of a tensor or a module. Unless it only gets a dtype, it may mean the GPU."""

    def call(moved: Any, *args: Any, **kwargs: Any) -> Any:
        result, given = move(moved, *args, **kwargs), (*args, *kwargs.values())
        if may_cast and all(isinstance(value, torch.dtype | bool) or is_on_the_host(value) for value in given):
            return result
        if not isinstance(moved, Tensor):
            _place([*moved.parameters(), *moved.buffers()], on_the_host=False)
        return _place(result.clone(), on_the_host=False) if is_on_the_host(result) else result

    return call
