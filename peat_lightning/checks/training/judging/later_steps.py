"""Past the judged steps: the optimizer's settings in the steps that followed, and what each scheduler will do."""

import math
from collections.abc import Iterator

from peat_lightning.checks.training.judging.limits import differing_settings
from peat_lightning.checks.training.judging.points import LikelyCause, Point, Unseen, doubt, here_and_there
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import CANDIDATE, REFERENCE, UPDATE, Forecast, Trace

_REMEDY = "give both schedules the same length and warm-up, and step each once for each optimizer step"
#: Two ways to write one formula agree to so much of each rate, or of the highest one.
_CLOSE, _NOTHING = 1e-4, 1e-6


def later_settings(pair: TracePair) -> Iterator[Point]:
    """A setting that differed in the judged steps, and gave the same updates, has another meaning on each side."""
    ours, theirs = pair.candidate, pair.reference
    judged = zip(ours.steps, theirs.steps, strict=False)
    other_meaning = {
        key for step, other in judged for name in step.settings for key in differing_settings(step, other, name)
    }
    for index, (step, other) in enumerate(zip(ours.later, theirs.later, strict=False), start=len(theirs.steps)):
        for name in step.settings:
            for key, values in differing_settings(step, other, name).items():
                is_close = key == "lr" and _are_close(*values, peak_rate(theirs, name))  # type: ignore[arg-type]
                if key not in (*other_meaning, "has_state") and not is_close:
                    yield from _difference(index, name, "learning rate" if key == "lr" else key, *values)
                    return


def lengths(pair: TracePair) -> Iterator[Point]:
    """A reference may be cut short on purpose."""
    ours, theirs = (len(trace.steps + trace.later) for trace in (pair.ranks[0], pair.reference))
    if pair.ranks[0].has_ended and ours < theirs:
        more = " or more" * (not pair.reference.has_ended)
        yield doubt(f"the candidate ends after {ours} steps, and the reference takes {theirs}{more}; give both as many")


def forecasts(pair: TracePair) -> Iterator[Point]:
    ours, theirs = pair.ranks[0], pair.reference
    if pair.derivation or (ours.has_ended and theirs.has_ended):
        return
    for side, trace, other in ((REFERENCE, theirs, ours), (CANDIDATE, ours, theirs)):
        for forecast in trace.forecasts:
            twins = [candidate for candidate in other.forecasts if {*candidate.parameters} & {*forecast.parameters}]
            if not twins:
                yield from _alone(forecast, side, trace)
            for twin in twins if side == CANDIDATE else ():
                yield from _compared(forecast, twin)


def peak_rate(trace: Trace, name: str) -> float:
    seen = (step.settings.get(name, {}).get("lr") or 0.0 for step in (*trace.steps, *trace.later))
    coming = (
        rate
        for forecast in trace.forecasts
        if name in forecast.parameters
        for at, rate in forecast.rates.items()
        if at <= forecast.horizon
    )
    return max((*seen, *coming), default=0.0)


def _are_close(first: float, second: float, peak: float) -> bool:
    return math.isclose(first, second, rel_tol=_CLOSE, abs_tol=_NOTHING * peak)


def _difference(step: int, name: str, what: str, ours: object, theirs: object) -> Iterator[Point]:
    message = f"the schedules part: by step {step}, the {what} is {here_and_there(ours, theirs)}"
    return LikelyCause("schedule", message, _REMEDY).points([name], step, UPDATE)


def _first_difference(ours: Forecast, theirs: Forecast) -> int | None:
    """Past their ends, schedules that are meant to be one do as they please."""
    peak, end = max(theirs.rates.values()), max(ours.horizon, theirs.horizon)
    for point in (point for point in ours.rates if point in theirs.rates and point <= end * 1.02 + 1):
        if not _are_close(ours.rates[point], theirs.rates[point], peak):
            return point if point < end or _is_constant(ours, point) != _is_constant(theirs, point + 1) else None
        if point > 1 and theirs.rates[point] <= _NOTHING * peak:
            break
    return None


def _is_constant(forecast: Forecast, before: float = math.inf) -> bool:
    return len({rate for point, rate in forecast.rates.items() if point < before}) <= 1


def _compared(ours: Forecast, theirs: Forecast) -> Iterator[Point]:
    point, name = _first_difference(ours, theirs), ours.parameters[0]
    if bool(ours.pace) == bool(theirs.pace):
        if point is not None and ours.pace:
            yield from _difference(point, name, "learning rate", ours.rates[point], theirs.rates[point])
        elif point is not None:
            rates = here_and_there(ours.rates[point], theirs.rates[point])
            message = f"the schedules part: {point - 1} steps of each scheduler later, the learning rate is {rates}"
            yield from LikelyCause("schedule", message, _REMEDY).points([name], None, UPDATE)
    elif point is None and not _is_constant(theirs):
        side = CANDIDATE if ours.pace else REFERENCE
        message = f"both have one schedule, and only the {side} steps it at each optimizer step"
        yield from LikelyCause("schedule", message, "step both by steps, or both by epochs").points(
            [name], None, UPDATE
        )
    elif point is not None:
        yield Unseen("the rest of the schedule (only one side steps it at each step)")


def _alone(forecast: Forecast, side: str, trace: Trace) -> Iterator[Point]:
    """The other side may set its rates by hand. If they have moved in step so far, it does."""
    if _is_constant(forecast):
        return
    seen = {step.settings.get(forecast.parameters[0], {}).get("lr") for step in (*trace.steps, *trace.later)}
    if len(seen - {None}) > 1:
        yield Unseen(f"the rest of the schedule (only the {side} has a scheduler that can be run on)")
    else:
        point = next(point for point in forecast.rates if not _is_constant(forecast, point + 1))
        yield doubt(
            f"the {side}'s scheduler changes the rate by its step {point}, and the other side shows none; "
            "give both a scheduler of torch's, or more steps="
        )
