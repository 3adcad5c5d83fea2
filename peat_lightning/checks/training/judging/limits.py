"""Holds each tensor of each step to its limit. It reads traces, and runs nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from peat_lightning.budgets.budget import FP32_UNIT
from peat_lightning.budgets.thresholds import BLIND_SHARE, FURTHER, KINK, MARGIN, OPTIMIZER_STEPS
from peat_lightning.checks.training.trace import BUFFER, GRADIENT, READ, STAGES, UPDATE, Distance, Trace, TrainingStep


class JudgedTensor(NamedTuple):
    step: int
    stage: str
    name: str
    #: The rank that is furthest off.
    rank: int
    found: Distance
    limit: float
    #: Whether it is wrong in a way that needs no limit, as a parameter that no optimizer holds is.
    is_plainly_wrong: bool = False

    @property
    def used(self) -> float:
        return self.found.apart / self.limit if self.limit else math.inf if self.found.apart else 0.0

    @property
    def is_over(self) -> bool:
        return self.is_plainly_wrong or not self.used <= 1


class Spread(NamedTuple):
    """Runs of the reference with other roundings."""

    #: The spacing of the precision that is judged.
    step: float
    draws: Sequence[Trace]
    #: Those that were moved further, to find kinks.
    further: Sequence[Trace] = ()

    def limit(self, step: int, stage: str, name: str, found: Distance, terms: int, *, is_forced: bool) -> float:
        rounding = found.step / 2 * found.rounded
        if stage == UPDATE and is_forced:  # it was made from the reference's own gradient and weights
            return MARGIN * (rounding + OPTIMIZER_STEPS * found.step * found.size)
        near, far = (_widest(traces, step, stage, name) for traces in (self.draws, self.further))
        far = 2 * far if far > KINK * found.step * found.size else MARGIN * far / FURTHER
        # Moving its terms does not show how a running sum rounds, which grows with their number.
        summing = min(found.step / 2, FP32_UNIT) * math.sqrt(terms) * found.rounded
        return max(MARGIN * max(near, rounding, summing), far)


def _widest(traces: Sequence[Trace], step: int, stage: str, name: str) -> float:
    found = (trace.steps[step].stages[stage].get(name) for trace in traces if step < len(trace.steps))
    return max((distance.apart for distance in found if distance and math.isfinite(distance.apart)), default=0.0)


def judge(reference: Trace, ranks: Sequence[Trace], spread: Spread) -> list[JudgedTensor]:
    """In the order of steps, of stages and of the model."""
    judged = []
    for index, theirs in enumerate(reference.steps[: min(len(trace.steps) for trace in ranks)]):
        for stage in STAGES:
            for name in (name for name in (*reference.shapes, *reference.buffers)):
                by_rank = [each for trace in ranks for each in _on_rank(trace, reference, index, stage, name, spread)]
                judged += [max(by_rank, key=lambda each: (each.is_over, each.used))] if by_rank else []
            if stage in (GRADIENT, READ):
                judged = _with_common_factor(judged, index, stage, spread)
        # Under ZeRO, what the optimizer reads is only known from the reference's gradient.
        if not ranks[0].setup.is_deepspeed and _is_only_normalised(reference, index, theirs, judged):
            judged = [
                each for each in judged if (each.step, each.stage) != (index, GRADIENT) or not _was_read(each, ranks)
            ]
    return judged


def _lean(found: Sequence[Distance]) -> float:
    """By what share they are larger than the reference's, taken together."""
    return sum(distance.along for distance in found) / (total(distance.size for distance in found) ** 2 or 1)


def _with_common_factor(judged: list[JudgedTensor], step: int, stage: str, spread: Spread) -> list[JudgedTensor]:
    """Rounding points every way, and a factor only one. So in bf16 a factor shows far below each tensor's limit."""
    of_the_stage = [each for each in judged if (each.step, each.stage) == (step, stage)]
    if not of_the_stage or any(each.is_over for each in of_the_stage):
        return judged
    drawn = ([*draw.steps[step].stages[stage].values()] for draw in spread.draws if step < len(draw.steps))
    # A quarter of the limit stands in for draws that agreed by chance, and for kinks.
    least = total(each.limit for each in of_the_stage) / (total(each.found.size for each in of_the_stage) or 1) / MARGIN
    if abs(_lean([each.found for each in of_the_stage])) <= max(
        least, *(MARGIN * abs(_lean(found)) for found in drawn), 0
    ):
        return judged
    return [
        each._replace(is_plainly_wrong=each.found.size > 0) if (each.step, each.stage) == (step, stage) else each
        for each in judged
    ]


def _was_read(each: JudgedTensor, ranks: Sequence[Trace]) -> bool:
    return each.name in ranks[each.rank].steps[each.step].stages[READ]


