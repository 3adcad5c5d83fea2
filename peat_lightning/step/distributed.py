"""DDP, FSDP2, tensor parallelism and ZeRO behind one interface: a tensor as a whole, and a word with the other ranks.

Every rank must make the same calls.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from peat_lightning.step.deepspeed import Engine
from peat_lightning.support.torch_names import has_stateful_hook, is_ddp, is_joining, sync_switches
from peat_lightning.support.work import gathered

Result = TypeVar("Result")


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "full_tensor")


def is_deepspeeds(parameter: Tensor) -> bool:
    """ZeRO keeps the parameter's gradient and its FP32 copy in flat shards."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")


def is_partitioned(parameter: Tensor) -> bool:
    """Under ZeRO 3 a parameter is empty outside its module's pass."""
    return hasattr(parameter, "ds_tensor")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def is_absent(tensor: Tensor) -> bool:
    """Whether ZeRO 3 has not gathered it."""
    return shape_of(tensor) != tensor.shape


def _gathered(parameter: Tensor, modifier_rank: int | None = None) -> Any:
    return sys.modules["deepspeed"].zero.GatheredParameters([parameter], modifier_rank)


def local(tensor: Tensor) -> Tensor:
    """This rank's share of it, as a dense tensor."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


#: A mesh, and how a tensor lies on each of its axes.
Layout = tuple[Any, Sequence[Any]]


def layout_of(tensor: Any) -> Layout | None:
    return (tensor.device_mesh, _settled(tensor.placements)) if is_sharded(tensor) else None


def _settled(placements: Sequence[Any]) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate() if placement.is_partial() else placement for placement in placements]


def shard_with_places(tensor: Any) -> tuple[Tensor, list[Tensor]]:
    """This rank's share, and for each axis the indices that it has in the whole."""
    places = [torch.arange(size, device="cpu") for size in tensor.shape]
    if (layout := layout_of(tensor)) is None:
        return tensor, places
    from torch.distributed.tensor import Replicate, distribute_tensor

    for axis in {placement.dim for placement in layout[1] if hasattr(placement, "dim")}:
        along = [placement if getattr(placement, "dim", None) == axis else Replicate() for placement in layout[1]]
        indices = places[axis].reshape([-1 if other == axis else 1 for other in range(tensor.dim())])
        places[axis] = distribute_tensor(indices, layout[0], along, src_data_rank=None).to_local().flatten().cpu()
    return tensor.redistribute(*layout).to_local() if [*tensor.placements] != layout[1] else tensor.to_local(), places


def summed_over_shards(values: Tensor, layout: Layout | None) -> Tensor:
    if layout is None:
        return values
    from torch.distributed.tensor import DTensor, Partial

    placements = [placement if placement.is_replicate() else Partial() for placement in layout[1]]
    return DTensor.from_local(values, layout[0], placements).full_tensor()


def as_shard_of(like: Any, values: Tensor) -> Tensor:
    if (layout := layout_of(like)) is None:
        return values
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(values, *layout, shape=like.shape, stride=like.stride())


def from_shard_like(like: Any) -> Callable[[Tensor], Tensor]:
    """Makes a DTensor that lies as this one does, with no word to the other ranks. It keeps none of its values."""
    from torch.distributed.tensor import DTensor

    layout = {"device_mesh": like.device_mesh, "placements": like.placements}
    return partial(DTensor.from_local, **layout, shape=like.shape, stride=like.stride())


def whole(tensor: Tensor) -> Tensor:
    if is_partitioned(tensor):
        with _gathered(tensor):
            return tensor.detach().clone()
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor.to_dense()  # type: ignore[attr-defined]


def gradient_of(parameter: Tensor, view: Callable[[Tensor], Tensor] = whole) -> Tensor | None:
    if is_deepspeeds(parameter):
        return sys.modules["deepspeed"].utils.safe_get_full_grad(parameter)
    return None if parameter.grad is None else view(parameter.grad)


def _placed_like(tensor: Tensor, values: Tensor) -> Tensor:
    values = values.to(tensor.device, tensor.dtype)
    if not is_sharded(tensor) or is_sharded(values):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, tensor.device_mesh, tensor.placements)  # type: ignore[attr-defined]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Autograd is not told, since a graph that spans the step would raise."""
    with _gathered(tensor, 0) if is_partitioned(tensor) else nullcontext():
        tensor.data.copy_(_placed_like(tensor, values))


def _partition(parameter: Any, values: Tensor) -> Tensor:
    """DeepSpeed's own setters fail on a tensor that its ranks do not divide evenly."""
    size, rank = parameter.ds_tensor.ds_numel, dist.get_rank(parameter.ds_process_group)
    share = values.flatten()[rank * size :][:size].to(parameter.device).float()
    return nn.functional.pad(share, (0, size - len(share)))


