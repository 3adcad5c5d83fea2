"""Tells a loss of precision from a kernel that computes something else."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from peat_lightning.budgets.budget import root_mean_square
from peat_lightning.messages import PeatError
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.conv import Conv
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.randomness import own_generator
from peat_lightning.verdict.comparison import errors, relative_error
from peat_lightning.verdict.measure import TYPICAL_ROUNDING, Excess, Measurement, measure
from peat_lightning.verdict.memory import like
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.reference import Reference, narrowest_dtype
from peat_lightning.verdict.references import reference_for
from peat_lightning.verdict.rehearsal import loss_scaled
from peat_lightning.verdict.variations.values import SHIFTED_MEAN
from peat_lightning.verdict.variations.variation import is_real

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
_JITTER, _PROBE = 0.12, "probe"
_HALF_BITS = 11
#: A product of two such numbers is denormal in FP32.
_TINY = 1e-19
CANCELS = "a mean far above the spread cancels"


class Diagnosis(NamedTuple):
    kind: str
    cause: str


class Retrial:
    """A call that went wrong, to be run again as it was or with other values."""

    def __init__(
        self, load: Callable[[], Call], run: Callable[[Call, Reference], Results], options: Options, *, is_live: bool
    ) -> None:
        """Unless it `is_live`, `run` gives stored results, and knows no other call."""
        self._load, self._run, self.options, self.is_live = load, run, options, is_live
        #: The latest runs, which serve each of the call's results in turn.
        self.kept: dict[object, tuple[Results, Reference] | None] = {}

    @cached_property
    def call(self) -> Call:
        return self._load()

    def on(
        self, call: Call, name: str, options: Options | None = None, key: object = None
    ) -> tuple[Tensor, Reference] | None:
        """Calls with one `key` are the same."""
        if key is None or key not in self.kept:
            self.kept = dict(list(self.kept.items())[-1:]) | {key: self._judged(call, options or self.options)}
        ran = self.kept[key]
        return (ran[0][name], ran[1]) if ran and name in ran[0] and name in ran[1].forms else None

    def _judged(self, call: Call, options: Options) -> tuple[Results, Reference] | None:
        try:
            reference = reference_for(call, options)
        except (PeatError, RuntimeError, ValueError):  # the reference refuses the other values
            return None
        return None if reference.obstacle else (self._run(call, reference), reference)

    def plausible_waivers(self) -> list[str]:
        is_fp32 = narrowest_dtype(self.call) == torch.float32
        tensors = [t.abs() for t in (*self.call.tensors.values(), *self.call.grad_outputs.values()) if is_real(t)]
        has_tiny = any(t.dtype == torch.float16 or bool(((t > 0) & (t < _TINY)).any()) for t in tensors)
        may_flush = has_tiny or self.call.autocast == torch.float16
        return [*["flush_denormals"] * may_flush, *["winograd"] * isinstance(self.call.op, Conv), *["tf32"] * is_fp32]

    def passes_with(self, waiver: str, name: str) -> bool:
        return self.passes(name, allow=(*self.options.allow, waiver))

    def passes(self, name: str, **changes: Any) -> bool:
        options = replace(self.options, **changes)
        again = self.on(self.call, name, options, key=options)
        if again is None or (options.precision == "tf32" != self.options.precision and not again[1].has_products):
            return False
        again[1].draws_more = False
        return measure(again[0], name, again[1]).excess is None


def diagnose(
    retrial: Retrial, variation: str, result: str, measured: Measurement, forward_bits: float | None, *, cancels: bool
) -> Diagnosis:
    """`forward_bits` is what is left in the outputs, if this is a gradient and they were found imprecise.

    If the result `cancels`, as a shifted mean has shown, a few rows may be far worse than the rest.
    """
    excess = measured.excess
    assert excess is not None
    total = round(-math.log2(torch.finfo(narrowest_dtype(retrial.call)).eps / 2))
    bits = f"about {excess.bits:.1f} of {total} bits are left"
    is_weight_gradient = retrial.call.phase_of(result) == "weight_grad"
    if measured.nonfinite:
        return Diagnosis("nonfinite", f"{measured.nonfinite} elements are NaN or infinite where the reference is not")
    if excess.is_integral:
        return Diagnosis("mismatch", "these whole numbers differ, and no near tie explains it")
    if retrial.options.strict and retrial.passes(result, strict=False):
        return Diagnosis("imprecise", f"it rounds more than once, which only strict=True forbids; {bits}")
    if measured.used <= 1 and measured.slope and not (measured.bias and -_TRUNCATION < measured.slope < 0):
        return Diagnosis("mismatch", f"the result is {1 + measured.slope * 2.0**-total:.6g} times the reference")
    if measured.used <= 1:
        return Diagnosis("bias", f"the error leans {measured.bias}, as truncation does; {bits}")
    if variation.startswith(SHIFTED_MEAN) and (excess.bits >= 1 or isinstance(retrial.call.op, BuiltinOp)):
        return Diagnosis("imprecise", f"{CANCELS}, as in E[x^2] - E[x]^2; {bits}")
    # A clean factor in all elements is a wrong formula, unless it is as small as truncated operands make it.
    is_narrow_sum = not excess.scale_explains or excess.scale > 0.98 or is_weight_gradient
    if excess.stagnates and not excess.place.confined and is_narrow_sum:
        return Diagnosis("imprecise", f"long sums of one sign fall short, as in a narrow accumulator; {bits}")
    if forward_bits is not None and excess.bits > forward_bits - _INHERITED_BITS and excess.outlier < _OUTLIER:
        return Diagnosis("imprecise", f"no more than the forward pass's imprecision would cause; {bits}")
    if measured.slope and _is_mostly_a_factor(excess):
        return Diagnosis("mismatch", f"the result is about {excess.scale:.4g} times the reference")
    lean = f", and leans {measured.bias}" if measured.bias else ""
    probe = _probe(retrial, result) if retrial.is_live else None
    if excess.scale == 0 and (probed := retrial.kept.get(_PROBE)) and not probed[0].get(result, torch.ones(())).any():
        return Diagnosis("mismatch", "the result is all zeros")
    persists = probe is not None and _persists(probe, excess)
    persists = persists and not (is_weight_gradient and _is_absorption(retrial, result, excess))
    if excess.scale_explains and math.isfinite(excess.scale) and (persists or (not retrial.is_live and measured.slope)):
        return Diagnosis("mismatch", f"the result is {excess.scale:.6g} times the reference")
    # Truncation errs to one side whatever the data, and in a small result that can look like a formula's error.
    if persists and not (total > _HALF_BITS > excess.bits - 3 and retrial.passes_with("tf32", result)):
        return Diagnosis("mismatch", f"the error stays when the data is rounded anew, so it is not rounding{lean}")
    is_local = not excess.place.everywhere and (
        excess.outlier > _OUTLIER or (excess.place.confined and excess.outlier > _CONFINED_OUTLIER)
    )
    if is_local and excess.only_small_ones and not excess.place.confined and probe is not None:
        return Diagnosis("imprecise", f"terms that cancel are rounded apart, where the reference keeps them; {bits}")
    if is_local and not cancels:
        return Diagnosis("mismatch", "the other elements are far better, so it is not rounding")
    if excess.bits < 1 if probe is None else _is_garbage(probe, excess, total):
        return Diagnosis("mismatch", "the result has nothing to do with the reference")
    return Diagnosis("imprecise", f"the error is noise, as from a narrower format or accumulator{lean}; {bits}")


def _is_mostly_a_factor(excess: Excess) -> bool:
    """Truncation only ever shrinks a result, and by a few percent at most."""
    is_most = 0.6 < abs(excess.scale - 1) / (TYPICAL_ROUNDING * 2.0**-excess.bits) < 2
    return is_most and not excess.scale_explains and not excess.place.confined and not 0.95 < excess.scale < 1.02


def _is_garbage(probe: Tensor, excess: Excess, total: int) -> bool:
    """Underflow in a narrower format can leave no digit either, but the probe's dO is scaled clear of it."""
    left = root_mean_square(probe)
    return left > _GARBAGE or (total > _HALF_BITS and excess.bits < 2 and left > _GARBAGE / 4)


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
