"""What a run's loss and accuracy show, in words. The logged losses may be few and far apart."""

import math

import numpy as np

from peat_lightning.recording.curves import Curve

#: A level is taken over a quarter of the points, and at most this many.
_WINDOW = 8
#: A loss below this is no sign of divergence, whatever it began at.
_LEAST_LOSS = 0.1
#: A rise must be this many times the loss's own noise. With too few points to tell that, it must be by this factor.
_DEVIATIONS, _LEAST_POINTS, _EXPLODED = 7, 8, 10


def of_last_fit(losses: Curve, fits: Curve) -> Curve:
    return [point for point in losses if point[0] >= fits[-1][0]] if fits else losses


def loss_problem(losses: Curve) -> str | None:
    if broken := next((point for point in losses if not math.isfinite(point[1])), None):
        return f"the loss is {broken[1]} at step {broken[0]}"
    if not _has_diverged(np.array([loss for _, loss in losses])):
        return None
    (step, lowest), (last_step, last) = min(losses, key=lambda point: point[1]), losses[-1]
    return f"the loss has diverged, from {lowest:.3g} at step {step} to {last:.3g} at step {last_step}"


def _has_diverged(losses: np.ndarray) -> bool:
    """It ends above twice its best level, having lost half of what was learnt. A signed loss says nothing."""
    if len(losses) < 2 or losses.min() < 0 or not losses[0]:
        return False
    window = min(max(len(losses) // 4, 1), _WINDOW)
    first, end = losses[0], losses[-window:].min()
    best = min(first, np.median(np.lib.stride_tricks.sliding_window_view(losses, window), axis=1).min())
    if end <= max(2 * best, (best + first) / 2, _LEAST_LOSS):
        return False
    if end > max(_EXPLODED * first, 1):
        return True
    if len(losses) < _LEAST_POINTS:
        return False
    # Second differences, so that a steady rise is no noise. Their median is 1.65 deviations of a normal noise.
    logs = np.log(np.maximum(losses, 1e-30))
    return bool(math.log(end / max(best, 1e-30)) > _DEVIATIONS * np.median(np.abs(np.diff(logs, 2))) / 1.65)


def loss_course(losses: Curve) -> str:
    if not losses:
        return "No loss was logged."
    (first_step, first), (last_step, last) = losses[0], losses[-1]
    if len(losses) == 1:
        return f"The loss was logged only once, as {first:.3g} at step {first_step}."
    peak_step, peak = max(losses, key=lambda point: point[1])
    through = f", through {peak:.3g} at step {peak_step}," if peak > 3 * max(first, last) > 0 else ""
    return f"The loss went from {first:.3g} at step {first_step}{through} to {last:.3g} at step {last_step}."


def accuracy_gap(accuracy: Curve, golden: Curve, name: str = "accuracy") -> str | None:
    """A longer golden run is taken at the step that this one got to."""
    if not accuracy or not (reached := [point for point in golden if point[0] <= accuracy[-1][0]]):
        return None
    (step, ours), (golden_step, theirs) = accuracy[-1], reached[-1]
    gap = "the same as" if ours == theirs else f"{abs(ours - theirs):.3g} {'above' if ours > theirs else 'below'}"
    when = f" at step {golden_step}" * (golden_step != step)
    return f"This run's {name} is {ours:.3g} at step {step}, {gap} the clean run's {theirs:.3g}{when}."
