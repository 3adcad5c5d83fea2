"""Shows the CPU to a kernel's own code as a CUDA device. Torch's code and ours go on seeing the truth."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from peat_lightning.interpreter.host import following_the_host, is_on_the_host, making, moving
from peat_lightning.support.code import captured_by, is_users

_CUDA = torch.device("cuda", 0)
#: Those of an A100.
_PROPERTIES = {
    "name": "Triton's interpreter",
    "major": 8,
    "minor": 0,
    "multi_processor_count": 108,
    "max_threads_per_multi_processor": 2048,
    "max_threads_per_block": 1024,
    "regs_per_multiprocessor": 65536,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 166912,
    "shared_memory_per_multiprocessor": 167936,
    "L2_cache_size": 40 * 2**20,
    "total_memory": 80 * 2**30,
    "warp_size": 32,
}
_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_FACTORIES = (
    *(name + suffix for name in _LIKE for suffix in ("", "_like")),
    *("arange", "linspace", "logspace", "eye", "randperm", "normal", "empty_strided", "tril_indices", "triu_indices"),
    *("tensor", "as_tensor", "asarray", "from_numpy", "scalar_tensor", "Generator", "autocast"),
)
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "new_empty_strided")
#: The threads that are shown a GPU. Others may be busy with something else.
_threads: list[int] = []


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    def placed(value: Any) -> Any:
        if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda":
            return "cpu"
        return value

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs = {
            name: "cpu" if name == "device" and type(value) is int else placed(value) for name, value in kwargs.items()
        }
        return function(*map(placed, args), **kwargs)

    return call


def _is_on_the_gpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_on_the_host(tensor)


def _giving(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _itself(value: Any, *_: Any, **__: Any) -> Any:
    return value


class _Queue(nullcontext):
    """A stream or an event. On the CPU all work is done at once."""

    cuda_stream = 0
    record = wait = wait_stream = wait_event = synchronize = _giving(None)
    query, elapsed_time = _giving(True), _giving(1.0)

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)


_CUDA_MODULE = {
    **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _giving(True)),
    **dict.fromkeys(("synchronize", "set_device", "init"), _giving(None)),
    **dict.fromkeys(("Event", "Stream", "stream", "current_stream", "default_stream", "device", "device_of"), _Queue),
    "current_device": _giving(0),
    "device_count": _giving(1),
    "is_current_stream_capturing": _giving(False),
    "get_device_properties": _giving(SimpleNamespace(**_PROPERTIES)),
    "get_device_capability": _giving((_PROPERTIES["major"], _PROPERTIES["minor"])),
    "get_device_name": _giving(_PROPERTIES["name"]),
    "mem_get_info": _giving((_PROPERTIES["total_memory"],) * 2),
}


def _is_asked_by_user(frame: FrameType) -> bool:
    return threading.get_ident() in _threads and is_users(frame.f_globals.get("__name__", ""))


class _ForUsers:
    """An attribute of a class that is one thing to the user's code, and another to all else."""

    def __init__(self, real: Any, fake: Any) -> None:
        self._real, self._fake = real, fake

    def __get__(self, instance: Any, owner: type) -> Any:
        is_fake = instance is not None and _is_asked_by_user(sys._getframe(1))
        return (self._fake if is_fake else self._real).__get__(instance, owner)


@contextmanager
def _with_attributes(module: ModuleType, fakes: Mapping[str, Any]) -> Iterator[None]:
    """The module's own dict stays as it is, so no library that is imported meanwhile can keep a stand-in."""

    def attribute(name: str) -> property:
        def read(_: ModuleType) -> Any:
            return fakes[name] if _is_asked_by_user(sys._getframe(1)) else vars(module)[name]

        return property(read, lambda _, value: vars(module).update({name: value}))

    kind = type(module)
    module.__class__ = type("Pretending", (kind,), {name: attribute(name) for name in fakes if name in vars(module)})
    try:
        yield
    finally:
        module.__class__ = kind


