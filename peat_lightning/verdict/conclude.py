"""From the rulings on all cases to one verdict. It says what was not judged, and lets no pass rest on nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.faults.strike import PHASES
from peat_lightning.interpreter.targets import TARGETS, CompileFailure
from peat_lightning.support.messages import counted
from peat_lightning.verdict.coverage import KernelCoverage
from peat_lightning.verdict.findings import (
    DEFAULT_FAMILIES,
    GIVEN,
    NOTE,
    SEVERITIES,
    Finding,
    Label,
    family_of,
)
from peat_lightning.verdict.judge.ruling import NUMERICAL, Ruling
from peat_lightning.verdict.printing import grouped
from peat_lightning.verdict.variations.launches import REVERSED, TUNING
from peat_lightning.verdict.verdict import Verdict

INTERPRETED = ", in Triton's interpreter"
_STRIDES = "to fix it: use the strides, or call .contiguous() on each input, and on the incoming gradient (dO)"


def conclude(
    name: str, rulings: Sequence[Ruling], allowance: Allowance, device: torch.device, others: Iterable[Finding] = ()
) -> Verdict:
    """`others` are findings that belong to no one case."""
    ranked = [(finding, ruling) for ruling in rulings for finding in ruling.findings]
    ranked.sort(key=lambda pair: (pair[0].variation_id != GIVEN, pair[0].phase != "fwd", -pair[1].used_by(pair[0])))
    findings = _distinct([*(finding for finding, _ in ranked), *others])
    coverage = _coverage(rulings, allowance, device)
    if not coverage.elements and all(finding.severity == NOTE for finding in findings):
        findings.append(Label().finding("untested", "inconclusive", "no element was judged"))
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    maps = {
        _map_title(finding): excess.error_map
        for finding, ruling in ranked
        if finding in findings and finding.kind in NUMERICAL and (excess := ruling.excess_of(finding))
    }
    rows = [row for ruling in rulings for row in ruling.facts.rows]
    title = f"{name} {' and '.join(coverage.dtypes)}" + INTERPRETED * coverage.interpreted
    verdict = Verdict(name, findings, coverage, title, (), rows, maps)
    return replace(verdict, hints=tuple(_hints(verdict, rulings)))


def _distinct(findings: Sequence[Finding]) -> list[Finding]:
    """What a layer's given call shows is not repeated for its variations, unless one shows something worse."""

    def problem(finding: Finding) -> tuple[object, ...]:
        return finding.layer, finding.kind in NUMERICAL or finding.kind, finding.phase, finding.output

    given = {(problem(finding), finding.severity) for finding in findings if finding.variation_id == GIVEN}
    return [
        finding
        for finding in dict.fromkeys(findings)
        if finding.variation_id == GIVEN
        or not any((problem(finding), worse) in given for worse in SEVERITIES[: SEVERITIES.index(finding.severity) + 1])
    ]


def _map_title(finding: Finding) -> str:
    title = f"{finding.output}" + (f" of {finding.layer}" if finding.layer else "")
    title += f", step {finding.step}" if finding.step is not None else ""
    return title + (f", {finding.variation}" if finding.variation_id != GIVEN else "")


def _informative(ruling: Ruling) -> frozenset[str]:
    """A recording can wait for a later step, so there only the calls themselves count."""
    return ruling.informative if ruling.label.is_given or ruling.label.step is None else frozenset()


def blind_findings(rulings: Sequence[Ruling]) -> Iterator[Finding]:
    """A result that is wholly blind in all of a layer's calls cannot pass."""
    calls = Counter(ruling.label.layer for ruling in rulings if ruling.label.is_given and ruling.measurements)
    total = Counter((r.label.layer, name) for r in rulings for name, blind in r.blind.items() if blind.is_total)
    first = {(ruling.label.layer, name): ruling for ruling in reversed(rulings) for name in reversed([*ruling.blind])}
    for (layer, name), ruling in reversed(first.items()):
        message = (
            f"{name} is not judged {ruling.blind[name].place}, where rounding alone could change every digit of "
            "the reference, "
        )
        message += "as in a row that a huge mask hides whole"
        severity = "inconclusive" if total[layer, name] >= calls[layer] else NOTE
        yield ruling.label.finding("blind", severity, message, ruling.facts.phases[name], name)


