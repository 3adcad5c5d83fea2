"""From a check's runs to its verdict. A difference must stand a second look, and no pass may rest on nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from peat_lightning.budgets.thresholds import BLIND_SHARE
from peat_lightning.checks.training.causes import Cause, Difference, mean_of_means
from peat_lightning.checks.training.evidence import Evidence
from peat_lightning.checks.training.judging import Judged, Spread, blind_share, first_difference, is_blind, judge, total
from peat_lightning.checks.training.runs import CANDIDATE, Runs
from peat_lightning.checks.training.trace import BUFFER, GRADIENT, READ, UPDATE, Trace
from peat_lightning.checks.training.watching.shaking import step_of
from peat_lightning.profiler.profile import blank_row
from peat_lightning.support.messages import listing, one_line
from peat_lightning.verdict.findings import NOTE, Coverage, Finding, Label
from peat_lightning.verdict.verdict import Verdict

#: One cause is named for no more than so many of the parameters that show it.
_MOST_NAMED = 4
#: A reference that moves by its square in roundings is run once more. It must then repeat itself to within so many.
_SUSPICIOUS = 8
_NO_STEP = (
    "took no optimizer step; it must step a torch.optim optimizer in this process, so give processes= "
    "if it starts processes of its own"
)


def doubt(message: str, step: int | None = None) -> Finding:
    return Label(step=step).finding("unjudged", "inconclusive", message)


def obstacle_in(trace: Trace, side: str) -> Finding | None:
    broken = [
        (i, name)
        for i, step in enumerate(trace.steps)
        for name, own in step.stages[GRADIENT].items()
        if not math.isfinite(own.size)
    ]
    if trace.obstacle:
        return doubt(f"in the {side}, {trace.obstacle}")
    if trace.overflowed:
        return doubt(f"the {side}'s gradients overflow even at a loss scale of {trace.overflowed:g}; look for a NaN")
    if broken:
        return doubt(f"the reference's gradient of {broken[0][1]!r} is not finite; fix that first", broken[0][0])
    return None if trace.steps else doubt(f"the {side} {_NO_STEP}")


def _moved(trace: Trace) -> float:
    """How far its whole gradient lies from the reference's, as a share of that, in its worst step."""
    steps = (step.stages[GRADIENT].values() for step in trace.steps)
    return max(
        (total(own.apart for own in found) / (total(own.size for own in found) or 1) for found in steps), default=0
    )


