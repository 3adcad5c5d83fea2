"""One run of a micro-batch, with the size of each layer's output, so that two runs can be told apart."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.runtime.guard.readings import unscaled
from peat_lightning.runtime.run import Run
from peat_lightning.step.distributed import is_sharded, local
from peat_lightning.step.events import Listener, listening
from peat_lightning.support.torch_names import in_backward_pass, in_function_transform, next_node_number, tables_of

#: A layer, the norm of a tensor of its, and that tensor's number of elements.
Size = tuple[nn.Module, Tensor, int]


def _size(module: nn.Module, tensor: Tensor) -> Size:
    """FP16 could not hold the norm."""
    dtype = torch.float32 if tensor.dtype is torch.float16 else None
    return module, torch.linalg.vector_norm(tensor.detach(), dtype=dtype), tensor.numel()


class PassRecord(Listener):
    def __init__(self, run: Run) -> None:
        self._run = run
        self.losses: list[Tensor] = []
        #: How many nodes autograd had made before each backward pass. Another count shows another branch.
        self.nodes: list[int] = []
        self._first_node = 0
        self.layers = _Layers(sees_local_gradients=run.world_size > 1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A hook would change what the compiler fuses, and so the run's roundings."""
        self._first_node = next_node_number()
        with listening(self), nullcontext() if self._run.compiled else listening(self.layers), self.layers.hooks:
            yield

    def before_backward(self, losses: list[Tensor]) -> None:
        self.losses += [unscaled(loss, self._run.scaler()) for loss in losses]
        self.nodes.append(next_node_number() - self._first_node)


class _Layers(Listener):
    def __init__(self, *, sees_local_gradients: bool) -> None:
        self._sees_local_gradients, self._hooked, self.hooks = sees_local_gradients, set[int](), ExitStack()
        #: In the order in which they came. The gradients are this rank's own, before any other's are added.
        self.outputs: list[Size] = []
        self.gradients: list[Size] = []

    def after_forward(self, module: nn.Module, output: Any) -> None:
        if not (parameters := tables_of(module)[0]) or in_function_transform():
            return
        output = output[0] if isinstance(output, tuple) and output else output
        if is_sharded(output):
            with torch.no_grad():  # no op may touch the DTensor itself, since some can be reduced only once
                output = local(output)
        if type(output) is Tensor and _has_a_norm(output):
            size = _size(module, output)
            if not in_backward_pass():  # it is computed there too, since selective checkpointing counts the ops
                self.outputs.append(size)
        for parameter in parameters.values() if self._sees_local_gradients else ():
            if parameter is not None and parameter.requires_grad and id(parameter) not in self._hooked:
                self._hooked.add(id(parameter))
                self.hooks.callback(parameter.register_hook(partial(self._note_gradient, module)).remove)

    def _note_gradient(self, module: nn.Module, gradient: Tensor | None) -> None:
        if gradient is not None and not in_function_transform() and _has_a_norm(gradient := local(gradient)):
            self.gradients.append(_size(module, gradient))


def _has_a_norm(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta
    return is_dense and tensor.is_floating_point() and tensor.itemsize > 1


def fetched(sizes: Sequence[Size]) -> list[tuple[nn.Module, float]]:
    """Each layer with the root mean square of its tensor."""
    return [(module, float(norm) / math.sqrt(count or 1)) for module, norm, count in sizes]