def untested_results(rulings: Sequence[Ruling], *, backward: bool) -> Iterator[Finding]:
    """Nothing wrong was seen in these, but nor were they judged."""
    yield from blind_findings(rulings)
    given = [ruling for ruling in rulings if ruling.label.is_given]
    phases = {name: ruling.facts.phases[name] for ruling in given for name in ruling.measurements}
    informative = {(ruling.label.layer, name) for ruling in rulings for name in _informative(ruling)}
    zeros = sorted(phases.keys() - {name for _, name in informative})
    is_recorded = any(ruling.label.step is not None for ruling in given)
    for name in zeros:
        where = (
            "in every call, so a bug would not show; record later steps" if is_recorded else "here, which shows little"
        )
        severity = "inconclusive" if is_recorded or len(zeros) == len(phases) else NOTE
        yield Label().finding("untested", severity, f"{name} is all zeros {where}", phases[name], name)
    for layer, name in dict.fromkeys((ruling.label.layer, name) for ruling in given for name in ruling.measurements):
        if name not in zeros and (layer, name) not in informative:
            message = f"{name} is all zeros in every call of this layer, so a bug would not show"
            yield Label(layer=layer).finding("untested", NOTE, message, phases[name], name)
    is_explained = any(finding.severity != NOTE for ruling in rulings for finding in ruling.findings)
    is_forward = set(phases.values()) == {"fwd"} and not any(ruling.facts.only_updates for ruling in given)
    if backward and is_forward and not is_explained:
        message = "no gradient was judged; pass backward=False to judge the forward pass alone"
        yield Label().finding("untested", "inconclusive", message)


def _coverage(rulings: Sequence[Ruling], allowance: Allowance, device: torch.device) -> KernelCoverage:
    given, varied = ([r for r in rulings if r.label.is_given is wanted] for wanted in (True, False))
    tested = {ruling.facts.phases[name] for ruling in rulings for name in _informative(ruling)}
    possible = {"fwd", *(phase for ruling in rulings for phase in ruling.facts.phases.values())}
    stopped = [ruling.label.variation for ruling in varied if ruling.is_stopped and not ruling.is_wrong]
    tried = [r.label.variation for r in varied if r.is_wrong or not (r.is_stopped or r.obstacle)]
    untried = {r.label.variation: r.obstacle for r in varied if r.obstacle and r.label.variation not in tried + stopped}
    refused, unjudged = sum(r.is_stopped for r in given), sum(r.obstacle is not None for r in given)
    judged, layers = len(given) - refused - unjudged, len({r.label.layer for r in given} - {None})
    strict = {ruling.facts.is_strict for ruling in given if ruling.measurements}
    compiled = [compilation for ruling in given for compilation in ruling.compilations if compilation.case.is_given]
    recorded = f"{judged} of {len(given)} recorded calls judged in {layers} layers, {refused} refused"
    lone = f"the given call was {'judged' if judged else 'judged in part' if tested else 'not judged'}"
    return KernelCoverage(
        calls=len(given),
        judged=judged,
        refused=refused,
        unjudged=unjudged,
        elements=sum(measurement.elements for ruling in given for measurement in ruling.measurements.values()),
        layers=layers,
        phases=tuple(phase for phase in PHASES if phase in tested),
        untested=tuple(phase for phase in PHASES if phase in possible - tested),
        dtypes=tuple(dict.fromkeys(dtype for ruling in given for dtype in ruling.facts.dtypes)),
        device=device.type,
        variations=tuple(dict.fromkeys(tried)),
        refused_variations=tuple(dict.fromkeys(stopped)),
        untried_variations={name: obstacle.words for name, obstacle in untried.items()},
        out_of_time=sum(obstacle.is_the_time for obstacle in untried.values()),
        allowed=allowance.allow,
        estimated=any(ruling.facts.is_replayed for ruling in given),
        budget_used=max((m.used for ruling in given for m in ruling.measurements.values()), default=0.0),
        is_upper_bound=any(ruling.facts.is_provisional for ruling in given),
        strict=True if allowance.strict or strict == {True} else False if False in strict else None,
        never_given=tuple(dict.fromkeys(name for ruling in given for name in ruling.facts.never_given)),
        interpreted=any(ruling.facts.programs for ruling in rulings),
        scope=(recorded if layers else lone if len(given) < 2 else f"{judged} of {len(given)} examples judged",),
        compiled_for=tuple(
            target for target in TARGETS if compiled and all(target not in c.problems for c in compiled)
        ),
        left_out=tuple(dict.fromkeys(_not_compiled(given))),
    )


