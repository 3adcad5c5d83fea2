"""Notes what a repeat changes beyond the state that the guard has saved, so that it can be undone."""

import inspect
from collections.abc import Iterable, Iterator
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from peat_lightning.step.snapshot import overwrite
from peat_lightning.support import torch_names as names
from peat_lightning.support.tensors import is_plain

_WRAPPERS = ("torch.distributed", "torch.nn.parallel")


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class Journal(names.DispatchMode):
    def __init__(self, saved: Iterable[Tensor], weights: Iterable[Tensor]) -> None:
        """`saved` are put back by others. `weights` are all that the modules hold."""
        super().__init__()
        saved, weights = ([tensor for tensor in tensors if is_plain(tensor)] for tensors in (saved, weights))
        self._saved, self._held = ({storage_of(tensor) for tensor in tensors} for tensors in (saved, weights))
        self._aliases = [(tensor, tensor.data) for tensor in weights if storage_of(tensor) not in self._saved]
        self._made: set[StorageWeakRef] = set()
        self._written: dict[Any, tuple[Tensor, Tensor]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def is_new(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._made

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # it comes again, with this rank's shards
        kwargs = kwargs or {}
        for tensor in _written_by(op, args, kwargs):
            self._before_write(tensor)
        operands = names.tree_leaves((args, kwargs))
        for generator in (leaf for leaf in operands if isinstance(leaf, torch.Generator)):
            self._generators.setdefault(names.generator_address(generator), (generator, generator.get_state()))
        result = op(*args, **kwargs)
        given = set() if names.name_of(op) == "lift_fresh" else {storage_of(t) for t in operands if is_plain(t)}
        self._made |= {storage_of(tensor) for tensor in names.tree_leaves(result) if is_plain(tensor)} - given
        return result

    def _before_write(self, tensor: Tensor) -> None:
        """Autograd, DDP and FSDP2 have buffers of their own, which every pass fills anew."""
        if (storage := storage_of(tensor)) in self._made or storage in self._saved:
            return
        if storage in self._held or not (names.in_backward_pass() or _is_called_by_a_wrapper()):
            key = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
            if key not in self._written:
                self._written[key] = tensor, tensor.detach().to("cpu", copy=True)

    def undo(self) -> str | None:
        """Returns what it had to put back. The step's first run changed that too, and nothing saved it then."""
        rebound = [(tensor, alias) for tensor, alias in self._aliases if tensor.data_ptr() != alias.data_ptr()]
        for tensor, alias in rebound:
            tensor.data = alias
        for tensor, values in reversed(self._written.values()):
            overwrite(tensor, values.to(tensor.device))
        for generator, state in self._generators.values():
            generator.set_state(state)
        if rebound or self._written:
            return "the step writes to a tensor that the guard had not saved"
        return "the step draws from a generator of its own" if self._generators else None


def _written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """BatchNorm's schema does not admit that it updates its running statistics."""
    written, name = [name for _, name in names.written_parameters(op)], names.name_of(op)
    if "batch_norm" in name and "backward" not in name:
        written += ["running_mean", "running_var"]
    given = names.arguments_of(op, args, kwargs) if written else {}
    if given.get("training", True) and torch.Tag.inplace_view not in op.tags:
        yield from filter(is_plain, names.tree_leaves([given.get(name) for name in written]))


def _is_called_by_a_wrapper() -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(inspect.currentframe()))
    caller = next(
        (
            name
            for name in modules
            if name.startswith(_WRAPPERS) or not name.startswith(("torch.", "peat_lightning.runtime.guard"))
        ),
        "",
    )
    return caller.startswith(_WRAPPERS)
