"""What it means when a kernel raises, exits or kills the process."""

import faulthandler
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from types import FunctionType
from typing import NamedTuple, TypeVar

import torch

from peat_lightning.ops.dry_run import is_leaf_error
from peat_lightning.support.messages import one_line

Result = TypeVar("Result")

#: Told what the kernel is about to run on, and then None. A supervising process learns from it what killed its child.
watchdog: ContextVar[Callable[[str | None], None] | None] = ContextVar("watchdog", default=None)

_POISON = re.compile(
    r"illegal (memory access|instruction|address)|device-side assert|misaligned address|launch failure|memory fault",
    re.IGNORECASE,
)


class DeviceError(RuntimeError):
    """The device failed. Nothing after it can be trusted, so it is never taken for a refusal."""

    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(subject, cause)
        self.subject, self.cause = subject, cause

    def __str__(self) -> str:
        return f"on {self.subject}, {self.cause}"


class Breach(NamedTuple):
    kind: str
    phase: str
    output: str | None
    message: str


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def breach_for(error: BaseException, phase: str, device: torch.device, subject: str) -> Breach:
    text, where = one_line(error)[:300], "" if phase == "fwd" else " in the backward pass"
    if isinstance(error, SystemExit):
        return Breach(
            "crash", phase, None, f"it tried to end the process{where}, with code {error.code!r}, on {subject}"
        )
    if _POISON.search(str(error)) or not _still_works(device):
        raise DeviceError(subject, f"the device failed{where}: {text}") from error
    if "returned an invalid gradient" in text or "incorrect number of gradients" in text:
        return Breach("shape", phase, None, text)
    if is_leaf_error(error):
        return Breach("mutation", phase, None, f"it tried to change an input in place ({text})")
    return Breach("refusal", phase, None, f"it raised{where} on {subject}: {text}")


def _still_works(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


def supervised(subject: str, action: Callable[[], Result]) -> Result:
    """Runs `action` in a frame that is named for `subject`, so that the traceback of a crash or a hang says it."""

    def frame(action: Callable[[], Result]) -> Result:
        return action()

    named = FunctionType(frame.__code__.replace(co_name=f"the kernel, on {subject}"[:400]), {})
    with ExitStack() as leaving:
        leaving.enter_context(_without_hard_exit())
        with suppress(AttributeError, OSError, RuntimeError, ValueError):  # there may be no real stderr
            if not faulthandler.is_enabled():
                faulthandler.enable(sys.__stderr__)  # type: ignore[arg-type]
                leaving.callback(faulthandler.disable)
        if tell := watchdog.get():
            tell(subject)
            leaving.callback(tell, None)
        return named(action)


@contextmanager
def _without_hard_exit() -> Iterator[None]:
    """`os._exit(0)` would end a test run as if it had passed. A forked worker still needs it."""
    leave, process = os._exit, os.getpid()

    def exit_softly(code: int) -> None:
        sys.exit(code) if os.getpid() == process else leave(code)

    os._exit = exit_softly  # type: ignore[assignment]
    try:
        yield
    finally:
        os._exit = leave
