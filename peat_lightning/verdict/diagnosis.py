"""Tells a loss of precision from a kernel that computes something else."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peat_lightning.budgets.budget import root_mean_square
from peat_lightning.ops.dry_run import loss_scaled
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.support.randomness import own_generator
from peat_lightning.support.tensors import like
from peat_lightning.verdict.comparison import errors, relative_error
from peat_lightning.verdict.measure import TYPICAL_ROUNDING, Excess, Measurement
from peat_lightning.verdict.retrial import Retrial
from peat_lightning.verdict.variations.values import SHIFTED_MEAN

#: Rounding noise is near Gaussian, so its worst element is under ten times a typical one.
_OUTLIER, _CONFINED_OUTLIER = 32, 12
#: An error that changes by less than this share, when every rounding falls differently, is no rounding error.
_PERSISTS = 0.35
#: A relative error from which no format is left.
_GARBAGE = 0.5
#: A backward pass builds on the forward pass's statistics, and cancellation may cost it this many more bits.
_INHERITED_BITS = 4
#: In units of roundoff, what truncating once or twice takes from a result.
_TRUNCATION = 2
#: A matrix unit truncates a long FP32 sum alike however it is rounded, by up to so many budgets.
_DRIFT = 16
_JITTER, _PROBE = 0.12, "probe"
_HALF_BITS = 11
CANCELS = "a mean far above the spread cancels"


class Diagnosis(NamedTuple):
    kind: str
    cause: str


def diagnose(
    retrial: Retrial, variation: str, result: str, measured: Measurement, forward_bits: float | None, *, cancels: bool
) -> Diagnosis:
    """`forward_bits` is what is left in the outputs, if this is a gradient and they were found imprecise.

    If the result `cancels`, as a shifted mean has shown, a few rows may be far worse than the rest.
    """
    case = _Case(retrial, result, measured)
    return (
        case.plain_fault()
        or case.narrow_products()
        or case.aggregate_only()
        or case.known_loss(variation, forward_bits)
        or case.by_probe(cancels)
    )


class _Case:
    """One wrong result. Each method gives a diagnosis, or leaves it to the next."""

    def __init__(self, retrial: Retrial, result: str, measured: Measurement) -> None:
        assert measured.excess is not None
        self.retrial, self.result, self.measured, self.excess = retrial, result, measured, measured.excess
        self.total = round(-math.log2(measured.unit))
        self.is_weight_gradient = retrial.call.phase_of(result) == "weight_grad"

    def imprecise(self, cause: str, kind: str = "imprecise") -> Diagnosis:
        return Diagnosis(kind, f"{cause}; about {self.excess.bits:.1f} of {self.total} bits are left")

    def plain_fault(self) -> Diagnosis | None:
        if count := self.measured.nonfinite:
            return Diagnosis("nonfinite", f"{count} elements are NaN or infinite where the reference is not")
        if self.excess.is_integral:
            return Diagnosis("mismatch", "these whole numbers differ, and no near tie explains it")
        if self.retrial.options.strict and self.retrial.passes(self.result, strict=False):
            return self.imprecise("it rounds more than once, which only strict=True forbids")
        return None

    def narrow_products(self) -> Diagnosis | None:
        """Matrix units truncate, which shrinks sums of one sign by a clean factor, as a wrong formula would."""
        shrinks = self.excess.scale_explains or (self.measured.slope and not self.excess.place.confined)
        if self.total > _HALF_BITS and shrinks and 0.99 < self.excess.scale < 1 and self._passes_in_tf32():
            return self.imprecise("its products fall short, as on a matrix unit that truncates")
        return None

    def aggregate_only(self) -> Diagnosis | None:
        used, slope, bias = self.measured.used, self.measured.slope, self.measured.bias
        if used > 1:
            return None
        if slope and not (bias and -_TRUNCATION < slope < 0):
            return Diagnosis("mismatch", f"the result is {1 + slope * self.measured.unit:.6g} times the reference")
        return self.imprecise(f"the error leans {bias}" + ", as truncation does" * (bias == "toward zero"), "bias")

    def known_loss(self, variation: str, forward_bits: float | None) -> Diagnosis | None:
        excess = self.excess
        if variation.startswith(SHIFTED_MEAN) and (excess.bits >= 1 or isinstance(self.retrial.call.op, BuiltinOp)):
            return self.imprecise(f"{CANCELS}, as in E[x^2] - E[x]^2")
        # A clean factor in all elements is a wrong formula, unless it is as small as truncated operands make it.
        is_narrow_sum = not excess.scale_explains or excess.scale > 0.98 or self.is_weight_gradient
        if excess.stagnates and not excess.place.confined and is_narrow_sum:
            return self.imprecise("long sums of one sign fall short, as in a narrow accumulator")
        if forward_bits is not None and excess.bits > forward_bits - _INHERITED_BITS and excess.outlier < _OUTLIER:
            return self.imprecise("no more than the forward pass's imprecision would cause")
        if self.measured.slope and _is_mostly_a_factor(excess):
            return Diagnosis("mismatch", f"the result is about {excess.scale:.4g} times the reference")
        return None

    def by_probe(self, cancels: bool) -> Diagnosis:
        retrial, result, excess, measured = self.retrial, self.result, self.excess, self.measured
        lean = f", and leans {measured.bias}" if measured.bias else ""
        probe = _probe(retrial, result) if retrial.is_live else None
        probed = retrial.kept.get(_PROBE)
        if excess.scale == 0 and probed and result in probed[0] and not probed[0][result].any():
            return Diagnosis("mismatch", "the result is all zeros")
        persists = probe is not None and _persists(probe, excess)
        persists = persists and not (self.is_weight_gradient and _is_absorption(retrial, result, excess))
        if persists and self.total > _HALF_BITS and measured.used < _DRIFT and self._passes_in_tf32():
            persists = False
        if (
            excess.scale_explains
            and math.isfinite(excess.scale)
            and (persists or (not retrial.is_live and measured.slope))
        ):
            return Diagnosis("mismatch", f"the result is {excess.scale:.6g} times the reference")
        # Truncation errs to one side whatever the data, and in a small result that can look like a formula's error.
        if persists and not (self.total > _HALF_BITS > excess.bits - 3 and self._passes_in_tf32()):
            return Diagnosis("mismatch", f"the error stays when the data is rounded anew, so it is not rounding{lean}")
        is_local = not excess.place.everywhere and (
            excess.outlier > _OUTLIER or (excess.place.confined and excess.outlier > _CONFINED_OUTLIER)
        )
        if is_local and excess.only_small_ones and not excess.place.confined and probe is not None:
            return self.imprecise("terms that cancel are rounded apart, where the reference keeps them")
        if is_local and not cancels:
            return Diagnosis("mismatch", "the other elements are far better, so it is not rounding")
        if excess.bits < 1 if probe is None else _is_garbage(probe, excess, self.total):
            return Diagnosis("mismatch", "the result has nothing to do with the reference")
        return self.imprecise(f"the error is noise, as from a narrower format or accumulator{lean}")

    def _passes_in_tf32(self) -> bool:
        return self.retrial.passes_with(("tf32",), self.result)


def _is_mostly_a_factor(excess: Excess) -> bool:
    """Truncation only ever shrinks a result, and by a few percent at most."""
    is_most = 0.6 < abs(excess.scale - 1) / (TYPICAL_ROUNDING * 2.0**-excess.bits) < 2
    return is_most and not excess.scale_explains and not excess.place.confined and not 0.95 < excess.scale < 1.02


def _is_garbage(probe: Tensor, excess: Excess, total: int) -> bool:
    """Underflow in a narrower format can leave no digit either, but the probe's dO is scaled clear of it."""
    left = root_mean_square(probe)
    return left > _GARBAGE or (total > _HALF_BITS and excess.bits < 2 and left > _GARBAGE / 4)


