"""Where a row holds several documents, the later ones' outputs must not depend on the first one's tokens.

A leak is a gradient where there must be none at all, so it needs no limit.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.checks.training.trace import Packing
from peat_lightning.checks.training.watching.samples import first_document
from peat_lightning.checks.training.watching.tracer import TrainingTracer
from peat_lightning.support.tensors import is_real, uniform_noise
from peat_lightning.support.torch_names import in_backward_pass


class Probe:
    def __init__(self, tracer: TrainingTracer) -> None:
        self._tracer = tracer
        #: Of the pass that is running: its tokens' embeddings, the last output with a row for each, and its mask.
        self._embedded: Tensor | None = None
        self._last: Tensor | None = None
        self._mask: Any = None
        self._document: tuple[int, int] | None = None
        self._is_probing = False

    def after_module(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if in_backward_pass() or not torch.is_grad_enabled():
            return output
        self._document = self._document or first_document(kwargs) or self._tracer.samples.known_document
        self._mask = kwargs.get("attention_mask", self._mask)
        if not (isinstance(output, Tensor) and is_real(output) and output.dim() == 3):
            return output
        if self._embedded is None and isinstance(module, nn.Embedding):
            self._embedded = output.detach().requires_grad_()
            return self._embedded.clone()
        if self._embedded is not None and output.requires_grad and output.shape[:2] == self._embedded.shape[:2]:
            self._last = output
        return output

    def backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The loss is no use here, since a term such as a router's balance covers all tokens."""
        if self._is_probing or in_backward_pass():
            return backward(*args, **kwargs)
        if self._document is None or self._embedded is None or self._last is None:
            self._embedded = self._last = self._document = None
            return backward(*args, **kwargs)
        (row, length), self._is_probing = self._document, True
        later = self._last[row, length:]
        backward((later * uniform_noise(later.shape, later.device)).sum())
        if (gradient := self._embedded.grad) is not None and gradient[row, length:].any():
            is_full = isinstance(self._mask, Tensor) and self._mask.dim() == 2 and bool(self._mask[row].all())
            self._tracer.trace.packing = Packing(bool(gradient[row, :length].nan_to_num().any()), is_full)
        return self._tracer.stop()
