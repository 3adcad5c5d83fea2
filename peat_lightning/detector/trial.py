"""One run of the kernel under test, and the parts of its contract that need no reference values."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.detector.case import Case, copy_of
from peat_lightning.detector.reference import Reference
from peat_lightning.messages import one_line
from peat_lightning.ops.base import OUTPUT, Call

Kernel = Callable[..., Tensor]

_DEVICE_ERROR = re.compile(
    r"\b(CUDA|HIP|cuDNN|CUBLAS|MPS|XPU)\b.*\berror\b|Error \[(CUDA|HIP)\]|CUBLAS_STATUS_"
    r"|illegal memory access|device-side assert|out of memory|can't allocate memory",
    re.IGNORECASE,
)


class DeviceError(RuntimeError):
    """The device failed. Nothing after it can be trusted, so it is never taken for a refusal."""


class Breach(NamedTuple):
    kind: str
    phase: str
    output: str | None
    message: str


@dataclass
class Trial:
    results: dict[str, Tensor] = field(default_factory=dict)
    breaches: list[Breach] = field(default_factory=list)

    @property
    def refused(self) -> bool:
        return any(breach.kind == "refusal" for breach in self.breaches)


def run_kernel(kernel: Kernel, case: Case, reference: Reference) -> Trial:
    """The kernel gets fresh copies, and its results are copied at once: no buffer is ever compared with itself."""
    trial, call = Trial(), case.call.map(copy_of)
    for operand in call.differentiable if case.grad_output is not None else ():
        call[operand.argument].requires_grad_()
    device, phase = call.input.device, "fwd"
    try:
        with torch.set_grad_enabled(case.grad_output is not None), torch.autocast(device.type, enabled=False):
            output = call.through(kernel)
            _synchronise(device)
            usable = _accept_output(trial, output, case, reference)
            changed = _check_inputs(trial, call, case, reference, "fwd", already=set())
            if usable and case.grad_output is not None:
                phase, grad_output = "input_grad", copy_of(case.grad_output, output.dtype)
                state = {name: call[name].clone() for name in reference.state}
                _backward(trial, call, output, grad_output)
                _synchronise(device)
                _check_inputs(trial, call, case, reference, phase, already=changed)
                for name in (name for name, before in state.items() if not same_bits(call[name], before)):
                    trial.breaches.append(Breach("mismatch", phase, name, f"the backward pass updates {name} again"))
                if not same_bits(grad_output, case.grad_output.to(output.dtype)):
                    trial.breaches.append(Breach("mutation", phase, None, "the backward pass changed dO in place"))
    except Exception as error:
        trial.breaches.append(_breach_for(error, phase, case))
    return trial


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def _synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _breach_for(error: Exception, phase: str, case: Case) -> Breach:
    is_runtime = isinstance(error, RuntimeError) and not isinstance(error, NotImplementedError)
    is_runtime &= "NOT_SUPPORTED" not in str(error)  # how cuBLAS and cuDNN refuse a call
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError | MemoryError) or (
        is_runtime and _DEVICE_ERROR.search(str(error))
    ):
        raise DeviceError(f"the device failed on {case.describe()}: {one_line(error)}") from error
    text = one_line(error)[:300]
    if "returned an invalid gradient" in text or "incorrect number of gradients" in text:
        return Breach("shape", phase, None, text)
    if "in-place operation" in text and "leaf Variable" in text:
        return Breach("mutation", phase, None, f"it tried to change an input in place ({text})")
    where = "" if phase == "fwd" else " in the backward pass"
    return Breach("refusal", phase, None, f"it raised{where} on {case.describe()}: {text}")


def _accept_output(trial: Trial, output: object, case: Case, reference: Reference) -> bool:
    expected = tuple(reference.results[OUTPUT].shape)
    if not isinstance(output, Tensor) or output.shape != expected:
        received = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        trial.breaches.append(Breach("shape", "fwd", OUTPUT, f"it returned {received} in place of shape {expected}"))
        return False
    if output.dtype not in (*case.dtypes, *_reduced_dtypes(output)) or output.device != case.call.input.device:
        message = f"it returned {output.dtype} on {output.device} for {case.dtype} on {case.call.input.device}"
        trial.breaches.append(Breach("dtype", "fwd", OUTPUT, message))
        return False
    trial.results[OUTPUT] = output.detach().clone()
    return True


def _reduced_dtypes(output: Tensor) -> list[torch.dtype]:
    return [torch.float32] if output.dim() == 0 else []  # a loss is usually kept in FP32


def _backward(trial: Trial, call: Call, output: Tensor, grad_output: Tensor) -> None:
    leaves = [call[operand.argument] for operand in call.differentiable]
    gradients = torch.autograd.grad(output, leaves, grad_output, allow_unused=True) if output.requires_grad else None
    for index, operand in enumerate(call.differentiable):
        if gradients is not None and gradients[index] is not None:
            trial.results[operand.gradient] = gradients[index].detach().clone()
        else:
            hint = "" if output.requires_grad else "; check a forward-only kernel with backward=False (--no-backward)"
            message = f"it gives no gradient for {operand.argument}{hint}"
            trial.breaches.append(Breach("missing_gradient", operand.phase, operand.gradient, message))


def _check_inputs(
    trial: Trial, call: Call, case: Case, reference: Reference, phase: str, already: set[str]
) -> set[str]:
    """Returns the arguments that have changed."""
    changed = {name for name, tensor in call.tensors.items() if not same_bits(tensor.detach(), case.call[name])}
    for name in sorted(changed - already - set(reference.state)):
        subject = "it" if phase == "fwd" else "the backward pass"
        trial.breaches.append(Breach("mutation", phase, None, f"{subject} changed its {name} in place"))
    for name, (expected, limit) in reference.state.items() if phase == "fwd" else ():
        if not ((call[name].to(expected.device) - expected).abs() <= limit).all():
            kind, verb = ("mismatch", "updates {} wrongly") if name in changed else ("stale_state", "never updates {}")
            trial.breaches.append(Breach(kind, phase, name, "it " + verb.format(name)))
    return changed
