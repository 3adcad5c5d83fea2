"""The verdict on one part, by the replayed budget."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.ops.call import Call, Form, Results
from peat_lightning.ops.function import FunctionOp
from peat_lightning.ops.running import alias
from peat_lightning.ops.trees import named_tensors, with_tensors
from peat_lightning.support.flags import narrowing_flags
from peat_lightning.support.messages import PeatError, one_line
from peat_lightning.support.tensors import same_bits
from peat_lightning.support.torch_names import around_call, without_recompile_limit
from peat_lightning.verdict.blindness import blind_results
from peat_lightning.verdict.crashes import Breach, breach_for, supervised, synchronise
from peat_lightning.verdict.examination import RECORDED, Examination, profile_rows, reference_of
from peat_lightning.verdict.judgement import judge
from peat_lightning.verdict.models.parts import BY_COLUMN, BY_ROW, GRADIENT, Part
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.reference import Reference, narrowest_dtype
from peat_lightning.verdict.retrial import Retrial
from peat_lightning.verdict.subjects import Subject
from peat_lightning.verdict.verdict import Verdict

#: Among the whole's million elements, sixteen draws underrate some by half, and more would take eight times as long.
_WHOLE_MARGIN = 2


def is_too_deep(blind: int, results: int) -> bool:
    return 4 * blind > results


class _PartOp(FunctionOp):
    """Its gradients are among its outputs."""

    shares_globals = False  # the changed model is a copy

    def __init__(self, part: Part) -> None:
        super().__init__(type(part.visit.module).__name__, lambda **tensors: part.compute(tensors, changed=False))

    def written(self, call: Call) -> Collection[str]:
        return ()

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        if result.endswith((BY_ROW, BY_COLUMN)):
            return {"row" if result.endswith(BY_ROW) else "column": len(tensor)}
        return super().axes(result, tensor, call)


class _Once(Retrial):
    """Another reference for the whole model would double the check's time."""

    def _judged(self, call: Call, options: Options) -> None:
        return None


def judge_part(part: Part, options: Options) -> Verdict | None:
    """None if the change leaves all its results bit-identical."""
    call = _call_of(part)
    subject, found = Subject.of(call, part.visit.name), Examination.of(call)
    try:
        expected = part.compute({}, changed=False)
    except Exception as error:
        found.obstacle = f"the reference's module cannot run alone ({one_line(error)[:200]}); check a smaller model"
    else:
        results = _changed_results(part, call, found)
        if results is not None and not found.breaches and _are_same(results, expected):
            return None
        del expected
        if results is not None:
            _examine(part, subject, results, options, found)

    def run(other: Call, reference: Reference) -> Results:
        return _with_zeros(_changed_results(part, other, Examination.of(other)) or {}, reference)

    retrial = (_Once if part.is_whole else Retrial)(subject.load, run, options, is_live=not part.is_whole)
    with part.changed_world():
        retrial.flags = narrowing_flags(call.device, narrowest_dtype(call))
    verdict = judge(call.op.name, [(subject, found)], options, lambda *_: retrial)
    layer = None if part.is_whole else part.visit.name
    findings = [replace(finding, layer=layer) for finding in verdict.findings if finding.kind != "untested"]
    return replace(verdict, findings=findings)


def overwriting_harms(whole: Part, modules: Collection[nn.Module]) -> bool:
    """Whether the results change once these modules get a copy of their dO. Atomic sums change them a little."""

    def with_copies() -> Results:
        with ExitStack() as protecting:
            for module in modules:
                protecting.enter_context(around_call(module, _with_own_gradient))
            return whole.compute({}, changed=True)

    plain, first, second = whole.compute({}, changed=True), with_copies(), with_copies()
    chance = max(_distance(second[name], first[name]) for name in first)
    return any(not _distance(plain[name], first[name]) <= 4 * chance for name in first)


def _with_own_gradient(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    returned = call(*args, **kwargs)
    outputs = {name: alias(t) for name, t in named_tensors(returned, "").items() if t.requires_grad}
    for output in outputs.values():
        output.register_hook(lambda gradient: None if gradient is None else gradient.clone())
    return with_tensors(returned, "", outputs)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    return 0.0 if same_bits(ours, theirs) else float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def _call_of(part: Part) -> Call:
    """A call's tensors are copied several times. So the whole keeps its own, and its call only shows their dtypes."""
    tensors = part.tensors
    if part.is_whole:
        tensors = {str(tensor.dtype): tensor.new_zeros(1) for tensor in tensors.values()}
    return Call(_PartOp(part), tensors, Form((), tuple(tensors)), autocast=part.visit.autocast)


def _changed_results(part: Part, call: Call, found: Examination) -> Results | None:
    where = "the whole model" if part.is_whole else repr(part.visit.name)
    try:
        with without_recompile_limit():
            results = supervised(where, partial(part.compute, call.tensors, changed=True))
        synchronise(call.device)
    except (Exception, SystemExit) as error:
        found.breaches.append((RECORDED, breach_for(error, "fwd", call.device, where)))
        return None
    for name in part.overwritten:
        message = f"the backward pass changed the dO of {name} in place"
        found.breaches.append((RECORDED, Breach("mutation", "input_grad", None, message)))
    return results


def _are_same(results: Results, expected: Results) -> bool:
    return results.keys() == expected.keys() and all(same_bits(results[name], expected[name]) for name in results)


def _examine(part: Part, subject: Subject, results: Results, options: Options, found: Examination) -> None:
    try:
        own = replace(options, margin=_WHOLE_MARGIN) if part.is_whole else options
        reference = reference_of(subject, subject.load(), own, found)
    except PeatError as error:
        found.obstacle = str(error)
    if found.obstacle:
        return
    for name in reference.forms:
        if name.startswith(GRADIENT):
            found.phases[name] = "weight_grad" if part.is_parameter_gradient(name) else "input_grad"
        if name not in results and not reference.is_zero(name):
            found.breaches.append((RECORDED, Breach("missing_gradient", found.phase_of(name), name, "it gives none")))
    results = {name: result for name, result in results.items() if name in reference.forms}
    if part.is_whole:
        reference.draws_more = not is_too_deep(len(blind_results(reference)), len(results))
    found.rows = list(profile_rows(subject, found.judge(RECORDED, results, reference), found))
    found.blind = blind_results(reference)


def _with_zeros(results: Results, reference: Reference) -> Results:
    return {
        name: results[name] if name in results else torch.zeros_like(answer)
        for name, answer in reference.answers.items()
    }
