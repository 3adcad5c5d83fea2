"""A time limit that long work looks at between its steps."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: No context variable, since a backward pass may run in a thread of autograd's.
_deadlines = [math.inf]


class OutOfTime(BaseException):
    """No `except Exception` may take it for a fault of the code that it interrupts."""


@contextmanager
def time_limit(deadline: float) -> Iterator[None]:
    """On the clock of `time.monotonic`."""
    _deadlines.append(deadline)
    try:
        yield
    finally:
        _deadlines.pop()


def require_time(seconds: float = 0.0) -> None:
    """Raises unless that much time is left."""
    if time.monotonic() + seconds > _deadlines[-1]:
        raise OutOfTime
