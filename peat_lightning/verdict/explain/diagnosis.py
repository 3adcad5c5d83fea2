"""Tells a loss of precision from a kernel that computes something else."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT, root_mean_square
from peat_lightning.budgets.thresholds import GROSS, LEAST_BITS, SLIGHT
from peat_lightning.ops.call import Call
from peat_lightning.ops.dry_run import loss_scaled
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.support.randomness import private_generator
from peat_lightning.support.tensors import like
from peat_lightning.verdict.case import Reruns
from peat_lightning.verdict.examine import Rerun, jittered
from peat_lightning.verdict.judge.comparison import errors, relative_error
from peat_lightning.verdict.judge.excess import TYPICAL_ROUNDING, Excess
from peat_lightning.verdict.judge.measure import Measurement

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
_JITTER = 0.12
_HALF_BITS = 11
SHIFTED_MEAN = "value.shifted_mean"


class Diagnosis(NamedTuple):
    kind: str
    cause: str
    #: Whether the result cancels, so that a few rows may be far worse than the rest.
    cancels: bool = False

    @property
    def is_imprecise(self) -> bool:
        return self.kind in ("imprecise", "bias")


class Earlier(NamedTuple):
    """What the diagnoses before this one have found."""

    #: What is left in the outputs, if this is a gradient and they were found imprecise.
    forward_bits: float | None
    cancels: bool


def diagnose(rerun: Rerun, result: str, measured: Measurement, earlier: Earlier) -> Diagnosis:
    if count := measured.nonfinite:
        return Diagnosis("nonfinite", f"{count} elements are NaN or infinite where the reference is not")
    wrong = _WrongResult(rerun, result, measured)
    found = wrong.plain_fault() or wrong.aggregate_only() or wrong.known_loss(earlier) or wrong.by_probe(earlier)
    return wrong.unless_gross(found) if found.is_imprecise else wrong.unless_in_tf32(found)


class _WrongResult:
    """Each method gives a diagnosis, or leaves it to the next."""

    def __init__(self, rerun: Rerun, result: str, measured: Measurement) -> None:
        if measured.excess is None:
            raise ValueError("its errors could not be described")
        self.rerun, self.result, self.measured, self.excess = rerun, result, measured, measured.excess
        self.total = round(-math.log2(measured.unit))
        self.is_weight_gradient = rerun.call.phase_of(result) == "weight_grad"

    def imprecise(self, cause: str, kind: str = "imprecise") -> Diagnosis:
        return Diagnosis(kind, f"{cause}; about {self.excess.bits:.1f} of {self.total} bits are left")

    def unless_gross(self, found: Diagnosis) -> Diagnosis:
        """Whatever it looks like, a gross error is rounding only if a half-precision kernel would make it too."""
        is_far = self.measured.used > GROSS * max(1.0, FP32_UNIT / self.measured.unit)
        if not is_far and (self.excess.bits >= LEAST_BITS or self.measured.used <= SLIGHT):
            return found
        halves = ("bf16", "fp16") if self.total > _HALF_BITS else ()
        if any(self.rerun.passes(self.result, half, "flush_denormals") for half in halves):
            return found
        guess = f", though {found.cause}" if found.cancels else ""
        return Diagnosis("mismatch", f"that is too much to be called rounding{guess}")

    def unless_in_tf32(self, found: Diagnosis) -> Diagnosis:
        """Matrix units truncate alike whatever the data, so their error stays, as that of a wrong formula does."""
        excess = self.excess
        is_spread = not excess.place.confined and excess.outlier <= _OUTLIER and not excess.is_integral
        grows = (excess.scale_explains or self.measured.slope) and excess.scale > 1 and _is_a_factor(excess)
        is_plausible = self.total > _HALF_BITS and is_spread and not grows
        if is_plausible and self.rerun.passes(self.result, "tf32", needs_products=True):
            return self.imprecise("it is no more than a matrix unit that truncates to TF32 would lose")
        return found

    def plain_fault(self) -> Diagnosis | None:
        if self.excess.is_integral:
            return Diagnosis("mismatch", "these whole numbers differ, and no near tie explains it")
        if self.rerun.case.allowance.strict and self.rerun.passes(self.result, strict=False):
            return self.imprecise("it rounds more than once, which only strict=True forbids")
        return None

    def aggregate_only(self) -> Diagnosis | None:
        used, slope, bias = self.measured.used, self.measured.slope, self.measured.bias
        if used > 1:
            return None
        if slope and not (bias and -_TRUNCATION < slope < 0):
            return Diagnosis("mismatch", f"the result is {1 + slope * self.measured.unit:.6g} times the reference")
        return self.imprecise(f"the error leans {bias}" + ", as truncation does" * (bias == "toward zero"), "bias")

    def known_loss(self, earlier: Earlier) -> Diagnosis | None:
        excess, is_shifted = self.excess, self.rerun.case.label.variation_id.startswith(SHIFTED_MEAN)
        if is_shifted and (excess.bits >= 1 or isinstance(self.rerun.call.op, BuiltinOp)):
            cause = "digits are probably lost when the mean is far larger than the spread, as in E[x^2] - E[x]^2"
            return self.imprecise(cause)._replace(cancels=True)
        # A clean factor in all elements is a wrong formula, unless it is as small as truncated operands make it.
        is_narrow_sum = not excess.scale_explains or excess.scale > 0.98 or self.is_weight_gradient
        if excess.stagnates and not excess.place.confined and is_narrow_sum:
            return self.imprecise("long sums come out too small, as when they are accumulated in low precision")
        bits = earlier.forward_bits
        if bits is not None and excess.bits > bits - _INHERITED_BITS and excess.outlier < _OUTLIER:
            return self.imprecise("it is no more than the forward pass's imprecision would cause")
        if self.measured.slope and _is_mostly_a_factor(excess):
            return Diagnosis("mismatch", f"the result is about {excess.scale:.4g} times the reference")
        return None

    def by_probe(self, earlier: Earlier) -> Diagnosis:
        rerun, result, excess, measured = self.rerun, self.result, self.excess, self.measured
        lean = f", and leans {measured.bias}" if measured.bias else ""
        probed = rerun.on(_moved(rerun.call), result, key="probe") if rerun.case.reruns is Reruns.ANY else None
        if excess.scale == 0 and probed and not probed[0].any():
            return Diagnosis("mismatch", "the result is all zeros")
        probe = probed and errors(probed[0], result, probed[1], relative_error)
        persists = probe is not None and _persists(probe, excess)
        persists = persists and not (self.is_weight_gradient and _is_absorption(rerun, result, excess))
        if excess.scale_explains and math.isfinite(excess.scale) and (persists or (probe is None and measured.slope)):
            return Diagnosis("mismatch", f"the result is {excess.scale:.6g} times the reference")
        if persists:
            cause = "the same error appears on slightly different inputs, so this is probably a wrong formula"
            return Diagnosis("mismatch", f"{cause}, not rounding")
        is_local = excess.outlier > (_CONFINED_OUTLIER if excess.place.confined else _OUTLIER)
        is_local &= not excess.place.everywhere
        if is_local and excess.only_small_ones and not excess.place.confined and probe is not None:
            return self.imprecise("it probably rounds terms before they cancel, and the reference does not")
        if is_local and not earlier.cancels:
            return Diagnosis("mismatch", "the other elements are far better, so this is probably not rounding")
        if measured.used > SLIGHT and (excess.bits < 1 if probe is None else _is_garbage(probe, excess, self.total)):
            return Diagnosis("mismatch", "hardly a digit of the result is right")
        cause = f"the error looks like noise, as when a step or a sum is done in lower precision{lean}"
        return self.imprecise(cause)


def _is_a_factor(excess: Excess) -> bool:
    """Whether one factor makes up most of the error."""
    return excess.scale_explains or 0.6 < abs(excess.scale - 1) / (TYPICAL_ROUNDING * 2.0**-excess.bits) < 2


def _is_mostly_a_factor(excess: Excess) -> bool:
    """Truncation only ever shrinks a result, and by a few percent at most."""
    is_rough = not excess.scale_explains and not excess.place.confined
    return _is_a_factor(excess) and is_rough and not 0.95 < excess.scale < 1.02


def _is_garbage(probe: Tensor, excess: Excess, total: int) -> bool:
    """Underflow in a narrower format can leave no digit either, but the probe's dO is scaled clear of it."""
    left = root_mean_square(probe)
    return left > _GARBAGE or (total > _HALF_BITS and excess.bits < 2 and left > _GARBAGE / 4)


