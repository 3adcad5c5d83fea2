"""What really runs: the wrappers around the model, its device, and its precision."""

import os
import platform
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.checks.training.trace import Setup
from peat_lightning.checks.training.watching.rounding_noise import precision_of, step_of
from peat_lightning.step.distributed import is_sharded
from peat_lightning.support.flags import convolutions_allow_tf32, forbid_tf32_in_convolutions
from peat_lightning.support.names import class_names
from peat_lightning.support.torch_names import is_ddp

_IN_CUDNN = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase)
_LIBRARIES = (
    *("torch", "torchvision", "triton", "numpy", "lightning", "pytorch_lightning", "timm", "deepspeed", "flash_attn"),
    *("transformers", "tokenizers", "accelerate", "datasets", "peft", "trl", "bitsandbytes", "xformers", "torchao"),
)


def note_model(setup: Setup, root: nn.Module) -> None:
    modules, parameters = list(root.modules()), list(root.parameters())
    kinds = {name for module in modules for name in class_names(module)}
    meshes = {p.device_mesh.ndim for p in parameters if is_sharded(p)}  # type: ignore[attr-defined]
    seen = {
        "DDP": any(map(is_ddp, modules)),
        "FSDP2": "FSDPModule" in kinds,
        "FSDP1": "FullyShardedDataParallel" in kinds,
        "tensor parallelism": bool(meshes) and "FSDPModule" not in kinds,
    }
    setup.wrappers += [name for name, is_seen in seen.items() if is_seen and name not in setup.wrappers]
    setup.splits_the_model |= seen["tensor parallelism"] or max(meshes, default=1) > 1
    setup.asks_for_fsdp |= os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    setup.is_compiled |= "OptimizedModule" in kinds or any(vars(m).get("_compiled_call_impl") for m in modules)
    setup.device = setup.device or parameters[0].device.type
    setup.versions = {"Python": platform.python_version()} | {
        name: str(sys.modules[name].__version__) for name in _LIBRARIES if hasattr(sys.modules.get(name), "__version__")
    }
    note_precision(setup, root, (parameter for parameter in parameters if parameter.requires_grad))


def without_tf32(setup: Setup, root: nn.Module, reference: Setup | None) -> None:
    """It is on by default, and would hide an error of 1%. Only a candidate that alone has it keeps it."""
    if not setup.device:
        setup.allows_tf32 = convolutions_allow_tf32()
        if setup.allows_tf32 and (reference is None or reference.allows_tf32):
            forbid_tf32_in_convolutions()
    has_cudnn = next(root.parameters()).device.type != "cpu" and any(
        isinstance(module, _IN_CUDNN) for module in root.modules()
    )
    setup.lost_tf32 |= has_cudnn and setup.allows_tf32 and not convolutions_allow_tf32()


def note_precision(setup: Setup, module: nn.Module, values: Iterable[Any]) -> None:
    tensors = {value.dtype: value for value in values if isinstance(value, Tensor)}
    for tensor in (tensor for tensor in tensors.values() if tensor.dtype != torch.float64):
        found = precision_of(tensor, in_convolution=isinstance(module, _IN_CUDNN))
        setup.precision = max(setup.precision, found, key=step_of)
