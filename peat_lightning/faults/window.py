"""When in a run a fault is active."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from peat_lightning.support.messages import PeatError, require_choice, require_integer, warn


@dataclass(frozen=True)
class Window:
    """A half-open span of a run, counted from 0. `stop=None` is the run's end.

    Build one with `Window.epochs`, `Window.steps` or `Window.fraction`.
    """

    unit: str
    start: float = 0
    stop: float | None = None

    @classmethod
    def epochs(cls, start: int = 0, stop: int | None = None) -> Window:
        return cls("epochs", start, stop)

    @classmethod
    def steps(cls, start: int = 0, stop: int | None = None) -> Window:
        """Counted in optimizer steps."""
        return cls("steps", start, stop)

    @classmethod
    def fraction(cls, start: float = 0, stop: float | None = None) -> Window:
        """Between 0 and 1, of the run's total steps."""
        return cls("fraction", start, stop)

    def __post_init__(self) -> None:
        require_choice("unit", self.unit, ("epochs", "steps", "fraction"))
        for name in ("start",) if self.stop is None else ("start", "stop"):
            value = getattr(self, name)
            if self.unit != "fraction":
                if isinstance(value, float) and value.is_integer():  # as a YAML parser hands it over
                    value = int(value)
                object.__setattr__(self, name, require_integer(f"Window.{self.unit}: {name}", value, 0))
            elif not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise PeatError(f"Window.fraction: {name}={value!r} is not valid; give a number from 0 to 1")
        if self.stop is not None and self.stop <= self.start:
            raise PeatError(f"{self} is empty; stop is exclusive, so it must be greater than start")

    def __repr__(self) -> str:
        return f"Window.{self.unit}({self.start}, {self.stop})"


def fit_to_run(window: Window, total_steps: int | None, total_epochs: int | None) -> Window:
    """The window in steps or epochs, checked against the run's length."""
    fitted = _in_steps(window, total_steps) if window.unit == "fraction" else window
    total = total_epochs if fitted.unit == "epochs" else total_steps
    if total is not None and fitted.start >= total:
        raise PeatError(
            f"{window} starts past the end of the run, which has {total} {fitted.unit}, counted from 0; "
            "start it earlier or train for longer"
        )
    if total is not None and fitted.stop is not None and fitted.stop > total:
        warn(f"{window} outlasts the run, which has {total} {fitted.unit}; the fault stays active to the end")
    return fitted


def _in_steps(window: Window, total_steps: int | None) -> Window:
    if total_steps is None:
        raise PeatError(
            f"{window} needs the run's total steps, which are not known; "
            "set max_steps on the trainer or total_steps= on attach, or use Window.steps or Window.epochs"
        )
    # Rounded first, since 0.3 * 10 is a little over 3.
    start, stop = (math.ceil(round(share * total_steps, 6)) for share in (window.start, window.stop or 1))
    if start >= stop:
        raise PeatError(f"{window} holds no step of a run of {total_steps} steps; widen it")
    return Window.steps(start, stop)
