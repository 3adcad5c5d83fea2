"""One case, from its call to its ruling: it is run, and a doubtful fault calls for more evidence."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.thresholds import COMES_BACK, FRESH_CALLS
from peat_lightning.interpreter.launches import Launches
from peat_lightning.ops.call import Call, Results
from peat_lightning.profiler.context import Row, call_context
from peat_lightning.profiler.scores import score
from peat_lightning.support.messages import PeatError
from peat_lightning.support.tensors import as_real, like, same_bits, uniform_noise
from peat_lightning.verdict.case import CannotJudge, Case, Reruns
from peat_lightning.verdict.judge.comparison import Comparison, Elements, are_apart
from peat_lightning.verdict.judge.evidence import Evidence, evidence_of
from peat_lightning.verdict.judge.measure import Measurement, measure, settled
from peat_lightning.verdict.judge.ruling import Ruling, is_narrow, judge, unjudged

Ran = tuple[Tensor, Expected]


class Rerun:
    def __init__(self, case: Case, call: Call | None = None) -> None:
        self.case, self.call = case, call or case.load()
        #: The latest runs, which serve each of the call's results in turn.
        self._kept: dict[object, tuple[Results, Expected] | None] = {}

    def on(self, call: Call, name: str, allowance: Allowance | None = None, key: object = None) -> Ran | None:
        """Calls with one `key` are the same. None if the call cannot be judged, or gives no such result."""
        if key is None or key not in self._kept:
            self._kept = dict(list(self._kept.items())[-1:]) | {key: self._ran(call, allowance or self.case.allowance)}
        ran = self._kept[key]
        return (ran[0][name], ran[1]) if ran and name in ran[0] and name in ran[1].forms else None

    def passes(self, name: str, *waivers: str, needs_products: bool = False, **changes: Any) -> bool:
        """Whether the result passes with these waivers too."""
        allowance = replace(self.case.allowance, allow=(*self.case.allowance.allow, *waivers), **changes)
        again = self.on(self.call, name, allowance, key=allowance)
        if again is None or (needs_products and not again[1].has_products):
            return False
        return not measure(again[0], name, again[1]).is_fault

    def _ran(self, call: Call, allowance: Allowance) -> tuple[Results, Expected] | None:
        if self.case.reruns is Reruns.NONE or (self.case.reruns is Reruns.SAME and call is not self.call):
            return None
        try:
            expected = self.case.expect(call, allowance)
        except (CannotJudge, PeatError, RuntimeError, ValueError, IndexError):  # the reference refuses the values
            return None
        if expected.obstacle:
            return None
        # Another allowance changes the budget, and not what the kernel gives.
        is_same = call is self.call and self.case.reruns is Reruns.ANY
        known = (ran[0] for key, ran in self._kept.items() if ran and is_same and isinstance(key, Allowance))
        return next(known, None) or self.case.run(call, expected).results, expected


def jittered(call: Call, share: float, seed: int = 0, factors: Mapping[str, float] = {}) -> Call:
    """Nearly the same data, on which every rounding falls anew. Zeros, signs and ties between tensors stay."""

    def moved(tensor: Tensor, factor: float = 1.0) -> Tensor:
        wide = torch.promote_types(tensor.dtype if tensor.itemsize > 1 else torch.float32, torch.float32)
        jitter = uniform_noise(tensor.shape, tensor.device, seed).to(wide).mul_(share).add_(1).mul_(factor)
        limit = torch.finfo(tensor.dtype).max
        values = (tensor.to(wide) * jitter).clamp(-limit, limit).where(tensor.to(wide).isfinite(), tensor.to(wide))
        return like(values.to(tensor.dtype), tensor)

    names = [o.argument for o in call.differentiable or call.operands if call[o.argument].is_floating_point()]
    names = [name for name in names if call[name].numel() > 1]  # a scalar may be a count of steps
    gradients = {name: moved(t) if t.is_floating_point() else t for name, t in call.grad_outputs.items()}
    return call.replace({name: moved(call[name], factors.get(name, 1.0)) for name in names}).but(grad_outputs=gradients)


class Examined(NamedTuple):
    case: Case
    ruling: Ruling
    evidence: Evidence | None = None
    #: These are large, and only serve to make further cases.
    expected: Expected | None = None
    results: Results = {}
    launches: Launches | None = None

    def given(self, **more: Any) -> "Examined":
        """Judged anew, with more evidence."""
        if self.evidence is None:
            return self
        evidence = self.evidence._replace(**more)
        return self._replace(ruling=judge(evidence), evidence=evidence)


def examine(case: Case, expected: Expected | None = None, known: Results | None = None) -> Examined:
    """`expected` is given if the case shares it with another. Results that are those `known` to it need no judging."""
    label, call = case.label, None
    try:
        call = case.load()
        expected = expected or case.expect(call, case.allowance)
        if not (expected.is_streamed and label.is_given):  # there it shows in the one pass over the tiles
            _require_answers(expected, case)
        outcome = case.run(call, expected)
        new = {n: t for n, t in outcome.results.items() if not (known and n in known and same_bits(t, known[n]))}
        comparisons = settled(new, expected, scored=label.is_given)
        if new:
            _require_answers(expected, case)
    except CannotJudge as reason:
        return Examined(case, unjudged(label, str(reason), call))
    evidence = evidence_of(case, outcome, comparisons, expected)
    if label.is_given:
        rows = tuple(_profile_rows(case, comparisons, judge(evidence)))
        evidence = evidence._replace(facts=evidence.facts._replace(rows=rows))
    del comparisons
    seen = Examined(case, judge(evidence), evidence, expected, outcome.results, outcome.launches)
    if seen.ruling.faults and outcome.launches.has_tf32:
        in_ieee = examine(replace(case, load=lambda: without_tf32(call)), expected)
        if in_ieee.ruling.faults:  # then that is the fault to tell of, and TF32 would only blur it
            return in_ieee._replace(case=replace(case, load=lambda: without_tf32(case.load())))
        seen = seen.given(passes_in_ieee=True)
    if seen.ruling.faults and case.control:
        control_results = case.control(call, expected).results
        seen = seen.given(
            control={n: measure(control_results[n], n, expected) for n in seen.ruling.faults if n in control_results}
        )
    if case.reruns is Reruns.ANY:
        seen = seen.given(fresh=_on_fresh_data(Rerun(case, call), seen.ruling, outcome.results, expected))
    return seen


def without_tf32(call: Call) -> Call:
    return call.but(launch=call.launch._replace(ieee=True))


def _require_answers(expected: Expected, case: Case) -> None:
    if expected.obstacle and not case.label.is_given:
        raise CannotJudge("the reference is not finite there")
    if expected.obstacle and case.label.step is not None:
        raise CannotJudge(f"{expected.obstacle} at step {case.label.step}; check a wider dtype, or leave the layer out")
    if expected.obstacle:
        raise CannotJudge(f"{expected.obstacle}; give other arguments, or a wider dtype")


def _on_fresh_data(rerun: Rerun, ruling: Ruling, results: Results, expected: Expected) -> dict[str, list[Measurement]]:
    """A race need not come back, but two runs of one input then lie apart."""
    if not (names := [name for name in ruling.faults if is_narrow(ruling.measurements[name])]):
        return {}
    again = rerun.case.run(rerun.call, expected).results
    repeatable = (name for name in names if name in again and not are_apart(results[name], again[name], name, expected))
    fresh: dict[str, list[Measurement]] = {name: [] for name in repeatable}
    for seed in range(1, FRESH_CALLS + 1):
        call = jittered(rerun.call, max(16 * expected.unit, 2.0**-12), seed)
        for name in [name for name, measurement in fresh.items() if _is_open(measurement)]:
            if ran := rerun.on(call, name, replace(rerun.case.allowance, seed=seed), key=seed):
                fresh[name].append(measure(ran[0], name, ran[1]))
            else:  # it cannot be asked, so the fault stands
                del fresh[name]
    return fresh


def _is_open(fresh: list[Measurement]) -> bool:
    faults = sum(measurement.is_fault for measurement in fresh)
    return faults < COMES_BACK <= faults + FRESH_CALLS - len(fresh)


def _profile_rows(case: Case, comparisons: Mapping[str, Comparison], ruling: Ruling) -> Iterator[Row]:
    if not comparisons:
        return
    call = next(iter(comparisons.values())).expected.call
    golden = case.in_fp32(call) if case.in_fp32 else {}
    place = {"layer": call.op.name, "epoch": 0, "step": 0, "call": 0, "rank": 0, "fault_active": False}
    context = call_context(call) | place | case.columns
    for name, measurement in ruling.measurements.items():
        scores, phase = comparisons[name].scores, ruling.facts.phases[name]
        floor = _top10(as_real(golden[name]), comparisons[name].elements) if name in golden else 0.0
        relative = scores.top10 / floor if floor else math.nan
        labels = {"error": "kernel", "phase": phase, "output": name, "relative": relative}
        scores = scores.divided(1 if phase == "fwd" else call.loss_scale)
        yield {**context, **labels, **scores._asdict(), "budget_used": measurement.used}


def _top10(values: Tensor, kept: Elements) -> float:
    values = values.to(kept.answer.device)
    return score(values if kept.positions is None else values.take(kept.positions), kept.answer).top10
