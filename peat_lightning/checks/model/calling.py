"""What the checks with no changed copy share: a copy in FP32, a model's outputs, and where a module is written."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.checks.model.model_pair import copy_of
from peat_lightning.checks.model.module_calls import OUTPUT, by_name
from peat_lightning.ops.trees import map_leaves, named_tensors
from peat_lightning.support.torch_names import uncompiled

#: By a mask's name, its value where a position is real.
MASKS = {"attention_mask": 1, "key_padding_mask": 0, "src_key_padding_mask": 0}
HALF = (torch.bfloat16, torch.float16)
#: In an output of Hugging Face's. Their layouts are a model's own affair.
_NO_OUTPUT = re.compile(r"output\.(past_\w+|cache\w*|mems|state|\w*attentions|\w*router_\w+)\b")


def outputs_of(returned: Any) -> dict[str, Tensor]:
    found, has_caches = named_tensors(returned, OUTPUT).items(), hasattr(returned, "to_tuple")
    return {
        name: tensor
        for name, tensor in found
        if tensor.is_floating_point() and tensor.numel() and not (has_caches and _NO_OUTPUT.match(name))
    }


def half_dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((parameter.dtype for parameter in model.parameters() if parameter.dtype in HALF), None)


def tables_in(model: nn.Module) -> list[Tensor]:
    """The buffers that it works out for itself, such as RoPE's."""
    saved = model.state_dict().keys()
    return [buffer for name, buffer in model.named_buffers() if buffer.is_floating_point() and name not in saved]


def in_eval_mode(model: nn.Module, device: torch.device, *, widens: bool) -> nn.Module:
    """A copy. To watch the inside of a compiled model would break its graph, so this is the model as it is written."""
    model = uncompiled(model)
    with torch.no_grad():  # or the weights of a script's copy would lead back to the user's
        copy = copy_of(model).to(device).eval()
    for parameter, copied in zip(model.parameters(), copy.parameters(), strict=True):
        copied.requires_grad_(parameter.requires_grad)
    return copy.float() if widens and half_dtype_of(copy) else copy


def placed(batch: Any, device: torch.device, *, widens: bool) -> Any:
    def place(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        dtype = torch.float32 if widens and leaf.dtype in HALF else leaf.dtype
        return leaf.detach().to(device, dtype, copy=True).requires_grad_(leaf.requires_grad)

    return map_leaves(place, batch, "")


def parameters_of_forward(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """An adapter hands its keywords on to the model inside it."""
    inner: Any = getattr(model, "get_base_model", lambda: model)()
    return {} if isinstance(inner, torch.jit.ScriptModule) else inspect.signature(inner.forward).parameters


def named_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    is_a_script = isinstance(model, torch.jit.ScriptModule)
    return (
        {f"args[{i}]": argument for i, argument in enumerate(args)} | dict(kwargs)
        if is_a_script
        else by_name(model, args, kwargs)
    )


def real_positions(arguments: Mapping[str, Any]) -> Tensor | None:
    masks = ((arguments.get(name), real) for name, real in MASKS.items())
    return next(
        (mask.bool() == bool(real) for mask, real in masks if isinstance(mask, Tensor) and mask.dim() == 2), None
    )


def where_written(module: nn.Module) -> str:
    is_torchs = type(module).__module__.startswith("torch.")
    code = None if is_torchs else getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return type(module).__name__ + (f", {Path(code.co_filename).name}:{code.co_firstlineno}" if code else "")
