"""The search for a bug's trigger: single changes, then pairs, and then random combinations, while there is time."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, zip_longest
from statistics import median

from peat_lightning.budgets.thresholds import GROSS
from peat_lightning.checks.kernel.clock import Clock
from peat_lightning.checks.kernel.pairs import covering, shown_by, wanted_pairs
from peat_lightning.checks.kernel.random_cases import random_case
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.support.deadline import OutOfTime, require_time, time_limit
from peat_lightning.verdict.examine import Examined
from peat_lightning.verdict.findings import family_of, parts_of
from peat_lightning.verdict.judge.ruling import NO_TIME, NUMERICAL, Obstacle, Ruling, unjudged
from peat_lightning.verdict.printing import grouped
from peat_lightning.verdict.variations.catalogue import chained, combined, variations_of
from peat_lightning.verdict.variations.resizing import work_of
from peat_lightning.verdict.variations.variation import Pairing, Variation

#: Runs and judges a variation. Nothing comes back if there is no such call.
Try = Callable[[Variation], list[Examined]]
#: The search ends after this many random combinations, so that a quick check stays quick and repeats itself.
RANDOM_CASES = 64
_MOST_GUESSES, _MOST_FOLLOW_UPS = 8, 10
#: The interpreter takes a millisecond or more for each program, so a larger case joins no others.
_MOST_PROGRAMS = 300
#: A fault that the given call has too is a new one only if it is this many times as large.
_WORSE = 4
_LEAST_FOR_SHRINKING = 2.0


class Search:
    def __init__(self, call: Call, given: Examined, attempt: Try, lines: Callable[[], int], clock: Clock) -> None:
        """`lines` counts those that have run so far."""
        self._call, self._given, self._attempt, self._lines, self._clock = call, given, attempt, lines, clock
        #: The changes that showed nothing alone, and the ids of those that join no others.
        self.clean: list[Variation] = []
        self.unfit: set[str] = set()
        #: Whether a case has shown so much that several changes at once would add nothing.
        self._is_decided = _is_gross(given.ruling)
        self._seconds: list[float] = []

    def tried(self, variation: Variation, cut_off: float) -> list[Examined]:
        start = time.monotonic()
        try:
            with time_limit(cut_off):
                seen = self._attempt(variation)
        except OutOfTime:
            return [self._untried(variation)]
        self._seconds += [time.monotonic() - start] * bool(seen and seen[-1].expected)
        if self._shows_a_fault(seen) and seen[-1].ruling.faults:
            self._clock.set_aside(time.monotonic() - start)
        return seen

    def singles(self, vary: Collection[str]) -> Iterator[Examined]:
        """The families take turns, so that each has had some when the time is up. Large calls come last."""
        every = [variation for variation in variations_of(self._call, vary) if variation.is_single]
        families = grouped(grouped(every, lambda v: v.guess or v.id), lambda group: family_of(group[0].id))
        turns = [group for turn in zip_longest(*families) for group in turn if group]
        waiting, known = (
            deque(sorted(turns, key=lambda group: group[0].is_large)),
            {variation.id for variation in every},
        )
        while waiting:
            lines = self._lines()
            variation, seen = self._best_of(waiting.popleft())
            if seen and (not self._is_clean(seen) or seen[-1].ruling.facts.programs > _MOST_PROGRAMS):
                self.unfit.add(variation.id)
            if self._is_clean(seen):
                if self._lines() > lines and variation.pairing is Pairing.PARTNER:
                    variation = variation._replace(pairing=Pairing.LEAD)
                self.clean += [variation] * (variation.id not in self.unfit)
                waiting.extendleft([follow_up] for follow_up in self._follow_ups(variation, seen[-1], vary, known))
            self._is_decided |= any(_is_gross(each.ruling) for each in seen)
            yield from seen

    def pairs(self) -> Iterator[Examined]:
        pool = [variation for variation in self.clean if variation.pairing.value < Pairing.RANDOM.value]
        rows, wanted = deque(covering(pool)), set(wanted_pairs(pool))
        while rows and not self._is_decided:
            row = rows.popleft()
            if self._clock.left <= 0:
                yield self._untried(chained(row))
                continue
            variation = combined(self._call, [change.id for change in row])
            made = [change for change in row if variation and change.id in parts_of(variation.id)]
            seen = self.tried(variation, self._clock.cut_off) if variation and len(made) > 1 else []
            if variation and self._shows_a_fault(seen):
                seen = self._shrunk(parts_of(variation.id), seen)
                self._is_decided |= any(_is_gross(each.ruling) for each in seen)
                rows = deque(
                    other
                    for other in rows
                    if not {*parts_of(seen[-1].case.label.variation_id)} <= {v.id for v in other}
                )
                yield from seen
                continue
            wanted -= shown_by(made) if self._is_clean(seen) else set()
            if len(row) > 2:  # a third change may have been what the reference or the kernel would not take
                lost = [pair for pair in wanted_pairs(row) if pair in wanted & shown_by(row)]
                rows += [[change for change in row if change.id in pair] for pair in lost]
                wanted -= set(lost)
            yield from seen if len(row) == 2 or self._is_clean(seen) or _is_late(seen) else ()

    def at_random(self, families: list[str]) -> Iterator[Examined]:
        clean, known = {variation.id for variation in self.clean}, set[str]()

        def is_fit(variation: Variation) -> bool:
            return variation.id not in self.unfit and (variation.id in clean or not variation.guess)

        for seed in range(RANDOM_CASES):
            if self._is_decided:
                return
            try:
                with time_limit(self._clock.deadline):
                    require_time()
                    variation = random_case(self._call, families, is_fit, seed)
            except OutOfTime:
                yield self._untried(
                    Variation("size.random", f"{RANDOM_CASES - seed} random combinations", lambda: None)
                )
                return
            if variation is None or variation.id in known:
                continue
            known.add(variation.id)
            seen = self.tried(variation, self._clock.cut_off)
            if is_faulty := self._shows_a_fault(seen):
                seen = self._shrunk(parts_of(variation.id), seen)
                self._is_decided |= any(_is_gross(each.ruling) for each in seen)
            if seen and (is_faulty or seen[-1].ruling.is_stopped):  # or many more would show the same
                self.unfit |= {*parts_of(seen[-1].case.label.variation_id)} - clean
            yield from seen if is_faulty or self._is_clean(seen) else ()

    def replayed(self, variation_id: str) -> Iterator[Examined]:
        variation = combined(self._call, parts_of(variation_id))
        yield from self.tried(variation, math.inf) if variation and variation.id == variation_id else ()

    def _best_of(self, group: Sequence[Variation]) -> tuple[Variation, list[Examined]]:
        """Of several guesses at what a kernel takes, it need only be right for one."""
        if self._clock.left <= 0:
            return group[0], [self._untried(group[0])]
        if group[0].is_large:
            return group[0], self._largest_in_time(group[0])
        if not group[0].guess:
            return group[0], self.tried(group[0], self._clock.cut_off)
        wrong, others = [], []
        attempts = ((guess, seen) for guess in group if (seen := self.tried(guess, self._clock.cut_off)))
        for guess, seen in islice(attempts, _MOST_GUESSES + 1):
            if self._is_clean(seen) or _is_late(seen):
                return guess, seen
            ruling = seen[-1].ruling
            is_computed = ruling.faults and all(f.kind in NUMERICAL for f in self._new_findings(ruling))
            wrong += [(guess, seen)] if is_computed else []
            others.append(guess)
        if wrong and len(others) <= _MOST_GUESSES:  # if one has a right forward pass, it is what the kernel takes
            return min(wrong[::-1], key=lambda entry: any(f.phase == "fwd" for f in entry[1][-1].ruling.findings))
        reason = "the kernel takes none of the values that were guessed"
        return group[0], [
            self._untried(guess._replace(name=f"a value for {guess.guess}"), reason) for guess in others[:1]
        ]

    def _largest_in_time(self, variation: Variation) -> list[Examined]:
        """It may take half of the time that is left. What the cases so far have cost says which size fits that."""
        share, choices = self._clock.left / 2, [variation, *variation.smaller]
        pace = median(self._seconds) / work_of(self._call) if self._seconds else 0.0
        for choice in [choice for choice in choices[:-1] if pace * choice.work <= share] + choices[-1:]:
            seen = self.tried(choice, time.monotonic() + self._clock.left / 2)
            if not _is_late(seen):
                break
        return seen

    def _follow_ups(self, first: Variation, seen: Examined, vary: Collection[str], known: set[str]) -> list[Variation]:
        """An option may bring a new tensor, or have the reference compare one with a new constant."""
        if family_of(first.id) != "option" or len(parts_of(first.id)) > 1 or isinstance(self._call.op, BuiltinOp):
            return []
        assert seen.expected is not None
        families = [family for family in ("value", "layout") if family in vary]
        new = [
            variation
            for variation in variations_of(seen.expected.call, families)
            if variation.id not in known and variation.is_single
        ]
        new.sort(key=lambda variation: variation.pairing is not Pairing.LEAD)
        known |= {variation.id for variation in new}
        return [chained([first, second])._replace(pairing=Pairing.ALONE) for second in new[:_MOST_FOLLOW_UPS]]

    def _shrunk(self, ids: list[str], seen: list[Examined]) -> list[Examined]:
        """Each change in turn is left out for good, if the others fail without it."""
        cut_off = max(self._clock.cut_off, time.monotonic() + _LEAST_FOR_SHRINKING)
        for dropped in list(ids):
            rest = [variation_id for variation_id in ids if variation_id != dropped]
            is_known = len(rest) == 1 and any(variation.id == rest[0] for variation in self.clean)
            fewer = combined(self._call, rest) if dropped in ids and not is_known else None
            if fewer and self._shows_a_fault(again := self.tried(fewer, cut_off)):
                ids, seen = parts_of(fewer.id), again
        return seen

    def _new_findings(self, ruling: Ruling) -> list:
        given = self._given.ruling
        faults = () if given.is_due_to_tf32 else given.findings  # the variations then run without it
        known = {(f.kind, f.output): given.used_by(f) for f in faults if f.severity == "fail"}
        wrong = (finding for finding in ruling.findings if finding.severity == "fail")
        return [f for f in wrong if ruling.used_by(f) > _WORSE * known.get((f.kind, f.output), -1)]

    def _shows_a_fault(self, seen: Sequence[Examined]) -> bool:
        return any(self._new_findings(each.ruling) for each in seen)

    def _is_clean(self, seen: Sequence[Examined]) -> bool:
        is_judged = all(each.expected and not (each.ruling.obstacle or each.ruling.is_stopped) for each in seen)
        return bool(seen) and is_judged and not self._shows_a_fault(seen)

    def _untried(self, variation: Variation, reason: Obstacle | str = NO_TIME) -> Examined:
        label = self._given.case.label._replace(variation_id=variation.id, variation=variation.name)
        return Examined(self._given.case, unjudged(label, reason))


def _is_late(seen: Sequence[Examined]) -> bool:
    return any(each.ruling.obstacle and each.ruling.obstacle.is_the_time for each in seen)


def _is_gross(ruling: Ruling) -> bool:
    """Whether the verdict is `fail`, whatever the diagnosis says and whichever waiver is added."""
    wrong = (finding for finding in ruling.findings if finding.severity == "fail" and not finding.waivers)
    return not ruling.is_due_to_tf32 and any(f.kind != "mismatch" or ruling.used_by(f) > GROSS for f in wrong)
