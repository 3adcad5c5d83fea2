"""Chooses the terms on which the two sides are compared, and applies each rule in turn."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from peat_lightning.checks.training.judging import modules
from peat_lightning.checks.training.judging.averages import averages
from peat_lightning.checks.training.judging.causes import BATCH_NORM, PACKING_REMEDY
from peat_lightning.checks.training.judging.dropout import dropout_rates, recomputed_masks
from peat_lightning.checks.training.judging.initial_values import first_values, ranks_at_the_start, stages_with_one_name
from peat_lightning.checks.training.judging.later_steps import forecasts, later_settings, lengths
from peat_lightning.checks.training.judging.limits import JudgedTensor
from peat_lightning.checks.training.judging.points import Hint, LikelyCause, Point, Unseen, doubt
from peat_lightning.checks.training.judging.records import TRIGGERS, OtherDraws, Records, Stopped, TracePair
from peat_lightning.checks.training.judging.single_run import Alone, of_training, what_one_run_shows
from peat_lightning.checks.training.judging.steps import Steps, obstacle_in
from peat_lightning.checks.training.trace import (
    CANDIDATE,
    REFERENCE,
    UPDATE,
    Against,
    Purpose,
    Series,
    Trace,
    TrainingRun,
)
from peat_lightning.support.messages import PeatError
from peat_lightning.verdict.findings import NOTE, SEVERITIES, Finding


class NoTrainer(PeatError):
    """No plain run can be derived."""


class TrainingRuling(NamedTuple):
    pair: TracePair
    points: list[Point]
    judged: Sequence[JudgedTensor] = ()
    #: Those of the points that the candidate shows with no reference.
    alone: Sequence[Point] = ()

    @property
    def findings(self) -> list[Finding]:
        return sorted(
            (point for point in self.points if isinstance(point, Finding)),
            key=lambda finding: SEVERITIES.index(finding.severity),
        )

    @property
    def is_a_pass(self) -> bool:
        return all(finding.severity == NOTE for finding in self.findings)

    @property
    def is_in_doubt(self) -> bool:
        return not self.is_a_pass and self.findings[0].severity == "inconclusive"

    def plus(self, *points: Point) -> "TrainingRuling":
        return self._replace(points=[*self.points, *points])

    def waived_by(self, waivers: tuple[str, ...]) -> "TrainingRuling":
        return self._replace(
            points=[replace(point, waivers=waivers) if isinstance(point, Finding) else point for point in self.points]
        )


def rule(records: Records) -> TrainingRuling:
    triggers = tuple(trigger for trigger, waiver in TRIGGERS.items() if records.derives and waiver not in records.allow)
    pair = TracePair(records, Series(records.steps, False, "batch_norm" in records.allow, triggers))
    if records.splits_batch_norm and _is_known_to_split(pair):
        pair = pair._replace(series=pair.series._replace(freezes_batch_norm=True))
    ruling = _with_what_fits(pair)
    ruling = _looking_further(ruling) if ruling.is_a_pass else _with_waivers(ruling)
    ruling = ruling.plus(*lengths(ruling.pair)) if ruling.is_a_pass else ruling
    alone = list(what_one_run_shows(_alone(ruling), records.allow)) if ruling.judged else []
    return ruling.plus(*alone)._replace(alone=alone)


def _alone(ruling: TrainingRuling) -> Alone:
    """A derived check reads the user's loaders only once, to collect their batches."""
    pair, ours = ruling.pair, ruling.pair.candidate
    steps = [[step.seen for step in (*trace.steps, *trace.later)] for trace in pair.ranks]
    fetches = [of_training(trace.fetches, seen) for trace, seen in zip(pair.ranks, steps, strict=True)]
    moved = {name for step in ours.steps for name, update in step.stages[UPDATE].items() if not update.is_zero}
    idle = [name for name in ours.shapes if name not in {*moved, *ours.frozen, *ours.ties}]
    has_gradient = {name for step in ours.steps for name in step.with_gradient}
    return Alone(
        steps,
        [trace.fetches for trace in pair.scouts] if pair.derivation else fetches,
        ours.setup,
        unheld=[name for name in idle if name not in ours.optimized and name in has_gradient],
        still=[name for name in idle if name in ours.optimized and name not in has_gradient] * ruling.is_a_pass,
        is_shuffling_on=pair.series.is_as_written,
        shares_on_purpose=pair.records.mode.against is Against.GIVEN
        and not pair.records.mode.saves
        and ours.steps[0].rows == pair.reference.steps[0].rows,
    )


