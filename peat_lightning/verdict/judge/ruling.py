"""The judge's ruling on one case."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.thresholds import COMES_BACK, LEAST_BITS_IN_DOUBT, NARROW
from peat_lightning.ops.call import Call
from peat_lightning.profiler.context import Row
from peat_lightning.support.tensors import same_bits
from peat_lightning.verdict.case import Breach, Outcome
from peat_lightning.verdict.findings import GIVEN, NOTE, Finding, Label, family_of
from peat_lightning.verdict.judge.aggregates import Blindness, blind_results
from peat_lightning.verdict.judge.comparison import Comparison
from peat_lightning.verdict.judge.excess import Excess
from peat_lightning.verdict.judge.measure import Measurement, measured

#: Each excuses the breaches of its own name.
CONTRACT_WAIVERS = ("mutation", "refusal", "nan_lost", "stale_state")
#: The kinds of finding about a result that is outside its budget. Only `explain` gives the last two.
NUMERICAL = ("mismatch", "nonfinite", "imprecise", "bias")
_HARMLESS = ("nondeterminism", "second_backward")


@dataclass
class Ruling:
    """Plain data, so that processes can share the cases out."""

    label: Label
    findings: list[Finding] = field(default_factory=list)
    measurements: dict[str, Measurement] = field(default_factory=dict)
    #: Why it could not be judged, in whole or in part, or whether the kernel raised.
    obstacle: str | None = None
    is_stopped: bool = False
    #: The phase of each result that the call has, or would have with a backward pass.
    phases: dict[str, str] = field(default_factory=dict)
    #: The judged results whose answer is not all zero, and those with a budget that zeros would pass.
    informative: set[str] = field(default_factory=set)
    blind: dict[str, Blindness] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()
    flags: Mapping[str, str] = field(default_factory=dict)
    #: Whether the budget was replayed, whether its limits were lower bounds, and whether the call is a step in place.
    is_replayed: bool = False
    is_provisional: bool = False
    only_updates: bool = False
    #: Whether `strict=True` would pass it too. None if that was not found out.
    is_strict: bool | None = None
    never_given: tuple[str, ...] = ()
    #: The programs that Triton's interpreter ran, and whether a GPU would have multiplied in TF32.
    programs: int = 0
    has_tf32: bool = False
    rows: list[Row] = field(default_factory=list)

    @property
    def faults(self) -> list[str]:
        """The results that are outside their budgets."""
        return [name for name, measurement in self.measurements.items() if measurement.is_fault]

    @property
    def is_wrong(self) -> bool:
        return any(finding.severity in ("fail", "imprecise") for finding in self.findings)

    def used_by(self, finding: Finding) -> float:
        return self.measurements[finding.output].used if finding.output in self.measurements else 0.0

    def excess_of(self, finding: Finding) -> Excess | None:
        return self.measurements[finding.output].excess if finding.output in self.measurements else None


def unjudged(label: Label, obstacle: str, call: Call | None = None) -> Ruling:
    """A variation that cannot be judged is only counted and named. A call that was given leaves the verdict open."""
    ruling = Ruling(label, obstacle=obstacle, dtypes=_dtypes(call) if call else ())
    ruling.findings += [label.finding("unjudged", "inconclusive", obstacle)] if label.is_given else []
    return ruling


def judge(
    label: Label, outcome: Outcome, comparisons: Mapping[str, Comparison], expected: Expected, usual_sizes: Mapping = {}
) -> Ruling:
    call, breaches = expected.call, list(outcome.breaches)
    ruling = Ruling(label, dtypes=_dtypes(call), flags=outcome.flags, is_replayed=expected.is_replayed)
    ruling.phases = {n: call.phase_of(n) for n in (*expected.forms, *(o.gradient for o in call.differentiable))}
    ruling.only_updates, ruling.is_provisional = (
        not expected.outputs,
        any(c.is_provisional for c in comparisons.values()),
    )
    ruling.programs, ruling.has_tf32 = outcome.launches.programs, outcome.launches.has_tf32
    for name, comparison in comparisons.items():
        measurement, result = measured(comparison), comparison.result
        if measurement.is_fault and name in expected.updated and expected.outputs and same_bits(result, call[name]):
            breaches.append(Breach("stale_state", "fwd", name, f"it never updates {name}"))
        elif not (measurement.is_fault and _is_residue(comparison, usual_sizes.get(name, 0.0))):
            ruling.measurements[name] = measurement
            ruling.informative |= set() if expected.is_zero(name) else {name}
    ruling.findings = [finding_for(own, label, expected.allowance) for own in breaches if own.kind != "untried"]
    ruling.findings += [_fault(ruling, name, expected.untaped) for name in ruling.faults]
    ruling.is_stopped = any(breach.kind in ("refusal", "crash") for breach in breaches)
    ruling.obstacle = next((breach.message for breach in breaches if breach.kind == "untried"), None)
    if label.is_given:
        ruling.blind = {name: blind for name, blind in blind_results(expected).items() if name in comparisons}
    return unjudged(label, ruling.obstacle, call) if ruling.obstacle and label.is_given else ruling


def finding_for(breach: Breach, label: Label, allowance: Allowance) -> Finding:
    waiver = breach.waiver or (breach.kind if breach.kind in CONTRACT_WAIVERS else None)
    message, severity = breach.message, "fail"
    if waiver in allowance.allow:
        message, severity = f"{message} (allowed)", NOTE
    elif breach.kind in _HARMLESS or (breach.kind == "refusal" and family_of(label.variation_id) != GIVEN):
        severity = NOTE
    elif breach.kind in ("refusal", "unjudged"):
        severity = "inconclusive"
    finding = label.finding(breach.kind, severity, message, breach.phase, breach.output)
    return replace(finding, waivers=(waiver,)) if waiver and severity != NOTE else finding


def is_narrow(measurement: Measurement) -> bool:
    """Among thousands of comparisons, a correct kernel sometimes lands so little outside."""
    return measurement.is_fault and measurement.used <= NARROW


def reconsider(ruling: Ruling, name: str, fresh: Sequence[Measurement]) -> None:
    """A bug comes back on fresh data, and bad luck does not."""
    if sum(measurement.is_fault for measurement in fresh) < COMES_BACK:
        message = f"{ruling.measurements[name].extent} once, and not again on fresh data, so it is not counted"
        _acquit(ruling, name)
        ruling.findings.append(ruling.label.finding("unconfirmed", NOTE, message, ruling.phases[name], name))


def excuse(ruling: Ruling, name: str, control: Measurement) -> None:
    """We chose these values. If the reference itself overflows or cancels on them, they are beyond its promise."""
    if control.is_fault and ruling.measurements[name].used <= 2 * max(control.used, 1):
        _acquit(ruling, name)
        ruling.obstacle = "the reference itself overflows or loses its digits there"


def _acquit(ruling: Ruling, name: str) -> None:
    measurement = ruling.measurements[name]
    ruling.findings = [f for f in ruling.findings if f.output != name or f.kind not in (*NUMERICAL, "unjudged")]
    ruling.measurements[name] = replace(measurement, is_fault=False, excess=None)


def _fault(ruling: Ruling, name: str, untaped: str | None) -> Finding:
    measurement, label = ruling.measurements[name], ruling.label
    message = measurement.extent + label.where
    if untaped and not measurement.nonfinite and measurement.excess and measurement.excess.bits >= LEAST_BITS_IN_DOUBT:
        message += f", but the reference takes numbers out of torch at {untaped}, where their rounding cannot be "
        message += "followed; write that step in PyTorch ops"
        return label.finding("unjudged", "inconclusive", message, ruling.phases[name], name)
    kind = "nonfinite" if measurement.nonfinite else "mismatch"
    return label.finding(kind, "fail", message, ruling.phases[name], name)


def _is_residue(comparison: Comparison, usual_size: float) -> bool:
    """With a single key or feature the reference cancels exactly, and leaves no budget for another algebra."""
    expected, result = comparison.expected, comparison.result
    is_comparable = usual_size and result.is_floating_point() and expected.call.input.numel()
    if not (is_comparable and expected.is_zero(comparison.name)):
        return False
    return float(result.abs().max()) <= math.sqrt(expected.unit) * usual_size


def _dtypes(call: Call) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in (call.autocast, *call.dtypes) if dtype))
