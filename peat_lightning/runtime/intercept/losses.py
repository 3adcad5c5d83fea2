"""The loss is whatever single number a run calls `backward` on, so that no trainer has to hand it over."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from peat_lightning.support.override import Override
from peat_lightning.support.torch_names import in_backward_pass, tree_leaves


class _Backward(Override[Callable[[Tensor], object]]):
    attribute = "backward"

    @torch.compiler.disable
    def __call__(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        for tensor in () if in_backward_pass() else tree_leaves(tensors):
            for listener in self.members if isinstance(tensor, Tensor) and tensor.numel() == 1 else ():
                listener(tensor.detach().reshape(()))
        self.__wrapped__(tensors, *args, **kwargs)


def listen_to_losses(listener: Callable[[Tensor], object]) -> Callable[[], None]:
    """Returns the function that ends it."""
    return _Backward.join(torch.autograd, listener)
