"""What it means when a kernel raises, exits or kills the process."""

import dis
import faulthandler
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import torch

from peat_lightning.interpreter.launches import Uninterpretable
from peat_lightning.interpreter.running import why_no_interpreter
from peat_lightning.interpreter.targets import CompileFailure, Rejected, cause_of
from peat_lightning.ops.dry_run import is_leaf_error
from peat_lightning.support.messages import one_line
from peat_lightning.support.torch_names import is_library_file
from peat_lightning.verdict.case import Breach
from peat_lightning.verdict.findings import COMPILE_ERROR, GIVEN, UNNAMED, Finding, Label, family_of

Result = TypeVar("Result")

#: Told the finding that stands if the kernel never comes back, and then None. A supervising process listens.
watchdog: ContextVar[Callable[[Finding | None], None] | None] = ContextVar("watchdog", default=None)

_HOME = str(Path(__file__).parents[1])
_RAISE = dis.opmap["RAISE_VARARGS"]
#: How a device says that it has no kernel for a call.
_NO_KERNEL = re.compile(r"no (available )?kernel|not implemented for|not supported|unsupported|out of memory", re.I)
_POISONS = ("illegal memory access", "illegal instruction", "illegal address", "misaligned address", "memory fault")
_POISON = re.compile("|".join((*_POISONS, "device-side assert", "launch failure")), re.IGNORECASE)
Again = Callable[[], object]


class DeviceError(RuntimeError):
    """The device failed. Nothing after it can be trusted, so it is never taken for a refusal."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return self.finding.message


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _crash(label: Label, subject: str) -> Finding:
    return label.finding("crash", "fail", f"on {subject}")


def breach_for(error: BaseException, phase: str, on: torch.device, label: Label, subject: str, again: Again) -> Breach:
    """`again` repeats the run that raised."""
    text, where = one_line(error)[:300], "" if phase == "fwd" else " in the backward pass"
    if isinstance(error, SystemExit):
        message = f"it tried to end the process{where}, with code {error.code!r}, on {subject}"
        return Breach("crash", phase, None, message)
    if _POISON.search(str(error)) or not _still_works(on):
        raise DeviceError(_crash(label, f"{subject}, the device failed{where}: {text}")) from error
    if "returned an invalid gradient" in text or "incorrect number of gradients" in text:
        return Breach("shape", phase, None, text)
    if is_leaf_error(error):
        return Breach("mutation", phase, None, f"it tried to change an input in place ({text})")
    if isinstance(error, Uninterpretable):
        return Breach("untried", phase, None, str(error))
    if "0 active drivers" in text and (reason := why_no_interpreter()):
        return Breach("untried", phase, None, reason)
    if obstacle := cause_of(error):
        return _of_a_launch(error, obstacle, phase, label, subject)
    cause = _root_cause(error)
    # The caller does not choose dO, so a backward pass cannot refuse what its forward pass took.
    if isinstance(error, torch.OutOfMemoryError) or (phase == "fwd" and _is_deliberate(cause, again)):
        return Breach("refusal", phase, None, f"it raised{where} on {subject}: {text}")
    users_frames = [frame for frame in _frames(cause) if not is_library_file(frame.filename)]
    line = (
        f" (at {users_frames[-1].filename}:{users_frames[-1].lineno})"
        if users_frames and not users_frames[-1].filename.startswith(_HOME)
        else ""
    )
    return Breach("crash", phase, None, f"it raised{where} on {subject}: {text}{line}", waiver="refusal")


def _of_a_launch(error: BaseException, cause: CompileFailure, phase: str, label: Label, subject: str) -> Breach:
    """A GPU may be too small for a size, whatever dO is, and says so at the first step. The example itself must run."""
    is_the_example = label.step is None and family_of(label.variation_id) in (GIVEN, "launch")
    text = str(error) if isinstance(error, Rejected) else one_line(error)[-400:]
    if cause is CompileFailure.ASSERTION or (cause is not CompileFailure.ERROR and not is_the_example):
        return Breach("refusal", phase, None, f"on {subject}, {text}")
    kind = "crash" if type(error) is Rejected else COMPILE_ERROR
    text += error.advice if isinstance(error, Rejected) else ""
    return Breach(kind, phase, None, f"on {subject}, {text}", None if is_the_example else "refusal")


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def _root_cause(error: BaseException) -> BaseException:
    """Torch's compiler and Triton's interpreter wrap what the kernel's own code raised."""
    is_wrapper = type(error).__name__ == "InterpreterError" or is_library_file(_frames(error)[-1].filename)
    return _root_cause(error.__cause__) if is_wrapper and error.__cause__ and error.__cause__.__traceback__ else error


def _is_deliberate(error: BaseException, again: Again) -> bool:
    """An `assert` or a `raise` of the kernel's own, or a device's clean refusal. Anything else is an accident."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    if code.co_code[last.tb_lasti] == _RAISE and not is_library_file(code.co_filename):
        return True
    if code.co_name in ("_check_with", "_assert") or isinstance(error, NotImplementedError):
        return True
    if type(error) is not RuntimeError:
        return False
    is_custom_op = getattr(last.tb_frame.f_locals.get("self"), "_qualified_op_name", "aten::").split(":")[0] != "aten"
    return bool(_NO_KERNEL.search(str(error))) or is_custom_op or _is_from_an_extension(again)


def _is_from_an_extension(again: Again) -> bool:
    """`TORCH_CHECK` in the user's C++ raises just as a shape mismatch in torch does. A profiler sees whose it was."""
    modules: list[str] = []

    def watch(frame: Any, event: str, function: Any) -> None:
        if event == "c_exception":
            modules.append(getattr(function, "__module__", None) or "torch")

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        again()
    except RuntimeError:
        return bool(modules) and modules[-1].partition(".")[0] not in ("torch", "numpy", *sys.stdlib_module_names)
    except Exception:
        return False
    finally:
        sys.setprofile(before)
    return False


def _still_works(device: torch.device) -> bool:
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


def supervised(subject: str, action: Callable[[], Result], label: Label = UNNAMED) -> Result:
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
            tell(_crash(label, subject))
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
