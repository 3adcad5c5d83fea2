"""The reference model and the changed one, with the reference's names for their modules and tensors."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn

from peat_lightning.support.copying import rebind_closures
from peat_lightning.support.messages import PeatError, one_line
from peat_lightning.support.tensors import same_bits
from peat_lightning.support.torch_names import by_plain_name, is_compiled_function, is_compiled_module, plain_name

World = Callable[[], AbstractContextManager[Any]]


def copy_of(model: nn.Module) -> nn.Module:
    try:
        copied = copy.deepcopy(model, memo := dict[int, Any]())
    except Exception as error:
        raise PeatError(f"the model cannot be copied ({one_line(error)}); make copy.deepcopy work on it") from error
    rebind_closures(memo)
    return copied


def is_compiled(module: nn.Module) -> bool:
    return is_compiled_module(module) or is_compiled_function(module.forward)


def names_in(model: nn.Module) -> dict[Any, str]:
    """Of every module and tensor. One that is shared has the first of its names."""
    named = chain(model.named_modules(), model.named_parameters(), model.named_buffers())
    return {part: plain_name(name) for name, part in named}


class Side:
    modules: dict[str, nn.Module]
    #: Its parameters and buffers. Of a changed model, only those that have the reference's values.
    tensors: dict[str, Tensor]

    def __init__(self, model: nn.Module, world: World, reference: "Side | None" = None, earlier: Mapping = {}) -> None:
        """`world` sets the globals that it runs in. `earlier` has the names from before a change moved anything."""
        self.model, self.world = model, world
        #: The modules that were taken out of training mode.
        self.without_dropout: set[str] = set()
        #: The tensors that its outputs have a gradient for.
        self.trained: set[str] = set()
        names = names_in(model)
        if reference is not None:
            known = reference.modules.keys() | reference.tensors.keys()
            taken = known & set(names.values())
            moved = {part: name for part, name in earlier.items() if part in names and name not in taken}
            names = {part: name for part, name in names.items() if name in known} | moved
        self.modules = {names[part]: part for part in reversed(list(_reachable(model))) if part in names}
        self.tensors = {name: part for part, name in names.items() if isinstance(part, Tensor)}
        if reference is not None:
            self.tensors = {name: t for name, t in self.tensors.items() if _is_same(t, reference.tensors.get(name))}
        self._names = {tensor: name for name, tensor in self.tensors.items()}
        self._slots: dict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for table in (table for part in model.modules() for table in (part._parameters, part._buffers)):
            for key, tensor in table.items():
                if tensor in self._names:
                    self._slots[self._names[tensor]].append((table, key))

    def share_parameters(self, reference: "Side", among: Container[Any]) -> None:
        """Those that are still the reference's, and are `among` our own copies, give their memory back."""
        for name, ours in self.tensors.items():
            theirs = reference.tensors[name]
            is_alike = (ours.dtype, ours.device, ours.stride()) == (theirs.dtype, theirs.device, theirs.stride())
            is_alone = ours.untyped_storage().nbytes() == ours.nbytes  # no view of a fused weight
            if isinstance(ours, nn.Parameter) and ours in among and is_alike and is_alone and ours.dim() > 1:
                ours.data = theirs.data

    def names_of(self, module: nn.Module, *, recurse: bool) -> list[str | None]:
        """Of its tensors. None for one that the reference does not have."""
        return [self._names.get(tensor) for tensor in chain(module.parameters(recurse), module.buffers(recurse))]

    @contextmanager
    def holding(self, tensors: Mapping[str, Tensor]) -> Iterator[Callable[[str], Tensor]]:
        """These in the place of its own. Yields a way to read a buffer, which a forward pass may have replaced."""
        with ExitStack() as restore:
            for name, tensor in tensors.items():
                for table, key in self._slots[name]:
                    restore.callback(table.__setitem__, key, table[key])
                    table[key] = tensor
            yield lambda name: next(table[key] for table, key in self._slots[name])


def _reachable(module: nn.Module) -> Iterator[nn.Module]:
    """To watch the inside of a compiled module would break its graph."""
    yield module
    for child in () if is_compiled(module) else module.children():
        yield from _reachable(child)


def _is_same(tensor: Tensor, original: Tensor | None) -> bool:
    if original is None or type(tensor) not in (Tensor, nn.Parameter):
        return False
    if tensor.is_floating_point() != original.is_floating_point():
        return False
    return same_bits(tensor.detach(), original.detach().to(tensor))


def overwritten(model: nn.Module, copy: nn.Module) -> Iterator[str]:
    """The parameters that the copy no longer has in common with it. Both sides read those, so none would notice."""
    for (name, ours), theirs in zip(model.named_parameters(), copy.parameters(), strict=True):
        if not nn.parameter.is_lazy(ours) and not same_bits(ours.detach().to(theirs.device), theirs.detach()):
            yield plain_name(name)


def changed_ties(reference: nn.Module, changed: nn.Module) -> Iterator[str]:
    """Two names for one parameter get one gradient and one update. Once apart, they train apart."""
    before, after = (by_plain_name(model.named_parameters(remove_duplicate=False)) for model in (reference, changed))
    for ours, theirs, words in ((before, after, "broke the tie between"), (after, before, "tied")):
        first: dict[Tensor, str] = {}
        for name in (name for name in ours if name in theirs):
            if theirs[other := first.setdefault(ours[name], name)] is not theirs[name]:
                yield f"the change {words} the weights {other!r} and {name!r}, so they would train differently"
