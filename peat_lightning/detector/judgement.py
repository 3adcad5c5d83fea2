"""From the examinations of all samples to one verdict."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd

from peat_lightning.detector.case import RECORDED
from peat_lightning.detector.diagnosis import diagnose
from peat_lightning.detector.examination import Examination, case_for
from peat_lightning.detector.measure import Measurement
from peat_lightning.detector.options import Options
from peat_lightning.detector.place import ErrorMap
from peat_lightning.detector.reproducer import write_reproducer
from peat_lightning.detector.signatures import FP16, classify
from peat_lightning.detector.trial import Breach, Kernel
from peat_lightning.detector.variations import REPEAT
from peat_lightning.detector.verdict import NOTE, SEVERITIES, Coverage, Finding, Verdict
from peat_lightning.faults.strike import PHASES
from peat_lightning.ops.base import OUTPUT, Op
from peat_lightning.profiler.kernels import phase_of
from peat_lightning.profiler.profile import to_frame
from peat_lightning.recording.sample import Sample

Examined = Sequence[tuple[Sample, Examination]]


class _Located(NamedTuple):
    finding: Finding
    sample: Sample | None


def judge(kernel: Kernel, op: Op, examined: Examined, options: Options, *, reproducible: bool = True) -> Verdict:
    maps: dict[str, ErrorMap] = {}
    located = [
        *_numerical(kernel, op, examined, options, maps),
        *_contract(examined, options),
        *_gaps(op, examined, options),
    ]
    located.sort(key=lambda entry: (SEVERITIES.index(entry.finding.severity), entry.finding.variation != RECORDED))
    findings = [entry.finding for entry in located]
    rows = [row for _, found in examined for row in found.rows]
    profile = to_frame(rows).assign(budget_used=[row["budget_used"] for row in rows])
    candidates = (entry for entry in located if entry.finding.kind != "unjudged" and entry.finding.severity != NOTE)
    reproduce = None
    if reproducible and (worst := next(candidates, None)) and worst.sample:
        reproduce = partial(write_reproducer, kernel, worst.sample, worst.finding, options)
    return Verdict(
        op.name, findings, _coverage(op, examined, options), profile, _signature(profile, findings), maps, reproduce
    )


def _numerical(
    kernel: Kernel, op: Op, examined: Examined, options: Options, maps: dict[str, ErrorMap]
) -> Iterator[_Located]:
    """The worst call of each output and variation is diagnosed. A variation is reported if it shows something worse."""
    groups: dict[tuple[str, str], list[tuple[Sample, Measurement]]] = defaultdict(list)
    for sample, found in examined:
        for key, measured in found.measurements.items():
            if measured.excess:
                groups[key].append((sample, measured))
    recorded: dict[str, str] = {}
    forward_bits: dict[str, float] = {}
    for (variation, output), calls in sorted(
        groups.items(), key=lambda group: (group[0][0] != RECORDED, group[0][1] != OUTPUT)
    ):
        if recorded.get(output) == "fail":
            continue
        calls.sort(key=lambda call: -call[1].used)
        case, worst = case_for(calls[0][0], options, variation), calls[0][1]
        inherited = forward_bits.get(variation, forward_bits.get(RECORDED))
        kind, cause = diagnose(kernel, case, output, worst, options, inherited)
        if output == OUTPUT and kind == "imprecise" and worst.excess:
            forward_bits[variation] = worst.excess.bits
        severity = "imprecise" if kind in ("imprecise", "bias") else "fail"
        if variation == RECORDED:
            recorded[output] = severity
        elif recorded.get(output) == severity:
            continue
        worst_of_layers = {sample.layer: (sample, measured) for sample, measured in reversed(calls)}
        for rank, (sample, measured) in enumerate(sorted(worst_of_layers.values(), key=lambda call: -call[1].used)):
            assert measured.excess
            extent = f"{_times(measured.used)} the rounding budget" if measured.used > 1 else "biased"
            message = f"{extent if not measured.nonfinite else 'not finite'} {measured.excess.place.text}"
            message += f", at step {sample.step} of {sample.layer!r}"
            message += f": {cause}" if rank == 0 else f"; in the worst layer {cause}"
            if rank == 0:
                maps[f"{output} of {sample.layer}, step {sample.step}, {variation}"] = measured.excess.error_map
            phase = phase_of(op, output)
            yield _Located(
                Finding(kind, severity, sample.layer, phase, output, variation, message, sample.step), sample
            )


def _contract(examined: Examined, options: Options) -> Iterator[_Located]:
    """Once for each layer. What the recorded call shows is not repeated for its variations."""
    seen = set()
    for sample, found in examined:
        for variation, breach in found.breaches:
            key = (sample.layer, breach.kind, breach.phase, breach.output)
            if (*key, variation) not in seen and (*key, RECORDED) not in seen:
                seen.add((*key, variation))
                severity = _severity(breach, variation, options)
                message = breach.message + (" (allowed)" if breach.kind in options.allow else "")
                where = (sample.layer, breach.phase, breach.output, variation)
                yield _Located(Finding(breach.kind, severity, *where, message, sample.step), sample)


def _severity(breach: Breach, variation: str, options: Options) -> str:
    if breach.kind in (*options.allow, "nondeterminism", "stale_state"):
        return NOTE
    if breach.kind == "refusal":
        return "inconclusive" if variation in (RECORDED, REPEAT) else NOTE
    return "fail"


def _gaps(op: Op, examined: Examined, options: Options) -> Iterator[_Located]:
    """Nothing wrong was seen in these, but they cannot pass."""
    obstacles = {sample.layer: (sample, found.obstacle) for sample, found in reversed(examined) if found.obstacle}
    for sample, obstacle in reversed(obstacles.values()):
        message = f"{obstacle} at step {sample.step}; check a wider dtype, or leave the layer out"
        yield _Located(
            Finding("unjudged", "inconclusive", sample.layer, None, None, RECORDED, message, sample.step), sample
        )
    measured = {name for _, found in examined for variation, name in found.measurements if variation == RECORDED}
    informative = {name for _, found in examined for name in found.informative}
    gaps: list[tuple[str | None, str | None, str]] = [
        (phase_of(op, name), name, f"{name} is all zeros in every call, which shows nothing; record later steps")
        for name in sorted(measured - informative)
    ]
    severities = {_severity(breach, name, options) for _, found in examined for name, breach in found.breaches}
    if not obstacles and severities <= {NOTE}:  # otherwise the cause is reported already
        if not measured:
            gaps.append((None, None, "no call was judged"))
        elif options.backward and measured == {OUTPUT}:
            gaps.append((None, None, "no gradient was judged; pass backward=False to judge the forward pass alone"))
    for phase, output, message in gaps:
        yield _Located(Finding("untested", "inconclusive", None, phase, output, RECORDED, message), None)


def _coverage(op: Op, examined: Examined, options: Options) -> Coverage:
    examinations = [found for _, found in examined]
    tested = {phase_of(op, name) for found in examinations for name in found.informative}
    possible = {"fwd", *(phase for found in examinations for phase in found.phases)}
    tried = [
        (name, found.was_refused(name)) for found in examinations for name in sorted(found.variations - {RECORDED})
    ]
    refused, unjudged = sum(f.was_refused() for f in examinations), sum(f.obstacle is not None for f in examinations)
    used = [
        m.used for found in examinations for (variation, _), m in found.measurements.items() if variation == RECORDED
    ]
    return Coverage(
        calls=len(examinations),
        judged=len(examinations) - refused - unjudged,
        refused=refused,
        unjudged=unjudged,
        layers=len({sample.layer for sample, _ in examined}),
        phases=tuple(phase for phase in PHASES if phase in tested),
        untested=tuple(phase for phase in PHASES if phase in possible - tested),
        dtypes=tuple(dict.fromkeys(dtype for found in examinations for dtype in found.dtypes)),
        device=options.device.type,
        variations=tuple(dict.fromkeys(name for name, was_refused in tried if not was_refused)),
        refused_variations=tuple(dict.fromkeys(name for name, was_refused in tried if was_refused)),
        allowed=options.allow,
        estimated=op.estimated,
        budget_used=max(used, default=0.0),
    )


def _signature(profile: pd.DataFrame, findings: Sequence[Finding]) -> str | None:
    numerical = [f for f in findings if f.kind in ("mismatch", "imprecise", "bias") and f.variation == RECORDED]
    rows = profile[profile["output"] == numerical[0].output] if numerical else profile[:0]
    if rows.empty:
        return None
    (row,) = classify(rows[rows["layer"].isin({finding.layer for finding in numerical})]).itertuples()
    reason = row.evidence.partition(":")[0]
    if row.signature == FP16 and numerical[0].kind == "mismatch":
        reason += ", so its scores alone would take this for a loss of precision"
    return f"the paper's signature for {numerical[0].output}: {row.signature} ({reason})"


def _times(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,.0f}x" if 10 <= factor < 1e9 else f"{factor:.3g}x"
