"""Each stage of each judged step. A difference must stand a second look, and no pass may rest on nothing."""

import math
from collections.abc import Iterator, Sequence

from peat_lightning.checks.training.joining import joined
from peat_lightning.checks.training.judging.causes import IN_A_TRAINER, IN_ITS_OWN_LOSS, Difference, mean_of_means
from peat_lightning.checks.training.judging.evidence import StepEvidence
from peat_lightning.checks.training.judging.limits import (
    JudgedTensor,
    Spread,
    blind_share,
    first_difference,
    is_blind,
    judge,
    total,
)
from peat_lightning.checks.training.judging.lost_updates import lost_updates
from peat_lightning.checks.training.judging.points import LikelyCause, Point, doubt
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import BUFFER, CANDIDATE, GRADIENT, READ, REFERENCE, UPDATE, Purpose, Trace
from peat_lightning.checks.training.watching.rounding_noise import step_of
from peat_lightning.support.messages import listing, one_line
from peat_lightning.verdict.findings import NOTE

#: A reference that moves by its square in roundings is run once more. It must then repeat itself to within this many.
_SUSPICIOUS = 8
_NO_STEP = (
    "took no optimizer step; it must step a torch.optim optimizer in this process, so give processes= "
    "if it starts processes of its own"
)
_MIXUP = LikelyCause(
    "depends_on_split",
    "mixup or CutMix blends samples within each micro-batch, so the step really does depend on how the batch is split",
    "to judge the rest, turn it off for the check, or blend in the data loader's collate_fn",
    "inconclusive",
)


def obstacle_in(trace: Trace, side: str) -> Iterator[Point]:
    gradients = ((index, *item) for index, step in enumerate(trace.steps) for item in step.stages[GRADIENT].items())
    if trace.obstacle:
        yield doubt(f"in the {side}, {trace.obstacle}")
    elif trace.overflowed:
        yield doubt(f"the {side}'s gradients overflow even at a loss scale of {trace.overflowed:g}; look for a NaN")
    elif broken := next(
        ((index, name) for index, name, gradient in gradients if not math.isfinite(gradient.size)), None
    ):
        yield doubt(f"the reference's gradient of {broken[1]!r} is not finite; fix that first", broken[0])
    elif not trace.steps:
        yield doubt(f"the {side} {_NO_STEP}")


def _moved(trace: Trace) -> float:
    """How far its whole gradient lies from the reference's, as a share of that, in its worst step."""
    steps = (step.stages[GRADIENT].values() for step in trace.steps)
    return max(
        (
            total(distance.apart for distance in found) / (total(distance.size for distance in found) or 1)
            for found in steps
        ),
        default=0,
    )


