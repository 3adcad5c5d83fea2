"""From the verdicts on a model's parts to one verdict."""

from dataclasses import replace

from torch import nn

from peat_lightning.faults.strike import PHASES
from peat_lightning.support.messages import listing
from peat_lightning.verdict.examination import RECORDED
from peat_lightning.verdict.models.judging import is_too_deep
from peat_lightning.verdict.models.model_verdict import ModelVerdict
from peat_lightning.verdict.models.parts import Part
from peat_lightning.verdict.models.sides import Side, is_compiled
from peat_lightning.verdict.models.visits import Visit, Watcher, common
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.verdict import NOTE, SEVERITIES, Coverage, Finding, Verdict

_WRONG = ("fail", "imprecise")
_GAPS = ("blind", "unjudged", "refusal")


class Outcome:
    def __init__(self, reference: Watcher, changed: Side) -> None:
        self.reference, self.changed = reference, changed
        self.root: Visit | None = None
        #: Those that belong to no part.
        self.findings: list[Finding] = []
        self.modules: dict[Visit, Verdict] = {}
        self.classes: dict[str, str] = {}
        self.whole: Verdict | None = None
        self.saw_whole = False
        #: Whether something else needed a dO that a module wrote over.
        self.harms = False
        #: The constant parameters that were given other values.
        self.moved: list[str] = []

    def add(self, part: Part, verdict: Verdict | None) -> None:
        if part.is_whole:
            self.whole, self.saw_whole = verdict, True
        elif verdict is not None:
            self.modules[part.visit], self.classes[part.visit.name] = verdict, verdict.op
        doubtful = [child for child in part.inside if child.is_doubtful and self.is_wrong(child)]
        if doubtful and self.is_wrong(part.visit):
            del self.modules[part.visit]
        elif doubtful and not part.is_whole and (verdict is None or verdict.status == "pass"):
            for child in doubtful:  # its parent makes up for it, as when a norm's weight is folded into the next layer
                del self.modules[child]

    def is_wrong(self, visit: Visit) -> bool:
        return visit in self.modules and _is_wrong(self.modules[visit])

    @property
    def has_blamed(self) -> bool:
        return any(map(_is_wrong, self.modules.values()))

    @property
    def overwriters(self) -> set[nn.Module]:
        return {v.module for v, verdict in self.modules.items() if any(f.kind == "mutation" for f in verdict.findings)}

    @property
    def whole_passes(self) -> bool:
        return self.saw_whole and (self.whole is None or not any(f.kind != "mutation" for f in self.whole.findings))


def _is_wrong(verdict: Verdict) -> bool:
    return any(finding.severity in _WRONG and finding.kind != "mutation" for finding in verdict.findings)


def summarise(outcome: Outcome, options: Options) -> ModelVerdict:
    left_out = _left_out(outcome)
    findings = [*outcome.findings, *_of_modules(outcome), *_of_whole(outcome), *left_out.values()]
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    verdicts = [*outcome.modules.values(), *filter(None, [outcome.whole])]
    gaps = [
        f"{'the whole' if f.layer is None else f.layer or 'the root'} ({f.kind} in part)"
        for f in findings
        if f.kind in _GAPS
    ]
    waivers = [verdict._waivers for verdict in outcome.modules.values() if _is_wrong(verdict)]
    waivers = [tuple(waiver for waiver in own if waiver != "mutation") for own in waivers]
    return ModelVerdict(
        type(outcome.reference.side.model).__name__,
        findings,
        _coverage(verdicts, len(outcome.classes), options),
        [row for verdict in outcome.modules.values() for row in verdict._rows],
        tuple(dict.fromkeys(waiver for own in waivers for waiver in own)) if all(waivers) else (),
        {
            f"{visit.name or verdict.op}: {title}": error_map
            for visit, verdict in outcome.modules.items()
            for title, error_map in verdict._error_maps.items()
        },
        _flags=tuple(dict.fromkeys(flag for verdict in verdicts for flag in verdict._flags)),
        _classes=outcome.classes,
        _covered=_covered(outcome, options),
        _left_out=(*left_out, *list(dict.fromkeys(gaps))[:3]),
    )


def _of_modules(outcome: Outcome) -> list[Finding]:
    """If the whole passes, it has judged what a module left."""
    notes = (*_GAPS * (outcome.whole_passes or outcome.has_blamed), *["mutation"] * (not outcome.harms))
    findings = (finding for verdict in outcome.modules.values() for finding in verdict.findings)
    findings = (_with_harm(f) if f.kind == "mutation" and outcome.harms else f for f in findings)
    return [replace(finding, severity=NOTE) if finding.kind in notes else finding for finding in findings]


