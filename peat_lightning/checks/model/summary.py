"""From the rulings on a model's parts to one verdict."""

from collections.abc import Iterator
from dataclasses import fields, replace

import torch
from torch import nn

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.checks.model.cases import is_too_deep
from peat_lightning.checks.model.model_pair import is_compiled
from peat_lightning.checks.model.module_calls import common
from peat_lightning.checks.model.ruling import GAPS, Ledger, judge_change
from peat_lightning.support.messages import listing
from peat_lightning.verdict.conclude import conclude
from peat_lightning.verdict.coverage import ElementCoverage, ModelCoverage
from peat_lightning.verdict.findings import NOTE, Label
from peat_lightning.verdict.verdict import Verdict


def summarise(ledger: Ledger, allowance: Allowance, device: torch.device, flags: list[str]) -> Verdict:
    """`flags` are those of torch's that were switched off for both models."""
    left_out, model = dict(_left_out(ledger)), ledger.reference.side.model
    notes = [Label().finding("not_compared", NOTE, text) for text in left_out.values()]
    verdict = conclude(type(model).__name__, judge_change(ledger), allowance, device, [*ledger.findings, *notes])
    names = {None: "the whole", "": "the root"}
    gaps = dict.fromkeys(f"{names.get(f.layer, f.layer)} ({GAPS[f.kind]})" for f in verdict.findings if f.kind in GAPS)
    modules = ledger.reference.side.modules
    blamed = {f.layer: type(modules[f.layer]).__name__ for f in ledger.findings if f.layer is not None}
    tensors = (*ledger.reference.side.tensors.values(), *ledger.reference.root.returned.tensors.values())
    dtypes = [ledger.reference.root.autocast, *(tensor.dtype for tensor in tensors)]
    coverage = replace(
        ModelCoverage(**{field.name: getattr(verdict.coverage, field.name) for field in fields(ElementCoverage)}),
        layers=len(ledger.classes),
        untested=(),
        dtypes=tuple(
            dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes if dtype and dtype.is_floating_point)
        ),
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
    unjudged = len({module_call.name for module_call, ruling in ledger.modules.items() if not ruling.measurements})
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
