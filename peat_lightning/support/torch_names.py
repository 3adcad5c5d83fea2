"""Every private name of torch's that we rely on, so that a new release has one file to mend."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import checkpoint

from peat_lightning.support.private_names import (
    CALLBACKS,
    CHECKS,
    EVERYTHING,
    GUARD,
    MODELS,
    TRAINING,
    private,
    private_place,
)

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    OpOverload = private("torch._ops.OpOverload", CHECKS)
    TorchDispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode", CHECKS)
tree_flatten, tree_leaves, tree_map, tree_unflatten = (
    private(f"torch.utils._pytree.tree_{name}", EVERYTHING) for name in ("flatten", "leaves", "map", "unflatten")
)
_is_fwd_grad_enabled = private("torch._C._is_fwd_grad_enabled", CALLBACKS)
_are_functorch_transforms_active = private("torch._C._are_functorch_transforms_active", CALLBACKS)
_get_sequence_nr = private("torch._C._autograd._get_sequence_nr", CALLBACKS)
_dispatch_key_for_device = private("torch._C._dispatch_key_for_device", CALLBACKS)
_dispatch_has_kernel_for_dispatch_key = private("torch._C._dispatch_has_kernel_for_dispatch_key", CALLBACKS)
_current_graph_task_id = private("torch._C._current_graph_task_id", CALLBACKS)
_get_current_function_mode = private("torch.overrides._get_current_function_mode", CALLBACKS)
_pop_mode_temporarily = private("torch.overrides._pop_mode_temporarily", CALLBACKS)
_set_deterministic_algorithms = private("torch._C._set_deterministic_algorithms", CHECKS)
_disable_current_modes = private("torch.utils._python_dispatch._disable_current_modes", CHECKS)
_DisableAutocast = private("torch._C._DisableAutocast", CHECKS)
_neg_view = private("torch._neg_view", CHECKS)
_current_autograd_node = private("torch._C._current_autograd_node", GUARD)
_foreach_norm = private("torch._foreach_norm", GUARD)
_dispatch_keyset_full_after = private("torch._C._dispatch_keyset_full_after", GUARD)
_is_vmap_fallback_enabled = private("torch._C._functorch._is_vmap_fallback_enabled", CHECKS)
_set_vmap_fallback_enabled = private("torch._C._functorch._set_vmap_fallback_enabled", CHECKS)

#: Wrappers that torch.compile, checkpointing and FSDP put into modules' names.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
#: The method through which a module's call goes, which looks `forward` up.
MODULE_CALL = "_call_impl"
#: If it is not None, a module's call goes there instead. That lies outside its hooks.
COMPILED_CALL = "_compiled_call_impl"
_GENERATOR = "_checkpoint_without_reentrant_generator"
_GENERATOR += "_impl" * hasattr(checkpoint, f"{_GENERATOR}_impl")
CHECKPOINT_GENERATOR = private_place(f"torch.utils.checkpoint.{_GENERATOR}", MODELS)
#: What `F.linear` is, unless a library has replaced it, as ZeRO 3 does.
LINEAR = private("torch._C._nn.linear", CALLBACKS)
BATCH_NORM = private("torch.nn.modules.batchnorm._BatchNorm", CALLBACKS)
GLOBAL_FORWARD_HOOKS = private("torch.nn.modules.module._global_forward_hooks", GUARD)
_call_impl = private("torch.nn.Module._call_impl", CALLBACKS)


def in_backward_pass() -> bool:
    return backward_pass_number() != -1


def in_autograd_function() -> bool:
    """As the first pass of reentrant checkpointing is."""
    return not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_function_transform() -> bool:
    return _are_functorch_transforms_active()


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return _get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view looks into, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def is_on_autocast_list(function: str, device: str) -> bool:
    try:
        key = _dispatch_key_for_device(device)
        return _dispatch_has_kernel_for_dispatch_key(f"aten::{function}", f"Autocast{key}")
    except RuntimeError:  # this build knows no autocast for the device
        return False


def is_compiled_function(function: object) -> bool:
    # `torch.compiler.disable` leaves the first mark too.
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def is_compiled_module(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def uncompiled(module: torch.nn.Module) -> Any:
    """What `torch.compile` has wrapped, or the module itself."""
    return getattr(module, "_orig_mod", module)


def compiler_of(module: torch.nn.Module) -> tuple[torch.nn.Module, Callable[[Any], Any]] | None:
    """The module that was compiled, and a function that compiles another with the same back end and options."""
    if "_orig_mod" in module._modules:
        return module._orig_mod, module.dynamo_ctx  # type: ignore[return-value]
    compiled = module._compiled_call_impl
    context = inspect.getclosurevars(compiled).nonlocals.get("self") if inspect.isfunction(compiled) else None
    return (module, context) if callable(context) else None


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    return module._compiled_call_impl or module._call_impl


def backward_pass_number() -> int:
    return _current_graph_task_id()


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules that this thread is inside, the innermost first."""
    code = getattr(_call_impl, "__code__", None) or _call_impl()  # a placeholder raises when it is called
    return (frame.f_locals["self"] for frame, _ in walk_stack(inspect.currentframe()) if frame.f_code is code)


