"""On a GPU an index out of range is no exception: it trips an assert that ends all later work in the process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from peat_lightning.support.randomness import own_randomness
from peat_lightning.support.torch_names import DispatchMode, as_written, name_of, tree_leaves, tree_map

#: These assert on floats too.
_WITH_A_DOMAIN = ("binary_cross_entropy", "multinomial", "bernoulli", "bernoulli_", "poisson", "_assert_async")


class InRange(DispatchMode):
    """Each op that may assert on an accelerator runs on the CPU first, where it raises instead.

    That covers every tensor that a function reaches, be it an argument, a closure's or one that it makes itself.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _may_assert(op, [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]):
            try:
                with own_randomness(torch.device("cpu")):
                    op(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
            except RuntimeError as error:
                if not isinstance(error, NotImplementedError) and "not implemented" not in str(error):
                    raise
        return op(*args, **kwargs)


@contextmanager
def in_range_on(device: torch.device) -> Iterator[None]:
    with ExitStack() as careful:
        if device.type != "cpu":
            careful.enter_context(as_written())
            careful.enter_context(InRange())
        yield


def _may_assert(op: Any, tensors: list[Tensor]) -> bool:
    if op.namespace != "aten" or op.is_view or torch.Tag.pointwise in op.tags or all(t.is_cpu for t in tensors):
        return False
    return name_of(op) in _WITH_A_DOMAIN or any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to("cpu", copy=True)
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
