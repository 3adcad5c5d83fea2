"""Chooses where a run dies, and judges each resume. It asks for no run that the verdict does not need."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from peat_lightning.budgets.thresholds import BLIND_SHARE, RESUME_SMALL
from peat_lightning.checks.resume.epochs import epochs_of
from peat_lightning.checks.resume.judging.data import seen_by
from peat_lightning.checks.resume.judging.losses import OF_CHANCE, OF_THE_DATA, Kind, Lost
from peat_lightning.checks.resume.judging.numbers import RerunSpread
from peat_lightning.checks.resume.judging.resumes import Resume, averages_in, judge, with_all_saves
from peat_lightning.checks.resume.trace import (
    GRADIENT,
    Option,
    ProcessTrace,
    ResumeRun,
    ResumeStep,
    RunConditions,
    Stop,
)
from peat_lightning.checks.training.judging.points import Hint, LikelyCause, Point, Unseen, doubt
from peat_lightning.checks.training.trace import HUGGING_FACE

#: Gives a run's lives, each with its ranks.
Record = Callable[[ResumeRun], Sequence[Sequence[ProcessTrace]]]
#: A resumed run may take this many steps too many, so that it shows.
_OVERRUN = 2


class NeedsAFlag(Hint):
    """Started again, the run stopped before its Trainer or its first step."""


class ResumeRuling(NamedTuple):
    whole: Sequence[ProcessTrace]
    terms: RunConditions
    #: For each run, its resumes in a row.
    runs: Sequence[Sequence[Resume]] = ()
    points: Sequence[Point] = ()
    #: How much of its limit a device that does not repeat itself used.
    spread_used: float | None = None

    @property
    def lost(self) -> list[Lost]:
        return [lost for run in self.runs for resume in run for lost in resume.lost]

    @property
    def counters(self) -> list[str]:
        return [counter for run in self.runs[:1] for counter in run[0].counters]

    @property
    def kinds(self) -> set[Kind]:
        return {lost.kind for lost in self.lost}


def rule(record: Record) -> ResumeRuling:
    ruling = _ruling(record, RunConditions())
    if ruling.whole[0].failure and ruling.whole[0].setup.trainer:  # it may need its epochs as they are
        ruling = _ruling(record, RunConditions(shortens=False))
    if ruling.whole[0].unseeded and _has_made_up_data(ruling):
        alike = _ruling(record, ruling.terms._replace(seeds_alike=True))
        ruling = alike if alike.kinds.isdisjoint(OF_THE_DATA) else ruling
    if (
        ruling.counters
        and not ruling.lost
        and not ruling.whole[0].has_ended
        and ruling.whole[0].elements < RESUME_SMALL
    ):
        ruling = _ruling(record, ruling.terms._replace(goes_on=True))  # it may decide a later rate, or the run's end
    if not ruling.kinds.isdisjoint((*OF_CHANCE, Kind.ORDER, Kind.DATA)):
        ruling = _with_the_rest(ruling, _ruling(record, ruling.terms._replace(has_fixed_seeds=True), ruling))
    return ruling


def _has_made_up_data(ruling: ResumeRuling) -> bool:
    """A run that draws its data set at random has another in each process, though it reads it in the same order."""
    known = {row for seen in seen_by(ruling.whole) for row in seen.rows}
    rows = {row for run in ruling.runs for resume in run for seen in seen_by(resume.ranks) for row in seen.rows}
    strangers = {
        index for run in ruling.runs for resume in run for seen in seen_by(resume.ranks) for index in seen.indices
    }
    strangers -= {index for seen in seen_by(ruling.whole) for index in seen.indices}
    return Kind.DATA in ruling.kinds and known.isdisjoint(rows) and not strangers


def _with_the_rest(ruling: ResumeRuling, seeded: ResumeRuling) -> ResumeRuling:
    """Other random numbers hide what else was lost. With the generators reset all the time, that shows."""
    # Resets can upset a loader. So they speak of the data only where other values hid the samples before.
    is_upset = Kind.DATA not in ruling.kinds and not seeded.kinds.isdisjoint(OF_THE_DATA)
    if not seeded.runs or is_upset or not seeded.kinds.isdisjoint(OF_CHANCE):
        return ruling._replace(points=[*ruling.points, Unseen("what else it lost behind the other random numbers")])
    runs = [list(run) for run in ruling.runs]
    for resume in (resume for run in runs for resume in run):
        # Values that are the same once the generators are, differ by their noise.
        for index, lost in enumerate(resume.lost):
            if lost.kind is Kind.DATA and Kind.DATA not in seeded.kinds:
                resume.lost[index] = Lost(
                    Kind.RANDOM,
                    f"from step {lost.step} on, the samples are drawn or augmented with other numbers",
                    lost.step,
                )
    known = ruling.kinds
    for run in seeded.runs:
        if more := [lost for lost in run[-1].lost if lost.kind not in known]:
            same = next((other for other in runs if [r.at for r in other] == [r.at for r in run]), runs[0])
            same[-1].lost.extend(more)
            known |= {lost.kind for lost in more}
    return ruling._replace(runs=runs)


def saves_in(ranks: Sequence[ProcessTrace]) -> list[int]:
    steps = with_all_saves([life.steps for life in ranks])
    full = [index for index, step in enumerate(steps) if step.is_saved_in_full]
    return full or [index for index, step in enumerate(steps) if step.is_saved]


def _checkpoints(whole: Sequence[ProcessTrace]) -> Iterator[tuple[int, ...]]:
    """Inside an epoch, at an epoch's end, and two in a row."""
    saves, starts = saves_in(whole), epochs_of(seen_by(whole)).starts
    inside = [save for save in saves if save not in starts]
    # The first epoch's order comes from the seed, so a resume there has it without any effort.
    later = [save for save in inside if len(starts) > 1 and save > starts[1]]
    yield from ((save,) for save in (later or inside)[:1])
    yield from ((save,) for save in [save for save in saves if save in starts][:1])
    in_one_epoch = [pair for pair in pairwise(saves) if not any(pair[0] <= start <= pair[1] for start in starts)]
    yield from (in_one_epoch or [*pairwise(saves)])[:1]