def _driver() -> SimpleNamespace:
    from triton.backends.compiler import GPUTarget

    properties = {
        "multiprocessor_count": _PROPERTIES["multi_processor_count"],
        "max_num_regs": _PROPERTIES["regs_per_multiprocessor"],
        "max_shared_mem": _PROPERTIES["shared_memory_per_block_optin"],
        "warpSize": _PROPERTIES["warp_size"],
    }
    return SimpleNamespace(
        get_current_target=_giving(GPUTarget("cuda", 80, 32)),
        get_active_torch_device=_giving(_CUDA),
        get_current_device=_giving(0),
        get_current_stream=_giving(0),
        utils=SimpleNamespace(get_device_properties=_giving(properties)),
    )


@contextmanager
def as_cuda(*, has_a_host: bool) -> Iterator[None]:
    """With `has_a_host`, a tensor that is made with no `device=` stays on the CPU. Otherwise all are on the GPU."""

    def factory(function: Callable[..., Any]) -> Callable[..., Any]:
        return making(_on_cpu(function)) if has_a_host else _on_cpu(function)

    on_tensors = {name: factory(getattr(Tensor, name)) for name in _METHODS} | {
        **{name: moving(_on_cpu(getattr(Tensor, name))) for name in ("to", "type", "type_as")},
        "pin_memory": moving(_itself, may_cast=False),
        "device": property(lambda tensor: _CUDA if _is_on_the_gpu(tensor) else tensor.device),
        "is_cuda": property(_is_on_the_gpu),
        "is_cpu": property(is_on_the_host),
        "get_device": _giving(0),
        "cuda": moving(_itself, may_cast=False),
    }
    on_modules = {"to": moving(_on_cpu(nn.Module.to)), "cuda": moving(_itself, may_cast=False)}
    with ExitStack() as inside:
        _threads.append(threading.get_ident())
        inside.callback(_threads.remove, threading.get_ident())
        inside.enter_context(following_the_host() if has_a_host else nullcontext())
        for kind, fakes in ((Tensor, on_tensors), (nn.Module, on_modules)):
            for name, fake in fakes.items():
                inside.enter_context(patch.object(kind, name, _ForUsers(inspect.getattr_static(kind, name), fake)))
        inside.enter_context(_with_attributes(torch, {name: factory(getattr(torch, name)) for name in _FACTORIES}))
        inside.enter_context(_with_attributes(torch.cuda, _CUDA_MODULE))
        if triton := sys.modules.get("triton"):
            inside.enter_context(patch.object(triton.runtime.driver, "_active", _driver(), create=True))
            inside.enter_context(patch.object(triton.testing, "do_bench", timed_once))
        yield


def timed_once(work: Callable[[], object], *_: Any, quantiles: Any = None, **__: Any) -> Any:
    work()
    return [1.0] * len(quantiles) if quantiles else 1.0


def reaches_triton(kernel: object) -> bool:
    """Whether a file that the kernel is written in imports Triton, directly or through other files of the user's."""
    seen: set[int] = set()
    waiting = [kernel]
    while waiting and "triton" in sys.modules:
        if id(item := waiting.pop()) in seen:
            continue
        seen.add(id(item))
        home = _home_of(item)
        if home.partition(".")[0] == "triton":
            return True
        waiting += _held_by(item)
        if is_users(home) and (module := sys.modules.get(home)):
            waiting += vars(module).values() if item is module else [module]
    return False


def _home_of(item: object) -> str:
    if issubclass(type(item), ModuleType):
        return vars(item).get("__name__", "")
    return str((item if type(item) is FunctionType or issubclass(type(item), type) else type(item)).__module__)


def _held_by(item: Any) -> list[object]:
    """Types are asked, and not the objects, since a lazy module or a proxy does work for any attribute."""
    kind = type(item)
    if kind is FunctionType:
        return [*captured_by(item), *(() if item.__module__ in sys.modules else item.__globals__.values())]
    if issubclass(kind, nn.Module):
        return [*item._modules.values(), vars(item).get("forward")]
    if kind is partial:
        return [item.func, *item.args]
    if kind.__name__ in ("method", "builtin_function_or_method"):
        return [item.__self__, getattr(item, "__func__", None)]
    return [*vars(item).values()] if _home_of(item).startswith("peat_lightning.") and hasattr(item, "__dict__") else []
