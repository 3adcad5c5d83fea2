"""Explains the faults in one layer's rulings, and finds the waivers that would admit them."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from peat_lightning.budgets.allowance import precision_name
from peat_lightning.budgets.expected import narrowest_dtype
from peat_lightning.budgets.thresholds import SLIGHT
from peat_lightning.support.deadline import OutOfTime, time_limit
from peat_lightning.support.messages import one_line
from peat_lightning.support.progress import doing
from peat_lightning.support.tensors import is_real
from peat_lightning.verdict.case import Case
from peat_lightning.verdict.crashes import DeviceError
from peat_lightning.verdict.examine import Rerun
from peat_lightning.verdict.explain.diagnosis import SHIFTED_MEAN, Diagnosis, Earlier, diagnose
from peat_lightning.verdict.findings import GIVEN, NOTE, OUT_OF_TIME, Finding
from peat_lightning.verdict.judge.measure import Measurement
from peat_lightning.verdict.judge.ruling import Ruling
from peat_lightning.verdict.variations.launches import TUNING
from peat_lightning.verdict.variations.watching import filters_in

_MOST_WAIVER_TRIALS = 6
#: A product of two such numbers is denormal in FP32.
_TINY = 1e-19
_IN_TF32 = 'NVIDIA\'s GPUs cut the FP32 operands of tl.dot to TF32; with input_precision="ieee" it passes'


@dataclass
class _Fault:
    case: Case
    ruling: Ruling
    #: The finding as the judge gave it, and as it is worded so far.
    original: Finding
    finding: Finding

    @property
    def name(self) -> str:
        return str(self.finding.output)

    @property
    def measurement(self) -> Measurement:
        return self.ruling.measurements[self.name]

    def amend(self, **fields: Any) -> None:
        self.finding = replace(self.finding, **fields)


def explain(faulty: Sequence[tuple[Case, Ruling]], seconds: float) -> list[Ruling]:
    """The same rulings in more words. `seconds` begin once the given calls are explained."""
    faults = [
        _Fault(case, ruling, finding, finding)
        for case, ruling in faulty
        for finding in ruling.findings
        if finding.kind in ("mismatch", "nonfinite") and finding.output in ruling.faults
    ]
    faults.sort(key=_order)
    explainer, given = _Explainer(), sum(fault.ruling.label.is_given for fault in faults)
    for fault in faults[:given]:
        _look_into(fault, explainer)
    with time_limit(time.monotonic() + seconds):
        for fault in faults[given:]:
            _look_into(fault, explainer)
    waivers = _waivers(faults, explainer)
    worded = {id(fault.original): replace(fault.finding, waivers=waivers) for fault in faults}
    return [replace(ruling, findings=tuple(worded.get(id(f), f) for f in ruling.findings)) for _, ruling in faulty]


def _look_into(fault: _Fault, explainer: "_Explainer") -> None:
    """An error of ours in here costs some words, and never the verdict."""
    doing(f"looking for the cause in {fault.name}")
    try:
        explainer.explain(fault)
    except DeviceError:
        raise
    except (Exception, OutOfTime) as error:
        why = f"{OUT_OF_TIME}; give more seconds" if isinstance(error, OutOfTime) else one_line(error)[:200]
        fault.amend(message=f"{fault.finding.message}: its cause could not be looked into ({why})")


def _waivers(faults: Sequence[_Fault], explainer: "_Explainer") -> tuple[str, ...]:
    try:
        return explainer.waivers(faults)
    except DeviceError:
        raise
    except Exception:
        return ()


def _order(fault: _Fault) -> tuple[object, ...]:
    """Later diagnoses build on those of the given call, of a shifted mean, and of a case's forward pass."""
    label = fault.ruling.label
    is_shifted = label.variation_id.startswith(SHIFTED_MEAN)
    return not label.is_given, not is_shifted, label.variation_id, fault.finding.phase != "fwd", label.call


