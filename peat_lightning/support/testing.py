"""What the pytest plugin and the checks tell each other. It imports nothing, so that other tests pay nothing."""

from dataclasses import dataclass, field
from typing import Any, TextIO


@dataclass
class RunningTest:
    #: From the command line. Each overrides what a test passes to a kernel's check.
    seconds: float | None = None
    case: str | None = None
    #: Where progress shows, past pytest's capture.
    terminal: TextIO | None = None
    #: Whether each baseline that a check names is saved anew first.
    updates: bool = False
    #: Those of its `assert_` calls.
    verdicts: list[Any] = field(default_factory=list)


current: RunningTest | None = None
