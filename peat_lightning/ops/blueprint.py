"""A module as an argument: its classes and settings, with a slot for each of its tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from peat_lightning.ops.trees import Slot, map_leaves
from peat_lightning.step.patching import without_overrides
from peat_lightning.support.messages import PeatError

#: What every module has, apart from its mode.
_MACHINERY = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl", "forward"}
_FORWARD_PATCHES = [name for name in _MACHINERY if "forward" in name]


@dataclass(frozen=True)
class OwnMethod:
    """A function that is bound to the instance, as Liger and `kernelize` bind `forward`."""

    function: Any


@dataclass(eq=False)
class Blueprint:
    #: In a recording the class's name, which is only ever looked up among the classes that exist.
    kind: type[nn.Module] | str
    attributes: Mapping[str, Any]
    parameters: Mapping[str, Slot | None]
    buffers: Mapping[str, Slot | None]
    children: Mapping[str, "Blueprint | None"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and {**vars(self), "kind": self.name} == {**vars(other), "kind": other.name}

    @property
    def name(self) -> str:
        return self.kind if isinstance(self.kind, str) else _class_name(self.kind)

    @classmethod
    def of(cls, module: nn.Module, prefix: str = "", as_it_is: bool = False) -> tuple["Blueprint", dict[str, Tensor]]:
        """Also its tensors, by their paths. A tied weight has the first of its paths.

        It computes as its classes do, unless `as_it_is` keeps the instances' forward hooks and own `forward`.
        """
        slots: dict[int, Slot] = {}
        tensors: dict[str, Tensor] = {}

        def slot(path: str, value: Any) -> Any:
            if isinstance(value, nn.Module) and not value._modules and not value.state_dict():
                return draw(value, f"{path}.")
            if isinstance(value, Tensor) and id(value) not in slots:
                slots[id(value)], tensors[path] = Slot(path), value
            return slots[id(value)] if isinstance(value, Tensor) else value

        def draw(part: nn.Module, prefix: str) -> Blueprint:
            parameters = {name: slot(prefix + name, value) for name, value in part._parameters.items()}
            buffers = {name: slot(prefix + name, value) for name, value in part._buffers.items()}
            attributes = {
                name: OwnMethod(value.__func__)
                if isinstance(value, MethodType) and value.__self__ is part
                else map_leaves(slot, value, prefix + name)
                for name, value in without_overrides(part).items()
                if name not in _MACHINERY or (as_it_is and name in _FORWARD_PATCHES)
            }
            children = {
                n: None if child is None else draw(child, f"{prefix}{n}.") for n, child in part._modules.items()
            }
            return cls(type(part), attributes, parameters, buffers, children)

        return draw(module, prefix), tensors

    def build(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """A module that computes with `tensors`. Its `__init__` does not run."""

        def fill(name: str, value: Any) -> Any:
            if isinstance(value, OwnMethod):
                return MethodType(value.function, module)
            if isinstance(value, Blueprint):
                return value.build(tensors)
            return tensors[value.name] if isinstance(value, Slot) else value

        module = object.__new__(_find_class(self.kind) if isinstance(self.kind, str) else self.kind)
        nn.Module.__init__(module)
        vars(module).update({name: map_leaves(fill, value, name) for name, value in self.attributes.items()})
        module._parameters.update({name: fill(name, slot) for name, slot in self.parameters.items()})
        module._buffers.update({name: fill(name, slot) for name, slot in self.buffers.items()})
        module._modules.update({name: fill(name, child) for name, child in self.children.items()})
        if type(module).__setstate__.__module__.startswith("torch.nn."):  # an RNN makes its list of weights again
            module.__setstate__(dict(vars(module)))
        return module


def enclosed_functions(kind: type[nn.Module]) -> list[Callable[..., Any]]:
    """Those that a class was made around, as `kernels` makes one around a function."""
    is_made = "<locals>" in kind.__qualname__ and inspect.isfunction(kind.forward)
    cells = (cell.cell_contents for cell in kind.forward.__closure__ or ()) if is_made else ()
    return [value for value in cells if inspect.isfunction(value)]


def _class_name(kind: type[nn.Module]) -> str:
    parts: list[Callable[..., Any]] = [kind, *enclosed_functions(kind)]
    return " of ".join(f"{part.__module__}.{part.__qualname__}" for part in parts)


def _subclasses(kind: type[nn.Module]) -> Iterator[type[nn.Module]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _find_class(name: str) -> type[nn.Module]:
    """The newest of that name. A class from a script that was run is `__main__`'s, and may since have been imported."""
    known = list(_subclasses(nn.Module))[::-1]
    found = [kind for kind in known if _class_name(kind) == name]
    if name.startswith("__main__."):
        found += [kind for kind in known if f"__main__.{kind.__qualname__}" == name and kind.__module__[:6] != "torch."]
    if not found:
        raise PeatError(f"the recorded module holds a {name!r}, which is not defined; import its file (peat --import)")
    return found[0]
