"""Our own computations on a call run the same functions as the model does, and must not be taken for its calls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _State(threading.local):
    is_quiet = False


_state = _State()


def is_quiet() -> bool:
    return _state.is_quiet


@contextmanager
def quietly() -> Iterator[None]:
    before, _state.is_quiet = _state.is_quiet, True
    try:
        yield
    finally:
        _state.is_quiet = before
