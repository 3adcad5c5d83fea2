"""`Verdict`, `Finding` and `Coverage`: what a check found, and what it looked at."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import pandas as pd

from peat_lightning.detector.case import RECORDED
from peat_lightning.detector.place import ErrorMap
from peat_lightning.messages import PeatError, listing

NOTE = "note"
#: From the worst down. The worst of a verdict's findings is its status.
SEVERITIES = ("fail", "imprecise", "inconclusive", NOTE)


@dataclass(frozen=True)
class Finding:
    kind: str
    #: `fail`, `imprecise`, `inconclusive`, or `note`, which leaves the status alone.
    severity: str
    layer: str | None
    phase: str | None
    output: str | None
    variation: str
    message: str
    step: int | None = None


@dataclass(frozen=True)
class Coverage:
    #: The recorded calls that were chosen, and how many were judged, refused by the kernel, or beyond the dtype.
    calls: int
    judged: int
    refused: int
    unjudged: int
    layers: int
    phases: tuple[str, ...]
    untested: tuple[str, ...]
    dtypes: tuple[str, ...]
    device: str
    variations: tuple[str, ...]
    refused_variations: tuple[str, ...]
    allowed: tuple[str, ...]
    #: Whether the budget is an estimate from the op's reference, and not derived.
    estimated: bool
    #: The largest share of its budget that an element of a recorded call used.
    budget_used: float

    def __str__(self) -> str:
        parts = [
            f"{self.judged} of {self.calls} recorded calls judged in {self.layers} layers, {self.refused} refused",
            f"phases {', '.join(self.phases) or 'none'}"
            + (f" ({', '.join(self.untested)} untested)" if self.untested else ""),
            f"{' and '.join(self.dtypes)} on {self.device}",
            f"{len(self.variations)} variations judged, {len(self.refused_variations)} refused",
            *([f"allowed: {', '.join(self.allowed)}"] if self.allowed else []),
            *(["the budget is an estimate"] if self.estimated else []),
        ]
        return "; ".join(parts)


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    op: str
    findings: list[Finding]
    coverage: Coverage
    #: The kernel's error against FP64 on the recorded calls, with `budget_used` as a further column.
    profile: pd.DataFrame
    _signature: str | None = None
    _error_maps: dict[str, ErrorMap] = field(default_factory=dict)
    _reproduce: Callable[[Path, str | None], Path] | None = None

    @property
    def status(self) -> str:
        """`pass`, `imprecise`, `fail` or `inconclusive`."""
        return next((worst for worst in SEVERITIES[:-1] if any(f.severity == worst for f in self.findings)), "pass")

    def write_reproducer(self, folder: str | PathLike[str] = "peat-repro", *, kernel: str | None = None) -> Path:
        """Saves the worst call and a pytest file that needs only torch, safetensors and the kernel. Returns that file.

        `kernel` is `module:function` or `file.py:function`. The default is where the checked function was defined.
        """
        if self._reproduce is None:
            raise PeatError(f"this verdict is {self.status!r}, and holds no call to reproduce")
        return self._reproduce(Path(folder), kernel)

    def __repr__(self) -> str:
        return f"Verdict({self.status!r}, {self.op}, {len(self.findings)} findings)"

    def __str__(self) -> str:
        title = f"{self.status.upper()}  {self.op} {' and '.join(self.coverage.dtypes)}"
        if self.status == "pass":
            title += f": the worst element uses {self.coverage.budget_used:.0%} of its rounding budget"
        lines = [*self._finding_lines(), *filter(None, [self._signature]), f"covered: {self.coverage}"]
        return "\n".join([title, *(f"  {line}" for line in lines)])

    def _finding_lines(self) -> Iterator[str]:
        """One entry for each problem, however many layers and variations show it."""
        problems: dict[tuple, list[Finding]] = {}
        for finding in self.findings:
            problems.setdefault((finding.severity, finding.kind, finding.phase, finding.output), []).append(finding)
        for (severity, kind, phase, output), findings in problems.items():
            layers = list(dict.fromkeys(finding.layer for finding in findings if finding.layer))
            variations = list(dict.fromkeys(f.variation for f in findings if f.variation != RECORDED))
            line = " ".join(
                filter(
                    None, ["note:" if severity == NOTE else "", kind, phase and f"in {phase}", output and f"({output})"]
                )
            )
            if layers:
                line += f": {len(layers)} of {self.coverage.layers} layers ({listing(layers, most=3)})"
            yield line + (f", with {' or '.join(variations)}" if variations else "")
            yield f"    {findings[0].message}"
