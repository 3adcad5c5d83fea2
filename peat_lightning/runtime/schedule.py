"""Which steps are observed, and which are struck. That follows from the run alone, so two runs line up."""

import copy

from peat_lightning.faults.window import Window, fit_to_run
from peat_lightning.runtime.run import Position, Run
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.support.selection import spread

EVEN_OBSERVATIONS = 10
_SHORT_RUN, _FEWEST_OBSERVATIONS = 100, 3
#: What the byte budget plans for when the run's length is not known.
OPEN_ENDED_OBSERVATIONS = 24

Every = int | str | None


def check_every(every: Every) -> Every:
    if isinstance(every, str) and every != "epoch":
        raise PeatError(f"every={every!r} is not known; give 'epoch' or a number of optimizer steps")
    return every if every is None or every == "epoch" else require_integer("every", every, 1)


class Schedule:
    def __init__(self, every: Every, total_steps: int | None, total_epochs: int | None) -> None:
        self._total_steps, self._total_epochs = total_steps, total_epochs
        long_run = total_steps is not None and (total_epochs or 0) >= EVEN_OBSERVATIONS
        self._every = "epoch" if every is None and long_run else every
        self._even = {index * (total_steps or 0) // EVEN_OBSERVATIONS for index in range(EVEN_OBSERVATIONS)}
        self._is_default = every is None
        self._skipped_epochs: set[int] = set()

    def thinned(self) -> "Schedule":
        """Of a short run's default steps, one in ten of all. The first and the last stay, so two runs still line up."""
        thinned = copy.copy(self)
        if self._is_default and self._total_steps is not None and self._total_steps < _SHORT_RUN:
            count = max(self._total_steps // EVEN_OBSERVATIONS, _FEWEST_OBSERVATIONS)
            epochs = range(self._total_epochs or 0)
            thinned._even = {*spread(sorted(self._even), count)}
            thinned._skipped_epochs = {*epochs} - {*spread(epochs, count)}
        return thinned

    def is_due(self, position: Position) -> bool:
        if self._every == "epoch":
            return position.step_in_epoch == 0 and position.epoch not in self._skipped_epochs
        if isinstance(self._every, int):
            return position.step % self._every == 0
        if self._total_steps is not None:
            return position.step in self._even
        return position.step & (position.step - 1) == 0

    def remaining(self, step: int, epoch: int, done: int) -> int:
        """How many observations are to come, counting one at `step`."""
        if self._every == "epoch" and self._total_epochs is not None:
            return max(self._total_epochs - epoch - sum(later > epoch for later in self._skipped_epochs), 1)
        if self._every == "epoch" or self._total_steps is None:
            return max(OPEN_ENDED_OBSERVATIONS - done, 1)
        if isinstance(self._every, int):
            return 1 + max(self._total_steps - 1, step) // self._every - step // self._every
        return 1 + sum(later > step for later in self._even)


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
