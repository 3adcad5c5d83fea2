"""Reads and writes a tensor as a whole, however it is spread over the ranks. Every rank must make the same calls."""

import sys
from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def is_deepspeeds(parameter: Tensor) -> bool:
    """ZeRO keeps the parameter's gradient and its FP32 copy in flat shards."""
    return hasattr(parameter, "_hp_mapping")


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if is_sharded(tensor) else tensor.to_dense()  # type: ignore[attr-defined]


def gradient_of(parameter: Tensor) -> Tensor | None:
    if is_deepspeeds(parameter):
        return sys.modules["deepspeed"].utils.safe_get_full_grad(parameter)
    return None if parameter.grad is None else whole(parameter.grad)


def _placed_like(tensor: Tensor, values: Tensor) -> Tensor:
    values = values.to(tensor.device, tensor.dtype)
    if not is_sharded(tensor):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, tensor.device_mesh, tensor.placements)  # type: ignore[attr-defined]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Autograd is not told, since a graph that spans the step would raise."""
    tensor.data.copy_(_placed_like(tensor, values))


def overwrite_master(parameter: Tensor, values: Tensor) -> None:
    if is_deepspeeds(parameter):
        sys.modules["deepspeed"].utils.safe_set_full_fp32_param(parameter, values.to(parameter.device).float())


def overwrite_gradient(parameter: Tensor, values: Tensor) -> None:
    if is_deepspeeds(parameter):
        sys.modules["deepspeed"].utils.safe_set_full_grad(parameter, values.to(parameter.device))
    elif parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = values.to(parameter.device, parameter.dtype).sparse_mask(parameter.grad.coalesce())
    elif is_sharded(parameter):
        parameter.grad = _placed_like(parameter, values)
    elif parameter.grad is not None:
        overwrite(parameter.grad, values)


def has_gradients(parameters: Iterable[Tensor]) -> bool:
    """On this rank, with no word to the others."""
    gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return any((own.to_local() if is_sharded(own) else own.to_dense()).any() for own in gradients)  # type: ignore[attr-defined]


def digest(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
