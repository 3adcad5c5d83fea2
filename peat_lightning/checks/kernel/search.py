"""The search for a bug's trigger: single changes first, and then several at once, until the time is up."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, zip_longest

from peat_lightning.budgets.thresholds import GROSS
from peat_lightning.checks.kernel.pairs import covering, shown_by, wanted_pairs
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.verdict.examine import Examined
from peat_lightning.verdict.findings import OUT_OF_TIME, family_of, parts_of
from peat_lightning.verdict.judge.ruling import NUMERICAL, Ruling, unjudged
from peat_lightning.verdict.printing import grouped
from peat_lightning.verdict.variations.catalogue import chained, combined, variations_of
from peat_lightning.verdict.variations.variation import Pairing, Variation

#: Runs and judges a variation, by a deadline. Nothing comes back if there is no such call.
Try = Callable[[Variation, float], list[Examined]]
_MOST_GUESSES, _MOST_FOLLOW_UPS = 8, 10
#: The interpreter takes a millisecond or more for each program, so a larger case joins no others.
_MOST_PROGRAMS = 300
#: A fault that the given call has too is a new one only if it is this many times as large.
_WORSE = 4


class Search:
    def __init__(self, call: Call, given: Examined, attempt: Try, lines: Callable[[], int], deadline: float) -> None:
        """`lines` counts those that have run so far."""
        self._call, self._given, self._attempt, self._lines, self._deadline = call, given, attempt, lines, deadline
        #: The changes that showed nothing alone, and whether one has shown so much that pairs would add nothing.
        self.clean: list[Variation] = []
        self._is_decided = _is_gross(given.ruling)

    def singles(self, vary: Collection[str]) -> Iterator[Examined]:
        """The families take turns, so that each has had some when the time is up. Large calls come last."""
        every = list(variations_of(self._call, vary))
        families = grouped(grouped(every, lambda v: v.guess or v.id), lambda group: family_of(group[0].id))
        turns = [group for turn in zip_longest(*families) for group in turn if group]
        waiting, known = deque(sorted(turns, key=lambda group: group[0].is_large)), {own.id for own in every}
        while waiting:
            lines = self._lines()
            variation, seen = self._best_of(waiting.popleft())
            if self._is_clean(seen):
                if self._lines() > lines and variation.pairing is Pairing.PARTNER:
                    variation = variation._replace(pairing=Pairing.LEAD)
                self.clean += [variation] * (seen[-1].ruling.programs <= _MOST_PROGRAMS)
                waiting.extendleft([own] for own in self._follow_ups(variation, seen[-1], vary, known))
            self._is_decided |= any(_is_gross(each.ruling) for each in seen)
            yield from seen

    def pairs(self) -> Iterator[Examined]:
        pool = [variation for variation in self.clean if variation.pairing is not Pairing.ALONE]
        rows, wanted = deque(covering(pool)), set(wanted_pairs(pool))
        while rows and not self._is_decided:
            row = rows.popleft()
            if self._is_late():
                yield self._untried(chained(row))
                continue
            variation = combined(self._call, [own.id for own in row])
            made = [own for own in row if variation and own.id in parts_of(variation.id)]
            seen = self._attempt(variation, self._deadline) if variation and len(made) > 1 else []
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
                rows += [[own for own in row if own.id in pair] for pair in lost]
                wanted -= set(lost)
            yield from seen if len(row) == 2 or self._is_clean(seen) else ()

    def replayed(self, variation_id: str) -> Iterator[Examined]:
        variation = combined(self._call, parts_of(variation_id))
        yield from self._attempt(variation, float("inf")) if variation and variation.id == variation_id else ()

    def _best_of(self, group: Sequence[Variation]) -> tuple[Variation, list[Examined]]:
        """Of several guesses at what a kernel takes, it need only be right for one."""
        if self._is_late():
            return group[0], [self._untried(group[0])]
        deadline = self._deadline if not group[0].is_large else (time.monotonic() + self._deadline) / 2
        if not group[0].guess:
            return group[0], self._attempt(group[0], deadline)
        wrong, others = [], []
        attempts = ((guess, seen) for guess in group if (seen := self._attempt(guess, deadline)))
        for guess, seen in islice(attempts, _MOST_GUESSES + 1):
            if self._is_clean(seen) or seen[-1].ruling.obstacle == OUT_OF_TIME:
                return guess, seen
            ruling = seen[-1].ruling
            is_computed = ruling.faults and all(f.kind in NUMERICAL for f in self._new_findings(ruling))
            wrong += [(guess, seen)] if is_computed else []
            others.append(guess)
        if wrong and len(others) <= _MOST_GUESSES:  # if one has a right forward pass, it is what the kernel takes
            return min(wrong[::-1], key=lambda own: any(f.phase == "fwd" for f in own[1][-1].ruling.findings))
        reason = "the kernel takes none of the values that were guessed"
        return group[0], [
            self._untried(guess._replace(name=f"a value for {guess.guess}"), reason) for guess in others[:1]
        ]

    def _follow_ups(self, first: Variation, seen: Examined, vary: Collection[str], known: set[str]) -> list[Variation]:
        """An option may bring a new tensor, or have the reference compare one with a new constant."""
        if family_of(first.id) != "option" or len(parts_of(first.id)) > 1 or isinstance(self._call.op, BuiltinOp):
            return []
        assert seen.expected is not None
        families = [family for family in ("value", "layout") if family in vary]
        new = [own for own in variations_of(seen.expected.call, families) if own.id not in known]
        new.sort(key=lambda own: own.pairing is not Pairing.LEAD)
        known |= {own.id for own in new}
        return [chained([first, own])._replace(pairing=Pairing.ALONE) for own in new[:_MOST_FOLLOW_UPS]]

    def _shrunk(self, ids: list[str], seen: list[Examined]) -> list[Examined]:
        """Each change in turn is left out for good, if the others fail without it. Alone, each has passed."""
        for dropped in list(ids):
            rest = [own for own in ids if own != dropped]
            fewer = combined(self._call, rest) if len(rest) > 1 and dropped in ids else None
            if fewer and self._shows_a_fault(again := self._attempt(fewer, float("inf"))):
                ids, seen = parts_of(fewer.id), again
        return seen

    def _new_findings(self, ruling: Ruling) -> list:
        given = self._given.ruling
        known = {(f.kind, f.output): given.used_by(f) for f in given.findings if f.severity == "fail"}
        wrong = (finding for finding in ruling.findings if finding.severity == "fail")
        return [f for f in wrong if ruling.used_by(f) > _WORSE * known.get((f.kind, f.output), -1)]

    def _shows_a_fault(self, seen: Sequence[Examined]) -> bool:
        return any(self._new_findings(each.ruling) for each in seen)

    def _is_clean(self, seen: Sequence[Examined]) -> bool:
        is_judged = all(each.expected and not (each.ruling.obstacle or each.ruling.is_stopped) for each in seen)
        return bool(seen) and is_judged and not self._shows_a_fault(seen)

    def _is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def _untried(self, variation: Variation, reason: str = OUT_OF_TIME) -> Examined:
        label = self._given.case.label._replace(variation_id=variation.id, variation=variation.name)
        return Examined(self._given.case, unjudged(label, reason))


def _is_gross(ruling: Ruling) -> bool:
    """Whether the verdict is `fail`, whatever the diagnosis says and whichever waiver is added."""
    wrong = (finding for finding in ruling.findings if finding.severity == "fail" and not finding.waivers)
    return any(finding.kind != "mismatch" or ruling.used_by(finding) > GROSS for finding in wrong)
