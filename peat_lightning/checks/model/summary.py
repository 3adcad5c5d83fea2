"""From the rulings on a model's parts to one verdict."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.checks.model.cases import is_too_deep
from peat_lightning.checks.model.parts import Part
from peat_lightning.checks.model.sides import Side, is_compiled
from peat_lightning.checks.model.visits import Visit, Watcher, common
from peat_lightning.support.messages import listing
from peat_lightning.verdict.conclude import conclude
from peat_lightning.verdict.findings import NOTE, Finding, Label
from peat_lightning.verdict.judge.ruling import Ruling
from peat_lightning.verdict.verdict import Verdict

_GAPS = {"blind": "partly lost in rounding", "unjudged": "no answer", "refusal": "refused"}


class Ledger:
    """What has been found of one change so far."""

    def __init__(self, reference: Watcher, changed: Side) -> None:
        self.reference, self.changed = reference, changed
        self.root: Visit | None = None
        #: Those that belong to no part.
        self.findings: list[Finding] = []
        self.modules: dict[Visit, Ruling] = {}
        self.classes: dict[str, str] = {}
        self.whole: Ruling | None = None
        self.is_identical = False
        #: Whether something else needed a dO that a module wrote over.
        self.harms = False
        #: The constant parameters that were given other values.
        self.moved: list[str] = []

    def add(self, part: Part, ruling: Ruling, is_identical: bool) -> None:
        if part.is_whole:
            self.whole, self.is_identical = ruling, is_identical
        elif not is_identical:
            self.modules[part.visit], self.classes[part.visit.name] = ruling, type(part.visit.module).__name__
        doubtful = [child for child in part.inside if child.is_doubtful and self.is_wrong(child)]
        if doubtful and self.is_wrong(part.visit):
            del self.modules[part.visit]
        elif doubtful and not part.is_whole and all(finding.severity == NOTE for finding in ruling.findings):
            for child in doubtful:  # its parent makes up for it, as when a norm's weight is folded into the next layer
                del self.modules[child]

    def is_wrong(self, visit: Visit) -> bool:
        findings = self.modules[visit].findings if visit in self.modules else ()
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


def summarise(ledger: Ledger, allowance: Allowance, device: torch.device, flags: list[str]) -> Verdict:
    """`flags` are those of torch's that were switched off for both models."""
    rulings = [replace(ruling, findings=list(_of_module(ruling, ledger))) for ruling in ledger.modules.values()]
    rulings += [replace(ledger.whole, findings=_of_whole(ledger.whole, ledger), rows=[])] if ledger.whole else []
    left_out, model = dict(_left_out(ledger)), ledger.reference.side.model
    notes = [Label().finding("not_compared", NOTE, text) for text in left_out.values()]
    verdict = conclude(type(model).__name__, rulings, allowance, device, [*ledger.findings, *notes])
    names = {None: "the whole", "": "the root"}
    gaps = dict.fromkeys(
        f"{names.get(f.layer, f.layer)} ({_GAPS[f.kind]})" for f in verdict.findings if f.kind in _GAPS
    )
    modules = ledger.reference.side.modules
    blamed = {f.layer: type(modules[f.layer]).__name__ for f in ledger.findings if f.layer is not None}
    tensors = (*ledger.reference.side.tensors.values(), *ledger.reference.root.returned.tensors.values())
    dtypes = [ledger.reference.root.autocast, *(tensor.dtype for tensor in tensors)]
    coverage = replace(
        verdict.coverage,
        layers=len(ledger.classes),
        untested=(),
        dtypes=tuple(dict.fromkeys(str(own).removeprefix("torch.") for own in dtypes if own and own.is_floating_point)),
        modules=blamed | ledger.classes,
        scope=(*_scope(ledger), *(f"{flag} was off in both" for flag in flags)),
        left_out=(*left_out, *list(gaps)[:3], *[f"{len(gaps) - 3} more modules in part"] * (len(gaps) > 3)),
    )
    return replace(verdict, coverage=coverage, title=_title(verdict, ledger))


def _title(verdict: Verdict, ledger: Ledger) -> str:
    changed, faults = len(ledger.classes), [f for f in verdict.findings if f.severity == verdict.status]
    if blamed := {finding.layer for finding in faults} & ledger.classes.keys():
        return f"{len(blamed)} of {changed} changed modules"
    if verdict:
        what = "what was compared" if any(_left_out(ledger)) else "every result"
        return f"{what} is bit-identical" if ledger.is_identical and not changed else f"{changed} changed modules"
    return f"{verdict.op} as a whole" + (f", and none of {changed} changed modules alone" if changed else "")


def _of_module(ruling: Ruling, ledger: Ledger) -> Iterator[Finding]:
    """If the whole passes, it has judged what a module left."""
    for finding in ruling.findings:
        if finding.kind == "mutation" and ledger.harms:
            yield replace(finding, message=f"{finding.message}, and the model's gradients change with that")
        elif finding.kind == "mutation" or (finding.kind in _GAPS and (ledger.whole_passes or ledger.has_blamed)):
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
            message = f"the model is too deep to be judged whole in {whole.dtypes[0]}: {message}"
            findings = [finding for finding in findings if finding.severity != "imprecise"]  # its noise has heavy tails
        is_covered = bool(ledger.modules) or all(finding.severity == NOTE for finding in blind)
        findings.append(whole.label.finding("blind", NOTE if is_covered else "inconclusive", message))
    return findings


def _left_out(ledger: Ledger) -> Iterator[tuple[str, str]]:
    """What the two models do not share, with the words for it in a pass's first line."""
    if ledger.root is None:
        return
    parameters = [name for name, tensor in ledger.reference.side.tensors.items() if isinstance(tensor, nn.Parameter)]
    if lost := [name for name in parameters if name not in ledger.changed.tensors]:
        note = f"these parameters were renamed, fused or changed, so they were not compared: {listing(lost, most=4)}"
        note += "; to judge their gradients, pass the changed model itself, as a port"
        yield f"{len(lost)} parameters", note
    returned = ledger.reference.root.returned
    if missing := [name for name in returned.tensors if name not in common(returned, ledger.root.returned)]:
        yield ", ".join(missing[:3]), f"the changed model does not return {listing(missing, most=4)}"


def _scope(ledger: Ledger) -> Iterator[str]:
    side, whole = ledger.reference.side, ledger.whole
    if ledger.root is None:
        yield "no module was judged"
        return
    unjudged = len({visit.name for visit, ruling in ledger.modules.items() if not ruling.measurements})
    alone = f", and {len(ledger.classes) - unjudged} of those were judged alone" if ledger.classes else ""
    yield f"{len(ledger.classes)} of {len(side.modules)} modules differ{alone}"
    if ledger.is_identical:
        yield "the whole is bit-identical"
    elif whole is None or not whole.measurements or is_too_deep(len(whole.blind), len(whole.measurements)):
        yield "the whole was not judged"
    else:
        yield "the whole was judged" + " in part" * bool(whole.blind)
    yield from ["a compiled model is judged only as a whole"] * (
        is_compiled(ledger.changed.model) and not ledger.classes
    )
    without_dropout = side.without_dropout | ledger.changed.without_dropout
    is_training = side.model.training or "" in without_dropout
    yield "in training mode" if is_training else "in eval mode, where a change may take other paths"
    yield from [f"dropout was turned off in {len(without_dropout)} modules"] * bool(without_dropout)
    yield from [
        f"{len(ledger.moved)} parameters of all ones or zeros were given random values, since those hide bugs"
    ] * bool(ledger.moved)
