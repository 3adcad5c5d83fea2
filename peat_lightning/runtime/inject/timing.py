"""Follows a run through a fault's window."""

import copy

from peat_lightning.faults.window import Window, fit_to_run
from peat_lightning.runtime.run import Position, Run


class Timing:
    """Follows a run through a window."""

    def __init__(self, window: Window | None, every: int, run: Run) -> None:
        if window and window.unit == "epochs":
            run.require_epochs(str(window))
        self._window = fit_to_run(window or Window.steps(), run.total_steps, run.total_epochs)
        self._every = every
        self._first_step: int | None = int(self._window.start) if self._window.unit == "steps" else None
        self.is_open = self.is_due = self.is_first = self.was_due = self.has_begun = False

    def advance(self, position: Position) -> None:
        window = self._window
        now = position.epoch if window.unit == "epochs" else position.step
        self.has_begun = now >= window.start
        self.is_open = self.has_begun and (window.stop is None or now < window.stop)
        if self.is_open and self._first_step is None:
            # On a resume in mid-window, the earlier epochs are taken to be of one length.
            epoch_start = position.step - position.step_in_epoch
            self._first_step = epoch_start * int(window.start) // position.epoch if position.epoch else 0
        since = position.step - (self._first_step or 0)
        self.is_due = self.is_open and since % self._every == 0
        self.is_first = self.is_open and since == 0
        self.was_due |= self.is_due

    def will_be_due(self, position: Position) -> bool:
        (ahead := copy.copy(self)).advance(position)
        return ahead.is_due
