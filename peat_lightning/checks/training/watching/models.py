"""Finds a side's models, gives their tensors the reference's names, and the reference's first values."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from peat_lightning.checks.training.trace import Plan, Trace, load_tensor, save_tensor
from peat_lightning.step import distributed
from peat_lightning.step.determinism import without_dropout_rates
from peat_lightning.support.tensors import same_bits
from peat_lightning.support.torch_names import is_batch_norm, plain_name, reshard

Shapes = Mapping[str, tuple[int, ...]]
FIRST = "first"


class _Root(NamedTuple):
    module: nn.Module
    #: From its own names to the reference's.
    names: dict[str, str]
    #: Until a model trains, it may still be wrapped, loaded or given adapters.
    is_settled: bool


class Models:
    def __init__(self, plan: Plan, trace: Trace, reference: Trace | None, undo: ExitStack) -> None:
        self._plan, self._trace, self._reference, self._undo = plan, trace, reference, undo
        self.parameters: dict[str, Tensor] = {}
        #: A module may put another tensor in a buffer's place.
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self._roots: list[_Root] = []
        self._is_settled: dict[nn.Module, bool] = {}
        self._restored: set[int] = set()

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        found = ((name, getattr(module, key, None)) for name, (module, key) in self._buffers.items())
        return ((name, buffer) for name, buffer in found if buffer is not None)

    def meet(self, module: nn.Module, *, trains: bool, has_stepped: bool) -> None:
        known = self._is_settled.get(module)
        if known or (not trains and (known is not None or has_stepped)) or next(module.parameters(), None) is None:
            return
        root, variable = _owner_of(module)
        reshard(root)
        parameters, buffers = _tensors_of(root)
        for earlier in [own for own in self._roots if not own.is_settled and own.module in {*root.modules()}]:
            self._forget(earlier)
        resumed = next(
            (own for own in self._roots if has_stepped and own.names.keys() == {*parameters, *buffers}), None
        )
        held = {id(tensor): name for name, tensor in self.parameters.items()}
        shared = {name: held[id(tensor)] for name, tensor in parameters.items() if id(tensor) in held}
        shapes = {name: tuple(tensor.shape) for name, tensor in parameters.items() if name not in shared}
        of_buffers = {name: tuple(getattr(*place).shape) for name, place in buffers.items()}
        names = resumed.names if resumed else self._named(shapes, of_buffers, variable if self._roots else None)
        self._roots.append(_Root(root, names, trains))
        self._is_settled |= dict.fromkeys(root.modules(), trains)
        self.parameters |= {names[name]: tensor for name, tensor in parameters.items() if name in names}
        self._buffers |= {names[name]: place for name, place in buffers.items() if name in names}
        self._trace.is_resumed |= resumed is not None
        self._trace.has_batch_norm |= any(is_batch_norm(part) and part.training for part in root.modules())
        self._undo.enter_context(without_dropout_rates(root))
        if not resumed:
            self._begin([names[name] for name in (*shapes, *buffers) if name in names])

    def add_loose(self, tensors: list[Tensor]) -> None:
        """An optimizer's tensors that lie in no module. They have been used by now, so only a seed made them equal."""
        known = {id(tensor) for tensor in self.parameters.values()}
        loose = [tensor for tensor in tensors if id(tensor) not in known and not self._trace.is_resumed]
        own = {f"the optimizer's tensor {len(self._trace.loose) + i}": tensor for i, tensor in enumerate(loose)}
        names = self._named({name: tuple(tensor.shape) for name, tensor in own.items()}, {}, None)
        self.parameters |= {names[name]: tensor for name, tensor in own.items()}
        self._trace.loose |= {*names.values()}
        if self._begin(list(names.values())):
            self._trace.obstacle = "tensors that lie in no module begin with different values on each side; seed them"

    def _forget(self, root: _Root) -> None:
        self._roots.remove(root)
        for name in root.names.values():
            for table in (self.parameters, self._buffers, self._trace.shapes, self._trace.buffers, self._trace.ties):
                table.pop(name, None)
        self._trace.unmatched = [name for name in self._trace.unmatched if name not in root.names.values()]

    def _named(self, parameters: Shapes, buffers: Shapes, prefix: str | None) -> dict[str, str]:
        """What the reference lacks keeps a name of its own."""
        trace, names = self._trace, {}
        kinds = (parameters, trace.shapes, "shapes"), (buffers, trace.buffers, "buffers")
        for shapes, taken, kind in kinds:
            own = {name: f"{prefix}.{name}" if prefix else name for name in shapes}
            theirs = getattr(self._reference, kind, {})
            free = {name: shape for name, shape in theirs.items() if name not in taken}
            found = _matched({own[name]: shape for name, shape in shapes.items()}, free)
            for name, shape in shapes.items():
                names[name] = found.get(own[name], own[name])
                while own[name] not in found and (names[name] in taken or names[name] in theirs):
                    names[name] += "'"
                taken[names[name]] = shape
                trace.unmatched += [names[name]] if self._reference and own[name] not in found else []
        return names

    def _begin(self, names: list[str]) -> bool:
        """Whether any had other values than the reference's."""
        trace, buffers, first, differs = self._trace, dict(self.buffers()), dict[int, str](), False
        for name in names:
            tensor = buffers[name] if name in buffers else self.parameters[name]
            if first.setdefault(id(tensor), name) != name:
                trace.ties[name] = first[id(tensor)]
                continue
            values, path = distributed.whole(tensor), self._plan.reference.path(0, FIRST, name)
            if self._reference is None:
                save_tensor(values, path)
            elif (
                wanted := load_tensor(self._plan.reference.path(0, FIRST, self._reference.ties.get(name, name)))
            ) is None:
                continue
            else:
                if name not in buffers and self._plan.run == "candidate":
                    trace.first_digests[name] = distributed.digest(values)
                is_other = not same_bits(values, wanted.to(values))
                if is_other or name in self._reference.ties:
                    save_tensor(values, path := self._plan.path(trace.rank, FIRST, name))
                # No state dict would replace a table that the module builds for itself.
                is_loadable = name not in buffers or _is_persistent(*self._buffers[name])
                if is_loadable and (is_other or distributed.is_sharded(tensor)):
                    distributed.overwrite(tensor, wanted)
                distributed.overwrite_master(tensor, wanted)
                differs |= is_other
            if id(tensor) not in self._restored and not distributed.is_sharded(tensor):
                self._restored.add(id(tensor))
                self._undo.callback(_restore, tensor, self._buffers.get(name), path)
        return differs


