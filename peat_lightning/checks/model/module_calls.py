"""Each call of each module in one run of a model: what it was given, what it returned, and the gradients of both."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from peat_lightning.checks.model.model_pair import Side
from peat_lightning.ops.running import alias, current_autocast, graft
from peat_lightning.ops.trees import Slot, map_leaves, named_tensors, with_tensors
from peat_lightning.step.module_calls import around_call
from peat_lightning.step.state import has_drawn_since, random_state
from peat_lightning.support.tensors import in_fp64, like, same_bits
from peat_lightning.support.torch_names import version_of
from peat_lightning.verdict.findings import Finding

OUTPUT = "output"
#: Tensors that differ by more than this share are not one quantity with other rounding.
_CLOSE = 1 / 8


@dataclass(eq=False)
class Kept:
    """Named trees as they were at one moment, with a slot for each tensor."""

    trees: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    requires_grad: set[str] = field(default_factory=set)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    #: Where some rows got no gradient at all, as padding does, the others. Back ends differ in what padding holds.
    used_rows: dict[str, Tensor] = field(default_factory=dict)

    def filled(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        def fill(name: str, leaf: Any) -> Any:
            return tensors[leaf.name] if isinstance(leaf, Slot) else snapshot(leaf)

        return {name: map_leaves(fill, tree, name) for name, tree in self.trees.items()}

    def share_with(self, other: "Kept") -> None:
        """Most tensors are the same in both models, and are held once."""
        for name in self.tensors.keys() & other.tensors.keys():
            ours, theirs = self.tensors[name], other.tensors[name]
            if (ours.stride(), ours.device) == (theirs.stride(), theirs.device) and same_bits(ours, theirs):
                self.tensors[name] = theirs


@dataclass(eq=False)
class ModuleCall:
    name: str
    module: nn.Module
    #: The names of the arguments that were passed by position.
    positional: list[str]
    given: Kept
    autocast: torch.dtype | None
    has_gradients: bool
    returned: Kept = field(default_factory=Kept)
    children: list["ModuleCall"] = field(default_factory=list)
    #: Whether it changed an argument in place, and whether its own code drew random numbers.
    writes: bool = False
    draws: bool = False
    #: In the changed model, the reference's call that this one stands for.
    twin: "ModuleCall | None" = None
    #: Whether it has other weights and gives another result, which its parent may make up for.
    is_doubtful: bool = False

    def walk(self, stop: Callable[["ModuleCall"], bool] = lambda module_call: False) -> Iterator["ModuleCall"]:
        """The calls made inside it, in order, and not those inside one that `stop` accepts."""
        for child in self.children:
            yield child
            yield from () if stop(child) else child.walk(stop)

    def innermost_first(self) -> Iterator["ModuleCall"]:
        """It and the calls inside it, in the order in which they finish."""
        for child in self.children:
            yield from child.innermost_first()
        yield self


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [name for name in names if name not in kwargs] + [f"args[{index}]" for index in range(len(args))]
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def tensors_in(trees: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for key, tree in trees.items() for name, tensor in named_tensors(tree, key).items()}


def common(first: Kept, second: Kept) -> list[str]:
    """The tensors that both have in one form. A mask, say, may be additive in one model and boolean in the other."""
    ours, theirs = ({name: _form(tensor) for name, tensor in kept.tensors.items()} for kept in (first, second))
    return [name for name in ours if ours[name] == theirs.get(name)]


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.is_floating_point(), tensor.dtype == torch.bool


class ModuleCallRecorder:
    """Watches one forward pass. Given the reference's, it pairs the calls and keeps the two in step."""

    def __init__(self, side: Side, device: torch.device, reference: "ModuleCallRecorder | None" = None) -> None:
        self.side, self._device, self._reference = side, device, reference
        self.module_calls: dict[tuple[str, int], ModuleCall] = {}
        self._counts: Counter[str] = Counter()
        self._open: list[ModuleCall] = []
        #: Of the reference, what says where it stops being finite.
        self.not_finite: Finding | None = None
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._gradients = _LatestCopy()

    @property
    def root(self) -> ModuleCall:
        return self.module_calls["", 0]

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        self._state = random_state(self._device)
        with ExitStack() as watching:
            watching.callback(self._copies.clear)
            for name, module in self.side.modules.items():
                watching.enter_context(around_call(module, partial(self._record_call, name, module)))
            return self.side.model(*args, **kwargs)

    def _record_call(self, name: str, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note_draws()
        arguments = by_name((self._reference or self).side.modules[name], args, kwargs)
        context = current_autocast(self._device), torch.is_grad_enabled()
        module_call = ModuleCall(name, module, list(arguments)[: len(args)], self._keep(arguments), *context)
        key = name, self._counts[name]
        self.module_calls[key], self._counts[name] = module_call, key[1] + 1
        if self._open:
            self._open[-1].children.append(module_call)
        self._open.append(module_call)
        try:
            returned = call(*args, **kwargs)
            self._note_draws()
        finally:
            self._open.pop()
        module_call.writes = any(
            not same_bits(t.detach(), module_call.given.tensors[n]) for n, t in tensors_in(arguments).items()
        )
        # An output may also feed another, and its dO is only what comes from outside.
        outputs = {name: t for name, t in named_tensors(returned, OUTPUT).items() if t.requires_grad}
        returned = with_tensors(returned, OUTPUT, {n: alias(t) for n, t in outputs.items()}) if outputs else returned
        module_call.returned = self._keep({OUTPUT: returned})
        for kept, tensors in ((module_call.given, tensors_in(arguments)), (module_call.returned, outputs)):
            for tensor_name, tensor in tensors.items() if self._reference is None else ():
                if not tensor.is_leaf and tensor.dim() > 1 and not module_call.writes:
                    tensor.register_hook(partial(_keep_used_rows, kept, tensor_name))
        twin = self._reference and self._reference.module_calls.get(key)
        return self._in_step(module_call, twin, returned) if twin else returned

    def _note_draws(self) -> None:
        if has_drawn_since(self._state, self._device):
            self._state = random_state(self._device)
            for module_call in self._open[-1:]:
                module_call.draws = True

    def _keep(self, trees: Mapping[str, Any]) -> Kept:
        kept = Kept()

        def take(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return snapshot(leaf)
            if (
                key := _identity(leaf)
            ) not in self._copies:  # the tensor stays alive, so that no other takes its address
                self._copies[key] = leaf, like(leaf, leaf)
            kept.tensors[name] = self._copies[key][1]
            if leaf.requires_grad:
                kept.requires_grad.add(name)
                if not leaf.is_leaf and self._reference is None:
                    leaf.register_hook(partial(self._gradients.keep, kept, name))
            return Slot(name)

        kept.trees = {name: map_leaves(take, tree, name) for name, tree in trees.items()}
        return kept

    def _in_step(self, module_call: ModuleCall, twin: ModuleCall, returned: Any) -> Any:
        """A call that is the reference's gets the reference's outputs, so that no error reaches the next module."""
        given, outputs = common(twin.given, module_call.given), common(twin.returned, module_call.returned)
        needed = twin.given.requires_grad | module_call.given.requires_grad
        fits = needed <= {*given} and outputs and twin.returned.gradients.keys() <= {*outputs}
        fits = fits and module_call.returned.requires_grad <= twin.returned.tensors.keys()
        if module_call.name and not (fits and all(_is_close(module_call.given, twin.given, name) for name in given)):
            return returned
        module_call.twin = twin
        module_call.given.share_with(twin.given)
        # A module before it may have cut the graph, which is no fault of this one's.
        module_call.given.requires_grad |= twin.given.requires_grad & {*given}
        module_call.returned.requires_grad |= twin.returned.requires_grad & {*outputs}
        module_call.returned.share_with(twin.returned)
        is_far = not all(_is_close(module_call.returned, twin.returned, name) for name in outputs)
        module_call.is_doubtful = is_far and None in self.side.names_of(module_call.module, recurse=True)
        if module_call.writes or module_call.is_doubtful:
            return returned
        unchanged = named_tensors(returned, OUTPUT)
        values = {
            name: like(twin.returned.tensors[name].to(unchanged[name].dtype), unchanged[name]) for name in outputs
        }
        grafted = {
            name: graft(t, unchanged[name]) if unchanged[name].requires_grad else t for name, t in values.items()
        }
        return with_tensors(returned, OUTPUT, grafted)


def _identity(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), version_of(tensor)


class _LatestCopy:
    """A gradient reaches several hooks in a row: that of the module which made a tensor, and those which took it."""

    def __init__(self) -> None:
        self._latest: tuple[tuple[object, ...], Tensor, Tensor] | None = None

    def keep(self, kept: Kept, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            if self._latest is None or self._latest[0] != _identity(gradient):
                self._latest = _identity(gradient), gradient, like(gradient, gradient)
            kept.gradients[name] = self._latest[2]


def _keep_used_rows(kept: Kept, name: str, gradient: Tensor | None) -> None:
    if gradient is not None and (rows := (gradient != 0).any(-1, keepdim=True)).any() and not rows.all():
        kept.used_rows[name] = rows


def _is_close(result: Kept, reference: Kept, name: str) -> bool:
    ours, theirs = result.tensors[name], reference.tensors[name]
    if (rows := reference.used_rows.get(name)) is not None:
        ours, theirs = ours * rows, theirs * rows
    if same_bits(ours, theirs.to(ours.dtype)):
        return True
    distance, size = (float(torch.linalg.vector_norm(t)) for t in (in_fp64(ours) - in_fp64(theirs), in_fp64(theirs)))
    return ours.is_floating_point() and distance <= _CLOSE * size


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach() if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


def snapshot(leaf: Any) -> Any:
    """An object such as a key-value cache changes with each call, so each run gets a copy of its own."""
    if not hasattr(leaf, "__dict__") or callable(leaf) or isinstance(leaf, Enum):
        return leaf
    with _SharingTensors():
        return copy.deepcopy(leaf)
