"""Every private name of torch's that we rely on, so that a new release has one file to mend."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from traceback import walk_stack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._ops import OpOverload
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = ["OpOverload", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]

#: Wrappers that torch.compile, checkpointing and FSDP put into modules' names.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
#: The method through which a module's call goes, which looks `forward` up.
MODULE_CALL = "_call_impl"
_MODULE_CALL = torch.nn.Module._call_impl.__code__


def in_backward_pass() -> bool:
    return backward_pass_number() != -1


def in_autograd_function() -> bool:
    """As the first pass of reentrant checkpointing is."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view looks into, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_on_autocast_list(function: str, device: str) -> bool:
    try:
        key = torch._C._dispatch_key_for_device(device)
        return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{function}", f"Autocast{key}")
    except RuntimeError:  # this build knows no autocast for the device
        return False


def is_compiled_function(function: object) -> bool:
    # `torch.compiler.disable` leaves the first mark too.
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def is_compiled_module(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def compiler_of(module: torch.nn.Module) -> tuple[torch.nn.Module, Callable[[Any], Any]] | None:
    """The module that was compiled, and a function that compiles another with the same back end and options."""
    if "_orig_mod" in module._modules:
        return module._orig_mod, module.dynamo_ctx  # type: ignore[return-value]
    compiled = module._compiled_call_impl
    context = inspect.getclosurevars(compiled).nonlocals.get("self") if inspect.isfunction(compiled) else None
    return (module, context) if callable(context) else None


@contextmanager
def called_as(module: torch.nn.Module, call: Callable[..., Any] | None) -> Iterator[None]:
    """Calls of the module go to `call`, or with None to its uncompiled self. That lies outside its hooks."""
    before, module._compiled_call_impl = module._compiled_call_impl, call
    try:
        yield
    finally:
        module._compiled_call_impl = before


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    return module._compiled_call_impl or module._call_impl


def around_call(module: torch.nn.Module, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrapper` gets the module's own call, and then the arguments."""
    return called_as(module, partial(wrapper, call_of(module)))


@contextmanager
def without_checkpointing() -> Iterator[None]:
    """A checkpointed function runs once, as any other does."""

    def plainly(function: Callable[..., Any], preserves_random_state: bool, *args: Any) -> Any:
        return function(*args)

    once = patch.object(checkpoint, "_checkpoint_without_reentrant_generator", lambda *_, **__: (_ for _ in [None]))
    with patch.object(checkpoint.CheckpointFunction, "apply", plainly), once:
        yield


def backward_pass_number() -> int:
    return torch._C._current_graph_task_id()


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules that this thread is inside, the innermost first."""
    return (frame.f_locals["self"] for frame, _ in walk_stack(inspect.currentframe()) if frame.f_code is _MODULE_CALL)


@contextmanager
def without_function_modes(kind: type) -> Iterator[None]:
    with ExitStack() as popped:
        while isinstance(torch.overrides._get_current_function_mode(), kind):
            popped.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def without_recompile_limit() -> AbstractContextManager[object]:
    """Past its limit, `torch.compile` runs a kernel eagerly, which is not the kernel."""
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        return nullcontext()
    return dynamo.config.patch(cache_size_limit=2**16, accumulated_cache_size_limit=2**16)


def set_deterministic(enabled: bool, *, warn_only: bool) -> None:
    """The public switch imports the compiler, and changes the code that it generates."""
    torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled under our modes, and the guard against it would import the compiler."""
        return False


class OpLog(DispatchMode):
    """Each op that ran, with its arguments and results. A tensor is there as its shape alone."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[OpOverload, list[Any], list[Any]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        trees = (args, kwargs), result
        given, made = ([x.shape if isinstance(x, Tensor) else x for x in tree_leaves(tree)] for tree in trees)
        self.calls.append((op, given, made))
        return result


def as_written() -> AbstractContextManager[Any]:
    """Compiled functions run as they were written."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def using_libraries(**enabled: bool) -> Iterator[None]:
    """The public switches refuse once torch's test utilities are imported, or reset other flags too."""
    with ExitStack() as restore:
        for name, is_on in enabled.items():
            switch = getattr(torch._C, f"_set_{name}_enabled")
            restore.callback(switch, getattr(torch._C, f"_get_{name}_enabled")())
            switch(is_on)
        yield


@contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """An op with no rule for a batch raises, where it would print a warning that no filter stops."""
    functorch: Any = torch._C._functorch
    before = functorch._is_vmap_fallback_enabled()
    functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_enabled(before)


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def torch_decompositions(beyond_core: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    return {**core_aten_decompositions(), **get_decompositions(list(beyond_core))}


@cache
def name_of(op: OpOverload) -> str:
    """`add_` for `aten.add_.Tensor`. Another library's op keeps its namespace."""
    return op._schema.name.removeprefix("aten::")


def parameters_of(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]


def arguments_of(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """By name, with those that were left at their defaults."""
    known = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in known if argument.has_default_value()}
    return defaults | dict(zip((argument.name for argument in known), args, strict=False)) | kwargs


@cache
def written_parameters(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, argument.name) for i, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def call_generic_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel that `op` has for any device, which is written in other ops."""
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    return op._op_dk(key, *args, **kwargs) if op.has_kernel_for_dispatch_key(key) else NotImplemented


def storage_address(tensor: Tensor) -> int:
    """No other storage takes this address while a weak reference to this one lives."""
    return tensor.untyped_storage()._cdata


def negated_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def plain_name(name: str) -> str:
    """A module's or a tensor's name, which is the same with or without torch's wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def by_plain_name(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in named}


#: The public switch refuses once torch's test utilities are imported.
read_cudnn_tf32, write_cudnn_tf32 = torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32


def is_library_file(path: str) -> bool:
    """Whether code in it is torch's, NumPy's or Python's own, and so no user's."""
    libraries = (Path(torch.__file__).parent, Path(np.__file__).parent)
    is_installed = any(part.endswith("-packages") for part in Path(path).parts)
    is_standard = Path(path).is_relative_to(Path(inspect.__file__).parent) and not is_installed
    return is_standard or path.startswith("<frozen") or any(map(Path(path).is_relative_to, libraries))


#: The function through which every clip by norm goes, under whichever name its caller imported it.
CLIPPING = torch.nn.utils.clip_grad, "_clip_grads_with_norm_"


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


#: The attributes in which a module keeps its tensors, children and hooks.
MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training"}


def running_node_number() -> int:
    return node._sequence_nr() if (node := torch._C._current_autograd_node()) else -1


def running_node_name() -> str:
    """`sqrt` for `SqrtBackward0`."""
    name = (
        node.name().rpartition("::")[2].partition("Backward")[0] if (node := torch._C._current_autograd_node()) else ""
    )
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def buffer_tables(model: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each buffer's name, with the dict that holds it and its key there."""
    for path, module in model.named_modules():
        for key in module._buffers:
            yield plain_name(f"{path}.{key}").lstrip("."), module._buffers, key


def norms_of(tensors: list[Tensor]) -> Any:
    """In few launches. FP16 could not hold the norm of a scaled gradient."""
    is_narrow = any(tensor.dtype == torch.float16 for tensor in tensors) and all(t.itemsize <= 4 for t in tensors)
    return torch._foreach_norm(tensors, 2, torch.float32) if is_narrow else torch._foreach_norm(tensors)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def is_ddp(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.parallel.DistributedDataParallel)


def sync_switches(model: torch.nn.Module) -> Iterator[tuple[Any, str]]:
    """What `no_sync` and FSDP2's `set_requires_gradient_sync` set around a micro-batch."""
    for module in model.modules():
        if is_ddp(module):
            yield from ((module, name) for name in ("require_backward_grad_sync", "require_forward_param_sync"))
        if hasattr(module, "_get_fsdp_state"):
            state: Any = module._get_fsdp_state()  # type: ignore[operator]
            yield state._state_ctx, "is_last_backward"
            for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
                yield from ((group, name) for name in ("reduce_grads", "all_reduce_grads", "reshard_after_backward"))


def reshard(root: torch.nn.Module) -> None:
    """After an evaluation, FSDP2's root still holds whole weights in place of the parameters that train."""
    for module in root.modules():
        if hasattr(module, "set_requires_gradient_sync"):
            module.reshard()  # type: ignore[operator]
