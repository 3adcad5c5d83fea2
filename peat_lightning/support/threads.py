"""Checks change torch's global settings while they run, so those of several threads take turns."""

import os
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from peat_lightning.support.private_names import no_missing_name

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_locks = [threading.RLock()]

if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a forked child
    os.register_at_fork(after_in_child=lambda: _locks.append(threading.RLock()))


def one_at_a_time(check: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(check)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _locks[-1], no_missing_name():
            return check(*args, **kwargs)

    return locked
