"""Runs an op's forward and backward kernels on given operands, clean or struck. Training and playback share it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from peat_lightning.faults.precision import PRECISIONS
from peat_lightning.faults.strike import Strike
from peat_lightning.ops.base import GRAD_OUTPUT, OUTPUT, Call, Op, Operand

#: Tensors by the name of the output: `O`, `dA`, `dW`, ...
Results = dict[str, Tensor]


def phase_of(op: Op, output: str) -> str:
    return next((operand.phase for operand in op.operands if operand.gradient == output), "fwd")


def current_autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def full_fp32(device: torch.device) -> Iterator[None]:
    """FP32 means FP32 in here: TF32 and its kin are off, and are as they were afterwards."""
    backends = torch.backends
    cuda, cpu = (backends.cuda.matmul, backends.cudnn.conv), (backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
    with ExitStack() as restore:
        for switch in cuda if device.type == "cuda" else cpu:
            if switch.fp32_precision not in ("ieee", "none"):
                restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield


@dataclass(frozen=True)
class Inputs:
    """All that the kernels of one call read."""

    call: Call
    grad_output: Tensor | None = None
    autocast: torch.dtype | None = None

    def get(self, operand: str | None) -> Tensor | None:
        if operand == GRAD_OUTPUT:
            return self.grad_output
        declared = self.call.op.operand(operand or "")
        return self.call[declared.argument] if declared in self.call.operands else None

    def set(self, operand: str | None, tensor: Tensor) -> "Inputs":
        if declared := self.call.op.operand(operand or ""):
            return replace(self, call=self.call.replace(**{declared.argument: tensor}))
        return replace(self, grad_output=tensor)

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> "Inputs":
        """Every floating tensor in `dtype`, with autocast off."""

        def cast(tensor: Tensor) -> Tensor:
            moved = tensor.to(device or tensor.device)
            return moved.to(dtype) if tensor.is_floating_point() else moved

        return Inputs(self.call.map(cast), None if self.grad_output is None else cast(self.grad_output))

    def differentiated(self, phases: Collection[str]) -> list[Operand]:
        """The operands whose gradients these phases produce. The bias's belongs to no fault."""
        if self.grad_output is None:
            return []
        return [operand for operand in self.call.operands if operand.strikable and operand.phase in phases]

    def run(self, phases: Collection[str]) -> Results:
        results = self.differentiate(self.differentiated(phases))
        return {name: result for name, result in results.items() if name != OUTPUT or "fwd" in phases}

    def differentiate(self, operands: Sequence[Operand]) -> Results:
        """The output, and the gradients of `operands`."""
        call = self.call.map(Tensor.detach).with_own_state()
        leaves = [call[operand.argument].requires_grad_() for operand in operands]
        device = call.input.device.type
        with torch.enable_grad():
            with torch.autocast(device, self.autocast, enabled=self.autocast is not None, cache_enabled=False):
                output = call.op.compute(call)
            if not leaves or self.grad_output is None:
                return {OUTPUT: output.detach()}
            with torch.autocast(device, enabled=False):
                gradients = torch.autograd.grad(output, leaves, self.grad_output.to(output.dtype))
        return {OUTPUT: output.detach(), **{o.gradient: g for o, g in zip(operands, gradients, strict=True)}}

    def corrupted(self, strikes: Sequence[Strike]) -> "Inputs":
        inputs = self
        for strike in strikes:
            if (tensor := inputs.get(strike.operand)) is not None:
                inputs = inputs.set(strike.operand, strike.corrupt(tensor))
        return inputs

    def run_in_precision(self, errors: Sequence[str], phases: Collection[str]) -> Results:
        """Operands and results are rounded, and the arithmetic between is FP32, as on a tensor core."""
        device = self.call.input.device
        if "fp64" in errors and device.type == "mps":  # it has no FP64
            return self.to(torch.float32, torch.device("cpu")).run_in_precision(errors, phases)

        def rounded(tensor: Tensor) -> Tensor:
            for error in errors:
                tensor = PRECISIONS[error](tensor)
            return tensor

        call = self.call.replace(**{o.argument: rounded(self.call[o.argument]) for o in self.call.operands})
        inputs = Inputs(call, None if self.grad_output is None else rounded(self.grad_output)).to(call.input.dtype)
        with full_fp32(device):
            return {name: rounded(result) for name, result in inputs.run(phases).items()}

    def run_struck(self, strikes: Sequence[Strike], phases: Collection[str]) -> Results:
        """Corruptions apply in their order, then any precision errors."""
        inputs = self.corrupted(strikes)
        precisions = list(dict.fromkeys(strike.error for strike in strikes if strike.is_precision))
        return inputs.run_in_precision(precisions, phases) if precisions else inputs.run(phases)
