"""One call as the kernel under test receives it: in its dtypes, on its device, with the recorded strides."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from peat_lightning.detector.options import Options
from peat_lightning.ops.base import OUTPUT, Call
from peat_lightning.recording.sample import Sample
from peat_lightning.recording.tensors import with_strides

RECORDED = "recorded"
#: A loss scale puts the largest FP16 gradient here, which leaves intermediates a factor of 16 to the maximum.
_SCALED_GRADIENT = 2.0**12


@dataclass(frozen=True)
class Case:
    call: Call
    grad_output: Tensor | None
    variation: str = RECORDED
    loss_scale: float = 1.0

    @property
    def dtype(self) -> torch.dtype:
        return self.call.input.dtype

    @property
    def dtypes(self) -> list[torch.dtype]:
        return list(dict.fromkeys(self.call[operand.argument].dtype for operand in self.call.operands))

    def describe(self) -> str:
        return ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in self.call.tensors.items())


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`Tensor.to` would make a sliced or expanded tensor dense."""
    return with_strides(tensor.detach().to(dtype or tensor.dtype), tensor.stride(), tensor.device)


def recorded_case(sample: Sample, options: Options) -> Case:
    call = sample._load_call(options.device)
    call = call.op.replayable(call)
    parameters = {*call.op.state, *(operand.argument for operand in call.op.operands if operand.phase == "weight_grad")}

    def cast(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        dtype = (options.param_dtype if name in parameters else None) or options.dtype or _ran_in(sample, call, tensor)
        return with_strides(
            call.op.rounded(name, tensor, lambda values: values.to(dtype)), tensor.stride(), tensor.device
        )

    call = call.replace(**{name: cast(name, tensor) for name, tensor in call.tensors.items()})
    scaled = sample._load_grad_output(options.device) if options.backward else None
    if scaled is None:
        return Case(call, None)
    return with_gradient(Case(call, None), copy_of(scaled, torch.float32), sample._entry.loss_scale)


def _ran_in(sample: Sample, call: Call, tensor: Tensor) -> torch.dtype:
    if sample.autocast and call.op.estimated:  # whether autocast narrows a user's op shows only in its operands
        return (
            sample.autocast if any(other.dtype == sample.autocast for other in call.tensors.values()) else torch.float32
        )
    if sample.autocast:
        return sample.autocast if call.op.autocasts else torch.float32
    return torch.float32 if tensor.dtype == torch.float64 else tensor.dtype


def with_gradient(case: Case, grad_output: Tensor, scaled_by: float = 1.0) -> Case:
    """Gives the case its dO. In FP16 it is loss-scaled by a power of two, as training would."""
    scale = 1.0
    if torch.float16 in case.dtypes:
        wide = case.call.map(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)
        gradients = wide.op.reference(wide, grad_output.float()) | {OUTPUT: grad_output}
        largest = max(float(gradient.abs().max()) for gradient in gradients.values()) / scaled_by
        if 0 < largest < math.inf:
            scale = 2.0 ** min(math.floor(math.log2(_SCALED_GRADIENT / largest)), 100)
    values = (grad_output.float() * (scale / scaled_by)).to(case.dtype)
    return replace(case, grad_output=with_strides(values, grad_output.stride(), values.device), loss_scale=scale)
