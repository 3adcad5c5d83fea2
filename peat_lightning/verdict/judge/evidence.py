"""All that the judge gets to see of one case. It holds no tensor, and the judge runs nothing."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.expected import Expected
from peat_lightning.interpreter.compiler import Compilation
from peat_lightning.ops.call import Call
from peat_lightning.profiler.context import Row
from peat_lightning.support.tensors import same_bits
from peat_lightning.verdict.case import Breach, Case, Outcome
from peat_lightning.verdict.findings import Label
from peat_lightning.verdict.judge.aggregates import Blindness, blind_results
from peat_lightning.verdict.judge.comparison import Comparison
from peat_lightning.verdict.judge.measure import Measurement, measured


class Facts(NamedTuple):
    """What a verdict reports of a case, and what decides nothing about it."""

    #: The phase of each result that the call has, or would have with a backward pass.
    phases: Mapping[str, str] = {}
    dtypes: tuple[str, ...] = ()
    flags: Mapping[str, str] = {}
    #: Whether the budget was replayed, whether its limits were lower bounds, and whether the call is a step in place.
    is_replayed: bool = False
    is_provisional: bool = False
    only_updates: bool = False
    #: Whether `strict=True` would pass it too. None if that was not found out.
    is_strict: bool | None = None
    never_given: tuple[str, ...] = ()
    #: The programs that Triton's interpreter ran.
    programs: int = 0
    rows: Sequence[Row] = ()


class Evidence(NamedTuple):
    label: Label
    allowance: Allowance
    facts: Facts
    breaches: Sequence[Breach]
    measurements: Mapping[str, Measurement]
    #: The results whose answer is all zeros; those of them that the kernel gives as tiny; and the buffers that it left.
    zeros: Collection[str]
    residues: Collection[str]
    untouched: Collection[str]
    #: The results with a budget that zeros would pass.
    blind: Mapping[str, Blindness]
    #: The line at which the reference takes floats out of torch, so that its budgets may be too narrow.
    untaped: str | None
    #: What further runs showed: the reference's own results, the kernel's on fresh data, and those that did not repeat.
    control: Mapping[str, Measurement] = {}
    fresh: Mapping[str, Sequence[Measurement]] = {}
    unrepeated: Collection[str] = ()
    #: Whether the call has no fault once `tl.dot` keeps all of FP32.
    passes_in_ieee: bool = False
    #: Of the launches of this call, and of its variations.
    compilations: Sequence[Compilation] = ()


def evidence_of(case: Case, outcome: Outcome, comparisons: Mapping[str, Comparison], expected: Expected) -> Evidence:
    call, measurements = expected.call, {name: measured(comparison) for name, comparison in comparisons.items()}
    faults = {name: comparisons[name].result for name in measurements if measurements[name].is_fault}
    zeros = {name for name in comparisons if name not in expected.numbers and expected.is_zero(name)}
    facts = Facts(
        phases={name: call.phase_of(name) for name in (*expected.forms, *(o.gradient for o in call.differentiable))},
        dtypes=dtypes_of(call),
        flags=outcome.flags,
        is_replayed=expected.is_replayed,
        is_provisional=any(comparison.is_provisional for comparison in comparisons.values()),
        only_updates=not expected.outputs,
        programs=outcome.launches.programs,
    )
    tiny = {
        name: math.sqrt(expected.unit) * size for name, size in case.usual_sizes.items() if size and call.input.numel()
    }
    residues = {
        n
        for n in zeros & faults.keys() & tiny.keys()
        if faults[n].is_floating_point() and faults[n].abs().max() <= tiny[n]
    }
    untouched = {name for name in faults if name in expected.updated and same_bits(faults[name], call[name])}
    blind = (
        {name: reason for name, reason in blind_results(expected).items() if name in comparisons}
        if case.label.is_given
        else {}
    )
    results = measurements, zeros, residues, untouched, blind
    return Evidence(case.label, expected.allowance, facts, tuple(outcome.breaches), *results, expected.untaped)


def dtypes_of(call: Call) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in (call.autocast, *call.dtypes) if dtype))