def _not_compiled(given: Sequence[Ruling]) -> Iterator[str]:
    compilations = [compilation for ruling in given for compilation in ruling.compilations]
    problems = (
        item for compilation in compilations if compilation.case.is_given for item in compilation.problems.items()
    )
    reasons = {
        name: problem.message if problem.cause is CompileFailure.UNKNOWN else "it does not compile there"
        for name, problem in problems
    }
    yield from (f"{' and '.join(names)} ({reasons[names[0]]})" for names in grouped(reasons, reasons.get))
    if missing := sum(compilation.missing for compilation in compilations):
        yield f"whether {counted(missing, 'more launch setting')} would compile (out of time; give more seconds)"
    if not compilations and any(ruling.facts.programs for ruling in given):
        yield "whether it compiles (that needs os.fork)"


def _hints(verdict: Verdict, rulings: Sequence[Ruling]) -> Iterator[str]:
    faults, coverage = [finding for finding in verdict.findings if finding.severity != NOTE], verdict.coverage
    if flags := {
        flag: None for r in rulings for flag, precision in r.facts.flags.items() if precision in verdict.waivers
    }:
        yield f"PyTorch's own kernels may use that precision while this flag is on: {', '.join(flags)}"
    if "tf32" in verdict.waivers and coverage.device == "cuda":
        yield 'Triton\'s tl.dot uses TF32 unless it is given input_precision="ieee"'
    varied = [finding for finding in faults if family_of(finding.variation_id) != GIVEN]
    if any(finding.variation_id == TUNING for finding in varied):
        yield "a kernel that adds to its output or changes an input needs reset_to_zero= or restore_value= in autotune"
    if any(REVERSED in finding.variation_id for finding in varied):
        yield "a GPU runs programs in any order, so none may read or overwrite what another writes"
    if any(
        family_of(f.variation_id) == "layout" and f.kind in ("mismatch", "nonfinite", "out_of_bounds") for f in varied
    ):
        given = any(family_of(finding.variation_id) == GIVEN and finding.kind in NUMERICAL for finding in faults)
        yield from [_STRIDES] * (not given)
    if varied and len(varied) == len(faults):
        yield f"to rerun only the worst case, pass vary={varied[0].variation_id!r}"
        if "launch" not in (families := {family_of(finding.variation_id) for finding in varied}):
            rest = [family for family in DEFAULT_FAMILIES if family not in families]
            refuse = "reject them with an assert in its forward pass, or " * any(
                finding.phase == "fwd" for finding in faults
            )
            yield f"if the kernel need not support such calls, {refuse}pass vary={rest or False!r}"
    recorded = [f for f in faults if f.kind in NUMERICAL and f.variation_id == GIVEN and f.step is not None]
    if recorded := [finding for finding in recorded if finding.kind != "nonfinite"]:
        yield from _signature(verdict, recorded)


def _signature(verdict: Verdict, faults: Sequence[Finding]) -> Iterator[str]:
    """The paper's Detector needs scores from a run's many steps."""
    from peat_lightning.detector import FP16, signatures

    rows = verdict.profile[verdict.profile["layer"].isin({finding.layer for finding in faults})]
    for row in signatures(rows).head(1).itertuples() if len(rows := rows[rows["output"] == faults[0].output]) else ():
        reason = row.reason
        if row.signature == FP16 and faults[0].kind == "mismatch":
            reason += ", so its scores alone would take this for a loss of precision"
        yield f"the paper's signature for {faults[0].output}: {row.signature} ({reason})"
