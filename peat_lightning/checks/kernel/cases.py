"""A kernel's cases: each given call three times over, and then its variations."""

import math
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.choice import expect
from peat_lightning.budgets.expected import Expected
from peat_lightning.checks.kernel.adapters import ModuleKernel, misfit
from peat_lightning.checks.kernel.clock import Clock, Pace
from peat_lightning.checks.kernel.search import Search
from peat_lightning.checks.options import Options, is_id
from peat_lightning.checks.subjects import Subject
from peat_lightning.interpreter.launches import Launch
from peat_lightning.ops.call import Call, Known
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.support.deadline import require_time
from peat_lightning.support.messages import one_line
from peat_lightning.support.progress import doing
from peat_lightning.support.selection import spread
from peat_lightning.support.tensors import same_bits
from peat_lightning.support.torch_names import as_written
from peat_lightning.verdict.case import CannotJudge, Case, Outcome, Run
from peat_lightning.verdict.examine import Examined, examine, without_tf32
from peat_lightning.verdict.findings import COMPILE_ERROR, FAMILIES, GIVEN, Finding, Label, family_of, parts_of
from peat_lightning.verdict.judge.aggregates import blind_results, without_blind_rows
from peat_lightning.verdict.judge.measure import measured, settled
from peat_lightning.verdict.judge.ruling import Ruling, unjudged
from peat_lightning.verdict.lines import Lines
from peat_lightning.verdict.run import Kernel, Runner
from peat_lightning.verdict.variations.integers import partitions_in
from peat_lightning.verdict.variations.settings import never_given
from peat_lightning.verdict.variations.sizes import cropped
from peat_lightning.verdict.variations.variation import Variation, accepted, if_possible
from peat_lightning.verdict.variations.watching import filters_in

#: Variations are tried on one call of each shape and setting, up to this many.
MAX_VARIED_CALLS = 12
#: A larger call is not replayed a second time only to say whether the pass is a strict one.
_MOST_FOR_STRICTNESS = 2**20
_CROPPED = "size.cropped"
#: Yields further cases, and returns the given one with what they add to its evidence.
Following = Generator[Examined, None, Examined]


