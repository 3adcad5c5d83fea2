"""One resume: where it went on, and all that it lost."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from peat_lightning.checks.resume.judging.data import data_lost, seen_by
from peat_lightning.checks.resume.judging.losses import OF_CHANCE, OF_THE_DATA, Kind, Lost
from peat_lightning.checks.resume.judging.numbers import Parting, Spread
from peat_lightning.checks.resume.judging.state import (
    buffers_lost,
    modes_lost,
    rates_lost,
    resumed_at,
    settings_lost,
    state_lost,
)
from peat_lightning.checks.resume.trace import BUFFERS, GRADIENT, LOSS, WEIGHTS, Life, Step
from peat_lightning.checks.training.judging.alone import generator_in_words
from peat_lightning.support.messages import listing

#: These change the step that they are lost in. The others change only its update, or may not be read at all.
_OF_THE_PASS = (Kind.WEIGHTS, Kind.MODES, Kind.SCALE, Kind.WINDOW, *OF_CHANCE, *OF_THE_DATA)
_PERHAPS_READ = (Kind.AVERAGE, Kind.BUFFERS)
_MOST_SUSPECTS = 3
_IN_WORDS = {WEIGHTS: "the weights are", BUFFERS: "the buffers are", LOSS: "the loss is", GRADIENT: "the gradient is"}


class Resume(NamedTuple):
    at: int
    ranks: Sequence[Life]
    lost: list[Lost]
    #: The step from which it has other roundings, and is no longer compared to the last bit.
    rounds_from: int | None = None
    #: The user's counts of steps or epochs that differ, though no step does.
    counters: Sequence[str] = ()


def averages_in(whole: Life) -> list[str]:
    """Those that move to values that the weights never had. One that has not begun to is known by its class."""
    mirrors = [(name, own) for step in whole.steps for name, own in step.mirrors.items()]
    last = dict(mirrors)
    moving = {name for name, own in mirrors if own.digest != last[name].digest}
    return [*dict.fromkeys(name for name, own in mirrors if own.has_keeper or (name in moving and not own.is_a_copy))]


def judge(
    whole: Sequence[Life],
    history: Sequence[Sequence[Step]],
    resumed: Sequence[Life],
    spread: Spread,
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
        is_alike = all(own.weights == step.weights for own, step in zip(past, other.steps, strict=False))
        wanted = [*past[at:], *other.steps[len(past) :]]
        found = state_lost(life.steps, wanted if is_alike else past[at:], at, averages)
        lost += [_on(own, life.rank) for own in (*found, *rates_lost(life.steps, wanted, at))]
        if not any(own.kind in (Kind.SCHEDULE, Kind.OPTIMIZER) for own in lost):  # those may set them
            lost += settings_lost(life.steps, wanted, at)
    lost += buffers_lost(resumed[0].steps[0], [past[at] for past in history], at)
    lost += data_lost(seen_by(whole), seen_by(resumed), at)
    parting = None if has_parted else spread.first_parting(resumed, at)
    if parting and not parting.is_rounding:
        lost += _explained(parting, lost, whole, history, resumed, at)
    if not any(own.kind is Kind.PLACE for own in lost):
        lost += _length_lost(whole[0], resumed[0], at)
    return Resume(
        at,
        resumed,
        _one_of_each(lost),
        parting.step if parting and parting.is_rounding else None,
        _counters(whole[0], resumed[0], at),
    )


def _with_whole_window(life: Life, before: Step) -> Life:
    """It went on in the middle of a step, so of that step only the gradient can be compared."""
    first, rows = life.steps[0], life.steps[0].seen.rows
    changes: dict[str, Any] = {
        "buffers": before.buffers,
        "values": {name: own for name, own in first.values.items() if name not in (LOSS, BUFFERS)},
    }
    if before.seen.rows[len(before.seen.rows) - len(rows) :] == rows:
        changes |= {"seen": before.seen, "generators": before.generators}
    return replace(life, steps=[replace(first, **changes), *life.steps[1:]])


def _length_lost(whole: Life, resumed: Life, at: int) -> Iterator[Lost]:
    taken, wanted = at + len(resumed.steps), len(whole.steps)
    if resumed.has_ended and taken < wanted:
        yield Lost(Kind.LENGTH, f"it ends after {taken} steps, where the whole run goes on", taken)
    elif whole.has_ended and taken > wanted:
        yield Lost(Kind.LENGTH, f"it goes on after {wanted} steps, where the whole run ends", wanted)


def with_all_saves(ranks: Sequence[Sequence[Step]]) -> Sequence[Step]:
    """Any rank may be the one that saves."""
    return max(ranks, key=lambda steps: sum(step.is_saved for step in steps) > 0)


def _on(lost: Lost, rank: int) -> Lost:
    return lost._replace(message=f"on rank {rank}, {lost.message}") if rank else lost


def _one_of_each(lost: list[Lost]) -> list[Lost]:
    first = {own.kind: own for own in reversed(lost)}
    return sorted(first.values(), key=lambda own: list(Kind).index(own.kind))


def _explained(
    parting: Parting,
    lost: Sequence[Lost],
    whole: Sequence[Life],
    history: Sequence[Sequence[Step]],
    resumed: Sequence[Life],
    at: int,
) -> Iterator[Lost]:
    """What else was lost, if what is known does not explain the first difference."""
    step, rank = parting.step, parting.rank
    ours, theirs = resumed[rank].steps[step - at], whole[rank].steps[step]
    if step == at and parting.what not in (LOSS, GRADIENT) and any(own.step == at for own in lost):
        # A lost average or buffer comes first, and may hide a difference in the pass.
        apart = LOSS in ours.values and ours.values[LOSS].distance(theirs.values[LOSS])
        if not apart or history[rank][at].values[LOSS].distance(theirs.values[LOSS]):
            return
        parting = parting._replace(what=LOSS, distance=apart)
    is_of_the_pass = parting.what in (LOSS, GRADIENT)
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
    yield from (_on(own, rank) for own in found)
    causes = [
        own.kind
        for own in (*lost, *found)
        if own.step < step or (own.step == step and own.kind in (*_OF_THE_PASS, *_PERHAPS_READ))
    ]
    had = history[rank][at].buffers
    if (
        not causes
        and step == at
        and (names := [name for name, own in ours.buffers.items() if had.get(name, own) != own])
    ):
        yield _on(
            Lost(Kind.BUFFERS, f"{listing(names, most=3)} came back with another rank's values", step, names[0]), rank
        )
        return
    suspects = _suspects(ours, theirs, whole[rank].steps, history[rank])
    if any(kind not in _PERHAPS_READ for kind in causes) or (causes and not (suspects and is_of_the_pass)):
        return
    what = _IN_WORDS.get(parting.what, f"the average {parting.what!r} is")
    message = f"at step {step} {what} {100 * parting.distance:.2g}% off"
    if suspects:
        yield _on(Lost(Kind.COUNTER, f"{message}, and {', and '.join(suspects)}", step), rank)
    else:
        yield _on(
            Lost(
                Kind.UNKNOWN if parting.what in _IN_WORDS else Kind.AVERAGE, f"{message}, and no cause was seen", step
            ),
            rank,
        )


def _suspects(ours: Step, theirs: Step, whole: Sequence[Step], history: Sequence[Step]) -> list[str]:
    """The user's variables that differ, but for those that differ in any two runs, such as a time."""
    found = []
    for name, wanted in theirs.variables.items():
        own = ours.variables.get(name, wanted)
        repeats = all(
            one.variables.get(name) == other.variables.get(name) for one, other in zip(whole[:2], history, strict=False)
        )
        if own != wanted and wanted == wanted and repeats:
            is_constant = len({step.variables.get(name) for step in whole}) == 1
            are_numbers = isinstance(own, float) and isinstance(wanted, float)
            words = f"{name} is {own:g} and should be {wanted:g}" if are_numbers else f"{name} has other values"
            found.append((is_constant, "." in name or "[" in name, words))
    found += [
        (False, True, f"{name} has other values")
        for name, own in theirs.mirrors.items()
        if name in ours.mirrors and own.is_a_copy and own.digest != ours.mirrors[name].digest
    ]
    # Where a loop began is no counter.
    return [
        words for is_constant, is_held, words in sorted(found, key=lambda own: own[0]) if is_held or not is_constant
    ][:_MOST_SUSPECTS]


def _counters(whole: Life, resumed: Life, at: int) -> list[str]:
    """Whole numbers that only rise in the whole run, and that have another value at the end of the resumed one."""
    last, found = min(len(whole.steps) - at, len(resumed.steps)) - 1, []
    for name, wanted in whole.steps[at + last].variables.items():
        values = [
            own for step in whole.steps if isinstance(own := step.variables.get(name), float) and own.is_integer()
        ]
        is_a_count = len(values) >= len(whole.steps) - 1 > 0 and values == sorted(values) and values[0] < values[-1]
        if is_a_count and isinstance(own := resumed.steps[last].variables.get(name), float) and own != wanted:
            found.append(f"{name} is {own:g} for {wanted:g}")
    return found
