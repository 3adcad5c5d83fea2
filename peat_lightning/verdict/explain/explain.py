"""Explains the faults in one layer's rulings, and finds the waivers that would admit them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from peat_lightning.budgets.allowance import precision_name
from peat_lightning.budgets.expected import narrowest_dtype
from peat_lightning.budgets.thresholds import SLIGHT
from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.support.messages import one_line
from peat_lightning.support.progress import doing
from peat_lightning.support.tensors import is_real
from peat_lightning.verdict.case import Case
from peat_lightning.verdict.crashes import DeviceError
from peat_lightning.verdict.examine import Rerun
from peat_lightning.verdict.explain.diagnosis import SHIFTED_MEAN, Diagnosis, Earlier, diagnose
from peat_lightning.verdict.findings import GIVEN, NOTE, Finding
from peat_lightning.verdict.judge.measure import Measurement
from peat_lightning.verdict.judge.ruling import Ruling
from peat_lightning.verdict.variations.launches import TUNING

_MOST_WAIVER_TRIALS = 6
#: A product of two such numbers is denormal in FP32.
_TINY = 1e-19


class _Fault(NamedTuple):
    case: Case
    ruling: Ruling
    #: The finding's place in the ruling.
    position: int

    @property
    def finding(self) -> Finding:
        return self.ruling.findings[self.position]

    @property
    def name(self) -> str:
        return str(self.finding.output)

    @property
    def measurement(self) -> Measurement:
        return self.ruling.measurements[self.name]

    def amend(self, **fields: Any) -> None:
        self.ruling.findings[self.position] = replace(self.finding, **fields)


def explain(faulty: Sequence[tuple[Case, Ruling]]) -> None:
    """An error of ours in here costs some words, and never the verdict."""
    faults = [
        _Fault(case, ruling, position)
        for case, ruling in faulty
        for position, finding in enumerate(ruling.findings)
        if finding.kind in ("mismatch", "nonfinite") and finding.output in ruling.faults
    ]
    faults.sort(key=_order)
    explainer = _Explainer()
    for fault in faults:
        doing(f"looking for the cause in {fault.name}")
        try:
            explainer.explain(fault)
        except DeviceError:
            raise
        except Exception as error:
            cause = f"its cause could not be looked into ({one_line(error)[:200]})"
            fault.amend(message=f"{fault.finding.message}: {cause}")
    try:
        waivers = explainer.waivers(faults)
    except DeviceError:
        raise
    except Exception:
        return
    for fault in faults:
        fault.amend(waivers=waivers)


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
        if given and given is not fault and _is_the_same_loss(measurement, given.measurement):
            diagnosis = Diagnosis(given.finding.kind, "as in the given call")
        elif label.variation_id == TUNING:
            diagnosis = Diagnosis("mismatch", "the autotuner's timing runs left their output in the result")
        else:
            bits = self._forward_bits.get(label.variation_id, self._forward_bits.get(GIVEN))
            known = Earlier(bits if fault.finding.phase != "fwd" else None, any(own.cancels for own in earlier))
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
        others = (f for own in faults for f in own.ruling.findings if f.kind not in ("mismatch", "imprecise", "bias"))
        if not faults or any(finding.severity != NOTE and not finding.waivers for finding in others):
            return ()
        ranked = sorted(faults, key=lambda fault: (not fault.ruling.label.is_given, -fault.measurement.used))
        given = sum(fault.ruling.label.is_given for fault in faults)
        trials, allowed = ranked[: min(given, _MOST_WAIVER_TRIALS) + _MOST_WAIVER_TRIALS], faults[0].case.allowance
        for waivers in _plausible_waivers(self._rerun_of(ranked[0]), ranked[0].ruling):
            narrows = replace(allowed, allow=(*allowed.allow, *waivers)).precision != allowed.precision
            passes = (self._rerun_of(own).passes(own.name, *waivers, needs_products=narrows) for own in trials)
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
    others += ["winograd"] * isinstance(call.op, Conv)
    has_fp8 = any(own.itemsize == 1 for own in call.dtypes)
    precisions = ["bf16", "fp8_e4m3"] if has_fp8 else [precision_name(narrowest_dtype(call)) or "tf32"]
    precisions = list(dict.fromkeys([*precisions, *ruling.flags.values()]))
    return [*((waiver,) for waiver in others + precisions), *product(precisions, others)]
