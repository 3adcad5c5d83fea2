"""The first module that differs, where the traces have records of them."""

import math
import re
from collections.abc import Iterator

from peat_lightning.checks.training.judging.points import LikelyCause, Point, here_and_there
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import ModuleRecord
from peat_lightning.checks.training.watching.rounding_noise import step_of
from peat_lightning.support.messages import counted

_AN_EPSILON = re.compile(r"(\w+_)?(eps|epsilon)")


def _changes(ours: ModuleRecord, theirs: ModuleRecord) -> dict[str, str]:
    pairs = ((key, value, theirs.settings.get(key, value)) for key, value in ours.settings.items())
    return {key: f"its {key} is {here_and_there(a, b)}" for key, a, b in pairs if a != b and a == a}


def settings(pair: TracePair) -> Iterator[Point]:
    """A setting's effect may lie below rounding in these steps, and show only at a small activation or a long row."""
    ours, theirs = pair.candidate, pair.reference
    is_whole = pair.records.is_stored and not (ours.setup.splits_the_model or theirs.setup.splits_the_model)
    changes = [
        (name, record.kind, change)
        for name, record in ours.modules.items()
        for other in [theirs.modules.get(name, record)]
        for key, change in _changes(record, other).items()
        if _AN_EPSILON.fullmatch(key) or (is_whole and record.is_installed and record.kind == other.kind)
    ]
    for name, kind, change in changes[:1]:
        count = len({change[0] for change in changes}) - 1
        others = f", and a setting differs in {counted(count, 'more module')}" * bool(count)
        yield from LikelyCause(
            "module", f"{name or 'the model'} ({kind}): {change}{others}", "give both the same"
        ).points([name], 0)


def clipping(pair: TracePair) -> Iterator[Point]:
    """The same script clips in the same way. DeepSpeed does it out of sight."""
    setups = pair.candidate.setup, pair.reference.setup
    if (
        pair.records.is_stored
        and setups[0].clip != setups[1].clip
        and not any("Deep" in str(setup.wrappers) for setup in setups)
    ):
        limits = here_and_there(*(setup.clip or "none" for setup in setups))
        yield from LikelyCause(
            "clipping", f"the limit of clip_grad_norm_ is {limits}", "clip both to the same norm"
        ).points()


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


def first_module(pair: TracePair, start: str) -> tuple[str, LikelyCause] | None:
    """Modules come in the order in which they finish. If one's input differs already, its caller made that."""
    ours, theirs = pair.candidate.modules, pair.reference.modules
    resolution = max(5e-5, 4 * max(step_of(trace.setup.precision) for trace in (pair.candidate, pair.reference)))
    for name, record in ours.items():
        other = theirs.get(name)
        if other and record.rows == other.rows and _are_apart(record.output, other.output, record.rows, resolution):
            where = "the first module whose output differs"
            if _are_apart(record.input, other.input, record.rows, resolution):
                callers = [path for path in ours if path in theirs and name.startswith(f"{path}.")]
                where, name = f"where the forward pass first differs, before it calls {name}", max(callers, default="")
                record, other = ours.get(name, record), theirs.get(name, other)
            changes = [f"it is a {other.kind} in the reference"] * (record.kind != other.kind)
            changes += list(_changes(record, other).values())[:3]
            return name, LikelyCause(
                "module", "; ".join([f"{start}: {name or 'the model'} ({record.kind}) is {where}", *changes])
            )
    return None