class Steps:
    def __init__(self, pair: TracePair) -> None:
        self._pair, self._reference, self._ranks, self._allow = pair, pair.reference, pair.ranks, pair.records.allow
        self.judged: list[JudgedTensor] = []

    def differences(self) -> Iterator[Point]:
        pair = self._pair
        spread = pair.spread(pair.precision)
        self.judged = judge(self._reference, self._ranks, spread)
        if self._differs_from_itself(spread):
            remedy = "build the model, the optimizer, the schedule and the data inside the function, from a fixed seed"
            yield doubt(f"the reference differs from itself when it runs again; {remedy}")
            return
        first = first_difference(self.judged, self._allow)
        if points := list(self._looked_into(first, spread) if first else self._hidden_mean_of_means()):
            yield from points
        else:
            yield from lost_updates(pair, self.judged)

    def _hidden_mean_of_means(self) -> Iterator[Point]:
        """It may move the gradient by less than half precision does. Ranks may still be weighted afterwards."""
        for step in sorted({each.step for each in self.judged}) if self._pair.precision != "fp32" else ():
            head = StepEvidence(self._reference, self._ranks[:1], step).head()
            if (head.is_a_mean_of_means or head.mends_a_mean_of_means) and not self._evidence(step).saw_other_samples():
                cause = mean_of_means(
                    "the labels are weighted differently than in the reference", head, len(self._ranks)
                )
                first = next(each for each in self.judged if each.step == step)
                yield from self._named([first._replace(is_plainly_wrong=True)], cause)
                return

    def _differs_from_itself(self, spread: Spread) -> bool:
        reference = self._reference
        if any(len(draw.steps) != len(reference.steps) and not draw.overflowed for draw in spread.draws):
            return True
        if first_difference([each for each in judge(reference, spread.draws[:1], spread) if each.stage == UPDATE]):
            return True
        if (moved := max(map(_moved, spread.draws))) <= min(_SUSPICIOUS**2 * spread.step, 0.05):
            return False
        # Kernels that add in any order differ by rounding, which is a small part of the spread.
        return _moved(self._pair.again(Purpose.UNCHANGED)) > max(_SUSPICIOUS * spread.step, min(moved / 10, 0.01))

    def _looked_into(self, first: list[JudgedTensor], spread: Spread) -> Iterator[Point]:
        if points := list(self._not_comparable(first[0].step)):
            yield from points
            return
        if first[0].stage != UPDATE:
            self.judged = judge(self._reference, self._ranks, spread := self._pair.widened(spread))
            if not (first := first_difference(self.judged, self._allow)):
                return
        if points := list(self._not_comparable(first[0].step)) or list(self._randomness(first, spread)):
            yield from points
            return
        narrow = max((trace.setup.precision for trace in self._ranks), key=step_of)
        if step_of(narrow) > spread.step:
            coarse = judge(self._reference, self._ranks, self._pair.spread(narrow))
            if not first_difference(coarse, self._allow):
                yield from lost_updates(self._pair, coarse)
                message = (
                    f"the candidate computes in {narrow}, and the reference does not; that explains the difference"
                )
                yield from self._named(first, LikelyCause("imprecise", message, "", "imprecise", (narrow,)))
                return
            self.judged, first = coarse, first_difference(coarse, self._allow)
        difference = Difference(first, self._pair, self._evidence(first[0].step))
        try:
            cause = difference.cause()
        except Exception as error:  # an error of ours costs some words, and never the verdict
            cause = LikelyCause(
                "mismatch", f"it differs, and its cause could not be looked into ({one_line(error)[:200]})"
            )
        if first[0].stage == BUFFER and not first_difference(self.judged, ["buffers"]):
            cause = cause._replace(waivers=("buffers",))
        yield from self._named(difference.over, cause)

    def _named(self, judged: Sequence[JudgedTensor], cause: LikelyCause) -> Iterator[Point]:
        setup = self._ranks[0].setup
        if (
            how := IN_ITS_OWN_LOSS.get(cause.remedy)
            if setup.has_own_loss
            else IN_A_TRAINER.get((setup.trainer, cause.remedy))
        ):
            cause = cause._replace(remedy=f"{cause.remedy}; {how}")
        return cause.points([each.name for each in judged if each.is_over], judged[0].step, judged[0].stage)

    def _evidence(self, step: int) -> StepEvidence:
        return StepEvidence(self._reference, self._ranks, step)

    def _not_comparable(self, step: int) -> Iterator[Point]:
        ours, theirs = self._ranks[0].steps[step], self._reference.steps[step]
        if unmatched := self._unmatched(trained_only=False):
            yield doubt(unmatched, step)
        elif not self._evidence(step).saw_other_samples():
            return
        elif (ours.is_mixed or theirs.is_mixed) and ours.backwards * len(self._ranks) != theirs.backwards:
            yield from _MIXUP.points(step=step)
        else:
            rows = [joined(self._ranks, with_samples=True).steps[step].rows, theirs.rows]
            counts = f" (the candidate {rows[0]} rows, and the reference {rows[1]})" * (
                rows[0] != rows[1] and all(rows)
            )
            remedy = "; give each step the same global batch, in a fixed order"
            if self._pair.records.is_stored:
                remedy = "; look at what changed in the data, the tokenizer or the global batch"
            if self._pair.derivation:
                remedy = ", though they were given the same; turn off what changes a batch at random inside the step"
            yield doubt(f"the two sides saw different samples{counts}{remedy}", step)

    def _randomness(self, first: list[JudgedTensor], spread: Spread) -> Iterator[Point]:
        if first[0].stage == UPDATE or not self._reference.draws_numbers or self._reference.randomness.draws:
            return
        if first_difference(judge(self._reference, [self._pair.again(Purpose.OTHER_DRAWS)], spread)):
            yield doubt(
                "the sides differ, but the model draws random numbers besides dropout; turn that off in both",
                first[0].step,
            )

    def _unmatched(self, *, trained_only: bool) -> str | None:
        def wanted(trace: Trace, name: str) -> bool:
            is_trained = any(name in step.with_gradient for step in trace.steps)
            return name in trace.shapes and (is_trained or (not trained_only and name in trace.frozen))

        ours = [
            name for trace in self._ranks for name in trace.unmatched if wanted(trace, name) and name not in trace.loose
        ]
        theirs = [name for name in self._reference.shapes if not any(name in trace.shapes for trace in self._ranks)]
        theirs = [name for name in theirs if wanted(self._reference, name)]
        sides = [(CANDIDATE, dict.fromkeys(ours)), (REFERENCE, theirs)]
        lone = [f"only the {side} has {listing(names, most=3)}" for side, names in sides if names]
        return f"the parameters do not match: {'; '.join(lone)}; give both the same names and shapes" if lone else None

    def gaps(self) -> Iterator[Point]:
        """Nothing differed."""
        taken, wanted = min(len(trace.steps) for trace in self._ranks), len(self._reference.steps)
        if unmatched := self._unmatched(trained_only=True):
            yield doubt(unmatched)
        elif taken < wanted and self._ranks[0].leftover:
            message = "the candidate ends with micro-batches that no step follows, so its short last window is lost"
            yield from LikelyCause("no_update", message).points(step=taken, stage=UPDATE)
        elif taken < wanted:
            yield doubt(
                f"the candidate ends after {taken} of the reference's {wanted} steps; give both as much data", taken
            )
        elif not any(each.found.size for each in self.judged if each.stage in (GRADIENT, READ)):
            yield doubt("every gradient is zero, so there is nothing to compare")
        elif is_blind(self.judged):
            share = blind_share(self.judged, GRADIENT)
            yield doubt(f"rounding alone could move the gradient by {share:.0%}, so a bug would hide; check it in FP32")
        elif not any(update.size for step in self._reference.steps for update in step.stages[UPDATE].values()):
            is_idle = not any(setting.get("lr") for step in self._reference.steps for setting in step.settings.values())
            why = (
                "the learning rate is zero in all of them, as in a warm-up" if is_idle else "rounding swallows them all"
            )
            yield doubt(f"no update was judged in {taken} steps: {why}; give more steps=, or a higher rate")
        if waived := [each.name for each in self.judged if each.is_over]:
            yield from LikelyCause("buffer", f"{listing({*waived}, most=3)} differs (allowed)", severity=NOTE).points(
                waived[:1]
            )