def _restore(tensor: Any, place: tuple[nn.Module, str] | None, path: Path) -> None:
    """A side may close over a model that its next run, and the user, will need as it was."""
    tensor, values = tensor if place is None else getattr(*place, None), load_tensor(path)
    if tensor is not None and values is not None and values.shape == tensor.shape and not tensor.is_inference():
        tensor.grad = None
        distributed.overwrite(tensor, values)


def _is_persistent(module: nn.Module, key: str) -> bool:
    return key in module.state_dict(keep_vars=True)


def _owner_of(module: nn.Module) -> tuple[nn.Module, str]:
    """The largest model that holds it, among the callers' variables. A `training_step` calls only its parts."""
    found = [(module, type(module).__name__)]
    for frame, _ in walk_stack(inspect.currentframe()):
        if str(frame.f_globals.get("__name__")).startswith(__package__):
            if frame.f_code.co_name == "run_side":
                break
            continue
        named = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
        for name, value in (named | dict(frame.f_locals)).items():
            if issubclass(type(value), nn.Module) and any(part is module for part in value.modules()):
                found.append((value, type(value).__name__ if name == "self" else name))
    return max(found[::-1], key=lambda own: sum(1 for _ in own[0].modules()))


def _tensors_of(root: nn.Module) -> tuple[dict[str, Tensor], dict[str, tuple[nn.Module, str]]]:
    parameters, buffers = dict[str, Tensor](), dict[str, tuple[nn.Module, str]]()
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = plain_name(f"{path}.").removeprefix("_forward_module.").removeprefix("module.").lstrip(".")
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            parameters |= {} if is_lazy(parameter) else {prefix + key: parameter}
        for key, buffer in module.named_buffers(recurse=False):
            buffers |= {} if is_lazy(buffer) else {prefix + key: (module, key)}
    return parameters, buffers


def _matched(ours: Shapes, theirs: Shapes) -> dict[str, str]:
    """By name, or by the end of it, since a wrapper adds to its start. The rest go by order, if all shapes fit."""
    names = {name: name for name, shape in ours.items() if theirs.get(name) == shape}
    free = {name: shape for name, shape in theirs.items() if name not in names}
    for name in [name for name in ours if name not in names]:
        alike = (other for other, shape in free.items() if shape == ours[name])
        ends = [other for other in alike if f".{name}".endswith(f".{other}") or f".{other}".endswith(f".{name}")]
        if len(ends) == 1:
            names[name] = ends[0]
            del free[ends[0]]
    rest = [name for name in ours if name not in names]
    fits = [ours[name] for name in rest] == list(free.values())[: len(rest)]
    return names | (dict(zip(rest, free, strict=False)) if fits else {})
