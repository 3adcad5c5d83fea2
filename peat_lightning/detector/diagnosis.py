"""Tells a loss of precision from a kernel that computes something else."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peat_lightning.detector.case import Case, copy_of, with_gradient
from peat_lightning.detector.measure import Excess, Measurement, relative_error
from peat_lightning.detector.options import Options
from peat_lightning.detector.reference import reference_for
from peat_lightning.detector.trial import Kernel, run_kernel
from peat_lightning.ops.base import OUTPUT
from peat_lightning.ops.norm import SHIFTED_MEAN
from peat_lightning.profiler.kernels import phase_of
from peat_lightning.recording.tensors import with_strides

#: Rounding noise is near Gaussian, so its worst element is under ten times a typical one.
_OUTLIER, _CONFINED_OUTLIER = 32, 12
#: An error that changes by less than this share, when every rounding falls differently, is no rounding error.
_PERSISTS = 0.35
#: A relative error from which no format is left.
_GARBAGE = 0.5
#: A backward pass builds on the forward pass's statistics, and cancellation may cost it this many more bits.
_INHERITED_BITS = 4
_JITTER = 0.12


class Diagnosis(NamedTuple):
    kind: str
    cause: str


def diagnose(
    kernel: Kernel, case: Case, output: str, measured: Measurement, options: Options, forward_bits: float | None
) -> Diagnosis:
    """`forward_bits` is what is left in O, if O was found imprecise."""
    excess = measured.excess
    assert excess is not None
    bits = f"about {excess.bits:.1f} of {_bits(case)} bits are left"
    if measured.nonfinite:
        return Diagnosis("nonfinite", f"{measured.nonfinite} elements are NaN or infinite where the reference is not")
    if measured.used <= 1:
        return Diagnosis("bias", f"the error leans {measured.bias}, as truncation does; {bits}")
    if case.variation == SHIFTED_MEAN:
        return Diagnosis("imprecise", f"a mean far above the spread cancels, as in E[x^2] - E[x]^2; {bits}")
    if excess.stagnates and not excess.place.confined and _is_narrow_sum(output, excess):
        return Diagnosis("imprecise", f"long sums of one sign fall short, as in a narrow accumulator; {bits}")
    if (
        output != OUTPUT
        and forward_bits is not None
        and excess.bits > forward_bits - _INHERITED_BITS
        and excess.outlier < _OUTLIER
    ):
        return Diagnosis("imprecise", f"no more than the forward pass's imprecision would cause; {bits}")
    lean = f", and leans {measured.bias}" if measured.bias else ""
    probe = _probe(kernel, case, output, options)
    if probe is not None and _persists(probe, excess) and not _is_absorption(kernel, case, output, excess, options):
        if excess.scale_explains and math.isfinite(excess.scale):
            return Diagnosis("mismatch", f"the result is {excess.scale:.6g} times the reference")
        return Diagnosis("mismatch", f"the error stays when the data is rounded anew, so it is not rounding{lean}")
    is_local = not excess.place.everywhere and (
        excess.outlier > _OUTLIER or (excess.place.confined and excess.outlier > _CONFINED_OUTLIER)
    )
    if is_local:
        return Diagnosis("mismatch", "the other elements are far better, so it is not rounding")
    if probe is not None and float(probe.square().mean().sqrt()) > _GARBAGE:
        return Diagnosis("mismatch", "the result has nothing to do with the reference")
    return Diagnosis("imprecise", f"the error is noise, as from a narrower format or accumulator{lean}; {bits}")


def _bits(case: Case) -> int:
    return round(-math.log2(torch.finfo(case.dtype).eps / 2))


def _is_narrow_sum(output: str, excess: Excess) -> bool:
    """A clean factor in all elements is a wrong formula, unless it is as small as truncated operands make it."""
    return not excess.scale_explains or excess.scale > 0.98 or output in ("dW", "dB")


def _persists(probe: Tensor, excess: Excess) -> bool:
    again = probe.flatten().cpu().numpy()[excess.indices]
    return bool(np.linalg.norm(again - excess.errors) < _PERSISTS * np.linalg.norm(excess.errors))


def _is_absorption(kernel: Kernel, case: Case, output: str, excess: Excess, options: Options) -> bool:
    """A narrow running sum swallows small terms, however they are rounded, but not once they ride on noise.

    A wrong formula is linear in dO, so its error on dO + noise, less its error on the noise, is what it was.
    """
    grad_output = case.grad_output
    if grad_output is None or phase_of(case.call.op, output) != "weight_grad" or not excess.sizes.all():
        return False
    noise = torch.randn(grad_output.shape, generator=torch.Generator().manual_seed(0)).to(grad_output.device)
    noise *= grad_output.double().square().mean().sqrt().item()
    errors = []
    for values in (grad_output + noise, noise):
        noisy = replace(case, grad_output=with_strides(values.to(case.dtype), grad_output.stride(), values.device))
        reference = reference_for(noisy, options)
        if reference.obstacle or (result := run_kernel(kernel, noisy, reference).results.get(output)) is None:
            return False
        errors.append((result.cpu() - reference.results[output].cpu()).flatten().numpy()[excess.indices] / excess.sizes)
    return bool(abs((errors[0] - errors[1]) @ excess.errors) < 0.5 * excess.errors @ excess.errors)


def _probe(kernel: Kernel, case: Case, output: str, options: Options) -> Tensor | None:
    """The relative error on nearly the same data. A wrong formula errs as before, and rounding errs anew."""
    generator = torch.Generator().manual_seed(0)

    def disturbed(tensor: Tensor, factor: float) -> Tensor:
        jitter = 1 + _JITTER * (torch.rand(tensor.shape, generator=generator) - 0.5)
        limit = torch.finfo(tensor.dtype).max
        values = (tensor.float() * jitter.to(tensor.device) * factor).clamp(-limit, limit).to(tensor.dtype)
        return with_strides(values, tensor.stride(), tensor.device)

    call = case.call
    factors = {operand.argument: 0.76 if operand.phase == "weight_grad" else 1 for operand in call.differentiable}
    probe = replace(
        case, call=call.replace(**{name: disturbed(call[name], factor) for name, factor in factors.items()})
    )
    if case.grad_output is not None:
        # Brought near 1 by a power of two, so that underflow in a narrower format does not persist.
        largest = float(case.grad_output.abs().max()) or 1.0
        probe = with_gradient(
            probe, disturbed(copy_of(case.grad_output, torch.float32), 1.37 * 2.0 ** -math.ceil(math.log2(largest)))
        )
    reference = reference_for(probe, options)
    result = None if reference.obstacle else run_kernel(kernel, probe, reference).results.get(output)
    return None if result is None else relative_error(result, reference.results[output], reference.budgets[output])