@contextmanager
def without_function_modes(kind: type) -> Iterator[None]:
    with ExitStack() as popped:
        while isinstance(_get_current_function_mode(), kind):
            popped.enter_context(_pop_mode_temporarily())
        yield


def without_recompile_limit() -> AbstractContextManager[object]:
    """Past its limit, `torch.compile` runs a kernel eagerly, which is not the kernel."""
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        return nullcontext()
    return dynamo.config.patch(cache_size_limit=2**16, accumulated_cache_size_limit=2**16)


def set_deterministic(enabled: bool, *, warn_only: bool) -> None:
    """The public switch imports the compiler, and changes the code that it generates."""
    _set_deterministic_algorithms(enabled, warn_only=warn_only)


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Not those that run once a gradient is accumulated, which may step the user's own optimizer."""
    for hook in (source._backward_hooks or {}).values() if target.requires_grad else ():
        target.register_hook(hook)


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


def unwatched() -> AbstractContextManager[Any]:
    """No dispatch mode sees what runs in here."""
    return _disable_current_modes()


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
    before = _is_vmap_fallback_enabled()
    _set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _set_vmap_fallback_enabled(before)


def without_autocast() -> AbstractContextManager[Any]:
    return _DisableAutocast()


def torch_decompositions(beyond_core: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    core, chosen = (private(f"torch._decomp.{name}_decompositions", CHECKS) for name in ("core_aten", "get"))
    return {**core(), **chosen(list(beyond_core))}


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
    return _neg_view(tensor)


def plain_name(name: str) -> str:
    """A module's or a tensor's name, which is the same with or without torch's wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def plain_prefix(path: str) -> str:
    """What stands before the names of a module's tensors, also without DDP's and Fabric's wrappers."""
    return plain_name(f"{path}.").removeprefix("_forward_module.").removeprefix("module.").lstrip(".")


def by_plain_name(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in named}


#: The public switch refuses once torch's test utilities are imported.
read_cudnn_tf32, write_cudnn_tf32 = (
    private(f"torch._C._{verb}_cudnn_allow_tf32", EVERYTHING) for verb in ("get", "set")
)


def is_library_file(path: str) -> bool:
    """Whether code in it is torch's, NumPy's or Python's own, and so no user's."""
    libraries = (Path(torch.__file__).parent, Path(np.__file__).parent)
    is_installed = any(part.endswith("-packages") for part in Path(path).parts)
    is_standard = Path(path).is_relative_to(Path(inspect.__file__).parent) and not is_installed
    return is_standard or path.startswith("<frozen") or any(map(Path(path).is_relative_to, libraries))


#: The function through which every clip by norm goes, under whichever name its caller imported it.
CLIPPING = private_place("torch.nn.utils.clip_grad._clip_grads_with_norm_", GUARD)
TOTAL_NORM = private_place("torch.nn.utils.clip_grad._get_total_norm", GUARD)
_profile_hook_step = private("torch.optim.Optimizer.profile_hook_step", GUARD)


@cache
def _code_of_step() -> Any:
    return _profile_hook_step(len).__code__


def stepping_optimizers() -> list[Any]:
    """Those whose step this thread is inside. One is there twice if its class ends in a base class's step."""
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()) if frame.f_code is _code_of_step())
    return [frame.f_locals["self"] for frame in frames]


