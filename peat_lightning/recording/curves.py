"""A run's loss and accuracy. A recording keeps them, so that a later run can be drawn beside it."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from peat_lightning.recording.format import CURVES, Count, read_json

#: Steps, each with its value.
Curve = list[tuple[int, float]]
_MOST_POINTS = 500
_ACCURACY = re.compile(r"(?<![a-z])(acc(uracy)?|f1)(?![a-z])", re.IGNORECASE)


class Curves(Struct):
    loss: list[tuple[Count, float]] = []
    accuracy: list[tuple[Count, float]] = []
    #: The user's metric that stands for the accuracy.
    metric: str | None = None
    #: The step at which each later `fit` began, with its number. It may have begun with a fresh model.
    fit: list[tuple[Count, float]] = []

    def add_accuracy(self, step: int, metrics: Mapping[str, Any], wanted: str | None = None) -> float | None:
        """It keeps to the best metric so far, which is a validation's. Returns its value, if it is among these."""
        names = [*filter(None, [self.metric]), *filter(_ACCURACY.search, metrics)]
        best = min(names, key=lambda name: (name != wanted, "val" not in name, "acc" not in name), default=None)
        self.accuracy, self.metric = self.accuracy if self.metric in (best, None) else [], best
        if (value := metrics.get(best or "")) is None:
            return None
        self.accuracy.append((step, float(value)))
        return float(value)

    def continued_at(self, step: int, *, resumed: bool) -> "Curves":
        curves = (self.loss, self.accuracy, self.fit)
        loss, accuracy, fit = ([point for point in curve if point[0] < step] for curve in curves)
        return Curves(loss, accuracy, self.metric, fit + [(step, len(fit) + 2.0)] * (step > 0 and not resumed))

    def encoded(self) -> bytes:
        """JSON has no NaN and no infinity, so those are written as text."""
        loss, accuracy = (
            [(step, value if math.isfinite(value) else str(value)) for step, value in thinned(curve)]
            for curve in (self.loss, self.accuracy)
        )
        return msgspec.json.encode({"loss": loss, "accuracy": accuracy, "metric": self.metric, "fit": self.fit})


class _Stored(Struct):
    loss: list[tuple[Count, float | str]] = []
    accuracy: list[tuple[Count, float | str]] = []
    metric: str | None = None
    fit: list[tuple[Count, float]] = []

    def __post_init__(self) -> None:
        for curve in (self.loss, self.accuracy):
            curve[:] = [(step, float(value)) for step, value in curve]


def read_curves(folder: Path) -> Curves:
    """They are empty if the run logged none."""
    if not (folder / CURVES).is_file():
        return Curves()
    return Curves(*msgspec.structs.astuple(read_json(folder / CURVES, _Stored)))


def thinned(curve: Sequence[tuple[int, float]]) -> Curve:
    """Evenly, but with the last point and the first that is not finite."""
    broken = next((index for index, (_, value) in enumerate(curve) if not math.isfinite(value)), 0)
    kept = {*range(0, len(curve), len(curve) // _MOST_POINTS + 1), broken, len(curve) - 1}
    return [curve[index] for index in sorted(kept)] if curve else []
