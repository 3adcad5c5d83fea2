"""Everything that is tried with one call. It depends on no other call, so processes can share the work."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from peat_lightning.budgets.replayed import Unreplayable
from peat_lightning.budgets.room import TooLarge
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import run
from peat_lightning.profiler.context import Row, call_context
from peat_lightning.profiler.scores import score
from peat_lightning.support.flags import full_fp32
from peat_lightning.support.tensors import as_real, same_bits
from peat_lightning.support.work import replaying
from peat_lightning.verdict.blindness import WITHOUT_BLIND_ROWS, Blindness, blind_results, without_blind_rows
from peat_lightning.verdict.comparison import Comparison, Elements
from peat_lightning.verdict.crashes import Breach
from peat_lightning.verdict.kernels import Kernel
from peat_lightning.verdict.measure import Measurement, measured, settled
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.reference import Reference
from peat_lightning.verdict.references import reference_for, require_room_for
from peat_lightning.verdict.subjects import Subject
from peat_lightning.verdict.trial import Procedure, Trial, once, run_kernel

KERNEL = "kernel"
#: The call as it was recorded or given, and the same again.
RECORDED, REPEAT, POISONED = "recorded", "a repeated call", "NaN in fresh memory"
#: A larger call is not replayed a second time only to say whether the pass is a strict one.
_MOST_FOR_STRICTNESS = 2**20


@dataclass
class Examination:
    dtypes: list[str]
    #: The phase of each result that the call has, or would have with a backward pass.
    phases: dict[str, str]
    is_recorded: bool = False
    is_replayed: bool = False
    #: Whether it passed on limits that are only lower bounds.
    is_provisional: bool = False
    #: Whether the reference changes arguments in place, as an optimizer's step does.
    updates: bool = False
    #: Why the call could not be judged, unless the kernel refused it.
    obstacle: str | None = None
    #: Operands that were frozen in training, and that the kernel has no gradient for.
    constants: frozenset[str] = frozenset()
    #: By variation and result.
    measurements: dict[tuple[str, str], Measurement] = field(default_factory=dict)
    breaches: list[tuple[str, Breach]] = field(default_factory=list)
    #: The results whose answer was not all zero, in the call or in a variation, and those that are blind in the call.
    informative: set[str] = field(default_factory=set)
    blind: dict[str, Blindness] = field(default_factory=dict)
    #: Each variation that the kernel was run on, with its family.
    variations: dict[str, str | None] = field(default_factory=dict)
    #: Optional arguments that stayed None throughout.
    never_given: list[str] = field(default_factory=list)
    #: The variations that were last run with `torch.empty` giving NaN.
    poisoned: set[str] = field(default_factory=set)
    #: Whether `strict=True` would pass the call too. None if that was not found out.
    is_strict: bool | None = None
    rows: list[Row] = field(default_factory=list)

    @classmethod
    def of(cls, call: Call) -> "Examination":
        dtypes = [*([call.autocast] if call.autocast else []), *call.dtypes]
        names = [str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(dtypes)]
        return cls(names, {operand.gradient: operand.phase for operand in call.differentiable})

    def phase_of(self, result: str) -> str:
        return self.phases.get(result, "fwd")

    def was_refused(self, variation: str = RECORDED) -> bool:
        return any(name == variation and breach.kind == "refusal" for name, breach in self.breaches)

    @property
    def is_clean(self) -> bool:
        return not any(measurement.excess for measurement in self.measurements.values())

    def judge(
        self, variation: str, results: Results, reference: Reference, known: Results | None = None
    ) -> dict[str, Comparison]:
        """Results that are those of `known`, bit for bit, need no second judgement."""
        self.phases |= {operand.gradient: operand.phase for operand in reference.call.differentiable}
        new = {name: t for name, t in results.items() if not (known and name in known and same_bits(t, known[name]))}
        comparisons = settled(new, reference, scored=variation == RECORDED)
        self.is_provisional |= variation == RECORDED and reference.is_provisional
        if variation == RECORDED and results and reference.obstacle:
            self.obstacle, self.breaches = reference.obstacle, []
            return {}
        for name, result in new.items():
            is_state = name in reference.updated and isinstance(reference.call.op, BuiltinOp)
            measurement = measured(comparisons[name])
            if is_state and measurement.excess:
                is_stale = same_bits(result, reference.call[name])
                kind, verb = ("stale_state", "never updates {}") if is_stale else ("mismatch", "updates {} wrongly")
                self.breaches.append((variation, Breach(kind, "fwd", name, "it " + verb.format(name))))
            elif not is_state:
                self.measurements[variation, name] = measurement
                counts = variation == RECORDED or not self.is_recorded  # a recording can wait for a later step
                if counts and name not in self.informative and not reference.is_zero(name):
                    self.informative.add(name)
        return comparisons


class Examiner:
    """Runs the kernel on one subject's calls, and keeps what it finds."""

    def __init__(self, kernel: Kernel, subject: Subject, options: Options) -> None:
        self.kernel, self.subject, self.options = kernel, subject, options
        self.call = subject.load()
        self.found = Examination.of(self.call)
        self.first = self._last = Trial()

    def examine_as_given(self) -> bool:
        """Returns whether the kernel took the call, so that it is worth varying."""
        if self.subject.stored and not self.call.input.numel():
            return False
        self.reference = reference = reference_of(self.subject, self.call, self.options, self.found)
        if self.found.obstacle:
            return False
        self.first = self.run(RECORDED, self.call, reference)
        if self._lacks_only_unasked_gradients():
            self.call, self.found = self.call.as_asked(), replace(self.found, breaches=[])
            self.found.constants = self.call.constants
            self.first = self.run(RECORDED, self.call, reference)
        comparisons = self.found.judge(RECORDED, self.first.results, reference)
        self.found.rows = list(profile_rows(self.subject, comparisons, self.found))
        if self.first.stopped or self.found.obstacle:
            return False
        is_far_from_strict = reference.dtype.itemsize == 2 and any(map(_is_far_from_strict, comparisons.values()))
        del comparisons
        self._repeat()
        self._look_past_blindness()
        self._test_strictness(is_far_from_strict)
        return True

    def run(
        self,
        variation: str,
        call: Call,
        reference: Reference,
        family: str | None = None,
        *,
        procedure: Procedure = once,
        poison: bool = False,
    ) -> Trial:
        where = (f", with {variation}" if variation != RECORDED else "") + (
            f", at step {self.subject.step} of {self.subject.layer!r}" if self.subject.stored else ""
        )
        trial = run_kernel(
            self.kernel, call, reference, where=where, procedure=procedure, poison=poison, known=self.first.results
        )
        for name in self._last.overwritten():
            message = f"the {name} of an earlier call changed when it ran again, so the two share a buffer"
            trial.breaches.append(Breach("shared_buffer", self.found.phase_of(name), name, message))
        # What is the caller's own memory, or was changed by its own backward pass, is judged as a mutation.
        for name in trial.overwritten():
            del trial.returned[name]
        self._last.returned.clear()
        self._last = trial
        self.found.variations[variation] = family
        (self.found.poisoned.add if poison else self.found.poisoned.discard)(variation)
        self.found.breaches += [(variation, breach) for breach in trial.breaches]
        return trial

    def _lacks_only_unasked_gradients(self) -> bool:
        """A kernel for frozen weights may have no dW, or refuse to give one."""
        unasked = {o.gradient for o in self.call.differentiable if o.argument not in self.call.requires_grad}
        lacking = [breach for breach in self.first.breaches if breach.kind in ("missing_gradient", "refusal")]
        can_do_without = bool(unasked and self.call.grad_outputs) and len(unasked) < len(self.call.differentiable)
        return can_do_without and bool(lacking) and all(breach.output in (*unasked, None) for breach in lacking)

    def _repeat(self) -> None:
        again = self.run(REPEAT, self.call, self.reference).results
        self.found.judge(REPEAT, again, self.reference, known=self.first.results)
        for name in (name for name in again if (REPEAT, name) in self.found.measurements):
            message = f"{name} differs between two calls on the same data"
            self.found.breaches.append((REPEAT, Breach("nondeterminism", self.found.phase_of(name), name, message)))
        poisoned = self.run(POISONED, self.call, self.reference, poison=True).results
        self.found.judge(POISONED, poisoned, self.reference, known=self.first.results)

    def _look_past_blindness(self) -> None:
        self.found.blind = blind_results(self.reference)
        gradients = [name for name in self.found.blind if self.found.phase_of(name) != "fwd"]
        if (self.found.blind and (call := without_blind_rows(self.reference))) and any(self.call.grad_outputs):
            reference = reference_for(call, self.options)
            trial, still = self.run(WITHOUT_BLIND_ROWS, call, reference), blind_results(reference)
            self.found.judge(WITHOUT_BLIND_ROWS, trial.results, reference)
            for name in gradients:
                if name not in still and name in trial.results and not reference.is_zero(name):
                    del self.found.blind[name]

    def _test_strictness(self, is_far: bool) -> None:
        reference, results = self.reference, self.first.results
        if self.options.strict or reference.dtype.itemsize > 2 or not self.found.is_clean:
            return
        if is_far:
            self.found.is_strict = False
        elif sum(result.numel() for result in results.values()) <= _MOST_FOR_STRICTNESS:
            strict = reference_for(reference.call, replace(self.options, strict=True))
            self.found.is_strict = not any(measured(own).excess for own in settled(results, strict).values())


