"""The first module that differs, where the traces have records of them."""

import math
import re
from collections.abc import Iterator

from peat_lightning.checks.training.judging.points import Cause, Point, here_and_there
from peat_lightning.checks.training.judging.records import Pair
from peat_lightning.checks.training.trace import ModuleRecord
from peat_lightning.checks.training.watching.rounding_noise import step_of

_AN_EPSILON = re.compile(r"(\w+_)?(eps|epsilon)")


def _changes(ours: ModuleRecord, theirs: ModuleRecord) -> dict[str, str]:
    pairs = ((key, own, theirs.settings.get(key, own)) for key, own in ours.settings.items())
    return {key: f"its {key} is {here_and_there(a, b)}" for key, a, b in pairs if a != b and a == a}


def epsilons(pair: Pair) -> Iterator[Point]:
    """Its effect may lie below rounding in these steps, and show only once an activation is small."""
    theirs = pair.reference.modules
    changes = [
        (name, own.kind, change)
        for name, own in pair.candidate.modules.items()
        for key, change in _changes(own, theirs.get(name, own)).items()
        if _AN_EPSILON.fullmatch(key)
    ]
    for name, kind, change in changes[:1]:
        others = f", and {len(changes) - 1} more modules have another epsilon too" * (len(changes) > 1)
        message = f"{name or 'the model'} ({kind}): {change}{others}"
        yield from Cause("module", message, "give both the same epsilon").points([name], 0)


def _are_apart(ours: list[float], theirs: list[float], rows: int, resolution: float) -> bool:
    """Each list has the sums of some columns, and then those of their squares."""
    if not ours or len(ours) != len(theirs):
        return False
    half = len(ours) // 2
    of_squares = math.hypot(*theirs[half:])
    of_sums = math.sqrt(rows * sum(theirs[half:]))
    return (
        math.dist(ours[:half], theirs[:half]) > resolution * of_sums
        or math.dist(ours[half:], theirs[half:]) > 2 * resolution * of_squares
    )


def first_module(pair: Pair, start: str) -> tuple[str, Cause] | None:
    """Modules come in the order in which they finish. If one's input differs already, its caller made that."""
    ours, theirs = pair.candidate.modules, pair.reference.modules
    resolution = max(5e-5, 4 * max(step_of(own.setup.precision) for own in (pair.candidate, pair.reference)))
    for name, own in ours.items():
        other = theirs.get(name)
        if other and own.rows == other.rows and _are_apart(own.output, other.output, own.rows, resolution):
            where = "the first module whose output differs"
            if _are_apart(own.input, other.input, own.rows, resolution):
                callers = [path for path in ours if path in theirs and name.startswith(f"{path}.")]
                where, name = f"where the forward pass first differs, before it calls {name}", max(callers, default="")
                own, other = ours.get(name, own), theirs.get(name, other)
            changes = [f"it is a {other.kind} in the reference"] * (own.kind != other.kind)
            changes += list(_changes(own, other).values())[:3]
            return name, Cause(
                "module", "; ".join([f"{start}: {name or 'the model'} ({own.kind}) is {where}", *changes])
            )
    return None
