"""`Verdict`. It needs no torch, so that `peat check` can give one for a child process that died."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, wraps
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

import msgspec

from peat_lightning.support import testing
from peat_lightning.support.messages import PeatError
from peat_lightning.verdict.coverage import Coverage, coverage_from
from peat_lightning.verdict.findings import COMPILE_ERROR, NOTE, SEVERITIES, Finding
from peat_lightning.verdict.printing import text_of

if TYPE_CHECKING:
    import pandas as pd

Arguments = ParamSpec("Arguments")
#: Which samples each step of a resume saw, which inputs move which outputs, and which tensors of a port have a twin.
SAMPLES, LEAK, MATCHES = "samples", "leak", "matches"
#: No plain run of the kernel shows these.
_NOT_IN_A_RUN = ("unjudged", "untested", "blind", COMPILE_ERROR, "undefined_load", "aliasing")


@dataclass(frozen=True, repr=False)
class Verdict:
    """What a check decided. It is true only for a pass, and `print` explains it.

        verdict = check_kernel(fused, reference=plain, args=(x,))
        if not verdict:
            print(verdict.status, [finding.output for finding in verdict.findings])

    It is plain data: it pickles, and `to_dict` makes it fit for JSON.
    """

    #: The op, the reference's name, or the model's class.
    op: str
    #: The worst first.
    findings: list[Finding]
    #: What was judged, and what was not.
    coverage: Coverage
    #: The words after the status on the first line, and the advice below the findings.
    title: str = ""
    hints: tuple[str, ...] = ()
    _rows: list[dict[str, Any]] = field(default_factory=list, compare=False)
    _error_maps: dict[str, Any] = field(default_factory=dict, compare=False)
    #: In a few words, why a kernel does not pass, or how a resume does. One is `ignores strides`.
    reason: str = ""
    #: It holds the user's kernel, so no copy of the verdict has it.
    _reproduce: Callable[[Finding, Path, str | None, str], Path] | None = field(default=None, compare=False)
    #: The numbers behind the report's other pictures, by their kind.
    _drawings: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def status(self) -> str:
        """`pass`, `imprecise`, `fail` or `inconclusive`. The worst finding decides."""
        worst = min((finding.severity for finding in self.findings), key=SEVERITIES.index, default=NOTE)
        return "pass" if worst == NOTE else worst

    @property
    def waivers(self) -> tuple[str, ...]:
        """What `allow` would make it a pass."""
        needed = [finding.waivers for finding in self.findings if finding.severity != NOTE]
        is_enough = all(needed) and self.coverage.judged
        return tuple(dict.fromkeys(waiver for waivers in needed for waiver in waivers)) if is_enough else ()

    @cached_property
    def profile(self) -> "pd.DataFrame":
        """The kernel's error against FP64 on the calls as they were, with `budget_used` as a further column."""
        from peat_lightning.profiler.profile import to_frame  # here, since a check in pytest needs no pandas

        return to_frame(self._rows).assign(budget_used=[row["budget_used"] for row in self._rows])

    @property
    def can_reproduce(self) -> bool:
        return self._reproduce is not None and self._reproducible is not None

    @property
    def _reproducible(self) -> Finding | None:
        return next((f for f in self.findings if f.severity != NOTE and f.kind not in _NOT_IN_A_RUN), None)

    def write_reproducer(self, folder: str | PathLike[str] = "peat-repro", *, kernel: str | None = None) -> Path:
        """Shrinks the worst call into a pytest file that needs only torch and the kernel. Returns that file.

        `kernel` is `module:function` or `file.py:function`. The default is where the checked function was defined.
        """
        if (finding := self._reproducible) is None:
            raise PeatError(f"this verdict is {self.status!r}, and holds no call to reproduce")
        if self._reproduce is None:
            raise PeatError("this verdict holds no kernel to run; call this on the one that check_kernel returned")
        return self._reproduce(finding, Path(folder), kernel, "")

    def to_dict(self) -> dict[str, Any]:
        """All but the profile, as strict JSON takes it. An infinite `budget_used` is the string `"inf"`."""
        fields = {
            name: getattr(self, name) for name in ("status", "op", "title", "reason", "findings", "coverage", "hints")
        }
        document = msgspec.json.decode(
            msgspec.json.encode(fields | {"coverage": self.coverage.to_dict(), "waivers": self.waivers})
        )
        if document["coverage"]["budget_used"] is None:
            document["coverage"]["budget_used"] = "inf"
        return document

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "Verdict":
        """The verdict that `to_dict` was given, with an empty profile."""
        findings = msgspec.convert(document["findings"], list[Finding])
        coverage = coverage_from(document["coverage"])
        return cls(
            document["op"], findings, coverage, document["title"], tuple(document["hints"]), reason=document["reason"]
        )

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "profile"} | {"_reproduce": None}

    def __repr__(self) -> str:
        return f"Verdict({self.status!r}, {self.op}, {len(self.findings)} findings)"

    def __str__(self) -> str:
        return text_of(self)


def asserting(check: Callable[Arguments, Verdict]) -> Callable[Arguments, Verdict]:
    """`assert_x` from `check_x`. It has the check's own signature, for `help` and for type checkers."""

    @wraps(check)
    def asserted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Verdict:
        __tracebackhide__ = True
        verdict = check(*args, **kwargs)
        if session := testing.current:
            session.verdicts.append(verdict)
        if not verdict:
            raise AssertionError(str(verdict))
        return verdict

    asserted.__name__ = asserted.__qualname__ = check.__name__.replace("check", "assert")
    asserted.__doc__ = f"`{check.__name__}` for pytest: raises `AssertionError` with the verdict unless it is a pass."
    return asserted