@np.errstate(all="ignore")  # a wrong result may be infinite
def _persists(probe: Tensor, excess: Excess) -> bool:
    again = probe.flatten().cpu().numpy()[excess.indices]
    return bool(np.linalg.norm(again - excess.errors) < _PERSISTS * np.linalg.norm(excess.errors))


def _is_absorption(retrial: Retrial, result: str, excess: Excess) -> bool:
    """A narrow running sum swallows small terms, however they are rounded, but not once they ride on noise.

    A wrong formula is linear in dO, so its error on dO + noise, less its error on the noise, is what it was.
    """
    call, generator = retrial.call, own_generator()
    if not excess.sizes.all():
        return False
    noise = {
        name: torch.randn(t.shape, generator=generator, device="cpu").to(t.device)
        * t.double().square().mean().sqrt().item()
        for name, t in call.grad_outputs.items()
    }
    found = []
    for share in (1, 0):
        noisy = {name: like((share * t + noise[name]).to(t.dtype), t) for name, t in call.grad_outputs.items()}
        if (again := retrial.on(call.but(grad_outputs=noisy), result)) is None:
            return False
        found.append(errors(again[0], result, again[1]).cpu().numpy()[excess.indices] / excess.sizes)
    return bool(abs((found[0] - found[1]) @ excess.errors) < 0.5 * excess.errors @ excess.errors)


def _probe(retrial: Retrial, result: str) -> Tensor | None:
    """The relative error on nearly the same data. A wrong formula errs as before, and rounding errs anew."""
    call, generator = retrial.call, own_generator()

    def disturbed(tensor: Tensor, factor: float) -> Tensor:
        jitter = 1 + _JITTER * (torch.rand(tensor.shape, generator=generator, device="cpu") - 0.5)
        limit = min(torch.finfo(tensor.dtype).max, torch.finfo(torch.float32).max)
        return like((tensor.float() * jitter.to(tensor.device) * factor).clamp(-limit, limit).to(tensor.dtype), tensor)

    operands = [o for o in call.differentiable or call.operands if call[o.argument].is_floating_point()]
    operands = [o for o in operands if call[o.argument].numel() > 1]  # a scalar may be a count of steps
    # A young weight of ones is exact in any format. Another function than a built-in op need not be linear in it.
    weights = {o.argument for o in operands if o.phase == "weight_grad" and isinstance(call.op, BuiltinOp)}
    probe = call.replace(
        {o.argument: disturbed(call[o.argument], 0.76 if o.argument in weights else 1) for o in operands}
    )
    if real := {name: tensor for name, tensor in call.grad_outputs.items() if tensor.is_floating_point()}:
        # Brought near 1 by a power of two, so that underflow in a narrower format does not persist.
        largest = max(float(tensor.abs().max()) for tensor in real.values() if tensor.numel()) or 1.0
        factor = 1.37 * 2.0 ** -math.ceil(math.log2(largest))
        wide = {name: disturbed(like(tensor.float(), tensor), factor) for name, tensor in real.items()}
        probe = loss_scaled(probe.but(grad_outputs=wide, loss_scale=1.0), {n: t.dtype for n, t in real.items()})
    again = retrial.on(probe, result, key=_PROBE)
    return again and errors(again[0], result, again[1], relative_error)
