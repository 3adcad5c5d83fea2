"""Everything that is tried with one sample. It depends on no other sample, so processes can share the work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from peat_lightning.detector.case import RECORDED, Case, recorded_case
from peat_lightning.detector.measure import Measurement, measure
from peat_lightning.detector.options import Options
from peat_lightning.detector.reference import Reference, reference_for
from peat_lightning.detector.trial import Breach, Kernel, Trial, run_kernel, same_bits
from peat_lightning.detector.variations import REPEAT, layouts, other_values
from peat_lightning.profiler.kernels import Inputs, full_fp32, phase_of
from peat_lightning.profiler.profile import Row
from peat_lightning.profiler.replay import sample_context
from peat_lightning.profiler.scores import score
from peat_lightning.profiler.work import replaying
from peat_lightning.recording.sample import Sample

KERNEL = "kernel"


@dataclass
class Examination:
    dtypes: list[str]
    #: The backward phases that the call has.
    phases: set[str]
    #: Why the recorded call could not be judged, unless the kernel refused it.
    obstacle: str | None = None
    #: By variation and output.
    measurements: dict[tuple[str, str], Measurement] = field(default_factory=dict)
    breaches: list[tuple[str, Breach]] = field(default_factory=list)
    #: The recorded call's outputs whose reference is not all zero.
    informative: set[str] = field(default_factory=set)
    variations: set[str] = field(default_factory=set)
    rows: list[Row] = field(default_factory=list)

    def was_refused(self, variation: str = RECORDED) -> bool:
        return any(name == variation and breach.kind == "refusal" for name, breach in self.breaches)


def examine(kernel: Kernel, sample: Sample, options: Options, *, vary: bool) -> Examination:
    with replaying(sample):
        case = recorded_case(sample, options)
        dtypes = [str(dtype).removeprefix("torch.") for dtype in case.dtypes]
        found = Examination(dtypes, {operand.phase for operand in case.call.differentiable})
        if case.call.input.numel() == 0:
            return found
        reference = reference_for(case, options)
    if reference.obstacle:
        found.obstacle = reference.obstacle
        return found
    first = _try(kernel, case, reference, found)
    found.informative = {name for name in first.results if reference.results[name].any()}
    found.rows = list(_rows(sample, case, reference, first, found))
    if first.refused:
        return found
    _repeat(kernel, replace(case, variation=REPEAT), reference, first, found)
    if vary:
        for varied in layouts(case):
            _try(kernel, varied, reference, found, judged=first)
        for varied in other_values(case):
            if not (own := reference_for(varied, options)).obstacle:
                _try(kernel, varied, own, found)
    return found


def case_for(sample: Sample, options: Options, variation: str) -> Case:
    """The case again, since keeping every one would take the recording's size in memory."""
    case = recorded_case(sample, options)
    if variation in (RECORDED, REPEAT):
        return replace(case, variation=variation)
    return next(
        varied for source in (layouts, other_values) for varied in source(case) if varied.variation == variation
    )


def _try(kernel: Kernel, case: Case, reference: Reference, found: Examination, judged: Trial | None = None) -> Trial:
    """Results that are those of `judged`, bit for bit, need no second judgement."""
    trial = run_kernel(kernel, case, reference)
    found.variations.add(case.variation)
    found.breaches += [(case.variation, breach) for breach in trial.breaches]
    for name, result in trial.results.items():
        if judged is None or name not in judged.results or not same_bits(result, judged.results[name]):
            expected, budget = reference.results[name], reference.budgets[name]
            axes = case.call.op.axes(name, expected, case.call)
            found.measurements[case.variation, name] = measure(result, expected, budget, reference.rounding, axes)
    return trial


def _repeat(kernel: Kernel, case: Case, reference: Reference, first: Trial, found: Examination) -> None:
    for name in _try(kernel, case, reference, found, judged=first).results:
        if (REPEAT, name) in found.measurements:
            message = f"{name} differs between two calls on the same data"
            found.breaches.append((REPEAT, Breach("nondeterminism", phase_of(case.call.op, name), name, message)))


def _rows(sample: Sample, case: Case, reference: Reference, trial: Trial, found: Examination) -> Iterator[Row]:
    inputs = Inputs(case.call, case.grad_output).to(torch.float32)
    with full_fp32(case.call.input.device):
        golden = case.call.op.reference(inputs.call, inputs.grad_output)
    context = sample_context(sample, inputs, case.loss_scale)
    for name, result in trial.results.items():
        expected, phase = reference.results[name], phase_of(case.call.op, name)
        scores, floor = (score(tensor.to(expected.device), expected) for tensor in (result, golden[name]))
        relative = scores.top10 / floor.top10 if floor.top10 else math.nan
        scores = scores.divided(1 if phase == "fwd" else case.loss_scale)
        labels = {"error": KERNEL, "phase": phase, "output": name, "relative": relative}
        yield {**context, **labels, **scores._asdict(), "budget_used": found.measurements[RECORDED, name].used}