def _with_harm(finding: Finding) -> Finding:
    return replace(finding, message=f"{finding.message}, and the model's gradients change with that")


def _of_whole(outcome: Outcome) -> list[Finding]:
    if outcome.whole is None or outcome.has_blamed:
        return []
    findings = [finding for finding in outcome.whole.findings if finding.kind not in ("blind", "mutation")]
    if blind := [finding for finding in outcome.whole.findings if finding.kind == "blind"]:
        results = listing([finding.output for finding in blind], most=2)
        message = f"rounding, or a decision that it could flip, leaves no digit of {results}"
        if is_too_deep(len(blind), len(outcome.whole._rows)):
            message = f"the model is too deep to be judged whole in {outcome.whole.coverage.dtypes[0]}: {message}"
            findings = [finding for finding in findings if finding.severity != "imprecise"]  # its noise has heavy tails
        is_covered = bool(outcome.modules) or all(finding.severity == NOTE for finding in blind)
        findings.append(Finding("blind", NOTE if is_covered else "inconclusive", None, None, None, RECORDED, message))
    return findings


def _left_out(outcome: Outcome) -> dict[str, Finding]:
    """What the two models do not share, by the words for it in a pass's first line."""
    reference, found = outcome.reference, {}
    parameters = [name for name, tensor in reference.side.tensors.items() if isinstance(tensor, nn.Parameter)]
    if lost := [name for name in parameters if name not in outcome.changed.tensors]:
        found[f"{len(lost)} parameters"] = (
            f"renamed, fused or given other values, and so not compared: {listing(lost, most=4)}"
        )
    returned = reference.root.returned
    if outcome.root and (missing := [n for n in returned.tensors if n not in common(returned, outcome.root.returned)]):
        found[", ".join(missing[:3])] = f"the changed model does not return {listing(missing, most=4)}"
    return {words: Finding("not_compared", NOTE, None, None, None, RECORDED, text) for words, text in found.items()}


def _covered(outcome: Outcome, options: Options) -> str:
    side, tensors = outcome.reference.side, outcome.reference.root.returned.tensors.values()
    dtypes = [outcome.reference.root.autocast, *(t.dtype for t in (*side.tensors.values(), *tensors))]
    names = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes if dtype and dtype.is_floating_point)
    whole = "the whole is bit-identical" if outcome.whole is None else "the whole was judged"
    without_dropout = side.without_dropout | outcome.changed.without_dropout
    parts = [
        f"{len(outcome.classes)} of {len(side.modules)} modules differ, and were judged alone",
        whole
        if outcome.saw_whole and (not outcome.whole or outcome.whole.coverage.judged)
        else "the whole was not judged",
        *(["a compiled model shows no modules"] if is_compiled(outcome.changed.model) and not outcome.classes else []),
        f"{' and '.join(names)} on {options.device.type}",
        "in training mode"
        if side.model.training or "" in without_dropout
        else "in eval mode, where a change may take other paths",
        *([f"dropout was turned off in {len(without_dropout)} modules"] if without_dropout else []),
        *([f"{len(outcome.moved)} constant parameters were moved, as training would"] if outcome.moved else []),
        *([f"allowed: {', '.join(options.allow)}"] if options.allow else []),
    ]
    return "; ".join(parts)


def _coverage(verdicts: list[Verdict], layers: int, options: Options) -> Coverage:
    each = [verdict.coverage for verdict in verdicts]
    return Coverage(
        calls=len(each),
        judged=sum(coverage.judged for coverage in each),
        refused=sum(coverage.refused for coverage in each),
        unjudged=sum(coverage.unjudged for coverage in each),
        layers=layers,
        phases=tuple(phase for phase in PHASES if any(phase in coverage.phases for coverage in each)),
        untested=(),
        dtypes=tuple(dict.fromkeys(dtype for coverage in each for dtype in coverage.dtypes)),
        device=options.device.type,
        variations=(),
        refused_variations=(),
        allowed=options.allow,
        estimated=True,
        budget_used=max((coverage.budget_used for coverage in each), default=0.0),
        strict=options.strict or None,
        is_upper_bound=any(coverage.is_upper_bound for coverage in each),
    )