class _Explainer:
    def __init__(self) -> None:
        self._rerun: Rerun | None = None
        self._diagnoses: dict[str, list[Diagnosis]] = {}
        #: By result, the given call's fault. By variation, the bits that an imprecise forward pass has left.
        self._given: dict[str, _Fault] = {}
        self._forward_bits: dict[str, float] = {}

    def explain(self, fault: _Fault) -> None:
        label, measurement, earlier = fault.ruling.label, fault.measurement, self._diagnoses.setdefault(fault.name, [])
        given = self._given.setdefault(fault.name, fault) if label.is_given else self._given.get(fault.name)
        if given and given is not fault and given.finding.severity == "fail":
            return
        if fault.ruling.is_due_to_tf32:
            diagnosis = Diagnosis("imprecise", _IN_TF32)
        elif given and given is not fault and _is_the_same_loss(measurement, given.measurement):
            diagnosis = Diagnosis(given.finding.kind, "as in the given call")
        elif label.variation_id == TUNING:
            diagnosis = Diagnosis("mismatch", "the autotuner's timing runs left their output in the result")
        else:
            bits = self._forward_bits.get(label.variation_id, self._forward_bits.get(GIVEN))
            known = Earlier(
                bits if fault.finding.phase != "fwd" else None, any(measurement.cancels for measurement in earlier)
            )
            earlier.append(diagnosis := diagnose(self._rerun_of(fault), fault.name, measurement, known))
        if fault.finding.phase == "fwd" and diagnosis.kind == "imprecise" and measurement.excess:
            self._forward_bits[label.variation_id] = measurement.excess.bits
        is_resized = (
            re.search("size.(longer|wider)", label.variation_id) and self._rerun and self._rerun.case is fault.case
        )
        sizes = f", for {self._rerun.call.describe()}" if is_resized and self._rerun else ""
        severity = "imprecise" if diagnosis.is_imprecise else "fail"
        message = f"{fault.finding.message}{sizes}: {diagnosis.cause}"
        fault.amend(kind=diagnosis.kind, severity=severity, message=message)

    def waivers(self, faults: Sequence[_Fault]) -> tuple[str, ...]:
        """The mildest that admits the given call's faults and the worst of the others."""
        others = (
            f for fault in faults for f in fault.ruling.findings if f.kind not in ("mismatch", "imprecise", "bias")
        )
        if not faults or any(finding.severity != NOTE and not finding.waivers for finding in others):
            return ()
        ranked = sorted(faults, key=lambda fault: (not fault.ruling.label.is_given, -fault.measurement.used))
        given = sum(fault.ruling.label.is_given for fault in faults)
        trials, allowed = ranked[: min(given, _MOST_WAIVER_TRIALS) + _MOST_WAIVER_TRIALS], faults[0].case.allowance
        for waivers in _plausible_waivers(self._rerun_of(ranked[0]), ranked[0].ruling):
            narrows = replace(allowed, allow=(*allowed.allow, *waivers)).precision != allowed.precision
            passes = (self._rerun_of(trial).passes(trial.name, *waivers, needs_products=narrows) for trial in trials)
            if not {*waivers} & {*allowed.allow} and all(passes):
                return waivers
        return ()

    def _rerun_of(self, fault: _Fault) -> Rerun:
        if self._rerun is None or self._rerun.case is not fault.case:
            self._rerun = None  # one call's tensors at a time
            self._rerun = Rerun(fault.case)
        return self._rerun


def _is_the_same_loss(varied: Measurement, given: Measurement) -> bool:
    """No worse than the given call, in its worst element and over all. Anything worse gets a diagnosis of its own."""
    if varied.excess is None or given.excess is None:
        return False
    slack = 2 if varied.elements > 8 else 4  # a few elements have no others to average their roundings with
    keeps_bits = varied.used <= SLIGHT or varied.excess.bits > max(given.excess.bits - slack, 2)
    return varied.used < 4 * max(given.used, 1) and keeps_bits


def _plausible_waivers(rerun: Rerun, ruling: Ruling) -> list[tuple[str, ...]]:
    """The mildest first."""
    call = rerun.call
    tensors = [t for t in (*call.tensors.values(), *call.grad_outputs.values()) if is_real(t)]
    has_tiny = any(t.dtype == torch.float16 or bool(((t != 0) & (t.abs() < _TINY)).any()) for t in tensors)
    others = ["flush_denormals"] * (has_tiny or call.autocast == torch.float16)
    others += ["winograd"] * bool(filters_in(call))
    has_fp8 = any(dtype.itemsize == 1 for dtype in call.dtypes)
    precisions = ["bf16", "fp8_e4m3"] if has_fp8 else [precision_name(narrowest_dtype(call)) or "tf32"]
    precisions = list(dict.fromkeys([*precisions, *ruling.facts.flags.values()]))
    return [*((waiver,) for waiver in others + precisions), *product(precisions, others)]
