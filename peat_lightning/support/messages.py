"""How PEAT speaks to its user: errors, warnings, the log, and checks of simple arguments."""

import logging
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral

BYTE_PREFIXES = "KMGTPEZY"


class PeatError(ValueError):
    """Bad input. The message is one line, and names the value and the remedy.

    For instance, `op="liner"` gives: op='liner' is not known; choose from 'linear', 'conv1d' and so on.
    """


class RunStopped(PeatError):
    """A `Guard` has ended a run that only skips."""


class PeatWarning(UserWarning):
    """Something was left out or went wrong, and the work goes on."""


class _ConsoleUnlessConfigured(logging.Handler):
    """Python hides INFO by default, yet users must learn what was selected and where it went."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"PEAT: {record.getMessage()}", file=sys.stderr)


log = logging.getLogger("peat_lightning")
log.setLevel(logging.INFO)
log.addHandler(_ConsoleUnlessConfigured())


def warn(message: str) -> None:
    warnings.warn(message, PeatWarning, stacklevel=2)


@contextmanager
def print_warnings() -> Iterator[None]:
    """As a command shows them: one line each, from the first process alone."""

    def show(message: Warning | str, *_: object) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextmanager
def without_warnings(pattern: str = "") -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", pattern)
        yield


def listing(items: Iterable[object], most: int = 6) -> str:
    """`'a', 'b' and 3 more`. Quoting keeps a user's text on one line."""
    quoted = [repr(item) for item in items]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe_coverage(share: float, uncovered: Mapping[str, int]) -> str:
    """`uncovered` counts the parameters of each class that no chosen layer holds."""
    rest = f"; the rest are in {listing(uncovered)}" if uncovered else ""
    return f"the chosen layers hold {min(share, 0.99) if uncovered else share:.0%} of the model's parameters{rest}"


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, PeatError) else f"{type(error).__name__}: {text}"


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise PeatError(f"{name}={value!r} is not known; choose from {listing(choices, most=len(choices))}")


def require_integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PeatError(f"{name}={value!r} is not valid; give a whole number of {least} or more")
    return int(value)


def format_bytes(nbytes: float) -> str:
    power = min((max(int(nbytes), 1).bit_length() - 1) // 10, len(BYTE_PREFIXES))
    return f"{round(int(nbytes) / 1024**power, 2):g} {BYTE_PREFIXES[power - 1] + 'iB' if power else 'bytes'}"