def _with_what_fits(pair: TracePair) -> TrainingRuling:
    """Not every loss can ignore a label, and some Trainers carry a short window over into the next epoch."""
    ruling = _as_written_first(pair)
    if ruling.is_in_doubt and (misfits := _triggers_at(pair, ruling.findings[0].step)):
        rest = tuple(trigger for trigger in pair.series.triggers if trigger != misfits[0])
        ruling = _with_what_fits(pair._replace(series=pair.series._replace(triggers=rest)))
        return ruling.plus(Unseen(f"{misfits[0]} (this Trainer could not be given that)"))
    return ruling


def _triggers_at(pair: TracePair, step: int | None) -> list[str]:
    if step is None or not pair.derivation:
        return []
    return pair.derivation.triggers[step % len(pair.derivation.triggers)]  # a short epoch comes again


def _as_written_first(pair: TracePair) -> TrainingRuling:
    """Dropout and shuffling are switched off only if the sides cannot draw alike, or to name a difference."""
    written = None
    with suppress(OtherDraws):
        if not (pair.records.has_ranks or pair.records.has_one_series or _is_known_to_split(pair)):
            written = _ruling(unchanged := pair._replace(series=pair.series._replace(is_as_written=True)))
            if written.is_a_pass or not written.judged or not unchanged.reference.randomness.draws:
                return written
    deterministic = _ruling(pair)
    if written and deterministic.is_a_pass and not written.is_in_doubt:
        return written.plus(
            Hint("with dropout and shuffling off they agree, so look at where each of those is applied")
        )
    return deterministic


def _is_known_to_split(pair: TracePair) -> bool:
    with suppress(Stopped):
        return bool(pair.derivation and pair.derivation.is_split)
    return False


def _ruling(pair: TracePair) -> TrainingRuling:
    try:
        if obstacles := list(_underivable(pair)) or list(obstacle_in(pair.reference, REFERENCE)):
            return TrainingRuling(pair, obstacles)
        if obstacles := [point for trace in pair.ranks for point in obstacle_in(trace, CANDIDATE)]:
            return TrainingRuling(pair, obstacles[:1])
        steps, points = Steps(pair), list[Point]()
        rules: list[Callable[[TracePair], Iterator[Point]]] = [
            stages_with_one_name,
            ranks_at_the_start,
            first_values,
            recomputed_masks,
            dropout_rates,
            modules.settings,
        ]
        rules += [
            lambda _: steps.differences(),
            lambda _: steps.gaps(),
            modules.clipping,
            later_settings,
            averages,
            forecasts,
        ]
        for rule in rules:
            if not TrainingRuling(pair, points := [*points, *rule(pair)]).is_a_pass:
                break
        return TrainingRuling(pair, [*_packing(pair), *points], steps.judged)
    except Stopped as stopped:
        return TrainingRuling(pair, list(_crash(pair, stopped.run, stopped.trace)))


def _underivable(pair: TracePair) -> Iterator[Point]:
    if pair.records.derives and pair.scouts[0].obstacle:
        yield doubt(f"in the candidate, {pair.scouts[0].obstacle}")
    elif pair.records.derives and not pair.derivation:
        raise NoTrainer(
            "there is no reference, and the candidate starts no Trainer of Lightning's or Hugging Face's; "
            "pass reference= a function of no arguments that trains"
        )


def _packing(pair: TracePair) -> Iterator[Point]:
    """A reference that the user gave may be meant to leak too."""
    if any(step.is_packed for step in pair.reference.steps):
        with suppress(Stopped):
            if (packing := pair.again(Purpose.PACKING).packing) and packing.leak:
                message = (
                    "packed documents attend to each other: the later ones' outputs depend on the first one's tokens"
                )
                message += "; an attention_mask of all ones turns packing off" * packing.has_full_mask
                yield from LikelyCause(
                    "samples_interact",
                    message,
                    PACKING_REMEDY,
                    "fail" if pair.derivation or pair.records.mode.against is Against.ITSELF else NOTE,
                ).points(step=0)


