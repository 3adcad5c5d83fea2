"""What a change replaces outside the model, as Liger does functions and classes. The reference must run without it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

_ABSENT = object()
_TORCH = ("torch", "torch.nn", "torch.nn.functional")


class Flag(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


def _attribute(holder: Any, name: str) -> Flag:
    return Flag(partial(getattr, holder, name), partial(setattr, holder, name))


_BACKENDS: Any = torch.backends
#: Those that choose among kernels. The older spellings come first, since they also set the newer.
_FLAGS = (
    Flag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(_attribute(_BACKENDS.cudnn, name) for name in ("allow_tf32", "enabled", "benchmark", "deterministic")),
    *(
        _attribute(own, "fp32_precision")
        for own in (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv)
    ),
    *(_attribute(_BACKENDS.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction") for dtype in ("fp16", "bf16")),
    _attribute(_BACKENDS.cuda.matmul, "allow_fp16_accumulation"),
    *(
        Flag(getattr(_BACKENDS.cuda, f"{name}_sdp_enabled"), getattr(_BACKENDS.cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "cudnn", "math")
    ),
)


def _read_flags() -> dict[Flag, Any]:
    values = {}
    for flag in _FLAGS:
        with suppress(RuntimeError):  # an older spelling refuses once a newer has been set
            values[flag] = flag.read()
    return values


def _write_flags(values: dict[Flag, Any]) -> None:
    now = _read_flags()
    for flag, value in values.items():
        if now.get(flag) != value:
            flag.write(value)
            now = _read_flags()


class Patches:
    def __init__(self, model: nn.Module) -> None:
        self._classes = {kind for part in model.modules() for kind in type(part).__mro__} - {nn.Module, object}
        self._homes = {kind.__module__ for kind in self._classes}
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._flags: dict[Flag, Any] = {}

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Whatever is replaced in here is put back at the end."""
        before, flags = [(holder, dict(vars(holder))) for holder in self._holders()], _read_flags()
        try:
            yield
        finally:
            for holder, old in before:
                for name, value in list(vars(holder).items()):
                    if value is not (earlier := old.get(name, _ABSENT)) and self._is_patch(holder, earlier, value):
                        self._replaced.append((holder, name, earlier, value))
                        _set(holder, name, earlier)
            self._flags = _read_flags()
            _write_flags(flags)

    @contextmanager
    def applied(self) -> Iterator[None]:
        outside = _read_flags()
        try:
            for holder, name, _, value in self._replaced:
                _set(holder, name, value)
            _write_flags(self._flags)
            yield
        finally:
            _write_flags(outside)
            for holder, name, earlier, _ in self._replaced:
                _set(holder, name, earlier)

    def _holders(self) -> list[Any]:
        modules = [
            module
            for name, module in list(sys.modules.items())
            if isinstance(module, ModuleType)
            and (name in _TORCH or name.partition(".")[0] not in ("torch", *sys.stdlib_module_names))
        ]
        kinds = (value for module in modules for value in list(vars(module).values()) if issubclass(type(value), type))
        own = {kind for kind in kinds if {nn.Module, torch.autograd.Function} & {*kind.__mro__[1:]}}
        return [*dict.fromkeys(modules), *(own | self._classes)]

    def _is_patch(self, holder: Any, earlier: Any, value: Any) -> bool:
        """Code, or a switch beside the model's own code. A library's other state is its own business."""
        is_class = isinstance(holder, type)
        is_switch = type(value) in (bool, int, float, str) and earlier is not _ABSENT
        if is_switch:
            return holder in self._classes if is_class else holder.__name__ in self._homes
        return _is_code(value) and (is_class or _is_code(earlier))


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, classmethod | property)


def _set(holder: Any, name: str, value: Any) -> None:
    delattr(holder, name) if value is _ABSENT else setattr(holder, name, value)
