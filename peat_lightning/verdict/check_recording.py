"""`check_recording`: a verdict on what a device really computed, with no kernel to name."""

from dataclasses import replace
from functools import partial

from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.replayed import Unreplayable
from peat_lightning.ops.call import Call, Results
from peat_lightning.recording.archive import Steps
from peat_lightning.recording.format import SHARED
from peat_lightning.recording.reader import RecordingLike, open_archive
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.messages import PeatError
from peat_lightning.support.selection import Names
from peat_lightning.support.work import Device, Progress, choose_device, map_samples
from peat_lightning.verdict.blindness import blind_results
from peat_lightning.verdict.check import checking_on
from peat_lightning.verdict.crashes import Breach
from peat_lightning.verdict.examination import RECORDED, Examination, profile_rows, reference_of
from peat_lightning.verdict.judgement import judge
from peat_lightning.verdict.options import Choices, Options, parse_allow
from peat_lightning.verdict.reference import Reference
from peat_lightning.verdict.retrial import Retrial
from peat_lightning.verdict.subjects import Subject, as_trained
from peat_lightning.verdict.verdict import Verdict


def check_recording(
    recording: RecordingLike,
    *,
    op: Names = None,
    layers: Names = None,
    steps: Steps = None,
    strict: bool = False,
    allow: Choices = (),
    device: Device = None,
    progress: Progress = None,
    distributed: bool = False,
) -> Verdict:
    """Judges the outputs and gradients that `PlaybackRecorder(results=True)` stored, each from its own operands.

    So a wrong result is blamed on the layer that computed it, and not on those that follow. The run may have been on
    any device. `device` is where the judging is done, and the other keywords are as for `check_kernel`.
    """
    archive = open_archive(recording)
    calls = archive.choose(layers, op, steps)
    if bare := [call for call in calls if not call.entry.results]:
        raise PeatError(
            f"{str(archive.path)!r} holds no results for {len(bare)} of {len(calls)} calls, such as {bare[0]}; "
            "record with PlaybackRecorder(..., results=True), or name a kernel to check"
        )
    options = Options(choose_device(device, calls[0].entry.device), allow=parse_allow(allow), strict=strict)
    options = replace(options, backward=any(call.entry.grad_outputs for call in calls))
    subjects = [Subject(partial(as_trained, call, options), call.place, call) for call in calls]

    def retry(subject: Subject, found: Examination, variation: str) -> Retrial:
        return Retrial(subject.load, partial(_results, subject), options, is_live=False)

    with checking_on(options.device):
        found = map_samples(partial(examine_stored, options=options), subjects, progress, distributed=distributed)
        name = ", ".join(dict.fromkeys(call.entry.op for call in calls))
        verdict = judge(name, list(zip(subjects, found, strict=True)), options, retry)
    return replace(verdict, coverage=replace(verdict.coverage, device=calls[0].entry.device))


def examine_stored(subject: Subject, options: Options) -> Examination:
    stored, call = subject.stored, subject.load()
    assert stored is not None
    found = Examination.of(call)
    if stored.entry.random or stored.op.may_be_random(stored.outline()) != call.op.may_be_random(call):
        found.obstacle = "it drew random numbers, which are not stored; turn its dropout off, or leave the layer out"
    elif call.input.numel():
        try:
            reference = reference_of(subject, call, options, found)
        except Unreplayable as error:
            found.obstacle = str(error)
        if not found.obstacle:
            _judge(subject, reference, found)
    return found


def _judge(subject: Subject, reference: Reference, found: Examination) -> None:
    results = _results(subject, reference.call, reference)
    for name in [name for name, result in results.items() if result.shape != reference.forms[name].shape]:
        message = f"it was {tuple(results.pop(name).shape)} in place of shape {tuple(reference.forms[name].shape)}"
        found.breaches.append((RECORDED, Breach("shape", found.phase_of(name), name, message)))
    comparisons = found.judge(RECORDED, results, reference)
    if found.obstacle:
        return
    stored = {name for joined in subject.stored.entry.results for name in joined.split(SHARED)}  # type: ignore[union-attr]
    for operand in reference.call.differentiable if reference.call.grad_outputs else ():
        if operand.gradient not in stored and not reference.is_zero(operand.gradient):
            message = f"the backward pass gave no {operand.gradient}, which is right only if it was not asked for one"
            found.breaches.append((RECORDED, Breach("unjudged", operand.phase, operand.gradient, message)))
    found.blind = {name: blind for name, blind in blind_results(reference).items() if name in results}
    found.rows = list(profile_rows(subject, comparisons, found))


def _results(subject: Subject, call: Call, reference: Reference) -> Results:
    """The gradient of a tensor that was passed twice is judged as its first operand's, against the sum of both."""
    stored: StoredCall = subject.stored  # type: ignore[assignment]
    results = {}
    for joined, result in stored.results(call.device).items():
        first, *others = joined.split(SHARED)
        if first not in reference.forms:
            raise PeatError(f"{stored} holds {first!r}, which {call.op.name} does not give; register the op as it was")
        for other in others:
            _merge(reference, first, other)
        results[first] = result
    return results


def _merge(reference: Reference, first: str, other: str) -> None:
    total = reference.answers[first] + reference.answers[other]
    limit, summation, scale = (
        ours + theirs
        for ours, theirs in zip(*(reference.surest_budget(name)[:3] for name in (first, other)), strict=True)
    )
    reference.answers[first], reference.budgets[first] = (
        total,
        Budget(limit.add_(total.abs(), alpha=reference.unit), summation, scale),
    )