def reference_of(subject: Subject, call: Call, options: Options, found: Examination) -> Reference:
    """Notes in `found` what kind of reference it is, and any obstacle."""
    try:
        with replaying(subject.stored or "the reference"):
            if subject.stored:  # example arguments were asked about before their first run
                require_room_for(call)
            reference = reference_for(call, options)
            found.obstacle = None if reference.is_streamed else reference.obstacle  # `judge` then finds it
    except (Unreplayable, TooLarge) as error:
        raise type(error)(f"{error} (in {subject.layer!r})" if subject.stored else str(error)) from None
    found.is_recorded, found.is_replayed = subject.stored is not None, reference.is_replayed
    found.updates = bool(reference.updated) and not isinstance(call.op, BuiltinOp)
    return reference


def _is_far_from_strict(comparison: Comparison) -> bool:
    _, answer, error, _, budget, _ = comparison.elements
    beyond = error.abs().sub_(answer.abs(), alpha=comparison.reference.unit).sub_(budget.summation)
    return 100 * int((beyond > budget.limit / 16).sum()) > max(answer.numel(), 100)


def profile_rows(subject: Subject, comparisons: dict[str, Comparison], found: Examination) -> Iterator[Row]:
    if not comparisons:
        return
    call, golden = next(iter(comparisons.values())).reference.call, {}
    if subject.stored and call.op is subject.stored.op:  # the paper's unit is the error of plain FP32
        with full_fp32(call.device), replaying(subject.stored):
            golden = run(call.to(torch.float32))
    context = call_context(call) | subject.place
    for name, comparison in comparisons.items():
        if (RECORDED, name) in found.measurements:
            scores, phase = comparison.scores, found.phase_of(name)
            floor = _top10(as_real(golden[name]), comparison.elements) if name in golden else 0.0
            labels = {"error": KERNEL, "phase": phase, "output": name}
            labels |= {"relative": scores.top10 / floor if floor else math.nan}  # type: ignore[dict-item]
            scores = scores.divided(1 if phase == "fwd" else call.loss_scale)
            yield {**context, **labels, **scores._asdict(), "budget_used": found.measurements[RECORDED, name].used}


def _top10(values: torch.Tensor, kept: Elements) -> float:
    values = values.to(kept.answer.device)
    return score(values if kept.positions is None else values.take(kept.positions), kept.answer).top10