def hooks_after_step(optimizer: Any) -> list[Any]:
    every = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    return [*getattr(optimizer, "_optimizer_step_post_hooks", {}).values(), *every.values()]


def unscale_again(scaler: Any, optimizer: torch.optim.Optimizer) -> None:
    """The public call refuses a second time in one step."""
    inverse = scaler._scale.double().reciprocal().float()
    scaler._unscale_grads_(optimizer, inverse, torch.zeros((), dtype=torch.float32, device=inverse.device), False)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """It is still traced as a part of a compiled function that calls it."""
    private("torch._dynamo.eval_frame.skip_code", GUARD)(function.__code__)


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, BATCH_NORM)


#: The attributes in which a module keeps its tensors, children and hooks.
MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training"}


def running_node_number() -> int:
    return node._sequence_nr() if (node := _current_autograd_node()) else -1


def running_node_name() -> str:
    """`sqrt` for `SqrtBackward0`."""
    name = node.name().rpartition("::")[2].partition("Backward")[0] if (node := _current_autograd_node()) else ""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The dicts that hold its parameters, its buffers and its children."""
    return module._parameters, module._buffers, module._modules


def norms_of(tensors: list[Tensor]) -> Any:
    """In few launches. FP16 could not hold the norm of a scaled gradient."""
    is_narrow = any(tensor.dtype == torch.float16 for tensor in tensors) and all(t.itemsize <= 4 for t in tensors)
    return _foreach_norm(tensors, 2, torch.float32) if is_narrow else _foreach_norm(tensors)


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


def is_joining(ddp: Any) -> bool:
    """Under `join()`, a rank that has run out of data answers only DDP's own collectives."""
    return bool(ddp._join_config.enable)


def has_stateful_hook(ddp: Any) -> bool:
    """As PowerSGD is, which carries each step's error over to the next."""
    return any(not isinstance(state, torch.distributed.ProcessGroup | None) for _, state in ddp._comm_hooks)


#: The last dispatch key before a device's own. Only factory functions have a kernel there.
LAST_KEY = "BackendSelect"


@cache
def _device_keys() -> Any:
    return _dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def run_device_kernel(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(keys & _device_keys(), *args, **kwargs)


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def running_node() -> Any:
    return _current_autograd_node()


LoaderIterator, NEXT_INDEX = private("torch.utils.data.dataloader._BaseDataLoaderIter", GUARD), "_next_index"


def task_being_sent(iterator: Any) -> int:
    """A loader with workers numbers the batches that it asks them for. One without has only one at a time."""
    return getattr(iterator, "_send_idx", 0)


def task_received(iterator: Any) -> int:
    return getattr(iterator, "_rcvd_idx", 1) - 1


def sources_of(iterator: Any) -> tuple[Any, Any]:
    """A loader's data set and its collate function."""
    return iterator._dataset, iterator._collate_fn


def sampler_of(iterator: Any) -> Any:
    return iterator._index_sampler


def batches_given(iterator: Any) -> int:
    """In this epoch."""
    return iterator._num_yielded


#: What makes a batch, from a data set with indices and from a stream.
FETCHERS = [private(f"torch.utils.data._utils.fetch._{kind}DatasetFetcher", TRAINING) for kind in ("Map", "Iterable")]


def delivers_in_order(iterator: Any) -> bool:
    return getattr(iterator, "_in_order", True)


def generator_address(generator: torch.Generator) -> int:
    """The dispatcher hands the same generator over in a new Python object each time."""
    return generator._cdata  # type: ignore[attr-defined]


#: What `torch.save` writes through. It opens its path in C.
FILE_WRITER = private("torch._C.PyTorchFileWriter", TRAINING)
#: The method that makes a `DataLoader`'s iterator.
GET_ITERATOR = "_get_iterator"
