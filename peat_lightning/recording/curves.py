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

    def add_accuracy(self, step: int, metrics: Mapping[str, Any]) -> float | None:
        """It keeps to one metric, and prefers a validation's accuracy. Returns its value, if it is among these."""
        names = (name for name in metrics if _ACCURACY.search(name))
        self.metric = self.metric or min(names, key=lambda n: ("val" not in n, "acc" not in n), default=None)
        if (value := metrics.get(self.metric or "")) is None:
            return None
        self.accuracy.append((step, float(value)))
        return float(value)

    def before(self, step: int) -> "Curves":
        loss, accuracy = ([point for point in curve if point[0] < step] for curve in (self.loss, self.accuracy))
        return Curves(loss, accuracy, self.metric)

    def encoded(self) -> bytes:
        """JSON has no NaN and no infinity, so those are written as text."""
        loss, accuracy = (
            [(step, value if math.isfinite(value) else str(value)) for step, value in thinned(curve)]
            for curve in (self.loss, self.accuracy)
        )
        return msgspec.json.encode({"loss": loss, "accuracy": accuracy, "metric": self.metric})


class _Stored(Struct):
    loss: list[tuple[Count, float | str]] = []
    accuracy: list[tuple[Count, float | str]] = []
    metric: str | None = None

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
