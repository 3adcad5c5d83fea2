"""Averages of the weights, such as an EMA. Each step must pull both sides' equally far."""

from collections.abc import Iterator

from peat_lightning.checks.training.judging.points import LikelyCause, Point, Unseen, doubt, here_and_there
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import Average, Pull

_REMEDY = "give both the same decay, and update it once, after each optimizer step"


def averages(pair: TracePair) -> Iterator[Point]:
    ours, theirs = (sorted(filter(_names, trace.averages), key=_is_idle) for trace in (pair.ranks[0], pair.reference))
    is_split = pair.ranks[0].steps[0].backwards != pair.reference.steps[0].backwards
    for other in theirs:
        alike = [average for average in ours if _names(average) & _names(other)]
        if (
            match := min(alike, key=lambda average: (average.name != other.name, _is_idle(average)), default=None)
        ) is not None:
            ours = [rest for rest in ours if rest is not match]
            yield from () if _is_idle(match) and _is_idle(other) else _compared(match, other, is_split=is_split)
        elif not _is_idle(other):
            yield doubt(
                f"the reference averages its weights in {other.name!r}, and no such average was found in the candidate"
            )
    yield from (
        Unseen(f"the average {average.name!r} (only the candidate has it)") for average in ours if not _is_idle(average)
    )


def _names(average: Average) -> set[str]:
    return {name for pulls in average.pulls.values() for name in pulls}


def _is_idle(average: Average) -> bool:
    """As a frozen copy of the model is, or a copy of its best weights."""
    return not (average.is_averaging or average.keeper)


def _compared(ours: Average, theirs: Average, *, is_split: bool) -> Iterator[Point]:
    start = f"the average {ours.name!r} differs"
    for step in (step for step in ours.pulls if step in theirs.pulls):
        pulls = ((name, pull, theirs.pulls[step].get(name)) for name, pull in ours.pulls[step].items())
        if apart := [(name, pull, other) for name, pull, other in pulls if other and _are_apart(pull, other)]:
            name, our_pull, other = min(apart, key=lambda each: each[1].rounding + each[2].rounding)
            shares = here_and_there(
                *(float(f"{pull.share:.3g}") if abs(pull.share) > pull.rounding else 0 for pull in (our_pull, other))
            )
            message = f"{start}: the share of the way to the weights that one step takes is {shares}"
            message += ", and it is not pulled at the same times" * (
                max(our_pull.aside, other.aside) > _rounding(our_pull, other)
            )
            yield from LikelyCause("average", message, _REMEDY).points([name], step, "average")
            return
    # A decay that is still warming up shows only in the settings. A count of calls may be one of micro-batches.
    for key in (key for key in ours.settings if ours.keeper == theirs.keeper and not (is_split and "update_" in key)):
        if ours.settings[key] != theirs.settings.get(key, ours.settings[key]):
            message = f"{start}: its {key} is {here_and_there(ours.settings[key], theirs.settings[key])}"
            yield from LikelyCause("average", message, _REMEDY).points(stage="average")
            return
    if not (ours.is_averaging or theirs.is_averaging):
        yield Unseen(f"the average {ours.name!r}, but for its settings (it has not begun)")


def _rounding(ours: Pull, theirs: Pull) -> float:
    return 2 * (ours.rounding + theirs.rounding) + 1e-4 * abs(theirs.share)


def _are_apart(ours: Pull, theirs: Pull) -> bool:
    """One that lags behind is pulled aside as well, and then its share depends a little on the weights' own path."""
    limit = _rounding(ours, theirs) + 0.1 * max(ours.aside, theirs.aside)
    return max(abs(ours.share - theirs.share), abs(ours.aside - theirs.aside)) > limit
