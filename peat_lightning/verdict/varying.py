"""Runs the kernel on a call's variations, and keeps a correct kernel from being accused by one."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import run
from peat_lightning.support.messages import PeatError
from peat_lightning.verdict.blindness import WITHOUT_BLIND_ROWS, without_blind_rows
from peat_lightning.verdict.crashes import Breach
from peat_lightning.verdict.examination import POISONED, RECORDED, REPEAT, Examination, Examiner
from peat_lightning.verdict.kernels import Kernel, misfit
from peat_lightning.verdict.measure import measure
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.reference import Reference
from peat_lightning.verdict.references import reference_for
from peat_lightning.verdict.subjects import Subject
from peat_lightning.verdict.trial import Procedure, Trial, once, run_kernel
from peat_lightning.verdict.variations import variations_of
from peat_lightning.verdict.variations.settings import never_given
from peat_lightning.verdict.variations.sizes import cropped
from peat_lightning.verdict.variations.values import TIES
from peat_lightning.verdict.variations.variation import Judged, Variation

CROPPED = "a cropped copy"


def examine(kernel: Kernel, subject: Subject, options: Options, *, vary: bool) -> Examination:
    examiner = Examiner(kernel, subject, options)
    if examiner.examine_as_given() and vary and options.vary:
        _Varier(examiner).run()
    return examiner.found


def call_again(subject: Subject, found: Examination, options: Options, name: str) -> tuple[Call, Procedure]:
    """A variation's call, made anew from its name."""
    call = subject.load()
    call = call.but(constants=call.constants | found.constants)
    if name in (RECORDED, REPEAT, POISONED):
        return call, once
    if name == WITHOUT_BLIND_ROWS:
        return without_blind_rows(reference_for(call, options)) or call, once
    small = call if found.was_refused(CROPPED) else cropped(call)
    variation = next((v for v in variations_of(small, options.vary) if v.name == name), None)
    return (variation.make() or small, variation.procedure) if variation else (small, once)


def options_for(variation: str, family: str | None, call: Call, options: Options) -> Options:
    """Extreme values bring out what costs training nothing: FP32's denormals flushed, and a rounded log-sum-exp."""
    if family != "value":
        return options
    flushing = () if torch.float16 in (*call.dtypes, call.autocast) else ("flush_denormals",)
    return replace(options, allow=(*options.allow, *flushing), backward_stable=not variation.startswith(TIES))


def _expanded(call: Call) -> set[str]:
    return {name for name, tensor in call.tensors.items() if tensor.numel() > 1 and 0 in tensor.stride()}


class _Varier:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner, self._found, self._options = examiner, examiner.found, examiner.options
        self._call = cropped(examiner.call)
        self._reference: Reference | None = examiner.reference
        self._known = examiner.first.results
        if self._call is not examiner.call:
            self._reference = self._reference_for(self._call, self._options)
            copy = Variation(CROPPED, lambda: None)
            trial = self._try(copy, self._call, self._reference) if self._reference else None
            if trial is None or trial.stopped:  # it takes only the sizes that it was given
                self._call, self._reference = examiner.call, examiner.reference
            else:
                self._known = trial.results

    def run(self) -> None:
        (positional, keywords), kernel = self._call.form, self._examiner.kernel
        for name in never_given(self._call) if "option" in self._options.vary else ():
            if name in self._call.arguments or not misfit(kernel, len(positional), (*keywords, name)):
                self._found.never_given.append(name)
        for variation in variations_of(self._call, self._options.vary):
            if (call := variation.make()) is None or self._is_beyond_promise(call):
                continue
            if variation.judged is Judged.FOR_NAN:
                self._follow_nan(variation, call)
            elif variation.judged is Judged.AS_BEFORE and self._reference:
                self._try(variation, call, self._reference, known=self._known)
            elif reference := self._reference_for(
                call, options_for(variation.name, variation.family, call, self._options)
            ):
                self._try(variation, call, reference)

    def _is_beyond_promise(self, call: Call) -> bool:
        """An option that the kernel lacks, another filter than a transform is built for, or nowhere to write."""
        form, given = call.form, self._call
        if "mutation" in self._options.allow and _expanded(call) - _expanded(given):
            return True
        if "winograd" in self._options.allow and isinstance(call.op, Conv):
            return bool(call["weight"].shape[2:] != given["weight"].shape[2:])
        return form != given.form and bool(misfit(self._examiner.kernel, len(form.positional), form.keywords))

    def _reference_for(self, call: Call, options: Options) -> Reference | None:
        try:
            reference = reference_for(call, options)
            is_number = not any(map(reference.has_nan, reference.forms))
            return reference if is_number and not reference.obstacle else None
        except (PeatError, RuntimeError, ValueError):  # random now, or without a backward pass for this call
            return None

    def _try(self, variation: Variation, call: Call, reference: Reference, known: Results | None = None) -> Trial:
        """NaN in fresh memory takes torch's deterministic mode, in which a kernel may go another way. So both run."""
        name, found, breaches = variation.name, self._found, len(self._found.breaches)
        for poison in (False,) if variation.is_large else (True, False):
            family = variation.family or "size"
            trial = self._examiner.run(name, call, reference, family, procedure=variation.procedure, poison=poison)
            found.judge(name, trial.results, reference, known)
            known = trial.results
            if self._failing(variation, call, reference, trial) or trial.stopped:
                break
        found.breaches[breaches:] = dict.fromkeys(found.breaches[breaches:])
        return trial

    def _failing(self, variation: Variation, call: Call, reference: Reference, trial: Trial) -> bool:
        name, found = variation.name, self._found
        failing = [result for result in trial.results if (m := found.measurements.get((name, result))) and m.excess]
        for result in [result for result in failing if self._is_residue(trial.results[result], result, reference)]:
            failing.remove(result)
            del found.measurements[name, result]
        if failing and not isinstance(call.op, BuiltinOp):
            self._dismiss_what_the_reference_shares(variation, failing, call, reference)
        return any((name, result) in found.measurements for result in failing)

    def _is_residue(self, result: Tensor, name: str, reference: Reference) -> bool:
        """With a single key or feature the reference cancels exactly, and leaves no budget for another algebra."""
        usual = self._examiner.reference
        if name not in usual.forms or not reference.is_zero(name) or not result.is_floating_point():
            return False
        return float(result.abs().max()) <= math.sqrt(reference.unit) * usual.size(name)

    def _dismiss_what_the_reference_shares(
        self, variation: Variation, failing: list[str], call: Call, reference: Reference
    ) -> None:
        """We chose these values. If the reference itself overflows or cancels on them, they are beyond its promise."""
        name, own = variation.name, run_kernel(call.op.function, call, reference, procedure=variation.procedure).results
        for result in (result for result in failing if result in own):
            theirs = measure(own[result], result, reference)
            if theirs.excess and self._found.measurements[name, result].used <= 2 * max(theirs.used, 1):
                del self._found.measurements[name, result]

    def _follow_nan(self, variation: Variation, call: Call) -> None:
        """Loss scaling relies on a NaN coming through."""
        try:
            expected = run(call.to(torch.float32) if isinstance(call.op, BuiltinOp) else call)
        except Exception:  # the reference refuses a NaN
            return
        assert self._reference is not None
        for name, result in self._examiner.run(variation.name, call, self._reference, variation.family).results.items():
            if name in expected and expected[name].isnan().any() and result.float().isfinite().all():
                breach = Breach("nan_lost", self._found.phase_of(name), name, f"the NaN does not reach {name}")
                self._found.breaches.append((variation.name, breach))
