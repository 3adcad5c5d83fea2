"""Runs an op's forward and backward kernels on given operands, clean or struck. Training and playback share it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if current_autocast(device) else nullcontext()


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
        return [operand for operand in self.call.differentiable if operand.strikable and operand.phase in phases]

    def run(self, phases: Collection[str], *, in_any_order: bool = False) -> Results:
        """`in_any_order` lets sums be rounded otherwise than torch's function would. In FP64 that never matters."""
        call, operands = self.call, self.differentiated(phases)
        names = [*([OUTPUT] if "fwd" in phases else []), *(operand.gradient for operand in operands)]
        grad_output, is_wide = self.grad_output if operands else None, call.input.dtype == torch.float64
        results = None
        if is_wide and not call.op.by_default:  # it may need to work in blocks
            results = call.op.reference(call, grad_output)
        elif (is_wide or in_any_order) and self.autocast is None:
            with torch.no_grad(), _without_autocast(call.input.device):
                results = call.op.shortcut(call, names, grad_output)
        results = results or call.differentiate(operands, grad_output, self.autocast)
        return {name: results[name] for name in names}

    def corrupted(self, strikes: Sequence[Strike]) -> "Inputs":
        inputs = self
        for strike in strikes:
            if (tensor := inputs.get(strike.operand)) is not None:
                inputs = inputs.set(strike.operand, strike.corrupt(tensor))
        return inputs

    def run_in_precision(self, errors: Sequence[str], phases: Collection[str]) -> Results:
        """Operands and results are rounded, and the arithmetic between is FP32, as on a tensor core."""
        op, device = self.call.op, self.call.input.device
        if "fp64" in errors and device.type == "mps":  # it has no FP64
            return self.to(torch.float32, torch.device("cpu")).run_in_precision(errors, phases)

        def rounded(tensor: Tensor) -> Tensor:
            for error in errors:
                tensor = PRECISIONS[error](tensor)
            return tensor

        call = self.call.replace(
            **{o.argument: op.rounded(o.argument, self.call[o.argument], rounded) for o in self.call.operands}
        )
        inputs = Inputs(call, None if self.grad_output is None else rounded(self.grad_output)).to(call.input.dtype)
        with full_fp32(device):
            return {name: rounded(result) for name, result in inputs.run(phases).items()}

    def run_struck(self, strikes: Sequence[Strike], phases: Collection[str]) -> Results:
        """Corruptions apply in their order, then any precision errors."""
        inputs = self.corrupted(strikes)
        precisions = list(dict.fromkeys(strike.error for strike in strikes if strike.is_precision))
        return inputs.run_in_precision(precisions, phases) if precisions else inputs.run(phases)
