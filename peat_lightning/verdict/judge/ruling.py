"""The judge: a pure function from one case's evidence to its ruling, which is frozen."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.thresholds import COMES_BACK, LEAST_BITS_IN_DOUBT, NARROW
from peat_lightning.interpreter.compiler import Compilation
from peat_lightning.interpreter.targets import CompileFailure, advice_on, described, runs_nowhere, wanted_targets
from peat_lightning.ops.call import Call
from peat_lightning.verdict.case import Breach
from peat_lightning.verdict.findings import COMPILE_ERROR, GIVEN, NOTE, OUT_OF_TIME, STOPPING, Finding, Label, family_of
from peat_lightning.verdict.judge.aggregates import Blindness
from peat_lightning.verdict.judge.evidence import Evidence, Facts, dtypes_of
from peat_lightning.verdict.judge.excess import Excess
from peat_lightning.verdict.judge.measure import Measurement

#: Each excuses the breaches of its own name.
CONTRACT_WAIVERS = ("mutation", "refusal", "nan_lost", "stale_state", "undefined_load")
#: The kinds of finding about a result that is outside its budget. Only `explain` gives the last two.
NUMERICAL = ("mismatch", "nonfinite", "imprecise", "bias")
_HARMLESS = ("nondeterminism", "second_backward")


class Obstacle(NamedTuple):
    """Why a case could not be judged, in whole or in part."""

    words: str
    is_the_time: bool = False


NO_TIME = Obstacle(OUT_OF_TIME, is_the_time=True)
_BEYOND_THE_REFERENCE = Obstacle("the reference itself overflows or loses its digits there")


@dataclass(frozen=True)
class Ruling:
    """Plain data, so that processes can share the cases out."""

    label: Label
    findings: Sequence[Finding] = ()
    measurements: Mapping[str, Measurement] = field(default_factory=dict)
    obstacle: Obstacle | None = None
    #: Whether the kernel raised.
    is_stopped: bool = False
    #: The judged results whose answer is not all zero, and those with a budget that zeros would pass.
    informative: frozenset[str] = frozenset()
    blind: Mapping[str, Blindness] = field(default_factory=dict)
    #: Whether its faults come from `tl.dot`'s TF32 alone.
    is_due_to_tf32: bool = False
    compilations: Sequence[Compilation] = ()
    facts: Facts = Facts()  # noqa: RUF009

    @property
    def faults(self) -> list[str]:
        """The results that are outside their budgets."""
        return [name for name, measurement in self.measurements.items() if measurement.is_fault]

    @property
    def is_wrong(self) -> bool:
        return any(finding.severity in ("fail", "imprecise") for finding in self.findings)

    def used_by(self, finding: Finding) -> float:
        return self.measurements.get(finding.output or "", Measurement(0.0)).used

    def excess_of(self, finding: Finding) -> Excess | None:
        return self.measurements.get(finding.output or "", Measurement(0.0)).excess


def unjudged(label: Label, obstacle: Obstacle | str, call: Call | None = None) -> Ruling:
    """A variation that cannot be judged is only counted and named. A call that was given leaves the verdict open."""
    obstacle = Obstacle(obstacle) if isinstance(obstacle, str) else obstacle
    findings = (label.finding("unjudged", "inconclusive", obstacle.words),) * label.is_given
    return Ruling(label, findings, obstacle=obstacle, facts=Facts(dtypes=dtypes_of(call) if call else ()))


def judge(evidence: Evidence) -> Ruling:
    label, facts = evidence.label, evidence.facts
    obstacle = next((Obstacle(breach.message) for breach in evidence.breaches if breach.kind == "untried"), None)
    compiling = tuple(_of_the_compiler(evidence))
    if obstacle and label.is_given:
        findings = (*unjudged(label, obstacle).findings, *compiling)
        return Ruling(label, findings, obstacle=obstacle, facts=Facts(dtypes=facts.dtypes))
    stale = () if facts.only_updates else evidence.untouched
    breaches = [breach for breach in evidence.breaches if breach.kind != "untried"]
    breaches += [Breach("stale_state", "fwd", name, f"it never updates {name}") for name in sorted(stale)]
    # With a single key or feature the reference cancels exactly, and leaves no budget for another algebra.
    kept = {
        name: measurement
        for name, measurement in evidence.measurements.items()
        if name not in (*stale, *evidence.residues)
    }
    excused = [name for name in kept if name in evidence.control and _is_excused(kept[name], evidence.control[name])]
    unconfirmed = [
        name
        for name, fresh in evidence.fresh.items()
        if sum(measurement.is_fault for measurement in fresh) < COMES_BACK
    ]
    measurements = kept | {name: replace(kept[name], is_fault=False, excess=None) for name in (*excused, *unconfirmed)}
    return Ruling(
        label,
        (
            *(finding_for(breach, label, evidence.allowance) for breach in breaches),
            *(_fault(evidence, name) for name, measurement in measurements.items() if measurement.is_fault),
            *_notes(evidence, unconfirmed),
            *compiling,
        ),
        measurements,
        _BEYOND_THE_REFERENCE if excused else obstacle,
        is_stopped=any(breach.kind in STOPPING for breach in breaches),
        informative=frozenset(kept.keys() - {*evidence.zeros}),
        blind=evidence.blind,
        is_due_to_tf32=evidence.passes_in_ieee,
        compilations=evidence.compilations,
        facts=facts,
    )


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


def _is_excused(measurement: Measurement, control: Measurement) -> bool:
    """We chose these values. If the reference itself overflows or cancels on them, they are beyond its promise."""
    return measurement.is_fault and control.is_fault and measurement.used <= 2 * max(control.used, 1)


def _notes(evidence: Evidence, unconfirmed: Collection[str]) -> Iterator[Finding]:
    """A bug comes back on fresh data, and bad luck does not."""
    label, phases = evidence.label, evidence.facts.phases
    for name in unconfirmed:
        message = f"{evidence.measurements[name].extent} once, and not again on fresh data, so it is not counted"
        yield label.finding("unconfirmed", NOTE, message, phases[name], name)
    for name in evidence.unrepeated:
        message = f"{name} differs between two calls on the same data"
        yield label.finding("nondeterminism", NOTE, message, phases[name], name)


def _of_the_compiler(evidence: Evidence) -> Iterator[Finding]:
    """A variation may be too large for a GPU, as it may be for the kernel. Each problem is told once."""
    wanted, told = wanted_targets(evidence.allowance.allow), set[object]()
    for kernel, label, problems, _ in evidence.compilations:
        known = {target: problem for target, problem in problems.items() if problem.cause is not CompileFailure.UNKNOWN}
        if not known or (key := (kernel, *((target, problem.cause) for target, problem in known.items()))) in told:
            continue
        told.add(key)
        is_wrong = all(
            problem.cause in (CompileFailure.ERROR, CompileFailure.ASSEMBLER)
            for name, problem in known.items()
            if name in wanted
        )
        if runs_nowhere(known, wanted) and (label.is_given or is_wrong):
            breach = Breach(
                COMPILE_ERROR,
                None,
                None,
                described(kernel, known) + advice_on(known),
                None if label.is_given else "refusal",
            )
            yield finding_for(breach, label, evidence.allowance)
        else:
            yield label.finding(COMPILE_ERROR, NOTE, described(kernel, known))


def _fault(evidence: Evidence, name: str) -> Finding:
    measurement, label, untaped = evidence.measurements[name], evidence.label, evidence.untaped
    message, phase = measurement.extent + label.where, evidence.facts.phases[name]
    if untaped and not measurement.nonfinite and measurement.excess and measurement.excess.bits >= LEAST_BITS_IN_DOUBT:
        message += f", but the reference takes numbers out of torch at {untaped}, where their rounding cannot be "
        message += "followed; write that step in PyTorch ops"
        return label.finding("unjudged", "inconclusive", message, phase, name)
    return label.finding("nonfinite" if measurement.nonfinite else "mismatch", "fail", message, phase, name)
