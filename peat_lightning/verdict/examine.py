"""One case, from its call to its ruling: it is run and judged, and a doubtful fault gets a second look."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.thresholds import COMES_BACK, FRESH_CALLS
from peat_lightning.ops.call import Results
from peat_lightning.profiler.context import Row, call_context
from peat_lightning.profiler.scores import score
from peat_lightning.support.tensors import as_real, same_bits
from peat_lightning.verdict.case import CannotJudge, Case, Reruns
from peat_lightning.verdict.judge.comparison import Comparison, Elements, are_apart
from peat_lightning.verdict.judge.measure import Measurement, measure, settled
from peat_lightning.verdict.judge.ruling import Ruling, excuse, is_narrow, judge, reconsider, unjudged
from peat_lightning.verdict.rerun import Rerun, jittered


class Examined(NamedTuple):
    case: Case
    ruling: Ruling
    #: These are large, and only serve to make further cases.
    expected: Expected | None = None
    results: Results = {}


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
    ruling = judge(label, outcome, comparisons, expected, case.usual_sizes)
    if label.is_given:
        ruling.rows = list(_profile_rows(case, comparisons, ruling))
    del comparisons
    if ruling.faults and case.control:
        own = case.control(call, expected).results
        for name in (name for name in ruling.faults if name in own):
            excuse(ruling, name, measure(own[name], name, expected))
    if case.reruns is Reruns.ANY:
        _ask_again(Rerun(case, call), ruling, outcome.results, expected)
    return Examined(case, ruling, expected, outcome.results)


def _require_answers(expected: Expected, case: Case) -> None:
    if expected.obstacle and not case.label.is_given:
        raise CannotJudge("the reference is not finite there")
    if expected.obstacle and case.label.step is not None:
        raise CannotJudge(f"{expected.obstacle} at step {case.label.step}; check a wider dtype, or leave the layer out")
    if expected.obstacle:
        raise CannotJudge(f"{expected.obstacle}; give other arguments, or a wider dtype")


def _ask_again(rerun: Rerun, ruling: Ruling, results: Results, expected: Expected) -> None:
    """A race need not come back, but two runs of one input then lie apart."""
    if not (names := [name for name in ruling.faults if is_narrow(ruling.measurements[name])]):
        return
    again = rerun.case.run(rerun.call, expected).results
    steady = (name for name in names if name in again and not are_apart(results[name], again[name], name, expected))
    fresh: dict[str, list[Measurement]] = {name: [] for name in steady}
    for seed in range(1, FRESH_CALLS + 1):
        call = jittered(rerun.call, max(16 * expected.unit, 2.0**-12), seed)
        for name in [name for name, own in fresh.items() if _is_open(own)]:
            if ran := rerun.on(call, name, replace(rerun.case.allowance, seed=seed), key=seed):
                fresh[name].append(measure(ran[0], name, ran[1]))
            else:  # it cannot be asked, so the fault stands
                del fresh[name]
    for name, measurements in fresh.items():
        reconsider(ruling, name, measurements)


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
        scores, phase = comparisons[name].scores, ruling.phases[name]
        floor = _top10(as_real(golden[name]), comparisons[name].elements) if name in golden else 0.0
        relative = scores.top10 / floor if floor else math.nan
        labels = {"error": "kernel", "phase": phase, "output": name, "relative": relative}
        scores = scores.divided(1 if phase == "fwd" else call.loss_scale)
        yield {**context, **labels, **scores._asdict(), "budget_used": measurement.used}


def _top10(values: Tensor, kept: Elements) -> float:
    values = values.to(kept.answer.device)
    return score(values if kept.positions is None else values.take(kept.positions), kept.answer).top10
