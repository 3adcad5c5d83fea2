"""The gradients' norms, read as autograd delivers them. DeepSpeed then moves them into flat shards of its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from peat_lightning.runtime.guard.readings import norms


class LocalGradients:
    """They are this rank's, before any other's are added. So they also show on which rank a NaN was made."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self._norms: dict[Tensor, Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for parameter in (parameter for parameter in self.parameters if parameter.requires_grad):
                hooks.callback(parameter.register_hook(partial(self._note, parameter)).remove)
            yield

    def _note(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """The micro-batches add up in squares, which needs no copy of a gradient."""
        if gradient is not None:
            norm, earlier = norms([gradient], gradient.device)[0], self._norms.get(parameter)
            self._norms[parameter] = norm if earlier is None else torch.hypot(earlier, norm)

    def tensors(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Each has the norm of that parameter's gradient."""
        return [self._norms.get(parameter) for parameter in parameters]

    def clear(self) -> None:
        self._norms = {}