def _ruling(record: Record, terms: RunConditions, like: ResumeRuling | None = None) -> ResumeRuling:
    """`like` gives the length and the checkpoints."""
    whole = record(ResumeRun(terms, steps=like and len(like.whole[0].steps) + like.whole[0].has_ended))[0]
    if points := list(_obstacles(whole, "the run")) or list(_nothing_saved(whole)):
        return ResumeRuling(whole, terms, points=points)
    length, runs = len(whole[0].steps), list[Sequence[Resume]]()
    spread = RerunSpread(
        whole, averages_in(whole[0]), lambda number: record(ResumeRun(terms, steps=length, repeat=number))[0]
    )
    for checkpoints in _checkpoints((like or ResumeRuling(whole, terms)).whole):
        resumes, points = _resumes(record, terms, whole, checkpoints, spread)
        if resumes and not resumes[0].at and (last := saves_in(whole)[-1]) > checkpoints[0]:  # that was no checkpoint
            resumes, points = _resumes(record, terms, whole, (last,), spread)
        runs += [resumes] * bool(resumes)
        if points or not resumes[-1].at or (terms.goes_on and resumes[-1].lost):
            break
    if spread.is_measured and (doubts := list(_does_not_repeat(whole, spread))):
        return ResumeRuling(whole, terms, points=doubts)
    return ResumeRuling(whole, terms, runs, points, spread.used if spread.is_measured else None)