def _crash(pair: TracePair, run: TrainingRun, trace: Trace) -> Iterator[Point]:
    """What is raised only under our watch is no fault of the user's."""
    derives = pair.records.derives or pair.records.mode.against is Against.ITSELF
    side = CANDIDATE if derives or pair.records.mode.saves else run.side
    try:
        if not (trace.may_be_ours or (derives and run.side == REFERENCE)):
            raise Stopped(run, trace)
        pair.records(TrainingRun(pair.series, side, Purpose.UNWATCHED))
    except Stopped as stopped:
        trace = stopped.trace
        if side == REFERENCE:
            place = trace.stack.rstrip().rpartition('  File "')[2].partition("\n")[0].replace('"', "")
            raise PeatError(f"the reference {trace.failure} (at {place}); it must run, and more than once") from None
        who = "a rank" if trace.rank < 0 else f"rank {trace.rank}" if pair.records.has_ranks else "the candidate"
        yield from LikelyCause("crash", f"{who} {trace.failure}").points()
    else:
        what = "the plain run could not be derived: it" if derives else f"while it was watched, the {side}"
        remedy = "pass a reference of your own" if derives else "please report this error of ours"
        step = None if run.purpose is Purpose.BATCHES else len(trace.steps)
        yield doubt(f"{what} {trace.failure}. The {side} alone runs well; {remedy}", step)
    yield from map(Hint, trace.stack.splitlines()[-40:])


def _looking_further(ruling: TrainingRuling) -> TrainingRuling:
    """If a resume or a short window came soon after the judged steps, all steps up to it are judged."""
    pair = ruling.pair
    ours, theirs = pair.ranks[0], pair.reference
    reloads = [trace.reloads_at for trace in (ours, theirs) if trace.reloads_at is not None]
    counts = [step.backwards for step in (*ours.steps, *ours.later)] + [ours.leftover] * bool(ours.leftover)
    windows = [index for index, count in enumerate(counts) if count != counts[0]][:1]
    last = max([*reloads, *windows], default=0)
    if last < len(theirs.steps) or pair.derivation or pair.records.has_one_series:
        return ruling
    further = _as_written_first(pair._replace(series=pair.series._replace(steps=last + 1, is_as_written=False)))
    return ruling if further.is_in_doubt and not reloads else further


def _with_waivers(ruling: TrainingRuling) -> TrainingRuling:
    """What really depends on the split, or on what we added to the batches, is taken away. Then the rest is judged."""
    pair, worst = ruling.pair, ruling.findings[0]
    if BATCH_NORM in worst.message and not (pair.series.freezes_batch_norm or pair.records.has_one_series):
        rest = _with_waivers_if_needed(pair._replace(series=pair.series._replace(freezes_batch_norm=True)))
        ruling = ruling.waived_by(("batch_norm",))
        return (
            ruling
            if rest.is_a_pass
            else ruling.plus(*(point for point in rest.points if not isinstance(point, Unseen)))
        )
    if ruling.is_in_doubt or worst.kind == "depends_on_split" or not (triggers := _triggers_at(pair, worst.step)):
        return ruling
    hint = Hint(f"step {worst.step} was given {' and '.join(triggers)}, which your first batches may lack")
    differing = [_triggers_at(pair, each.step) for each in ruling.judged if each.is_over]
    waivers = tuple(dict.fromkeys(TRIGGERS[trigger] for group in (triggers, *differing) for trigger in group))
    return (ruling.waived_by(waivers) if all(differing) and not worst.waivers else ruling).plus(hint)


def _with_waivers_if_needed(pair: TracePair) -> TrainingRuling:
    ruling = _with_what_fits(pair._replace(series=pair.series._replace(is_as_written=False)))
    return ruling if ruling.is_a_pass else _with_waivers(ruling)
