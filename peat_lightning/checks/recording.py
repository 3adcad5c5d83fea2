"""`check_recording`: a verdict on what a device really computed, with no kernel to name."""

from dataclasses import replace
from functools import partial

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.taped.tape import Unreplayable
from peat_lightning.checks.options import Choices, Options, parse_allowance
from peat_lightning.checks.subjects import Subject, as_trained
from peat_lightning.ops.call import Call
from peat_lightning.recording.archive import Steps
from peat_lightning.recording.format import SHARED
from peat_lightning.recording.reader import RecordingLike, open_archive
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.messages import PeatError
from peat_lightning.support.selection import Names
from peat_lightning.support.threads import one_at_a_time
from peat_lightning.support.work import Device, Progress, Work, choose_device
from peat_lightning.verdict.case import Breach, CannotJudge, Case, Outcome, Reruns
from peat_lightning.verdict.decide import alone, decide
from peat_lightning.verdict.verdict import Verdict

_COMPILED = " (the eager kernels of a compiled run, and not what torch.compile made; check_model judges that)"


@one_at_a_time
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
    options = Options(choose_device(device, calls[0].entry.device), allowance=parse_allowance(allow, strict))
    name, backward = ", ".join(dict.fromkeys(c.entry.op for c in calls)), any(c.entry.grad_outputs for c in calls)
    cases = [_case(index, call, options) for index, call in enumerate(calls)]
    verdict = decide(name, cases, options.device, backward, Work(progress, distributed), alone)
    coverage = replace(verdict.coverage, device=calls[0].entry.device)
    return replace(verdict, coverage=coverage, title=verdict.title + _COMPILED * archive.manifest.compiled)


def _case(index: int, stored: StoredCall, options: Options) -> Case:
    subject = Subject(partial(as_trained, stored, options), stored)

    def expect(call: Call, allowance: Allowance) -> Expected:
        if stored.entry.random or stored.op.may_be_random(stored.outline()) != call.op.may_be_random(call):
            raise CannotJudge("it drew random numbers, which are not stored; turn its dropout off, or leave it out")
        try:
            return subject.expect(call, allowance)
        except Unreplayable as error:
            raise CannotJudge(str(error)) from None

    return replace(subject.case(index, partial(_outcome, stored), options.allowance), reruns=Reruns.SAME, expect=expect)


def _outcome(stored: StoredCall, call: Call, expected: Expected) -> Outcome:
    """The gradient of a tensor that was passed twice is judged as its first operand's, against the sum of both."""
    outcome = Outcome()
    for joined, result in stored.results(call.device).items():
        first, *others = joined.split(SHARED)
        if first not in expected.forms:
            raise PeatError(f"{stored} holds {first!r}, which {call.op.name} does not give; register the op as it was")
        for other in others:
            _merge(expected, first, other)
        if result.shape == (shape := expected.forms[first].shape):
            outcome.results[first] = result
        else:
            message = f"it was {tuple(result.shape)} in place of shape {tuple(shape)}"
            outcome.breaches.append(Breach("shape", call.phase_of(first), first, message))
    held = {name for joined in stored.entry.results for name in joined.split(SHARED)}
    for operand in call.differentiable if call.grad_outputs else ():
        if operand.gradient not in held and not expected.is_zero(operand.gradient):
            message = f"the backward pass gave no {operand.gradient}, which is right only if it was not asked for one"
            outcome.breaches.append(Breach("unjudged", operand.phase, operand.gradient, message))
    return outcome


def _merge(expected: Expected, first: str, other: str) -> None:
    total = expected.answers[first] + expected.answers[other]
    budgets = (expected.surest_budget(name)[:3] for name in (first, other))
    limit, summation, scale = (ours + theirs for ours, theirs in zip(*budgets, strict=True))
    expected.answers[first] = total
    expected.budgets[first] = Budget(limit.add_(total.abs(), alpha=expected.unit), summation, scale)
