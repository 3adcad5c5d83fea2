"""The judge of a change as a whole: a pure function of the rulings on its parts."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from peat_lightning.checks.model.cases import is_too_deep
from peat_lightning.checks.model.model_pair import Side
from peat_lightning.checks.model.module_calls import ModuleCall, ModuleCallRecorder
from peat_lightning.checks.model.parts import Part
from peat_lightning.support.messages import listing
from peat_lightning.verdict.conclude import blind_findings
from peat_lightning.verdict.findings import NOTE, Finding
from peat_lightning.verdict.judge.ruling import Ruling

GAPS = {"blind": "partly lost in rounding", "unjudged": "no answer", "refusal": "refused"}


class Ledger:
    """What has been found of one change so far."""

    def __init__(self, reference: ModuleCallRecorder, changed: Side) -> None:
        self.reference, self.changed = reference, changed
        self.root: ModuleCall | None = None
        #: Those that belong to no part.
        self.findings: list[Finding] = []
        self.modules: dict[ModuleCall, Ruling] = {}
        self.classes: dict[str, str] = {}
        self.whole: Ruling | None = None
        self.is_identical = False
        #: Whether something else needed a dO that a module wrote over.
        self.harms = False
        #: The constant parameters that were given other values.
        self.moved: list[str] = []

    def add(self, part: Part, ruling: Ruling, is_identical: bool) -> None:
        ruling = replace(ruling, findings=(*ruling.findings, *blind_findings([ruling])))
        if part.is_whole:
            self.whole, self.is_identical = ruling, is_identical
        elif not is_identical:
            self.modules[part.module_call], self.classes[part.module_call.name] = (
                ruling,
                type(part.module_call.module).__name__,
            )
        doubtful = [child for child in part.inside if child.is_doubtful and self.is_wrong(child)]
        if doubtful and self.is_wrong(part.module_call):
            del self.modules[part.module_call]
        elif doubtful and not part.is_whole and all(finding.severity == NOTE for finding in ruling.findings):
            for child in doubtful:  # its parent makes up for it, as when a norm's weight is folded into the next layer
                del self.modules[child]

    def is_wrong(self, module_call: ModuleCall) -> bool:
        findings = self.modules[module_call].findings if module_call in self.modules else ()
        return any(finding.severity in ("fail", "imprecise") and finding.kind != "mutation" for finding in findings)

    @property
    def has_blamed(self) -> bool:
        return any(map(self.is_wrong, self.modules))

    @property
    def overwriters(self) -> set[nn.Module]:
        return {v.module for v, ruling in self.modules.items() if any(f.kind == "mutation" for f in ruling.findings)}

    @property
    def whole_passes(self) -> bool:
        return self.whole is not None and all(f.kind in ("mutation", "unconfirmed") for f in self.whole.findings)


def judge_change(ledger: Ledger) -> list[Ruling]:
    """What a module shows may be settled by the whole, and what the whole shows by a module."""
    rulings = [replace(ruling, findings=tuple(_of_module(ruling, ledger))) for ruling in ledger.modules.values()]
    if whole := ledger.whole:
        rulings.append(replace(whole, findings=tuple(_of_whole(whole, ledger)), facts=whole.facts._replace(rows=())))
    return rulings


def _of_module(ruling: Ruling, ledger: Ledger) -> Iterator[Finding]:
    """If the whole passes, it has judged what a module left."""
    for finding in ruling.findings:
        if finding.kind == "mutation" and ledger.harms:
            yield replace(finding, message=f"{finding.message}, and the model's gradients change with that")
        elif finding.kind == "mutation" or (finding.kind in GAPS and (ledger.whole_passes or ledger.has_blamed)):
            yield replace(finding, severity=NOTE, waivers=())
        else:
            yield finding


def _of_whole(whole: Ruling, ledger: Ledger) -> list[Finding]:
    if ledger.has_blamed:  # in a compiled model, by its blocks
        return []
    findings = [finding for finding in whole.findings if finding.kind not in ("blind", "mutation")]
    if blind := [finding for finding in whole.findings if finding.kind == "blind"]:
        results = listing([finding.output for finding in blind], most=2)
        message = f"rounding alone could change every digit of {results}"
        if is_too_deep(len(blind), len(whole.measurements)):
            message = f"the model is too deep to be judged whole in {whole.facts.dtypes[0]}: {message}"
            findings = [finding for finding in findings if finding.severity != "imprecise"]  # its noise has heavy tails
        is_covered = bool(ledger.modules) or all(finding.severity == NOTE for finding in blind)
        findings.append(whole.label.finding("blind", NOTE if is_covered else "inconclusive", message))
    return findings