def _on_rank(
    trace: Trace, reference: Trace, index: int, stage: str, name: str, spread: Spread
) -> Iterator[JudgedTensor]:
    ours, theirs, their_name = trace.steps[index], reference.steps[index], reference.ties.get(name, name)
    if (found := ours.stages[stage].get(name)) is None:
        return
    is_idle = name not in ours.settings and their_name in theirs.settings and found.is_zero
    is_unforced = (name in ours.unforced or their_name in theirs.unforced) and not is_idle and found.size > 0
    # What moves with no gradient, as a teacher does, gets the limit of a buffer.
    if stage == UPDATE and is_unforced and (name in ours.with_gradient or their_name in theirs.with_gradient):
        return
    expected = theirs.stages[stage].get(their_name)
    found = replace(found, step=min(found.step, max(spread.step, expected.own_step if expected else 0.0)))
    limit = spread.limit(index, stage, their_name, found, theirs.terms, is_forced=not is_unforced)
    if stage == UPDATE:
        is_wrong = is_idle or bool(hidden_setting(ours, theirs, name, found, limit))
    else:
        is_wrong = stage == GRADIENT and found.size > 0 and name not in ours.with_gradient
    yield JudgedTensor(index, stage, name, trace.rank, found, limit, is_wrong)


def differing_settings(ours: TrainingStep, theirs: TrainingStep, name: str) -> dict[str, tuple[object, object]]:
    settings, other = ours.settings.get(name, {}), theirs.settings.get(name, {})
    return {
        key: (settings[key], other[key])
        for key in settings
        if key in other and key != "is_torchs" and not _is_close(settings[key], other[key])
    }


def _is_close(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-5)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_close, first, second))
    return first == second


def hidden_setting(ours: TrainingStep, theirs: TrainingStep, name: str, found: Distance, limit: float) -> str | None:
    """One that differs, though its effect in one step lies below the weights' rounding.

    A rate or a decay whose effect would have shown, and did not, has another meaning in each optimizer.
    """
    differing = differing_settings(ours, theirs, name)
    if name not in theirs.with_gradient:
        return None
    rate = theirs.settings.get(name, {}).get("lr") or 0.0
    rates, decays = ([value or 0.0 for value in differing.get(key, (0.0, 0.0))] for key in ("lr", "weight_decay"))
    effects = {
        "lr": abs(rates[0] - rates[1]) / rate * found.size if rate else 0.0,  # type: ignore[operator]
        "weight_decay": abs(decays[0] - decays[1]) * rate * found.rounded,  # type: ignore[operator]
    }
    hidden = [key for key, effect in effects.items() if key in differing and effect <= 2 * limit]
    others = [key for key in differing if key not in (*effects, "optimizer", "has_state") and "lr" not in differing]
    return next(iter(hidden + others), None)


def total(values: Iterator[float]) -> float:
    return math.hypot(*values)


def norm_of(step: TrainingStep, stage: str) -> float:
    return total(found.size for name, found in step.stages[stage].items() if name in step.stages[READ])


def _is_only_normalised(reference: Trace, index: int, theirs: TrainingStep, judged: Sequence[JudgedTensor]) -> bool:
    """A loop may sum, and only divide or all-reduce after its backward passes. Unless a clip hid it, that is right."""
    of_the_step = [each for each in judged if each.step == index]
    differs = {stage: any(each.is_over for each in of_the_step if each.stage == stage) for stage in (GRADIENT, READ)}
    return differs[GRADIENT] and not differs[READ] and not _has_clipped(reference, theirs)


def _has_clipped(reference: Trace, step: TrainingStep) -> bool:
    """By hand too. That leaves a round norm or the same one each time, or changes the tensors by unequal factors."""
    before, after = norm_of(step, GRADIENT), norm_of(step, READ)
    gradients, read = step.stages[GRADIENT], step.stages[READ]
    close = max([1e-4, *(4 * found.step for found in read.values())])
    if math.isclose(before, after, rel_tol=close):
        return False
    factors = [found.size / gradients[name].size for name, found in read.items() if name in gradients and found.size]
    others = [norm_of(other, READ) for other in reference.steps if other is not step]
    is_fixed = any(math.isclose(after, usual, rel_tol=close) for usual in (float(f"{after:.2g}"), *others))
    return bool(step.clips) or is_fixed or not math.isclose(min(factors), max(factors), rel_tol=close)


def blind_share(judged: Sequence[JudgedTensor], stage: str) -> float:
    """The limit of all of a stage's tensors together, as a share of them, in the step where that is least."""
    steps = [[each for each in judged if (each.step, each.stage) == (step, stage)] for step in {j.step for j in judged}]
    pairs = ((total(each.limit for each in step), total(each.found.size for each in step)) for step in steps)
    return min((limit / size for limit, size in pairs if size), default=math.inf)


def is_blind(judged: Sequence[JudgedTensor]) -> bool:
    return min(blind_share(judged, GRADIENT), blind_share(judged, READ)) >= BLIND_SHARE


def first_difference(judged: Sequence[JudgedTensor], allow: Sequence[str] = ()) -> list[JudgedTensor]:
    """All the tensors of the first step and stage in which one is over its limit."""
    over = (each for each in judged if each.is_over and not (each.stage == BUFFER and "buffers" in allow))
    first = next(over, None)
    return [each for each in judged if first and (each.step, each.stage) == (first.step, first.stage)]