@np.errstate(all="ignore")  # a wrong result may be infinite
def _persists(probe: Tensor, excess: Excess) -> bool:
    again = probe.flatten().cpu().numpy()[excess.indices]
    return bool(np.linalg.norm(again - excess.errors) < _PERSISTS * np.linalg.norm(excess.errors))


def _is_absorption(rerun: Rerun, result: str, excess: Excess) -> bool:
    """A narrow running sum swallows small terms, however they are rounded, but not once they ride on noise.

    A wrong formula is linear in dO, so its error on dO + noise, less its error on the noise, is what it was.
    """
    call, generator = rerun.call, private_generator()
    if not excess.sizes.all():
        return False
    draw = partial(torch.randn, generator=generator, device="cpu")
    noise = {name: draw(t.shape).to(t.device) * root_mean_square(t) for name, t in call.grad_outputs.items()}
    found = []
    for share in (1, 0):
        noisy = {name: like((share * t + noise[name]).to(t.dtype), t) for name, t in call.grad_outputs.items()}
        if (again := rerun.on(call.but(grad_outputs=noisy), result)) is None:
            return False
        found.append(errors(again[0], result, again[1]).cpu().numpy()[excess.indices] / excess.sizes)
    return bool(abs((found[0] - found[1]) @ excess.errors) < 0.5 * excess.errors @ excess.errors)


def _moved(call: Call) -> Call:
    """Nearly the same data. A wrong formula errs on it as before, and rounding errs anew."""
    real = {name: tensor for name, tensor in call.grad_outputs.items() if tensor.is_floating_point()}
    if real:
        # dO is brought near 1, so that underflow in a narrower format does not persist.
        largest = max((float(tensor.abs().max()) for tensor in real.values() if tensor.numel()), default=0.0) or 1.0
        factor = 1.37 * 2.0 ** -math.ceil(math.log2(largest))
        call = call.but(grad_outputs={name: like(t.float() * factor, t) for name, t in real.items()}, loss_scale=1.0)
    # A new norm's weight is all ones, which any dtype holds exactly, so it shows no rounding. Only a built-in op is
    # known to be linear in its weight.
    weights = {o.argument: 0.76 for o in call.operands if o.phase == "weight_grad" and isinstance(call.op, BuiltinOp)}
    return loss_scaled(jittered(call, _JITTER, factors=weights), {name: t.dtype for name, t in real.items()})
