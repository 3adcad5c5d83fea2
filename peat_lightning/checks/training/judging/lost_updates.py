"""Weights in half precision that never move, since each update is below their rounding."""

import math
from collections.abc import Iterator, Sequence

from peat_lightning.checks.training.judging.later_steps import peak_rate
from peat_lightning.checks.training.judging.limits import JudgedTensor
from peat_lightning.checks.training.judging.points import LikelyCause, Point
from peat_lightning.checks.training.judging.records import TracePair
from peat_lightning.checks.training.trace import READ, UPDATE, Trace
from peat_lightning.checks.training.watching.rounding_noise import step_of
from peat_lightning.support.messages import listing
from peat_lightning.verdict.findings import NOTE

_REMEDY = "keep the weights in FP32 and compute under autocast, or use an optimizer with master weights"


def lost_updates(pair: TracePair, judged: Sequence[JudgedTensor]) -> Iterator[Point]:
    ours = pair.candidate
    has_gradient = {each.name for each in judged if each.stage == READ and each.found.size > each.limit}
    if not (lost := [name for name in ours.shapes if name in has_gradient and _is_lost(name, ours)]):
        return
    moving = [name for name in lost if any(step.stages[UPDATE][name].size for step in ours.steps)]
    coarse = [name for name in moving if not _is_half(name, pair.reference)]
    precision = min(
        ("bf16", "fp16"), key=lambda precision: abs(step_of(precision) - ours.steps[0].stages[UPDATE][lost[0]].own_step)
    )
    message = f"{listing(coarse or lost, most=3)} never moves: it is kept in {precision}, which rounds each update away"
    message += ". In the reference it moves" * bool(coarse)
    if "lost_updates" in pair.records.allow:
        yield from LikelyCause("lost_update", f"{message} (allowed)", severity=NOTE).points(lost[:1], 0, UPDATE)
    elif coarse or (lost := [name for name in lost if name not in moving]):
        cause = LikelyCause("lost_update", message, _REMEDY, "fail" if coarse else "imprecise", ("lost_updates",))
        yield from cause.points(coarse or lost, 0, UPDATE)


def _is_half(name: str, trace: Trace) -> bool:
    found = trace.steps[0].stages[UPDATE].get(name)
    return found is not None and found.own_step >= step_of("fp16")


def _is_lost(name: str, trace: Trace) -> bool:
    """Another optimizer than torch's may keep what is rounded away."""
    updates = [step.stages[UPDATE].get(name) for step in trace.steps]
    settings = [step.settings[name] for step in trace.steps if name in step.settings]
    if (
        trace.setup.is_deepspeed
        or not _is_half(name, trace)
        or not all(update and update.is_zero for update in updates)
    ):
        return False
    if not (seen := max((setting.get("lr") or 0.0 for setting in settings if setting["is_torchs"]), default=0.0)):
        return False
    # In a warm-up, the highest rate counts. Adam moves an element by about its rate.
    first, peak = trace.steps[0].stages[UPDATE][name], peak_rate(trace, name)
    typical = first.rounded / math.sqrt(math.prod(trace.shapes[name]))
    return peak <= seen or ("betas" in settings[0] and peak < first.own_step / 4 * typical)
