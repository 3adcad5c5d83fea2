"""Harder calls on the same data: the layouts, sizes and settings that real bugs hide behind."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from peat_lightning.detector.case import Case, with_gradient
from peat_lightning.ops.base import BIAS, Call
from peat_lightning.ops.norm import Norm
from peat_lightning.ops.shapes import crop
from peat_lightning.recording.tensors import with_strides

REPEAT = "a repeated call"

Layout = Callable[[Tensor], Tensor]


def _sliced(tensor: Tensor) -> Tensor:
    return with_strides(tensor, tuple(2 * stride for stride in tensor.contiguous().stride()), tensor.device)


def _padded_rows(tensor: Tensor) -> Tensor:
    """As one third of a fused projection is: dense rows, with gaps between."""
    if tensor.dim() < 2:
        return tensor
    wider = torch.empty(*tensor.shape[:-1], tensor.shape[-1] + 8, device="meta")
    return with_strides(tensor, wider.stride(), tensor.device)


def _transposed(tensor: Tensor) -> Tensor:
    if tensor.dim() < 2:
        return _sliced(tensor)
    first, second = (0, 1) if tensor.shape[-2:].numel() == 1 else (-2, -1)
    return tensor.transpose(first, second).contiguous().transpose(first, second)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 3 else tensor


def layouts(case: Case) -> Iterator[Case]:
    """The same values, so the recorded case's reference holds for each."""
    call = case.call
    inputs = [operand.argument for operand in call.differentiable if operand.phase == "input_grad"]
    weights = [operand.argument for operand in call.operands if operand.phase == "weight_grad" and operand.strikable]
    everything = [*inputs, *weights, "dO"]
    changes: dict[str, tuple[Layout, list[str]]] = {
        "contiguous operands": (Tensor.contiguous, everything),
        "a sliced input": (_sliced, inputs),
        "an input with padded rows": (_padded_rows, inputs),
        "a transposed input": (_transposed, inputs),
        "a strided weight": (_transposed, weights),
        "channels-last operands": (_channels_last, everything),
        "a sliced dO": (_sliced, ["dO"]),
        "a transposed dO": (_transposed, ["dO"]),
    }
    for variation, (layout, names) in changes.items():
        before = {**call.tensors, "dO": case.grad_output}
        after = {name: layout(tensor) for name in names if (tensor := before[name]) is not None}
        if any(_strides(tensor) != _strides(before[name]) for name, tensor in after.items()):
            grad_output = after.pop("dO", case.grad_output)
            yield replace(case, call=call.replace(**after), grad_output=grad_output, variation=variation)


def _strides(tensor: Tensor | None) -> list[int]:
    return (
        []
        if tensor is None
        else [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    )


def other_values(case: Case) -> Iterator[Case]:
    """Each needs a reference of its own."""
    call, grad_output = case.call, case.grad_output
    if grad_output is not None and grad_output.dim() and grad_output.shape[-1] > 1:
        expanded = grad_output[..., :1].contiguous().expand_as(grad_output)
        yield with_gradient(replace(case, variation="an expanded dO"), expanded, case.loss_scale)
    calls = [
        ("odd sizes", call.op.cropped(call)),
        ("other parameters", _other_parameters(call)),
        ("a bias", _with_bias(call)),
    ]
    for variation, varied in [*calls, *call.op.variations(call)]:
        if varied is not call and (shape := _output_shape(varied)) is not None:
            changed = Case(varied, None, variation)
            gradient = crop(grad_output, shape)
            yield changed if gradient is None else with_gradient(changed, gradient, case.loss_scale)


def _other_parameters(call: Call) -> Call:
    """A young norm's weight is all ones and its bias all zeros, and a kernel could ignore both."""
    generator, changed = torch.Generator().manual_seed(0), {}
    for operand in call.differentiable:
        if operand.phase == "weight_grad":
            tensor = call[operand.argument]
            noise = (torch.rand(tensor.shape, generator=generator) - 0.5).to(tensor.device)
            varies = operand.strikable and bool(tensor.any())
            changed[operand.argument] = (tensor * (1 + noise) if varies else tensor + noise).to(tensor.dtype)
    return call.replace(**changed) if changed else call


def _with_bias(call: Call) -> Call:
    """ResNet's convolutions and Llama's projections have none, so their recordings would never try one."""
    weight = call.arguments.get("weight")
    if not call.op.by_default or BIAS not in call.op.operands or call["bias"] is not None or weight is None:
        return call
    rows = weight if isinstance(call.op, Norm) else weight.flatten(1).sum(1)
    return call.replace(bias=(rows.flip(0) / 2).contiguous())


def _output_shape(call: Call) -> torch.Size | None:
    """None if the variation is no valid call, as when cropping leaves BatchNorm one value."""
    try:
        blank = call.map(lambda tensor: tensor.to("meta", torch.float32 if tensor.is_floating_point() else None))
        return call.op.compute(blank).shape
    except (RuntimeError, ValueError):
        return None