class KernelCases:
    def __init__(self, kernel: Kernel, subjects: Sequence[Subject], options: Options) -> None:
        self._runner, self._options = Runner(kernel, options.allowance.allow), options
        self.given = [
            subject.case(index, partial(self._runner.run, label=subject.label(index)), options.allowance)
            for index, subject in enumerate(subjects)
        ]
        self._varied, self._reference = _representatives(subjects), Lines()
        self.clock = Clock(options.seconds)
        #: Of a recording's calls, one meets several changes at once.
        self._paired = self._varied if subjects[0].stored is None else {max(self._varied)}
        #: The ids in `vary` that no call has had.
        self.unknown_ids = [choice for choice in options.vary if is_id(choice) and family_of(choice) != GIVEN]

    @property
    def fakes_cuda(self) -> bool:
        return bool(self._runner.fakes_cuda)

    def never_run(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self._runner.lines.never_run(), *self._reference.never_run())))

    def follow(self, case: Case, vary: Collection[str] | None = None) -> Iterator[Examined]:
        """Examines a given call and the cases that follow from it. It comes last, since they add to its evidence."""
        vary = (self._options.vary if case.label.call in self._varied else ()) if vary is None else vary
        with self._runner.compiling():
            first, call = self._as_given(case)
            if is_running := first.expected is not None and not first.ruling.is_stopped:
                # Once TF32 has shown, every variation would show it again, and finer faults would hide behind it.
                is_in_ieee = first.ruling.is_due_to_tf32 or (first.launches and first.launches.launch.ieee)
                call = without_tf32(call) if is_in_ieee else call
                first = yield from self._again(first, call)
            if is_running and vary:
                with self.clock.share(len(self._varied)):
                    first = yield from self._searched(first, call, vary)
                    compilations = self._runner.compiler.finish(self.clock.deadline)
            else:
                compilations = self._runner.compiler.finish(0.0)
            yield first.given(compilations=compilations)

    def find(self, finding: Finding) -> Examined:
        """The case that a finding is about, made anew from its id."""
        is_given = family_of(finding.variation_id) == GIVEN
        examined = self.follow(self.given[finding.call], () if is_given else [finding.variation_id])
        matching = [each for each in examined if each.case.label.variation_id == finding.variation_id]
        return next((each for each in matching if each.ruling.findings), matching[0])

    def _as_given(self, case: Case) -> tuple[Examined, Call]:
        call = case.load()
        if case.label.step is not None and not call.input.numel():  # an expert that got no token
            return Examined(case, Ruling(case.label)), call
        first = _examined(case, call)
        if _lacks_only_unasked_gradients(first.ruling, call):
            call, load = call.as_asked(), case.load
            first = _examined(replace(case, load=lambda: load().as_asked()), call, first.expected)
        return first, call

    def _again(self, first: Examined, call: Call) -> Following:
        """The further runs of the given call itself."""
        self._runner.known, base = first.results, first
        self._watch_reference(call)
        if first.ruling.is_due_to_tf32:
            base = _examined(first.case, call, first.expected)
        for poison, key, words in ((False, "repeated", "a repeated call"), (True, "poisoned", "NaN in fresh memory")):
            case = self._case(first.case, Variation(f"given.{key}", words, first.case.load), call, poison=poison)
            again = _examined(case, call, base.expected, base.results)
            changed = [n for n, t in again.results.items() if n in base.results and not same_bits(t, base.results[n])]
            yield again if poison else again.given(unrepeated=changed)
        if first.ruling.blind and first.expected and (seeing := without_blind_rows(first.expected)):
            variation = Variation("given.without_blind_rows", "no dO in the rows that cannot be judged", lambda: seeing)
            yield (seen := _examined(self._case(first.case, variation, seeing), seeing))
            judged = seen.ruling.informative - {*blind_results(seen.expected)} if seen.expected else ()
            first = first.given(
                blind={
                    n: reason
                    for n, reason in first.ruling.blind.items()
                    if n not in judged or call.phase_of(n) == "fwd"
                }
            )
        return first.given(facts=first.ruling.facts._replace(is_strict=_is_strict(first)))._replace(
            results=base.results
        )

    def _searched(self, first: Examined, call: Call, vary: Collection[str]) -> Following:
        assert first.expected is not None
        index, kernel = first.case.label.call, self._runner.kernel
        self._varied = self._varied - {index}
        given = replace(first.case, usual_sizes={name: first.expected.size(name) for name in first.expected.forms})
        fixed = kernel.fixed_lengths(call) if isinstance(kernel, ModuleKernel) else frozenset[int]()
        if "winograd" in given.allowance.allow and not isinstance(call.op, BuiltinOp):
            fixed |= {length for size in filters_in(call) for length in size}
        no_partitions = frozenset(call.arguments.keys() - partitions_in(call).keys())
        call = call.but(known=Known(first.launches, fixed, no_partitions=no_partitions))

        def search_from(base: Examined, unvaried: Call) -> Search:
            attempt = partial(self._tried, given, unvaried, base, Pace(unvaried, self._runner.seconds))
            return Search(unvaried, first._replace(case=given), attempt, self._lines_so_far, self.clock)

        search = whole = search_from(first, call)
        families, ids = [choice for choice in vary if choice in FAMILIES], [choice for choice in vary if is_id(choice)]
        yield from whole.singles({"launch"} & {*families})
        if {family_of(choice) for choice in vary} - {"launch", GIVEN} or any(
            len(parts_of(variation_id)) > 1 for variation_id in ids
        ):
            crop = Variation(_CROPPED, "a cropped copy", partial(cropped, call))
            yield from (seen := whole.tried(crop, math.inf if ids else self.clock.cut_off))
            if seen and seen[-1].expected and not seen[-1].ruling.is_stopped:  # else it takes only its own sizes
                search = search_from(seen[-1], seen[-1].expected.call)
                search.clean, search.unfit = whole.clean, whole.unfit
        for variation_id in (each for each in ids if family_of(each) != GIVEN):
            replayed = list((whole if family_of(variation_id) == "launch" else search).replayed(variation_id))
            self.unknown_ids = [
                other
                for other in self.unknown_ids
                if other != variation_id or not (replayed or variation_id == _CROPPED)
            ]
            yield from replayed
        yield from search.singles([family for family in families if family != "launch"])
        if index in self._paired and len(families) > 1:
            yield from search.pairs()
            yield from search.at_random(families)
        tried = {variation.factor for variation in search.clean}
        missing = (n for n in never_given(call) if n not in tried and self._takes(call, n)) if "option" in vary else ()
        return first.given(facts=first.ruling.facts._replace(never_given=tuple(missing)))

    def _lines_so_far(self) -> int:
        return len(self._runner.lines) + len(self._reference)

    def _tried(self, given: Case, unvaried: Call, base: Examined, pace: Pace, variation: Variation) -> list[Examined]:
        """NaN in fresh memory takes torch's deterministic mode, in which a kernel may go another way. So both run.

        Triton knows no such mode, and several changes at once have each run both ways.
        """
        try:
            if (call := variation.make()) is None or (variation.guess and not self._takes(unvaried, variation.guess)):
                return []
            self._require_promise(call, unvaried)
        except Exception as error:
            reason = f"it could not be built ({one_line(error)[:150]})"
            reason = str(error) if isinstance(error, CannotJudge) else reason
            return [Examined(given, unjudged(_label(given, variation), reason))]
        require_time(
            pace.seconds_for(call, is_resized=variation.is_large or "size" in map(family_of, parts_of(variation.id)))
        )
        expected, known = (base.expected, base.results) if variation.keeps_answer else (None, None)
        is_once = base.ruling.facts.programs > 0 or len(parts_of(variation.id)) > 1
        seen: list[Examined] = []
        for poison in (True,) if is_once else (False,) if variation.is_large else (True, False):
            require_time(self._runner.seconds if seen else 0.0)
            seen.append(last := _examined(self._case(given, variation, call, poison=poison), call, expected, known))
            if last.expected is None or last.ruling.faults or last.ruling.is_stopped:
                break
            expected, known = last.expected, last.results
        if seen[0].expected and not (seen[0].ruling.is_stopped or seen[0].ruling.obstacle):
            self._watch_reference(call)
        return seen

    def _watch_reference(self, call: Call) -> None:
        if self._reference.is_wanted and not isinstance(call.op, BuiltinOp):
            with as_written(), self._reference.watching():
                if_possible(accepted, call)

    def _case(self, given: Case, variation: Variation, call: Call, *, poison: bool = False) -> Case:
        label, allowance = _label(given, variation), given.allowance
        if "value" in map(family_of, parts_of(variation.id)) and not variation.keeps_answer:
            # Extreme values bring out what costs training nothing: FP32's denormals flushed, and rounded inputs.
            flushing = () if torch.float16 in (*call.dtypes, call.autocast) else ("flush_denormals",)
            allowance = replace(allowance, allow=(*allowance.allow, *flushing), backward_stable=not variation.is_exact)
        how: dict[str, Any] = {"label": label, "procedure": variation.procedure}
        has_control = family_of(variation.id) != GIVEN and not isinstance(call.op, BuiltinOp)
        control = partial(Runner(call.op.function, is_reference=True).run, **how) if has_control else None
        run: Run = partial(self._runner.run, poison=poison, **how)
        load = cast(Callable[[], Call], variation.make)
        run = partial(_leniently, run) if variation.may_be_refused else run
        return replace(given, load=load, run=run, allowance=allowance, label=label, expect=_expect, control=control)

    def _takes(self, call: Call, name: str) -> bool:
        positional, keywords = call.form
        return name in call.arguments or not misfit(self._runner.kernel, len(positional), (*keywords, name))

    def _require_promise(self, call: Call, unvaried: Call) -> None:
        allow = self._options.allowance.allow
        if "mutation" in allow and _expanded(call) - _expanded(unvaried):
            raise CannotJudge("a kernel that may write over its inputs has nowhere to write there")
        if "winograd" in allow and filters_in(call) != filters_in(unvaried):
            raise CannotJudge("a transform is built for one size of filter")
        if not all(self._takes(unvaried, name) for name in call.form.keywords):
            raise CannotJudge("the kernel does not take that argument")


