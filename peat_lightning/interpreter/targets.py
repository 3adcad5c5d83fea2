"""The GPUs that each launch is compiled for, and what can keep a launch from running on one. It needs no Triton."""

import re
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from peat_lightning.support.messages import one_line


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    #: The most that one program may use.
    shared_bytes: int


#: An A100, an H100 and an MI250.
TARGETS = {
    "sm80": Target("cuda", 80, 32, 163 * 1024),
    "sm90": Target("cuda", 90, 32, 227 * 1024),
    "gfx90a": Target("hip", "gfx90a", 64, 64 * 1024),
}
NVIDIA, AMD = ("sm80", "sm90"), ("gfx90a",)
AMD_ONLY = "amd_only"
#: The compiler has no type of exception for a block that is too small, too large or of an odd size.
_OF_A_SIZE = re.compile(r"power of 2|shapes should have|numel|must be greater than|at least 16 bytes", re.IGNORECASE)


class CompileFailure(Enum):
    #: The code is wrong; it is right, but for other sizes; or its own `static_assert` says no.
    ERROR, SIZE, ASSERTION = auto(), auto(), auto()
    #: It needs more than the GPU has; or the assembler gives up, which an autotuner takes for the same.
    RESOURCES, ASSEMBLER = auto(), auto()
    #: The compiler could not be asked, which says nothing about the kernel.
    UNKNOWN = auto()


#: An autotuner passes over a configuration for these reasons, and raises for any other.
SKIPPED = (CompileFailure.ASSERTION, CompileFailure.RESOURCES, CompileFailure.ASSEMBLER)


class Problem(NamedTuple):
    cause: CompileFailure
    message: str


#: By target. One that is missing has none.
Problems = Mapping[str, Problem]


class Rejected(RuntimeError):
    """A GPU would raise at this launch."""

    def __init__(self, message: str, cause: CompileFailure = CompileFailure.ERROR, advice: str = "") -> None:
        super().__init__(message)
        self.cause, self.advice = cause, advice


class NotCompiled(Rejected):
    pass


def cause_of(error: BaseException) -> CompileFailure | None:
    """None unless it is one of the errors of Triton's compiler."""
    if isinstance(error, Rejected):
        return error.cause
    chain = causes_of(error)
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__ if kind.__module__.startswith("triton")}
    named = {"CompileTimeAssertionFailure": CompileFailure.ASSERTION, "OutOfResources": CompileFailure.RESOURCES}
    if cause := next(
        (cause for name, cause in (named | {"PTXASError": CompileFailure.ASSEMBLER}).items() if name in kinds), None
    ):
        return cause
    if "CompilationError" not in kinds:
        return None
    return CompileFailure.SIZE if _OF_A_SIZE.search(reason_of(chain[-1])) else CompileFailure.ERROR


def causes_of(error: BaseException) -> list[BaseException]:
    """From the error itself to its root."""
    return [error, *(causes_of(error.__cause__) if error.__cause__ else ())]


def reason_of(error: BaseException) -> str:
    """A compiler's error would begin with the source."""
    return " ".join(str(getattr(error, "error_message", None) or one_line(error)).split())[:400]


def wanted_targets(allow: Collection[str]) -> tuple[str, ...]:
    """A kernel must compile for one of these."""
    return AMD if AMD_ONLY in allow else NVIDIA


def runs_nowhere(problems: Problems, wanted: Collection[str]) -> bool:
    return all(name in problems and problems[name].cause is not CompileFailure.UNKNOWN for name in wanted)


def described(kernel: str, problems: Problems) -> str:
    by_message: dict[str, list[str]] = {}
    for name, problem in problems.items():
        by_message.setdefault(problem.message, []).append(name)
    rest = [name for name in TARGETS if name not in problems]
    parts = [f"for {' or '.join(names)}: {message}" for message, names in by_message.items()]
    ending = f"; it compiles for {' and '.join(rest)}" * bool(rest)
    return f"{kernel} does not compile {'; nor '.join(parts)}{ending}"


def advice_on(problems: Problems) -> str:
    return f", so pass allow={AMD_ONLY!r} if it is meant for AMD's GPUs alone" * (problems.keys() == {*NVIDIA})
