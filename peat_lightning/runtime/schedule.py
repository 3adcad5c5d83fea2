"""Which steps are observed. It follows from the run alone, so a faulty run lines up with its golden one."""

from peat_lightning.runtime.run import Position
from peat_lightning.support.messages import PeatError, require_integer

EVEN_OBSERVATIONS = 10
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

    def is_due(self, position: Position) -> bool:
        if self._every == "epoch":
            return position.step_in_epoch == 0
        if isinstance(self._every, int):
            return position.step % self._every == 0
        if self._total_steps is not None:
            return position.step in self._even
        return position.step & (position.step - 1) == 0

    def remaining(self, step: int, epoch: int, done: int) -> int:
        """How many observations are to come, counting one at `step`."""
        if self._every == "epoch" and self._total_epochs is not None:
            return max(self._total_epochs - epoch, 1)
        if self._every == "epoch" or self._total_steps is None:
            return max(OPEN_ENDED_OBSERVATIONS - done, 1)
        if isinstance(self._every, int):
            return 1 + max(self._total_steps - 1, step) // self._every - step // self._every
        return 1 + sum(later > step for later in self._even)
