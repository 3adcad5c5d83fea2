"""Our own computations on a call run the same functions as the model does, and must not be taken for its calls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_state = threading.local()


def is_quiet() -> bool:
    return getattr(_state, "is_quiet", False)


@contextmanager
def quietly() -> Iterator[None]:
    before, _state.is_quiet = is_quiet(), True
    try:
        yield
    finally:
        _state.is_quiet = before
