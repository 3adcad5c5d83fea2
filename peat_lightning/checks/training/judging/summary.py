"""From a ruling to its verdict, which says what really ran, what was seen, and what was not."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from peat_lightning.budgets.thresholds import BLIND_SHARE
from peat_lightning.checks.training.judging.evidence import StepEvidence
from peat_lightning.checks.training.judging.limits import blind_share
from peat_lightning.checks.training.judging.points import Hint, Unseen
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.judging.ruling import TrainingRuling
from peat_lightning.checks.training.trace import (
    CANDIDATE,
    GRADIENT,
    READ,
    REFERENCE,
    UPDATE,
    Against,
    Ending,
    Purpose,
    Setup,
    TrainingRun,
)
from peat_lightning.profiler.profile import blank_row
from peat_lightning.support.messages import listing
from peat_lightning.verdict.coverage import StageCoverage
from peat_lightning.verdict.verdict import Verdict


def verdict_of(title: str, ruling: TrainingRuling) -> Verdict:
    rows = [
        blank_row(layer=each.name, step=each.step, output=each.stage, rank=each.rank) | {"budget_used": each.used}
        for each in ruling.judged
    ]
    ranks = max(map(len, ruling.pair.records.traces.values()))
    hints = tuple(str(point) for point in ruling.points if isinstance(point, Hint))
    coverage = _coverage(ruling) if ruling.judged else StageCoverage(allowed=ruling.pair.records.allow)
    findings, records = ruling.findings, ruling.pair.records
    if records.is_stored:
        findings = [replace(finding, message=_of_a_baseline(finding.message)) for finding in findings]
        hints = (*map(_of_a_baseline, hints), *_changed_versions(ruling) * (not ruling.is_a_pass))
        coverage = replace(coverage, left_out=tuple(map(_of_a_baseline, coverage.left_out)))
    verdict = Verdict(title, findings, coverage, title + f" on {ranks} ranks" * (ranks > 1), hints, rows)
    return as_it_was_shrunk(verdict, [traces[0] for run, traces in records.traces.items() if run.side == CANDIDATE])


def as_it_was_shrunk(verdict: Verdict, endings: Sequence[Ending]) -> Verdict:
    shrunk = tuple(dict.fromkeys(setting for ending in endings for setting in ending.shrunk))
    not_run = dict.fromkeys(setting for ending in endings for setting in ending.not_run)
    scope, left_out = (*verdict.coverage.scope, *shrunk), (*not_run, *verdict.coverage.left_out)
    coverage = replace(verdict.coverage, scope=scope, left_out=left_out)
    return replace(verdict, title=verdict.title + ", shrunk" * bool(shrunk), coverage=coverage)


def _of_a_baseline(text: str) -> str:
    return text.replace("the reference", "the baseline")


def _changed_versions(ruling: TrainingRuling) -> list[str]:
    ours, theirs = (
        ruling.pair.records.traces.get(TrainingRun(ruling.pair.series, side)) for side in (CANDIDATE, REFERENCE)
    )
    if not (ours and theirs and (now := ours[0].setup).versions):
        return []
    then = theirs[0].setup
    pairs = {name: (then.versions[name], version) for name, version in now.versions.items() if name in then.versions}
    pairs |= {"the device": (then.device, now.device), "the precision": (then.precision, now.precision)}
    changes = [f"{name} from {old} to {new}" for name, (old, new) in pairs.items() if old != new]
    return [f"changed since the baseline: {', '.join(changes) or 'no version of a library'}"]


def _coverage(ruling: TrainingRuling) -> StageCoverage:
    pair, judged = ruling.pair, ruling.judged
    reference, allow = pair.reference, pair.records.allow
    steps, names = len({each.step for each in judged}), {each.name for each in judged}
    parameters, shapes = len(names & reference.shapes.keys()), reference.shapes | reference.buffers
    share = min(blind_share(judged, GRADIENT), blind_share(judged, READ))
    percent = np.format_float_positional(100 * share, 2, fractional=False, trim="-")
    ranks = f" on {len(pair.ranks)} ranks" * (len(pair.ranks) > 1)
    scope = (
        f"{steps} steps of {parameters} parameters and {len(names) - parameters} buffers{ranks}",
        *_what_ran(pair),
        *(_what_else_was_seen(pair) if ruling.is_a_pass else ()),
        *[f"a gradient that is {percent}% off would have been caught"] * math.isfinite(share),
    )
    unseen = (str(point) for point in ruling.points if isinstance(point, Unseen))
    return StageCoverage(
        calls=steps,
        judged=steps,
        elements=sum(math.prod(shapes[each.name]) for each in judged),
        layers=parameters,
        device=pair.ranks[0].setup.device,
        variations=tuple(" and ".join(trigger) for trigger in pair.derivation.triggers if trigger)
        if pair.derivation
        else (),
        allowed=allow,
        budget_used=max((each.used for each in judged if not (each.is_over and "buffers" in allow)), default=0.0),
        stages=tuple(dict.fromkeys(each.stage for each in judged)),
        scope=scope,
        left_out=tuple(dict.fromkeys((*_not_run(pair), *unseen, *_not_in_the_steps(ruling, steps), *_after(pair)))),
    )


def how_it_ran(setup: Setup) -> str:
    wrappers = [*setup.wrappers, *["torch.compile"] * setup.is_compiled, *["checkpointing"] * setup.recomputes]
    return f"ran in {setup.precision} on {setup.device}" + f" with {' and '.join(wrappers)}" * bool(wrappers)


def fsdp_that_did_not_run(setup: Setup) -> Iterator[str]:
    if setup.asks_for_fsdp and not any("FSDP" in wrapper for wrapper in setup.wrappers):
        yield f"FSDP (it was asked for, and {' and '.join(setup.wrappers) or 'a plain model'} ran instead)"


def _what_ran(pair: TracePair) -> Iterator[str]:
    setup, series = pair.ranks[0].setup, pair.series
    yield how_it_ran(setup) + f", judged in {pair.precision}" * (pair.precision != setup.precision)
    off = ["dropout and shuffling off"] * (not series.is_as_written)
    off += ["BatchNorm in eval mode"] * (series.freezes_batch_norm and setup.has_batch_norm)
    off += ["cuDNN's TF32 off"] * setup.lost_tf32
    yield f"with {' and '.join(off)}" if off else "as written"
    if pair.records.mode.sketches and not pair.records.has_one_series:
        yield "compared by sketches" + ", with a plainer run on the same ranks" * (
            pair.records.mode.shares_ranks and len(pair.ranks) > 1
        )


def _what_else_was_seen(pair: TracePair) -> Iterator[str]:
    ours, theirs = pair.ranks[0], pair.reference
    if later := min(len(ours.later), len(theirs.later)):
        yield f"the optimizer's settings in {later} more steps"
    if ours.forecasts and theirs.forecasts and not pair.derivation and not (ours.has_ended and theirs.has_ended):
        yield "each scheduler run on to its end"
    if averages := [average.name for average in ours.averages if average.is_averaging and theirs.averages]:
        yield f"the average {listing(averages, most=2)}"
    if any(start.is_drawn for start in theirs.starts.values()):
        yield "random first weights were replaced on both sides"
    elif any(start.moments for start in ours.starts.values()):
        yield "random first weights were copied from the reference"
    probes = pair.records.traces.get(TrainingRun(pair.series, REFERENCE, Purpose.PACKING), ())
    if probes and probes[0].packing:
        yield f"packed documents {'see' if probes[0].packing.leak else 'do not see'} each other"
    elif any(step.is_packed for step in ours.steps) and not probes:
        yield "packed documents give what the reference's give apart"
    elif any(step.has_tokens for step in ours.steps):
        yield "packing was not probed" + ", as no row shows where a document begins" * (not probes)


def is_its_own_plain_run(pair: TracePair) -> bool:
    setup, is_split = pair.ranks[0].setup, pair.derivation.is_split if pair.derivation else len(pair.ranks) > 1
    is_derived = pair.records.mode.against in (Against.DERIVED, Against.ITSELF)
    return is_derived and not (is_split or setup.wrappers or setup.is_compiled or setup.recomputes)


def _not_run(pair: TracePair) -> Iterator[str]:
    ours, theirs, derivation = pair.ranks[0].setup, pair.reference.setup, pair.derivation
    yield from fsdp_that_did_not_run(ours)
    if ours.had_an_empty_step:
        yield "DeepSpeed's empty first step (without ZeRO it makes Adam's first updates up to 26% smaller)"
    if derivation and is_its_own_plain_run(pair):
        yield "any other set-up (with no accumulation, ranks, checkpointing or compiling, it is its own plain run)"
    mode = pair.records.mode
    if mode.against is Against.ITSELF:
        yield "accumulation, and averaging over ranks (a loop has no plain run; give --reference)"
    elif derivation and mode.shares_ranks:
        yield "the sharding itself (the plainer run has it too; --shrink would judge it)"
    elif derivation and len(pair.ranks) > 1:
        yield "the learning rate (the ranks took the plain run's)"
    if mode.sketches and ours.recomputes and mode.against in (Against.DERIVED, Against.ITSELF):
        yield "checkpointing (the plainer run keeps it, for its memory)"
    yield from derivation.left_out if derivation else ()
    if ours.clip != theirs.clip and not ours.is_deepspeed:
        limits = (f"{clip:g}" if clip else "none" for clip in (ours.clip, theirs.clip))
        yield f"the clipping (clip_grad_norm_ has the limits {' and '.join(limits)}, and no step told them apart)"


def _not_in_the_steps(ruling: TrainingRuling, steps: int) -> Iterator[str]:
    reference, ranks = ruling.pair.reference, ruling.pair.ranks
    counts, windows = [StepEvidence(reference, ranks, step).counts() for step in range(steps)], ranks[0].steps[:steps]
    if any(len(count) > 1 for count in counts) and all(len({*count}) <= 1 for count in counts):
        yield "uneven label counts (the data had none)"
    if len({step.backwards for step in windows}) == 1 and windows[0].backwards > 1:
        yield "a short last window (these steps had none)"
    updated = {each.name for each in ruling.judged if each.stage == UPDATE}
    if by_hand := {name for step in windows for name in step.unforced & step.with_gradient} - updated:
        yield f"the updates of {len(by_hand)} parameters (not made from the gradient that their optimizer got)"
    elif blind_share(ruling.judged, UPDATE) >= BLIND_SHARE:
        yield "the updates, but for the optimizer's settings (as small as the weights' rounding)"
    if buffers := [name for name in reference.buffers if not any(name in rank.buffers for rank in ranks)]:
        yield f"{listing(buffers, most=2)} (only the reference has it)"


def _after(pair: TracePair) -> Iterator[str]:
    ours, theirs = pair.ranks[0], pair.reference
    if reloads := [trace.reloads_at for trace in (ours, theirs) if trace.reloads_at is not None]:
        yield f"a resume or a reload before step {min(reloads)} (give steps={min(reloads) + 1})"
    elif theirs.has_ended and not ours.has_ended:
        yield f"the candidate's steps after the first {len(theirs.steps + theirs.later)} (the reference ends there)"
    elif not (ours.has_ended and theirs.has_ended):
        yield f"what comes after {len(ours.steps + ours.later)} steps, such as a resume"
    if ours.later:
        yield f"the gradients after the first {len(ours.steps)} steps (give more steps=)"