def _resumes(
    record: Record,
    terms: RunConditions,
    whole: Sequence[ProcessTrace],
    checkpoints: tuple[int, ...],
    spread: RerunSpread,
) -> tuple[list[Resume], list[Point]]:
    """It dies a step after the checkpoint if it can, so that it has done work that is lost."""
    steps = with_all_saves([life.steps for life in whole])
    stops = tuple(
        Stop(checkpoint, checkpoint + (checkpoint + 1 < len(steps) and not steps[checkpoint + 1].is_saved))
        for checkpoint in checkpoints
    )
    first, *later = record(ResumeRun(terms, stops, len(steps) + _OVERRUN * whole[0].has_ended))
    if points := list(_obstacles(first, "when it ran again, the run")):
        return [], points
    spread.has_differed |= not spread.is_alike(first)
    history: list[Sequence[ResumeStep]] = [life.steps for life in first]
    resumes: list[Resume] = []
    for stop, ranks in zip(stops, later, strict=False):
        who = f"started again after the checkpoint of step {stop.checkpoint}, the run"
        if not ranks[0].steps and ranks[0].has_ended:
            return resumes, list(LikelyCause(Kind.LENGTH.key, f"{who} takes no step").points())
        if points := list(_obstacles(ranks, who)):
            is_at_its_start = not (ranks[0].steps or ranks[0].setup.trainer or ranks[0].has_loaded)
            hint = NeedsAFlag(
                "it may refuse a folder that holds a run; a command gets its flags for a resume from --again"
            )
            return resumes, points + [hint] * is_at_its_start
        resumes.append(
            resume := judge(whole, history, ranks, spread, has_parted=any(resume.rounds_from for resume in resumes))
        )
        if resume.lost:
            break
        history = [[*past[: resume.at], *life.steps] for past, life in zip(history, ranks, strict=True)]
    return resumes, [] if resumes else [doubt("the run ended sooner when it ran again; it must repeat itself")]


def _obstacles(ranks: Sequence[ProcessTrace], who: str) -> Iterator[Point]:
    life = ranks[0]
    if life.failure:
        yield from LikelyCause("crash", f"{who} {life.failure}" + f" on rank {life.rank}" * (life.rank > 0)).points()
        if Option.SAVES_ONLY_THE_MODEL in life.options and life.setup.trainer != HUGGING_FACE:
            yield Hint("to fix it: set save_weights_only=False")
        yield from map(Hint, life.stack.splitlines()[-40:])
    elif life.obstacle:
        yield doubt(life.obstacle)
    elif not life.steps:
        yield doubt(
            f"{who} took no step; it must step a torch.optim optimizer, and must not find itself finished already"
        )


def _nothing_saved(whole: Sequence[ProcessTrace]) -> Iterator[Point]:
    life = whole[0]
    if saves_in(whole):
        return
    if Option.SAVES_NOTHING in life.options:
        remedy = "set save_strategy" if life.setup.trainer == HUGGING_FACE else "give it a ModelCheckpoint"
        yield doubt(f"the Trainer saves no checkpoint, so there is nothing to resume from; {remedy}")
    else:
        when = (
            f"before its last step, {len(life.steps) - 1}"
            if life.has_ended
            else f"in its first {len(life.steps)} steps"
        )
        yield doubt(f"the run saves no checkpoint {when}, so no resume was seen; make it save sooner for the check")


def _does_not_repeat(whole: Sequence[ProcessTrace], spread: RerunSpread) -> Iterator[Point]:
    remedy = "it must not depend on the time, on the system's entropy, or on files that an earlier run left"
    steps = seen_by(whole)
    for ranks in spread.repeats:
        if any(
            seen.indices != other.indices or seen.parts != other.parts
            for seen, other in zip(seen_by(ranks), steps, strict=False)
        ):
            yield doubt(f"the run sees other samples each time, even when it is seeded; {remedy}")
            return
    if (limit := spread.limits[GRADIENT][0]) > BLIND_SHARE:
        yield doubt(f"the run differs from itself so much that a gradient could be {limit:.0%} off unseen; {remedy}")
