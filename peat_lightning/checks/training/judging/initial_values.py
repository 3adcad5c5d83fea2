"""First values. They may differ only where both sides draw them at random, from the same distribution."""

import math
from collections.abc import Iterator

from peat_lightning.budgets.thresholds import FIRST_ERRORS
from peat_lightning.checks.training.joining import joined
from peat_lightning.checks.training.judging.points import LikelyCause, Point, doubt, here_and_there
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import CANDIDATE, PIPELINE, REFERENCE, InitStatistics, Purpose, Trace
from peat_lightning.support.messages import listing

_KIND = "first_values"
#: Fewer elements tell so little of their own spread that the limit must widen.
_FEW_ELEMENTS = 8


def stages_with_one_name(pair: TracePair) -> Iterator[Point]:
    """Replicas of a stage hold the same names. All ranks do only if each stage has numbered its layers anew."""
    first, *others = pair.ranks
    if PIPELINE in first.setup.wrappers and others:
        is_split = any(other.shapes.keys() != first.shapes.keys() for other in others)
        missing = [name for name in pair.reference.shapes if name not in pair.candidate.shapes]
        if missing or (not is_split and next(ranks_at_the_start(pair), None)):
            yield doubt(
                "the pipeline's stages do not keep their parameters' names, so those cannot be matched; "
                "make each stage from the whole model, by deleting the other layers"
            )


def ranks_at_the_start(pair: TracePair) -> Iterator[Point]:
    first, *others = pair.ranks
    unequal = [
        name
        for name, start in first.starts.items()
        if name in first.shapes and any(other.starts.get(name, start).digest != start.digest for other in others)
    ]
    if unequal:
        message = f"the ranks disagree from the start on {listing(unequal, most=3)}"
        remedy = "seed every rank alike before the model is built, or broadcast the weights"
        yield from LikelyCause("ranks_disagree", message, remedy).points(unequal[:1], 0)


def first_values(pair: TracePair) -> Iterator[Point]:
    reference, ours = pair.reference, pair.candidate
    differing = {
        name: start.moments
        for name, start in ours.starts.items()
        if start.moments and name not in reference.ties and name not in ours.loose  # a broken tie has its own finding
    }
    for side, trace, other in ((CANDIDATE, ours, reference), (REFERENCE, reference, ours)):
        if names := [name for name in differing if _is_missed(name, trace) and not _is_missed(name, other)]:
            message = f"the {side} did not load {listing(names, most=3)}: its load_state_dict found no such key"
            remedy = "load with strict=True, and look for a prefix such as 'module.' in the checkpoint's keys"
            yield from LikelyCause(_KIND, message, remedy).points(names, 0)
            return
    if differing and (names := _fixed(pair, REFERENCE, list(differing)) or _fixed(pair, CANDIDATE, list(differing))):
        yield from _not_by_chance(pair, names[0], listing(names, most=3)).points(names, 0)
    elif names := [name for name in differing if ours.starts[name].factor]:
        factor = f"{names[0]!r} begins at {ours.starts[names[0]].factor:.4g} times the reference's values"
        message = f"{listing(names, most=3)} is drawn at another scale: {factor}"
        yield from LikelyCause(_KIND, message, "initialise both alike").points(names, 0)
    elif names := [name for name, moments in differing.items() if _are_apart(*moments, _size(name, ours))]:
        scales = (f"{moments.mean:.2g} ± {moments.deviation:.2g}" for moments in differing[names[0]])
        message = (
            f"{listing(names, most=3)} is drawn at another scale: {names[0]!r} begins at {here_and_there(*scales)}"
        )
        yield from LikelyCause(_KIND, message, "initialise both alike, also after to_empty or sharding").points(
            names, 0
        )


def _not_by_chance(pair: TracePair, name: str, names: str) -> LikelyCause:
    start = f"{names} begins with other values than in the reference"
    drawing = [side for side in (CANDIDATE, REFERENCE) if not _fixed(pair, side, [name])]
    if drawing:
        return LikelyCause(
            _KIND, f"{start}: only the {drawing[0]} draws {name!r} at random", "load or fill it on both sides"
        )
    return LikelyCause(_KIND, f"{start}, whatever the seed is", "give both the same checkpoint and the same constants")


def _is_missed(name: str, trace: Trace) -> bool:
    return any(f".{name}".endswith(f".{key}") or key.endswith(f".{name}") for key in trace.missing_keys)


def _fixed(pair: TracePair, side: str, names: list[str]) -> list[str]:
    """Those that another seed leaves as they are."""
    first, second = (joined(pair.traces(side, purpose)).starts for purpose in (Purpose.JUDGED, Purpose.OTHER_SEED))
    return [name for name in names if name in first and name in second and first[name].digest == second[name].digest]


def _size(name: str, trace: Trace) -> int:
    return math.prod((trace.shapes | trace.buffers)[name])


def _are_apart(ours: InitStatistics, theirs: InitStatistics, size: int) -> bool:
    if size < 2:
        return False
    limit = FIRST_ERRORS * max(_FEW_ELEMENTS / size, 1) ** 2
    means = abs(ours.mean - theirs.mean) > limit * math.hypot(ours.mean_error, theirs.mean_error)
    return means or abs(ours.deviation - theirs.deviation) > limit * math.hypot(
        ours.deviation_error, theirs.deviation_error
    )
