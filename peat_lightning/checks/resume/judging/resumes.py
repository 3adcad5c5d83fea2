"""One resume: where it went on, and all that it lost."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from peat_lightning.checks.resume.judging.data import data_lost, seen_by
from peat_lightning.checks.resume.judging.losses import OF_CHANCE, OF_THE_DATA, Kind, Lost
from peat_lightning.checks.resume.judging.numbers import RerunSpread, ResumeDifference
from peat_lightning.checks.resume.judging.state import (
    buffers_lost,
    modes_lost,
    rates_lost,
    resumed_at,
    settings_lost,
    state_lost,
)
from peat_lightning.checks.resume.trace import BUFFERS, GRADIENT, LOSS, WEIGHTS, ProcessTrace, ResumeStep
from peat_lightning.checks.training.judging.single_run import generator_in_words
from peat_lightning.support.messages import listing

#: These change the step that they are lost in. The others change only its update, or may not be read at all.
_OF_THE_PASS = (Kind.WEIGHTS, Kind.MODES, Kind.SCALE, Kind.WINDOW, *OF_CHANCE, *OF_THE_DATA)
_PERHAPS_READ = (Kind.AVERAGE, Kind.BUFFERS)
_MOST_SUSPECTS = 3
_IN_WORDS = {WEIGHTS: "the weights are", BUFFERS: "the buffers are", LOSS: "the loss is", GRADIENT: "the gradient is"}


class Resume(NamedTuple):
    at: int
    ranks: Sequence[ProcessTrace]
    lost: list[Lost]
    #: The step from which it has other roundings, and is no longer compared to the last bit.
    rounds_from: int | None = None
    #: The user's counts of steps or epochs that differ, though no step does.
    counters: Sequence[str] = ()


def averages_in(whole: ProcessTrace) -> list[str]:
    """Those that move to values that the weights never had. One that has not begun to is known by its class."""
    mirrors = [(name, mirror) for step in whole.steps for name, mirror in step.mirrors.items()]
    last = dict(mirrors)
    moving = {name for name, mirror in mirrors if mirror.digest != last[name].digest}
    return [
        *dict.fromkeys(
            name for name, mirror in mirrors if mirror.has_keeper or (name in moving and not mirror.is_a_copy)
        )
    ]


def judge(
    whole: Sequence[ProcessTrace],
    history: Sequence[Sequence[ResumeStep]],
    resumed: Sequence[ProcessTrace],
    spread: RerunSpread,
    *,
    has_parted: bool,
) -> Resume:
    """`history` has each rank's steps up to its death. They may have parted from the whole run's by rounding."""
    at = resumed_at(with_all_saves(history), resumed[0].steps[0])
    if not at:
        return Resume(0, resumed, [Lost(Kind.RESTART, "it starts again from step 0", 0)])
    lost, averages = list[Lost](), averages_in(whole[0])
    if history[0][at].is_saved_inside and resumed[0].steps[0].backwards != history[0][at].backwards:
        resumed = [_with_whole_window(life, past[at]) for life, past in zip(resumed, history, strict=True)]
    if (
        history[0][at].is_saved_inside
        and resumed[0].steps[0].values.get(GRADIENT) != history[0][at].values.get(GRADIENT)
        and not spread.repeats
    ):
        lost.append(
            Lost(
                Kind.WINDOW,
                "the checkpoint was written inside an accumulation window, and that step has another gradient",
                at,
            )
        )
    for life, past, other in zip(resumed, history, whole, strict=True):
        # What the dying process had is exact on any device.
        is_alike = all(earlier.weights == step.weights for earlier, step in zip(past, other.steps, strict=False))
        wanted = [*past[at:], *other.steps[len(past) :]]
        found = state_lost(life.steps, wanted if is_alike else past[at:], at, averages)
        lost += [_on(loss, life.rank) for loss in (*found, *rates_lost(life.steps, wanted, at))]
        if not any(loss.kind in (Kind.SCHEDULE, Kind.OPTIMIZER) for loss in lost):  # those may set them
            lost += settings_lost(life.steps, wanted, at)
    lost += buffers_lost(resumed[0].steps[0], [past[at] for past in history], at)
    lost += data_lost(seen_by(whole), seen_by(resumed), at)
    difference = None if has_parted else spread.first_difference(resumed, at)
    if difference and not difference.is_rounding:
        lost += _explained(difference, lost, whole, history, resumed, at)
    if not any(loss.kind is Kind.PLACE for loss in lost):
        lost += _length_lost(whole[0], resumed[0], at)
    return Resume(
        at,
        resumed,
        _one_of_each(lost),
        difference.step if difference and difference.is_rounding else None,
        _counters(whole[0], resumed[0], at),
    )


def _with_whole_window(life: ProcessTrace, before: ResumeStep) -> ProcessTrace:
    """It went on in the middle of a step, so of that step only the gradient can be compared."""
    first, rows = life.steps[0], life.steps[0].seen.rows
    changes: dict[str, Any] = {
        "buffers": before.buffers,
        "values": {name: value for name, value in first.values.items() if name not in (LOSS, BUFFERS)},
    }
    if before.seen.rows[len(before.seen.rows) - len(rows) :] == rows:
        changes |= {"seen": before.seen, "generators": before.generators}
    return replace(life, steps=[replace(first, **changes), *life.steps[1:]])


def _length_lost(whole: ProcessTrace, resumed: ProcessTrace, at: int) -> Iterator[Lost]:
    taken, wanted = at + len(resumed.steps), len(whole.steps)
    if resumed.has_ended and taken < wanted:
        yield Lost(Kind.LENGTH, f"it ends after {taken} steps, where the whole run goes on", taken)
    elif whole.has_ended and taken > wanted:
        yield Lost(Kind.LENGTH, f"it goes on after {wanted} steps, where the whole run ends", wanted)


def with_all_saves(ranks: Sequence[Sequence[ResumeStep]]) -> Sequence[ResumeStep]:
    """Any rank may be the one that saves."""
    return max(ranks, key=lambda steps: sum(step.is_saved for step in steps) > 0)


def _on(lost: Lost, rank: int) -> Lost:
    return lost._replace(message=f"on rank {rank}, {lost.message}") if rank else lost


def _one_of_each(lost: list[Lost]) -> list[Lost]:
    first = {loss.kind: loss for loss in reversed(lost)}
    return sorted(first.values(), key=lambda loss: list(Kind).index(loss.kind))


def _explained(
    difference: ResumeDifference,
    lost: Sequence[Lost],
    whole: Sequence[ProcessTrace],
    history: Sequence[Sequence[ResumeStep]],
    resumed: Sequence[ProcessTrace],
    at: int,
) -> Iterator[Lost]:
    """What else was lost, if what is known does not explain the first difference."""
    step, rank = difference.step, difference.rank
    ours, theirs = resumed[rank].steps[step - at], whole[rank].steps[step]
    if step == at and difference.what not in (LOSS, GRADIENT) and any(loss.step == at for loss in lost):
        # A lost average or buffer comes first, and may hide a difference in the pass.
        apart = LOSS in ours.values and ours.values[LOSS].distance(theirs.values[LOSS])
        if not apart or history[rank][at].values[LOSS].distance(theirs.values[LOSS]):
            return
        difference = difference._replace(what=LOSS, distance=apart)
    is_of_the_pass = difference.what in (LOSS, GRADIENT)
    found = list(modes_lost(ours, theirs, step))
    drawn = [
        name
        for name in theirs.generators
        if name in theirs.drawn and ours.generators.get(name) not in (None, theirs.generators[name])
    ]
    if drawn and is_of_the_pass and not found:
        found.append(
            Lost(
                Kind.RANDOM,
                f"step {step} draws other numbers from {generator_in_words(drawn[0])}, as for dropout",
                step,
            )
        )
    yield from (_on(loss, rank) for loss in found)
    causes = [
        loss.kind
        for loss in (*lost, *found)
        if loss.step < step or (loss.step == step and loss.kind in (*_OF_THE_PASS, *_PERHAPS_READ))
    ]
    had = history[rank][at].buffers
    if (
        not causes
        and step == at
        and (names := [name for name, digest in ours.buffers.items() if had.get(name, digest) != digest])
    ):
        yield _on(
            Lost(Kind.BUFFERS, f"{listing(names, most=3)} came back with another rank's values", step, names[0]), rank
        )
        return
    suspects = _suspects(ours, theirs, whole[rank].steps, history[rank])
    if any(kind not in _PERHAPS_READ for kind in causes) or (causes and not (suspects and is_of_the_pass)):
        return
    what = _IN_WORDS.get(difference.what, f"the average {difference.what!r} is")
    message = f"at step {step} {what} {100 * difference.distance:.2g}% off"
    if suspects:
        yield _on(Lost(Kind.COUNTER, f"{message}, and {', and '.join(suspects)}", step), rank)
    else:
        yield _on(
            Lost(
                Kind.UNKNOWN if difference.what in _IN_WORDS else Kind.AVERAGE,
                f"{message}, and no cause was seen",
                step,
            ),
            rank,
        )


def _suspects(
    ours: ResumeStep, theirs: ResumeStep, whole: Sequence[ResumeStep], history: Sequence[ResumeStep]
) -> list[str]:
    """The user's variables that differ, but for those that differ in any two runs, such as a time."""
    found = []
    for name, wanted in theirs.variables.items():
        value = ours.variables.get(name, wanted)
        repeats = all(
            one.variables.get(name) == other.variables.get(name) for one, other in zip(whole[:2], history, strict=False)
        )
        if value != wanted and wanted == wanted and repeats:
            is_constant = len({step.variables.get(name) for step in whole}) == 1
            are_numbers = isinstance(value, float) and isinstance(wanted, float)
            words = f"{name} is {value:g} and should be {wanted:g}" if are_numbers else f"{name} has other values"
            found.append((is_constant, "." in name or "[" in name, words))
    found += [
        (False, True, f"{name} has other values")
        for name, mirror in theirs.mirrors.items()
        if name in ours.mirrors and mirror.is_a_copy and mirror.digest != ours.mirrors[name].digest
    ]
    # Where a loop began is no counter.
    return [
        words for is_constant, is_held, words in sorted(found, key=lambda entry: entry[0]) if is_held or not is_constant
    ][:_MOST_SUSPECTS]


def _counters(whole: ProcessTrace, resumed: ProcessTrace, at: int) -> list[str]:
    """Whole numbers that only rise in the whole run, and that have another value at the end of the resumed one."""
    last, found = min(len(whole.steps) - at, len(resumed.steps)) - 1, []
    for name, wanted in whole.steps[at + last].variables.items():
        values = [
            value for step in whole.steps if isinstance(value := step.variables.get(name), float) and value.is_integer()
        ]
        is_a_count = len(values) >= len(whole.steps) - 1 > 0 and values == sorted(values) and values[0] < values[-1]
        if is_a_count and isinstance(value := resumed.steps[last].variables.get(name), float) and value != wanted:
            found.append(f"{name} is {value:g} for {wanted:g}")
    return found
