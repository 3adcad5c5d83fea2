"""An op that made a NaN or an infinity from finite operands, as the causes in `nan_causes` get to see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.step.distributed import local
from peat_lightning.support import torch_names as names
from peat_lightning.support.tensors import as_real


class FaultyCall(NamedTuple):
    """A call, as a recording would hold it."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    incoming: Sequence[Tensor | None] = ()


class FailedOp(NamedTuple):
    #: Such as `log`. In the backward pass it is the op whose gradient failed.
    name: str
    #: "forward" or "backward".
    phase: str
    call: FaultyCall
    result: Tensor
    #: What the op gives in FP64. None if it has no kernel for that, or is not torch's.
    in_fp64: Tensor | None


class Explanation(NamedTuple):
    """The incident's line is: the headline, the layer and the op, a colon, and the detail."""

    #: The incident's `cause`.
    cause: str
    headline: str
    detail: str


def floats_in(tree: Any) -> list[Tensor]:
    tensors = (
        as_real(local(leaf.detach()))
        for leaf in names.tree_leaves(tree)
        if isinstance(leaf, Tensor) and not leaf.is_nested
    )
    return [
        t for t in tensors if t.is_floating_point() and t.itemsize > 1 and t.layout == torch.strided and not t.is_meta
    ]
