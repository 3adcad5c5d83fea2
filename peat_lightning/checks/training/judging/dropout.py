"""Dropout and shuffling as they were written. Where they are switched off, nothing else would show a difference."""

from collections.abc import Iterator

from peat_lightning.checks.training.judging.points import LikelyCause, Point, Unseen, here_and_there
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import PIPELINE, Trace
from peat_lightning.step.determinism import Randomness

_REMEDY = "give both the same rates, and put both in train mode"


def recomputed_masks(pair: TracePair) -> Iterator[Point]:
    if any(trace.randomness.draws_anew for trace in pair.ranks):
        message = "a checkpointed block draws fresh dropout masks when it is computed again, so its gradient is wrong"
        yield from LikelyCause(
            "dropout", message, "leave preserve_rng_state=True, or put the generator back yourself"
        ).points(step=0)


def dropout_rates(pair: TracePair) -> Iterator[Point]:
    """Masks that are drawn alike are judged by their gradients, but a rate names the cause better."""
    ours, theirs = pair.ranks[0], pair.reference
    if difference := _of_modules(ours.randomness, theirs.randomness) or _of_calls(ours, theirs):
        yield from LikelyCause("dropout", difference, _REMEDY).points(step=0)
    elif ours.setup.is_compiled and theirs.randomness.given_rates and not theirs.setup.is_compiled:
        yield Unseen("the rates that compiled code hands to F.dropout")
    if ours.randomness.shuffles != theirs.randomness.shuffles:
        yield Unseen(
            f"the order of the data (only the {'candidate' if ours.randomness.shuffles else 'reference'} shuffles)"
        )


def _of_modules(ours: Randomness, theirs: Randomness) -> str | None:
    """A wrapper adds to the start of a name."""
    for name, rate in ours.rates:
        alike = {
            other_rate
            for other, other_rate in theirs.rates
            if f".{name}".endswith(f".{other}") or other.endswith(f".{name}")
        }
        if alike and rate not in alike and len(ours.rates) == len(theirs.rates):
            return f"the dropout rate {name!r} is {here_and_there(rate, alike.pop())}"
    return None


def _of_calls(candidate: Trace, reference: Trace) -> str | None:
    ours, theirs = candidate.randomness, reference.randomness
    rates, other = (sorted({round(rate, 9) for rate in side.all_rates}) for side in (ours, theirs))
    if PIPELINE in (*candidate.setup.wrappers, *reference.setup.wrappers):  # a rank shows only its own stage
        return None
    # What compiled code hands to a function cannot be seen.
    is_extra = {*rates} - {*other} and not reference.setup.is_compiled
    is_lacking = {*other} - {*rates} and not candidate.setup.is_compiled
    if is_extra or is_lacking:
        return f"the dropout rates are {here_and_there(rates or 'none', other or 'none')}"
    is_countable = not (candidate.setup.is_compiled or reference.setup.is_compiled) and candidate.setup.device == "cpu"
    if not is_countable or (ours.passes, ours.attentions) != (theirs.passes, theirs.attentions):
        return None
    counts = [side.modules_run + len(side.given_rates) for side in (ours, theirs)]
    if counts[0] != counts[1]:
        return f"the places where a pass applies dropout number {here_and_there(*counts)}"
    pairs = zip(ours.given_rates, theirs.given_rates, strict=False) if ours.modules_run == theirs.modules_run else ()
    return next((f"a dropout rate is {here_and_there(a, b)}" for a, b in pairs if abs(a - b) > 1e-9), None)
