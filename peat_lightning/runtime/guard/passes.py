"""One run of a step's micro-batches, with a checksum of each layer's output, so that two runs can be told apart."""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.ops.function import signature
from peat_lightning.ops.trees import map_leaves, named_leaves
from peat_lightning.runtime.guard.state import Circumstances, Variables
from peat_lightning.runtime.guard.tripwire import local
from peat_lightning.runtime.intercept.losses import listen_to_losses
from peat_lightning.support.torch_names import in_backward_pass, in_function_transform

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: Tensor) -> Tensor:
    """Of its bits, so any one flip shows, and the order of the sum does not."""
    tensor = local(tensor.detach())
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(kind := _WORDS[tensor.itemsize]).sum(dtype=kind)


def copied(tree: Any) -> Any:
    """A step may take the labels out of its batch, or change it in place."""

    def leaf(_: str, value: Any) -> Any:
        if isinstance(value, UserDict):  # as a tokenizer's output is
            (value := copy(value)).data = copied(value.data)
        is_data = isinstance(value, Tensor) and not value.requires_grad
        return value.clone() if is_data else value

    return map_leaves(leaf, tree, "")


class MicroBatch(NamedTuple):
    function: Callable[..., Any]
    #: Copies of its positional and its keyword arguments.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    variables: Variables
    circumstances: Circumstances

    def tensors(self, arguments: Any = None) -> dict[str, Tensor]:
        """Under the names that the function knows them by."""
        (args, kwargs), known = arguments or self.arguments, signature(self.function)
        names = [
            name for name, own in (known.parameters if known else {}).items() if own.kind <= own.POSITIONAL_OR_KEYWORD
        ]
        named = dict(zip([*names, *(f"args[{i}]" for i in range(len(names), len(args)))], args, strict=False)) | kwargs
        found = {key: leaf for name, value in named.items() for key, leaf in _tensors_in(value, name)}
        around = {
            name: value for name, value in self.variables.values.items() if isinstance(value, Tensor | dict | tuple)
        }
        return found or {key: leaf for name, value in around.items() for key, leaf in _tensors_in(value, name)}


def _tensors_in(tree: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    for key, leaf in named_leaves(tree, name).items():
        if isinstance(leaf, Mapping) and not isinstance(leaf, dict):
            yield from _tensors_in(dict(leaf), key)
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.requires_grad:
            yield key, leaf


class Passes:
    def __init__(self, layers: Mapping[nn.Module, str], *, sees_own_gradients: bool, sizes: bool = False) -> None:
        """With `sizes`, it keeps each output's largest value in place of its checksum."""
        self._layers, self._sees_own_gradients, self._sizes = layers, sees_own_gradients, sizes
        #: In the order in which they came. The gradients are this rank's own, before any other's are added.
        self.outputs: list[tuple[str, Tensor]] = []
        self.gradients: list[tuple[str, Tensor]] = []
        self.losses: list[Tensor] = []
        #: What the last micro-batch returned.
        self.returned: Any = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            note = partial(self._note_output, hooks, set())
            for module in self._layers:
                hooks.callback(module.register_forward_hook(note).remove)
            hooks.callback(listen_to_losses(self.losses.append))
            yield

    def _note_output(self, hooks: ExitStack, hooked: set[int], module: nn.Module, _: Any, output: Any) -> None:
        output, name = output[0] if isinstance(output, tuple) and output else output, self._layers[module]
        if type(output) is Tensor and output.is_floating_point() and output.layout == torch.strided and output.numel():
            if torch.compiler.is_compiling() or output.is_nested or in_function_transform():
                return
            found = output.detach().abs().max() if self._sizes else checksum(output)
            if not in_backward_pass():  # it is computed there too, since selective checkpointing counts the ops
                self.outputs.append((name, found))
        for parameter in module.parameters(recurse=False) if self._sees_own_gradients else ():
            if parameter.requires_grad and id(parameter) not in hooked:
                hooked.add(id(parameter))
                hooks.callback(parameter.register_hook(partial(self._note_gradient, name)).remove)

    def _note_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradients.append((name, checksum(gradient)))

    def loss(self, device: torch.device) -> Tensor:
        each = [local(loss).to(device, torch.float32) for loss in self.losses]
        return torch.stack(each).sum() if each else torch.zeros((), device=device)


class Fingerprint(NamedTuple):
    """A finished run of the step, read off the device."""

    outputs: list[tuple[str, float]]
    own_gradients: list[tuple[str, float]]
    loss: str
    #: A checksum of each parameter's gradient and of each buffer, and the tripwire's readings.
    results: dict[str, float]
    readings: Tensor

    @classmethod
    def of(cls, passes: Passes, results: Mapping[str, Tensor | None], readings: Tensor) -> "Fingerprint":
        sums = read(
            [(name, checksum(tensor)) for name, tensor in results.items() if tensor is not None and local(tensor).any()]
        )
        loss = repr(passes.loss(readings.device).item())
        return cls(read(passes.outputs), read(passes.gradients), loss, dict(sums), readings.cpu())

    def is_same(self, other: "Fingerprint") -> bool:
        return (self.loss, self.results) == (other.loss, other.results)

    def apart(self, other: "Fingerprint") -> float:
        """The largest relative difference of a reading."""
        ours, theirs = self.readings.double(), other.readings.double()
        shares = ((ours - theirs).abs() / ours.minimum(theirs)).nan_to_num(nan=torch.inf, posinf=torch.inf)
        return float(shares.where((ours != theirs) & (ours.isfinite() | theirs.isfinite()), 0).max())


def read(named: Sequence[tuple[str, Tensor]]) -> list[tuple[str, float]]:
    values = torch.stack([value.to(named[0][1].device) for _, value in named]).tolist() if named else []
    return [(name, value) for (name, _), value in zip(named, values, strict=True)]