def _leniently(run: Run, call: Call, expected: Expected) -> Outcome:
    """These faults are loud, and the call is one that the kernel may never have promised."""
    outcome = run(call, expected)
    outcome.breaches = [
        breach._replace(kind="refusal", waiver=None) if breach.kind in ("crash", "shape", COMPILE_ERROR) else breach
        for breach in outcome.breaches
    ]
    return outcome


def _label(given: Case, variation: Variation) -> Label:
    return given.label._replace(variation_id=variation.id, variation=variation.name)


def _examined(case: Case, call: Call, expected: Expected | None = None, known: dict | None = None) -> Examined:
    """The call is at hand now. The case that is kept for later makes it anew."""
    doing(case.label.layer or case.label.variation or "the given call")
    seen = examine(replace(case, load=lambda: call), expected, known)
    return seen._replace(case=replace(case, load=partial(_launched_as, seen.case.load().launch, case.load)))


def _launched_as(launch: Launch, load: Callable[[], Call]) -> Call:
    return load().but(launch=launch)


def _expect(call: Call, allowance: Allowance) -> Expected:
    """We chose this call, so whatever the reference makes of it is no error of the user's."""
    try:
        return expect(call, allowance)
    except Exception as error:
        raise CannotJudge(f"the reference cannot be replayed there ({one_line(error)[:150]})") from error


