"""How a check spends its `seconds`. The given calls are not counted."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from peat_lightning.ops.call import Call
from peat_lightning.verdict.variations.resizing import work_of

#: As shares of `seconds`: how long past it a case may run on, and the causes of faults may be looked for.
_GRACE, _FOR_CAUSES = 0.15, 0.35
#: Whether a fault is `fail` or `imprecise` should not depend on a very short limit.
_LEAST_FOR_CAUSES = 5.0
#: The time of a quicker run is mostly ours, and says nothing about a larger one.
_NEGLIGIBLE = 0.05


class Clock:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._spent = seconds, 0.0
        #: No case begins after this, on the clock of `time.monotonic`.
        self.deadline = 0.0

    @contextmanager
    def share(self, calls: int) -> Iterator[None]:
        """Each of the calls that are still to be varied gets an equal share of the time that is left."""
        start = time.monotonic()
        self.deadline = start + (self._seconds - self._spent) / max(calls, 1)
        try:
            yield
        finally:
            self._spent += time.monotonic() - start

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def cut_off(self) -> float:
        """When the case at hand is given up."""
        return self.deadline + _GRACE * self._seconds

    def set_aside(self, seconds: float) -> None:
        """For explaining a fault that has been found."""
        self.deadline -= seconds

    def for_causes(self) -> float:
        return max((1 + _FOR_CAUSES) * self._seconds - self._spent, _LEAST_FOR_CAUSES)


class Pace:
    """Foretells the time of a kernel in PyTorch, which nothing can interrupt, from the call that is being varied."""

    def __init__(self, call: Call, seconds: float) -> None:
        self._call, self._seconds = call, seconds

    def seconds_for(self, call: Call, *, is_resized: bool) -> float:
        if not is_resized or self._seconds < _NEGLIGIBLE:
            return self._seconds
        # It may loop over any axis.
        known = {name: tensor.shape for name, tensor in self._call.tensors.items()}
        pairs = (
            pair for name in known.keys() & call.tensors for pair in zip(call[name].shape, known[name], strict=False)
        )
        return self._seconds * max(work_of(call) / work_of(self._call), *(new / max(old, 1) for new, old in pairs), 1)
