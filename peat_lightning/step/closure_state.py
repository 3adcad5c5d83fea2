"""Gives back the objects that a function closes over, as they were: models, callbacks, loggers and the like.

A Trainer casts, freezes and wraps a model, and a callback remembers what it has saved. The user's real run, and the
check's next one, must find none of that. The values of weights are too large to keep here.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from peat_lightning.step.generators import is_generator, put_back
from peat_lightning.step.snapshot import overwrite, refill, variables_of
from peat_lightning.support.code import is_installed
from peat_lightning.support.tensors import is_plain

_MOST_ITEMS, _SMALL = 4096, 2**16
_KINDS = (nn.Module, Optimizer, LRScheduler, DataLoader, Sampler)
#: The bases of other libraries' objects that a run changes.
_BASES = {
    "Callback",
    "Logger",
    "LightningDataModule",
    "TrainerCallback",
    "PreTrainedConfig",
    "PretrainedConfig",
    "PeftConfig",
}


@cache
def _is_kept(kind: type) -> bool:
    """A plain object of the user's is not, since it may be there to collect what the run finds."""
    bases = {base.__name__ for base in kind.__mro__ if not base.__module__.startswith("logging")}
    return not kind.__module__.startswith("peat_lightning.trainers") and (
        issubclass(kind, _KINDS) or bool(bases & _BASES)
    )


@contextmanager
def given_back(function: Callable[..., object]) -> Iterator[None]:
    with ExitStack() as undo:
        waiting, seen = deque([(function, False)]), dict[int, Any]()
        while waiting:
            value, is_held = waiting.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                is_held = _keep(value, undo, is_held=is_held)
                waiting += [(part, is_held) for part in _parts(value, is_held=is_held)]
        yield


def _keep(value: Any, undo: ExitStack, *, is_held: bool) -> bool:
    """Returns whether what it holds is to be kept too."""
    kind: Any = type(value)
    if is_plain(value) and value.is_leaf and not value.is_inference():
        is_small = is_held and not isinstance(value, nn.Parameter) and value.numel() <= _SMALL
        undo.callback(
            _put_tensor_back, value, value.data, value.requires_grad, value.detach().clone() if is_small else None
        )
    elif is_generator(value):
        undo.enter_context(put_back([value]))
    elif _is_kept(kind):
        undo.callback(_put_object_back, value, kind, dict(vars(value)))
        return True
    elif is_held and issubclass(kind, dict | list | set) and len(value) <= _MOST_ITEMS:
        undo.callback(refill, value, dict(value) if issubclass(kind, dict) else list(value))
    return is_held and issubclass(kind, dict | list | tuple)


def _parts(value: Any, *, is_held: bool) -> list[Any]:
    kind: Any = type(value)
    if issubclass(kind, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if kind is FunctionType and not is_installed(value.__module__ or ""):
        named = (part for _, table in variables_of(value) for part in table.read().values())
        return [*named, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if issubclass(kind, dict | list | tuple):
        return list(dict.values(value) if issubclass(kind, dict) else value) if len(value) <= _MOST_ITEMS else []
    is_a_holder = is_held or (not issubclass(kind, type | Tensor) and not is_installed(kind.__module__))
    return list(getattr(value, "__dict__", {}).values()) if is_a_holder else []


def _put_tensor_back(tensor: Tensor, data: Tensor, requires_grad: bool, values: Tensor | None) -> None:
    if (tensor.dtype, tensor.device, tensor.shape) != (data.dtype, data.device, data.shape):
        tensor.data, tensor.grad = data, None
    tensor.requires_grad_(requires_grad)
    if values is not None:
        overwrite(tensor, values)


def _put_object_back(owner: Any, kind: type, attributes: dict[str, Any]) -> None:
    if type(owner) is not kind:
        object.__setattr__(owner, "__class__", kind)
    refill(vars(owner), attributes)