def overwrite_master(parameter: Tensor, values: Tensor) -> None:
    if is_deepspeeds(parameter) and is_partitioned(parameter):
        sys.modules["deepspeed"].utils.safe_set_local_fp32_param(parameter, _partition(parameter, values))
    elif is_deepspeeds(parameter):
        sys.modules["deepspeed"].utils.safe_set_full_fp32_param(parameter, values.to(parameter.device).float())


def overwrite_gradient(parameter: Tensor, values: Tensor) -> None:
    if is_deepspeeds(parameter) and is_partitioned(parameter):
        sys.modules["deepspeed"].utils.safe_set_local_grad(parameter, _partition(parameter, values))
    elif is_deepspeeds(parameter):
        sys.modules["deepspeed"].utils.safe_set_full_grad(parameter, values.to(parameter.device))
    elif parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = values.to(parameter.device, parameter.dtype).sparse_mask(parameter.grad.coalesce())
    elif is_sharded(parameter) and getattr(parameter.grad, "placements", None) != getattr(values, "placements", ()):
        parameter.grad = _placed_like(parameter, values)
    elif parameter.grad is not None:
        overwrite(parameter.grad, values)


def has_gradients(parameters: Iterable[Tensor]) -> bool:
    """On this rank, with no word to the others."""
    gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return any(local(gradient).any() for gradient in gradients)


def communication_device(model: nn.Module, group: Any = None) -> torch.device:
    """The model's own, unless the group has no back end for it, as NCCL has none for weights offloaded to the CPU."""
    device = next(model.parameters(), torch.empty(0, device="cpu")).device
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if device.type in served:
        return device
    return (
        torch.device("cpu") if "cpu" in served else torch.device(served[0], getattr(torch, served[0]).current_device())
    )


def on_every_rank(action: Callable[[], Result], device: torch.device, group: Any = None) -> list[Result]:
    """Objects are sent from the current device, which is the first one on every rank unless the loop has set it."""
    with nullcontext() if device.type == "cpu" else getattr(torch, device.type).device(device):
        return gathered(action, group)


class Ranks:
    """The processes that train one model in step. Where that is not certain, each stands alone and waits for none."""

    def __init__(self, model: nn.Module) -> None:
        """`model` is as the trainer calls it, inside its wrappers."""
        self.is_sharded = any(map(is_sharded, model.parameters()))
        self._wrappers: list[Any] = [module for module in model.modules() if is_ddp(module)]
        self._has_others = dist.is_initialized() and dist.get_world_size() > 1
        self._has_engine = Engine.inside(model) is not None
        if self._has_others and not (self._wrappers or self.is_sharded or self._has_engine):
            # A loop may have handed over the bare model.
            parts, kind = set(model.modules()), nn.parallel.DistributedDataParallel
            self._wrappers = [o for o in gc.get_objects() if issubclass(type(o), kind) and o.module in parts]
        #: Whether a wrapper keeps state in mid-pass, which an exception leaves broken.
        self.is_wrapped = bool(self._wrappers) or self.is_sharded or self._has_engine
        self.switches = [switch for root in dict.fromkeys((model, *self._wrappers)) for switch in sync_switches(root)]
        self._group = self._group_of(model)
        self._device = communication_device(model, self._group) if self._has_others else torch.device("cpu")

    def _group_of(self, model: nn.Module) -> Any:
        meshes = {parameter.device_mesh for parameter in model.parameters() if is_sharded(parameter)}  # type: ignore[attr-defined]
        groups = {wrapper.process_group for wrapper in self._wrappers}
        groups |= {mesh.get_group() if mesh.ndim == 1 else None for mesh in meshes}
        return groups.pop() if len(groups) == 1 else None

    @property
    def are_in_step(self) -> bool:
        return self._has_others and self.is_wrapped and not any(map(is_joining, self._wrappers))

    @property
    def is_leader(self) -> bool:
        return not self.are_in_step or dist.get_rank(self._group) == 0

    def why_no_extra_pass(self) -> str | None:
        """Why the ranks cannot make a forward and a backward pass more than the loop does."""
        if self._has_engine:
            return "DeepSpeed has taken its gradients away"
        if any(map(has_stateful_hook, self._wrappers)):
            return "DDP's communication hook keeps state"
        if self._has_others and not self.are_in_step:
            return (
                "the other ranks may not be in this step" if self.is_wrapped else "neither DDP nor FSDP2 ties the ranks"
            )
        return None

    def sum(self, values: Tensor) -> Tensor:
        if self.are_in_step:
            dist.all_reduce(values := values.to(self._device, copy=True), group=self._group)
        return values

    def gather(self, value: Result) -> list[Result]:
        return on_every_rank(lambda: value, self._device, self._group) if self.are_in_step else [value]