class Conclusion:
    def __init__(self, title: str, runs: Runs, ranks: Sequence[Trace], allow: Sequence[str]) -> None:
        self._title, self._runs, self._ranks, self._allow = title, runs, ranks, allow
        self._reference, self._plan = runs.reference, runs.plan._replace(run=CANDIDATE)
        self._precision = max([self._reference.precision, *(own for own in allow if own != "buffers")], key=step_of)
        self._judged: list[Judged] = []
        self._hints: list[str] = []

    def verdict(self) -> Verdict:
        findings = list(self._findings())
        rows = [
            blank_row(layer=own.name, step=own.step, output=own.stage, rank=own.rank) | {"budget_used": own.used}
            for own in self._judged
        ]
        return Verdict(self._title, findings, self._coverage(), self._title, tuple(self._hints), rows)

    def _findings(self) -> Iterator[Finding]:
        if failed := next((trace for trace in self._ranks if trace.failure), None):
            self._hints += failed.stack.splitlines()[-40:]
            who = "the candidate" if not self._is_launched else f"rank {failed.rank}" if failed.rank >= 0 else "a rank"
            yield Label().finding("crash", "fail", f"{who} {failed.failure}")
        elif obstacle := next(filter(None, (obstacle_in(trace, CANDIDATE) for trace in self._ranks)), None):
            yield obstacle
        elif differences := list(self._differences()):
            yield from differences
        else:
            yield from self._gaps()

    @property
    def _is_launched(self) -> bool:
        return self._plan.path(0, "job").exists()

    def _differences(self) -> Iterator[Finding]:
        digests = [trace.first_digests for trace in self._ranks]
        if unequal := [name for name in digests[0] if len({own.get(name, digests[0][name]) for own in digests}) > 1]:
            message = f"the ranks disagree from the start on {listing(unequal, most=3)}"
            self._hints.append("to fix it: seed every rank alike before the model is built, or broadcast the weights")
            yield Label(layer=unequal[0], step=0).finding("ranks_disagree", "fail", message)
            return
        spread = self._runs.spread(self._precision)
        self._judged = judge(self._reference, self._ranks, spread)
        if self._differs_from_itself(spread):
            remedy = "build the model, the optimizer, the schedule and the data inside the function, from a fixed seed"
            yield doubt(f"the reference differs from itself when it runs again; {remedy}")
        elif first := first_difference(self._judged, self._allow):
            yield from self._looked_into(first, spread)
        elif self._precision != "fp32":
            yield from self._hidden_mean_of_means()

    def _hidden_mean_of_means(self) -> Iterator[Finding]:
        """It may move the gradient by less than half precision does. Ranks may still be weighted afterwards."""
        for step in sorted({own.step for own in self._judged}):
            head = Evidence(self._plan, self._reference, self._ranks[:1], step).head()
            if head.is_a_mean_of_means and not self._evidence(step).saw_other_samples():
                cause = mean_of_means(
                    "the labels are weighted differently than in the reference", head, len(self._ranks)
                )
                first = next(own for own in self._judged if own.step == step)
                yield from self._named([first._replace(is_plainly_wrong=True)], cause, "fail", ())
                return

    def _differs_from_itself(self, spread: Spread) -> bool:
        reference, rounding = self._reference, step_of(self._precision)
        if any(len(draw.steps) != len(reference.steps) and not draw.overflowed for draw in spread.draws):
            return True
        if first_difference([own for own in judge(reference, spread.draws[:1], spread) if own.stage == UPDATE]):
            return True
        if (moved := max(map(_moved, spread.draws))) <= min(_SUSPICIOUS**2 * rounding, 0.05):
            return False
        # Kernels that add in any order differ by rounding, which is a small part of the spread.
        return _moved(self._runs.again("unchanged")) > max(_SUSPICIOUS * rounding, min(moved / 10, 0.01))

    def _looked_into(self, first: list[Judged], spread: Spread) -> Iterator[Finding]:
        if reason := self._not_comparable(first[0].step):
            yield doubt(reason, first[0].step)
            return
        if first[0].stage != UPDATE:
            self._judged = judge(self._reference, self._ranks, spread := self._runs.widened(spread, self._precision))
            if not (first := first_difference(self._judged, self._allow)):
                return
        if reason := self._not_comparable(first[0].step) or self._is_random(first, spread):
            yield doubt(reason, first[0].step)
            return
        narrow = max((trace.precision for trace in self._ranks), key=step_of)
        if step_of(narrow) > step_of(self._precision):
            coarse = judge(self._reference, self._ranks, self._runs.spread(narrow))
            if not first_difference(coarse, self._allow):
                message = (
                    f"the candidate computes in {narrow}, and the reference does not; that explains the difference"
                )
                yield from self._named(first, Cause("imprecise", message), "imprecise", (narrow,))
                return
            self._judged, first = coarse, first_difference(coarse, self._allow)
        difference = Difference(first, self._reference, self._ranks, self._evidence(first[0].step))
        try:
            cause = difference.cause()
        except Exception as error:  # an error of ours costs some words, and never the verdict
            cause = Cause("mismatch", f"it differs, and its cause could not be looked into ({one_line(error)[:200]})")
        is_all = first[0].stage == BUFFER and not first_difference(self._judged, ["buffers"])
        yield from self._named(
            difference.over, cause, "imprecise" if cause.kind == "imprecise" else "fail", ("buffers",) * is_all
        )

    def _named(
        self, judged: Sequence[Judged], cause: Cause, severity: str, waivers: tuple[str, ...]
    ) -> Iterator[Finding]:
        self._hints += [f"to fix it: {cause.remedy}"] * bool(cause.remedy)
        for own in [own for own in judged if own.is_over][:_MOST_NAMED]:
            phase = "weight_grad" if own.stage in (GRADIENT, READ) else None
            finding = Label(layer=own.name, step=own.step).finding(
                cause.kind, severity, cause.message, phase, own.stage
            )
            yield replace(finding, waivers=waivers)

    def _evidence(self, step: int) -> Evidence:
        return Evidence(self._plan, self._reference, self._ranks, step)

    def _not_comparable(self, step: int) -> str | None:
        if unmatched := self._unmatched(trained_only=False):
            return unmatched
        if not (evidence := self._evidence(step)).saw_other_samples():
            return None
        rows = [sum(trace.steps[step].rows for trace in traces) for traces in (self._ranks, [self._reference])]
        counts = (
            f" (the candidate {rows[0]} rows, and the reference {rows[1]})" if rows[0] != rows[1] and all(rows) else ""
        )
        if evidence.ranks_saw_the_same():
            return (
                f"the two sides saw different samples{counts}: every rank saw the same ones; use a DistributedSampler"
            )
        return f"the two sides saw different samples{counts}; give each step the same global batch, in a fixed order"

    def _is_random(self, first: list[Judged], spread: Spread) -> str | None:
        if first[0].stage == UPDATE or not self._reference.draws_numbers:
            return None
        if not first_difference(
            judge(self._reference, [self._runs.again("other random numbers", reseeds=True)], spread)
        ):
            return None
        return "the sides differ, but the model draws random numbers besides dropout; turn that off in both"

    def _unmatched(self, *, trained_only: bool) -> str | None:
        def wanted(trace: Trace, name: str) -> bool:
            is_trained = any(name in step.with_gradient for step in trace.steps)
            return name in trace.shapes and (is_trained or (not trained_only and name in trace.frozen))

        ours = [
            name for trace in self._ranks for name in trace.unmatched if wanted(trace, name) and name not in trace.loose
        ]
        theirs = [name for name in self._reference.shapes if not any(name in trace.shapes for trace in self._ranks)]
        theirs = [name for name in theirs if wanted(self._reference, name)]
        sides = [(CANDIDATE, dict.fromkeys(ours)), ("reference", theirs)]
        lone = [f"only the {side} has {listing(names, most=3)}" for side, names in sides if names]
        return f"the parameters do not match: {'; '.join(lone)}; give both the same names and shapes" if lone else None

    def _gaps(self) -> Iterator[Finding]:
        """Nothing differed."""
        taken, wanted = min(len(trace.steps) for trace in self._ranks), len(self._reference.steps)
        if unmatched := self._unmatched(trained_only=True):
            yield doubt(unmatched)
        elif taken < wanted and self._ranks[0].leftover:
            message = "the candidate ends with micro-batches that no step follows, so its short last window is lost"
            yield Label(step=taken).finding("no_update", "fail", message, None, UPDATE)
        elif taken < wanted:
            yield doubt(f"the candidate ends after {taken} of the reference's {wanted} steps; give both as much data")
        elif not any(own.found.size for own in self._judged if own.stage in (GRADIENT, READ)):
            yield doubt("every gradient is zero, so there is nothing to compare")
        elif is_blind(self._judged):
            share = blind_share(self._judged, GRADIENT)
            yield doubt(f"rounding alone could move the gradient by {share:.0%}, so a bug would hide; check it in FP32")
        elif not any(own.size for step in self._reference.steps for own in step.stages[UPDATE].values()):
            is_idle = not any(own.get("lr") for step in self._reference.steps for own in step.settings.values())
            why = (
                "the learning rate is zero in all of them, as in a warm-up" if is_idle else "rounding swallows them all"
            )
            yield doubt(f"no update was judged in {taken} steps: {why}; give more steps=, or a higher rate")
        if waived := [own.name for own in self._judged if own.is_over]:
            yield Label(layer=waived[0]).finding("buffer", NOTE, f"{listing({*waived}, most=3)} differs (allowed)")

    def _coverage(self) -> Coverage:
        judged, shapes = self._judged, self._reference.shapes | self._reference.buffers
        steps, names = len({own.step for own in judged}), {own.name for own in judged}
        parameters = len(names & self._reference.shapes.keys())
        ranks = f" on {len(self._ranks)} ranks" * (len(self._ranks) > 1)
        scope = f"{steps} steps of {parameters} parameters and {len(names) - parameters} buffers{ranks}"
        share = min(blind_share(judged, GRADIENT), blind_share(judged, READ))
        percent = np.format_float_positional(100 * share, 2, fractional=False, trim="-")
        seen = f"a gradient that is {percent}% off would have been caught"
        return Coverage(
            calls=steps,
            judged=steps,
            elements=sum(math.prod(shapes[own.name]) for own in judged),
            layers=parameters,
            allowed=tuple(self._allow),
            budget_used=max(
                (own.used for own in judged if not (own.is_over and "buffers" in self._allow)), default=0.0
            ),
            stages=tuple(dict.fromkeys(own.stage for own in judged)),
            scope=(scope, f"in {self._reference.precision}, with dropout and shuffling off", seen) if judged else (),
            left_out=tuple(self._left_out(steps)) if judged else (),
        )

    def _left_out(self, steps: int) -> Iterator[str]:
        counts, windows = [self._evidence(step).counts() for step in range(steps)], self._ranks[0].steps[:steps]
        if any(len(own) > 1 for own in counts) and all(len({*own}) <= 1 for own in counts):
            yield "uneven label counts (the data had none)"
        if len({step.backwards for step in windows}) == 1 and windows[0].backwards > 1:
            yield "a short last window (these steps had none)"
        updated = {own.name for own in self._judged if own.stage == UPDATE}
        if by_hand := {name for step in windows for name in step.unforced & step.with_gradient} - updated:
            yield f"the updates of {len(by_hand)} parameters (not made from the gradient that their optimizer got)"
        elif blind_share(self._judged, UPDATE) >= BLIND_SHARE:
            yield "the updates, but for their rate and decay (as small as the weights' rounding)"
        if buffers := [name for name in self._reference.buffers if name not in self._ranks[0].buffers]:
            yield f"{listing(buffers, most=2)} (only the reference has it)"
