"""One part of a model as a case, with the replayed budget."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.choice import expect
from peat_lightning.budgets.expected import Expected, narrowest_dtype
from peat_lightning.budgets.thresholds import WHOLE_MODEL_MARGIN
from peat_lightning.checks.model.parts import BY_COLUMN, BY_ROW, GRADIENT, Part
from peat_lightning.ops.call import Call, Form, Results
from peat_lightning.ops.function import FunctionOp
from peat_lightning.ops.running import alias
from peat_lightning.ops.trees import named_tensors, with_tensors
from peat_lightning.step.module_calls import around_call
from peat_lightning.support.flags import narrowing_flags
from peat_lightning.support.messages import PeatError, one_line
from peat_lightning.support.progress import doing
from peat_lightning.support.tensors import in_fp64, same_bits
from peat_lightning.support.torch_names import OpLog, as_written, without_recompile_limit
from peat_lightning.verdict.case import Breach, CannotJudge, Case, Outcome, Reruns
from peat_lightning.verdict.crashes import breach_for, supervised, synchronise
from peat_lightning.verdict.decide import explained
from peat_lightning.verdict.examine import examine
from peat_lightning.verdict.findings import Label
from peat_lightning.verdict.judge.aggregates import blind_results
from peat_lightning.verdict.judge.evidence import Facts
from peat_lightning.verdict.judge.measure import Measurement
from peat_lightning.verdict.judge.ruling import Ruling, finding_for, unjudged


def is_too_deep(blind: int, results: int) -> bool:
    return 4 * blind > results


class _PartOp(FunctionOp):
    """Its gradients are among its outputs."""

    shares_globals = False  # the changed model is a copy

    def __init__(self, part: Part) -> None:
        super().__init__(type(part.module_call.module).__name__, lambda **tensors: part.compute(tensors, changed=False))
        self._part = part

    def written(self, call: Call) -> Collection[str]:
        return ()

    def phase_of(self, result: str, call: Call) -> str:
        if not result.startswith(GRADIENT):
            return "fwd"
        return "weight_grad" if self._part.is_parameter_gradient(result) else "input_grad"

    def axes(self, result: str, tensor: Tensor, call: Call) -> dict[str, int]:
        if result.endswith((BY_ROW, BY_COLUMN)):
            return {"row" if result.endswith(BY_ROW) else "column": len(tensor)}
        return super().axes(result, tensor, call)


def ruling_on(part: Part, index: int, allowance: Allowance) -> tuple[Ruling, bool]:
    """Also whether the change leaves all its results bit-identical, which needs no budget."""
    call, label = _call_of(part), Label(index, None if part.is_whole else part.module_call.name)
    doing("the whole model" if part.is_whole else part.module_call.name)
    try:
        plain = part.compute({}, changed=False)
    except Exception as error:
        obstacle = f"the reference's module cannot run alone ({one_line(error)[:200]}); check a smaller model"
        return unjudged(label, obstacle, call), False
    first = _changed(part, label, call)
    if not first.results and first.breaches:
        findings = [finding_for(breach, label, allowance) for breach in first.breaches]
        return Ruling(label, findings, is_stopped=True), False
    is_same = first.results.keys() == plain.keys() and all(same_bits(first.results[n], plain[n]) for n in plain)
    if is_same and not first.breaches:
        measurements = {name: Measurement(0.0, result.numel()) for name, result in plain.items()}
        phases = {name: call.phase_of(name) for name in plain}
        return Ruling(label, measurements=measurements, informative=frozenset(plain), facts=Facts(phases)), True
    plain.clear()

    def run(given: Call, expected: Expected) -> Outcome:
        return _fitted(first if given is call else _changed(part, label, given), expected)

    case = Case(
        lambda: call, run, allowance, label, expect=partial(_expect, part), columns={"layer": part.module_call.name}
    )
    if part.is_whole:  # another budget for it would double the check's time
        case = replace(case, allowance=replace(allowance, margin=WHOLE_MODEL_MARGIN), reruns=Reruns.NONE)
    (ruling,) = explained(map(examine, [case]))
    return ruling, False


def _call_of(part: Part) -> Call:
    """A call's tensors are copied several times. So the whole keeps its own, and its call only shows their dtypes."""
    tensors = part.tensors
    if part.is_whole:
        tensors = {f"{tensor.dtype} on {tensor.device}": tensor.new_zeros(1) for tensor in tensors.values()}
    return Call(_PartOp(part), tensors, Form((), tuple(tensors)), autocast=part.module_call.autocast)


def _expect(part: Part, call: Call, allowance: Allowance) -> Expected:
    try:
        expected = expect(call, allowance)
    except PeatError as error:
        raise CannotJudge(str(error)) from None
    if part.is_whole and not expected.obstacle:
        expected.draws_more = not is_too_deep(len(blind_results(expected)), len(expected.forms))
    return expected


def _changed(part: Part, label: Label, call: Call) -> Outcome:
    where = "the whole model" if part.is_whole else repr(part.module_call.name)
    compute = partial(part.compute, call.tensors, changed=True)
    try:
        with without_recompile_limit():
            results = supervised(where, compute, label)
        synchronise(call.device)
    except (Exception, SystemExit) as error:
        phase = "input_grad" if part.is_in_backward else "fwd"
        return Outcome(breaches=[breach_for(error, phase, call.device, label, where, compute)])
    messages = (f"the backward pass changed the dO of {name} in place" for name in part.overwritten)
    with part.changed_world():
        flags = narrowing_flags(call.device, narrowest_dtype(call))
    return Outcome(results, [Breach("mutation", "input_grad", None, message) for message in messages], flags)


def _fitted(outcome: Outcome, expected: Expected) -> Outcome:
    missing = [name for name in expected.forms if name not in outcome.results and not expected.is_zero(name)]
    breaches = [Breach("missing_gradient", expected.call.phase_of(name), name, "it gives none") for name in missing]
    results = {name: result for name, result in outcome.results.items() if name in expected.forms}
    return Outcome(results, outcome.breaches + breaches, outcome.flags)


def run_the_same_ops(whole: Part) -> bool:
    counts = []
    for changed in (False, True):
        with as_written(), OpLog() as log:
            whole.compute({}, changed=changed, checkpoints=True)
        counts.append(Counter(op for op, *_ in log.calls if not op.is_view))
    return counts[0] == counts[1]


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
    is_same, ours, theirs = same_bits(ours, theirs), in_fp64(ours), in_fp64(theirs)
    return 0.0 if is_same else float(torch.dist(ours, theirs) / theirs.norm())