def _expanded(call: Call) -> set[str]:
    return {name for name, tensor in call.tensors.items() if tensor.numel() > 1 and 0 in tensor.stride()}


def _lacks_only_unasked_gradients(ruling: Ruling, call: Call) -> bool:
    """A kernel for frozen weights may have no dW, or refuse to give one."""
    unasked = {o.gradient for o in call.differentiable if o.argument not in call.requires_grad}
    missing = {finding.output for finding in ruling.findings if finding.kind == "missing_gradient"}
    can_do_without = call.grad_outputs and 0 < len(unasked) < len(call.differentiable)
    return bool(can_do_without and (ruling.is_stopped or missing) and missing <= unasked)


def _is_strict(first: Examined) -> bool | None:
    expected, measurements = first.expected, first.ruling.measurements.values()
    if expected is None or expected.allowance.strict or expected.dtype.itemsize > 2 or first.ruling.faults:
        return None
    if any(measurement.is_far_from_strict for measurement in measurements):
        return False
    if sum(measurement.elements for measurement in measurements) > _MOST_FOR_STRICTNESS:
        return None
    strict = expect(expected.call, replace(expected.allowance, strict=True))
    return not any(measured(result).is_fault for result in settled(first.results, strict).values())


def _representatives(subjects: Sequence[Subject]) -> set[int]:
    """The latest call of each kind, and one with a gradient if there is one."""
    if subjects[0].stored is None:
        return set(range(len(subjects)))
    kinds = {}
    has_gradient = [bool(subject.stored and subject.stored.entry.grad_outputs) for subject in subjects]
    for index, subject in sorted(enumerate(subjects), key=lambda entry: has_gradient[entry[0]]):
        entry = subject.stored and subject.stored.entry
        # Inputs' shapes vary with the batch, so only the weights' count.
        weights = entry and [t.shape for name, t in entry.tensors.items() if name in ("weight", *entry.parameters)]
        plain = entry and {name: value for name, value in entry.settings.items() if name != "self"}
        kinds[repr(entry and (list(entry.tensors), weights, plain))] = index
    return {kinds[kind] for kind in spread(list(kinds), MAX_VARIED_CALLS)}
