"""Finds a side's models, and gives their tensors the reference's names."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from peat_lightning.checks.training.reachable import frames_of_the_side, variables_in
from peat_lightning.checks.training.trace import Trace
from peat_lightning.step.distributed import shape_of
from peat_lightning.support.torch_names import plain_prefix, reshard

Shapes = Mapping[str, tuple[int, ...]]


class _Root(NamedTuple):
    module: nn.Module
    #: From its own names to the reference's.
    names: dict[str, str]
    #: Until a model trains, it may still be wrapped, loaded or given adapters.
    is_settled: bool


class Models:
    def __init__(self, trace: Trace, reference: Trace | None) -> None:
        self._trace, self._reference = trace, reference
        self.parameters: dict[str, Tensor] = {}
        #: A module may put another tensor in a buffer's place.
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self._roots: list[_Root] = []
        self._is_settled: dict[nn.Module, bool] = {}

    def buffers(self) -> Iterator[tuple[str, Tensor]]:
        found = ((name, getattr(module, key, None)) for name, (module, key) in self._buffers.items())
        return ((name, buffer) for name, buffer in found if buffer is not None)

    def distinct(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor) for name, tensor in self.parameters.items() if name not in self._trace.ties)

    def roots(self) -> list[nn.Module]:
        return [root.module for root in self._roots]

    def place_of(self, buffer: str) -> tuple[nn.Module, str] | None:
        return self._buffers.get(buffer)

    def is_loadable(self, name: str) -> bool:
        place = self._buffers.get(name)
        return place is None or place[1] not in vars(place[0]).get("_non_persistent_buffers_set", ())

    def is_new(self, module: nn.Module, *, trains: bool, has_stepped: bool) -> bool:
        known = self._is_settled.get(module)
        is_old = known or (not trains and (known is not None or has_stepped))
        return not is_old and next(module.parameters(), None) is not None

    def meet(self, module: nn.Module, *, trains: bool, has_stepped: bool) -> tuple[nn.Module, list[str]]:
        """The whole model, and the names of those of its tensors that begin here."""
        root, variable = owner_of(module)
        reshard(root)
        parameters, buffers = tensors_of(root)
        for earlier in [known for known in self._roots if not known.is_settled and known.module in {*root.modules()}]:
            self._forget(earlier)
        resumed = next(
            (root for root in self._roots if has_stepped and root.names.keys() == {*parameters, *buffers}), None
        )
        held = {id(tensor): name for name, tensor in self.parameters.items()}
        shared = {name: held[id(tensor)] for name, tensor in parameters.items() if id(tensor) in held}
        shapes = {name: shape_of(tensor) for name, tensor in parameters.items() if name not in shared}
        of_buffers = {name: tuple(getattr(*place).shape) for name, place in buffers.items()}
        names = resumed.names if resumed else self._named(shapes, of_buffers, variable if self._roots else None)
        self._roots.append(_Root(root, names, trains))
        self._is_settled |= dict.fromkeys(root.modules(), trains)
        self.parameters |= {names[name]: tensor for name, tensor in parameters.items() if name in names}
        self._buffers |= {names[name]: place for name, place in buffers.items() if name in names}
        self._trace.is_resumed |= resumed is not None
        return root, [] if resumed else self._tied([names[name] for name in (*shapes, *buffers) if name in names])

    def _tied(self, names: list[str]) -> list[str]:
        tensors, first = self.parameters | dict(self.buffers()), dict[int, str]()
        for name in names:
            if first.setdefault(id(tensors[name]), name) != name:
                self._trace.ties[name] = first[id(tensors[name])]
        return names

    def add_loose(self, tensors: list[Tensor]) -> list[str]:
        """An optimizer's tensors that lie in no module. They have been used by now, so only a seed made them equal."""
        known = {id(tensor) for tensor in self.parameters.values()}
        loose = [tensor for tensor in tensors if id(tensor) not in known and not self._trace.is_resumed]
        unnamed = {f"the optimizer's tensor {len(self._trace.loose) + i}": tensor for i, tensor in enumerate(loose)}
        names = self._named({name: tuple(tensor.shape) for name, tensor in unnamed.items()}, {}, None)
        self.parameters |= {names[name]: tensor for name, tensor in unnamed.items()}
        self._trace.loose |= {*names.values()}
        return list(names.values())

    def _forget(self, root: _Root) -> None:
        self._roots.remove(root)
        for name in root.names.values():
            for table in (
                self.parameters,
                self._buffers,
                self._trace.shapes,
                self._trace.buffers,
                self._trace.ties,
                self._trace.starts,
            ):
                table.pop(name, None)
        self._trace.unmatched = [name for name in self._trace.unmatched if name not in root.names.values()]

    def _named(self, parameters: Shapes, buffers: Shapes, prefix: str | None) -> dict[str, str]:
        """What the reference lacks keeps a name of its own."""
        trace, names = self._trace, {}
        kinds = (parameters, trace.shapes, "shapes"), (buffers, trace.buffers, "buffers")
        for shapes, taken, kind in kinds:
            prefixed = {name: f"{prefix}.{name}" if prefix else name for name in shapes}
            theirs = getattr(self._reference, kind, {})
            free = {name: shape for name, shape in theirs.items() if name not in taken}
            found = _matched({prefixed[name]: shape for name, shape in shapes.items()}, free)
            for name, shape in shapes.items():
                names[name] = found.get(prefixed[name], prefixed[name])
                while prefixed[name] not in found and (names[name] in taken or names[name] in theirs):
                    names[name] += "'"
                taken[names[name]] = shape
                trace.unmatched += [names[name]] if self._reference and prefixed[name] not in found else []
        return names


def owner_of(module: nn.Module) -> tuple[nn.Module, str]:
    """The largest model that holds it, among the callers' variables. A `training_step` calls only its parts."""
    found = [(module, type(module).__name__)]
    for frame in reversed(frames_of_the_side()):
        for name, value in variables_in(frame).items():
            if issubclass(type(value), nn.Module) and any(part is module for part in value.modules()):
                found.append((value, type(value).__name__ if name == "self" else name))
    return max(found[::-1], key=lambda entry: sum(1 for _ in entry[0].modules()))


def tensors_of(root: nn.Module) -> tuple[dict[str, Tensor], dict[str, tuple[nn.Module, str]]]:
    parameters, buffers = dict[str, Tensor](), dict[str, tuple[nn.Module, str]]()
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = plain_prefix(path)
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
