"""One module's own work, as a function that either model can compute.

A child that both models call alike is cut out. What the module gives it is a result, and what it returned in the
reference is an input. So errors neither pile up nor hide, and a child costs its parent nothing.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from peat_lightning.checks.model.model_pair import Side
from peat_lightning.checks.model.module_calls import OUTPUT, Kept, ModuleCall, by_name, common, tensors_in
from peat_lightning.checks.subjects import device_of
from peat_lightning.ops.running import alias, under_autocast
from peat_lightning.ops.trees import Named, named_tensors
from peat_lightning.step.module_calls import around_call, without_checkpointing
from peat_lightning.support.flags import full_fp32
from peat_lightning.support.tensors import like, same_bits
from peat_lightning.support.torch_names import copy_gradient_hooks

GRADIENT, BY_ROW, BY_COLUMN = "grad of ", ", summed by row", ", summed by column"
#: A result with more elements is judged by its sums. The whole model has thousands of results, and holds them all.
_MOST_IN_PART, _MOST_IN_WHOLE = 2**23, 2**12


class Part:
    def __init__(self, reference: Side, changed: Side, module_call: ModuleCall, *, is_whole: bool = False) -> None:
        """`module_call` is the changed model's. The whole has nothing cut out."""
        assert module_call.twin is not None
        self.module_call, self.is_whole, self._sides = module_call, is_whole, (reference, changed)
        self._twin = twin = module_call.twin
        self.changed_world = changed.world
        self._labels = {} if is_whole else _cuts(module_call, twin)
        #: The changed model's calls that run as a part of this one.
        self.inside = [child for child in module_call.walk(self._labels.__contains__) if child not in self._labels]
        #: All that it reads, with the reference's values. An output's dO is there as `dO of` its name.
        self.tensors: dict[str, Tensor] = {}
        #: Its outputs, each with the rows that count, or None for all.
        self._results: dict[str, Tensor | None] = {}
        self._take(twin.given, module_call.given, twin.returned, module_call.returned, "")
        for child, label in self._labels.items():
            if child.twin is not None:
                self._take(child.twin.returned, child.returned, child.twin.given, child.given, label)
        prefix = twin.name + "." if twin.name else ""
        self._state = {_unused(name.removeprefix(prefix), self.tensors): name for name in self._state_names()}
        self.tensors |= {label: reference.tensors[name].detach() for label, name in self._state.items()}
        #: The dO that the changed model's last run wrote over.
        self.overwritten: list[str] = []
        self.is_in_backward = False

    def is_parameter_gradient(self, result: str) -> bool:
        return _tensor_of(result) in self._state

    def _take(self, read: Kept, own_read: Kept, written: Kept, own_written: Kept, label: str) -> None:
        self.tensors |= {name + label: read.tensors[name] for name in common(read, own_read)}
        names = [n for n in common(written, own_written) if not label or written.tensors[n].is_floating_point()]
        self._results |= {name + label: written.used_rows.get(name) for name in names}
        self.tensors |= {f"dO of {name}{label}": written.gradients[name] for name in names if name in written.gradients}

    def _state_names(self) -> list[str]:
        inside = [self._twin, *(v for v in self._twin.walk(self._labels.__contains__) if v not in self._labels)]
        cut = {module_call.module for module_call in self._labels} - {module_call.module for module_call in inside}

        def reached(module: nn.Module) -> Iterator[nn.Module]:
            yield module
            yield from (part for child in module.children() if child not in cut for part in reached(child))

        modules = dict.fromkeys(part for module_call in inside for part in reached(module_call.module))
        names = (name for module in modules for name in self._sides[0].names_of(module, recurse=False))
        return [name for name in dict.fromkeys(names) if name]

    def compute(self, tensors: Mapping[str, Tensor], *, changed: bool, checkpoints: bool = False) -> Named:
        """Forward and backward. It changes none of `tensors`, which stand in for some of its own."""
        side, module_call = (self._sides[1], self.module_call) if changed else (self._sides[0], self._twin)
        run = _Run(self.tensors | dict(tensors), _MOST_IN_WHOLE if self.is_whole else _MOST_IN_PART)
        device, self.is_in_backward = device_of(run.tensors), False
        with ExitStack() as inside:
            inside.enter_context(side.world())
            inside.enter_context(torch.enable_grad())
            inside.enter_context(under_autocast(device, None))
            inside.callback(module_call.module.zero_grad)
            inside.callback(run.outputs.clear)  # the leaves' hooks hold the run, in a cycle that no collector sees
            if not (checkpoints or (changed and self.is_whole)):
                inside.enter_context(without_checkpointing())
            state = {label: name for label, name in self._state.items() if name in side.tensors}
            held = {name: run.state(label, side.tensors[name]) for label, name in state.items()}
            read = inside.enter_context(side.holding(held))
            for module, module_calls in self._calls_by_module(module_call).items():
                inside.enter_context(around_call(module, partial(self._stand_in, run, module_calls)))
            arguments = run.filled(module_call.given, "")
            with under_autocast(device, module_call.autocast), torch.set_grad_enabled(module_call.has_gradients):
                returned = module_call.module(*[arguments.pop(name) for name in module_call.positional], **arguments)
            run.outputs.update(named_tensors(returned, OUTPUT))
            for label, name in state.items():
                if not isinstance(held[name], nn.Parameter) and self._is_compared(label):
                    run.keep(label, read(name))
            self.is_in_backward = True
            self.overwritten = run.backward(self._results)
        return Named({name: run.results[name] for name in run.order() if self._is_compared(name)})

    def _is_compared(self, result: str) -> bool:
        name = self._state.get(_tensor_of(result))
        return name is None or name in self._sides[1].tensors

    def _calls_by_module(self, module_call: ModuleCall) -> dict[nn.Module, deque[ModuleCall]]:
        found: dict[nn.Module, deque[ModuleCall]] = defaultdict(deque)
        for child in module_call.walk(self._labels.__contains__):
            found[child.module].append(child)
        return {
            module: module_calls
            for module, module_calls in found.items()
            if any(each in self._labels for each in module_calls)
        }

    def _stand_in(
        self, run: "_Run", module_calls: deque[ModuleCall], call: Callable, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not module_calls:
            raise ValueError("it calls a child more often than it did before")
        if (module_call := module_calls.popleft()) not in self._labels:
            return call(*args, **kwargs)
        label, given = (
            self._labels[module_call],
            tensors_in(by_name((module_call.twin or module_call).module, args, kwargs)),
        )
        run.outputs.update({name + label: tensor.clone() for name, tensor in given.items()})
        return run.filled(module_call.returned, label)[OUTPUT]


def _tensor_of(result: str) -> str:
    return result.removeprefix(GRADIENT).removesuffix(BY_ROW).removesuffix(BY_COLUMN)


def _cuts(module_call: ModuleCall, twin: ModuleCall) -> dict[ModuleCall, str]:
    """Both models' calls of each child that is cut out, with the words that its tensors' names end in."""
    pairs = {child: child.twin for child in module_call.walk() if child.twin and not child.is_doubtful}
    pairs = {child: other for child, other in pairs.items() if not (child.writes or other.writes)}
    theirs = set(twin.walk(set(pairs.values()).__contains__))
    labels: dict[ModuleCall, str] = {}
    for child in module_call.walk(pairs.__contains__):
        if pairs.get(child) in theirs:
            name = child.name.removeprefix(twin.name + ".")
            labels[child] = labels[pairs[child]] = _unused(f" of {name}", set(labels.values()))
    return labels


def _unused(name: str, taken: Any) -> str:
    count = 1
    while (free := name if count == 1 else f"{name} ({count})") in taken:
        count += 1
    return free


class _Run:
    """The leaves and the results of one computation of a part."""

    def __init__(self, tensors: dict[str, Tensor], most: int) -> None:
        self.tensors, self._most = tensors, most
        self.outputs: dict[str, Tensor] = {}
        self.results: dict[str, Tensor] = {}

    def state(self, label: str, original: Tensor) -> Tensor:
        values = self.tensors[label].detach().to(original.dtype)
        if not isinstance(original, nn.Parameter):
            return values.clone()
        leaf = nn.Parameter(values, original.requires_grad)
        copy_gradient_hooks(original, leaf)
        return self._watched(label, leaf)

    def filled(self, kept: Kept, label: str) -> dict[str, Any]:
        """Each tensor is a copy and no leaf, so the module may write over it."""
        tensors = {}
        for name, stored in kept.tensors.items():
            values = like(self.tensors.get(name + label, stored).to(stored.dtype), stored)
            if name in kept.requires_grad:
                leaf = values.requires_grad_()
                values = alias(self._watched(name + label, leaf) if name + label in self.tensors else leaf)
            tensors[name] = values
        return kept.filled(tensors)

    def _watched(self, label: str, leaf: Tensor) -> Tensor:
        """Its gradient is reduced as soon as it is there, so that a model's gradients are never all held."""

        def take(leaf: Tensor) -> None:
            assert leaf.grad is not None
            self.keep(GRADIENT + label, leaf.grad.to_dense())
            leaf.grad = None

        if leaf.requires_grad:
            leaf.register_post_accumulate_grad_hook(take)
        return leaf

    def keep(self, name: str, result: Tensor) -> None:
        for key, values in _reduced(name, result.detach(), self._most).items():
            self.results[key] = self.results[key] + values if key in self.results else values

    def backward(self, names: Mapping[str, Tensor | None]) -> list[str]:
        """Returns the outputs whose dO was written over."""
        outputs = {name: self.outputs[name] for name in names}
        for name, output in outputs.items():
            rows = names[name]
            self.keep(name, output if rows is None else output.detach() * rows)  # so that a NaN still shows
        live = {name: t for name, t in outputs.items() if t.requires_grad and f"dO of {name}" in self.tensors}
        given = {name: self.tensors[f"dO of {name}"].to(output.dtype) for name, output in live.items()}
        copies = {name: like(tensor, tensor) for name, tensor in given.items()}
        torch.autograd.backward(list(live.values()), list(copies.values()))
        return [name for name in live if not same_bits(given[name], copies[name])]

    def order(self) -> list[str]:
        return sorted(self.results, key=lambda name: name.startswith(GRADIENT))


def _reduced(name: str, result: Tensor, most: int) -> dict[str, Tensor]:
    """Sums with random signs, which every element enters, and in which no error cancels by design."""
    if result.numel() <= most or result.dim() < 2 or not result.is_floating_point():
        return {name: result.clone()}
    is_filter = name.startswith(GRADIENT) and result.dim() > 3
    matrix = result.float().flatten(1) if is_filter else result.float().flatten(0, -2)
    rows, columns = (_signs(length, result.device) for length in matrix.shape)
    with full_fp32(result.device):
        return {name + BY_ROW: (matrix @ columns[:, None])[:, 0], name + BY_COLUMN: (rows[None] @ matrix)[0]}


def _signs(length: int, device: torch.device) -> Tensor:
    """From a hash, since the reference may draw no random numbers. Made by NumPy, they are no calls on its tape."""
    signs = (np.arange(length, dtype=np.int64) ** 2 * 2654435761 >> 17) % 2 * 2 - 1
    return torch.frombuffer(signs.astype(np.float32), dtype=torch.float32).to(device)
