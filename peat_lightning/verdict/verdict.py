"""`Verdict`, `Finding` and `Coverage`: what a check found, and what it looked at."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from peat_lightning.profiler.context import Row
from peat_lightning.support.messages import PeatError, listing
from peat_lightning.verdict.examination import RECORDED
from peat_lightning.verdict.options import DEFAULT_FAMILIES
from peat_lightning.verdict.place import ErrorMap

if TYPE_CHECKING:
    import pandas as pd

NOTE = "note"
_MOST_NAMED = 6
_STRICTNESS = {
    True: ", and it is a strict pass, as good as FP32 rounded once",
    False: ", and it is no strict pass, since it loses more than FP32 rounded once",
    None: "",
}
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
    #: The calls that were chosen, and how many were judged, refused by the kernel, or beyond the dtype.
    calls: int
    judged: int
    refused: int
    unjudged: int
    #: 0 for example arguments.
    layers: int
    phases: tuple[str, ...]
    untested: tuple[str, ...]
    dtypes: tuple[str, ...]
    device: str
    variations: tuple[str, ...]
    refused_variations: tuple[str, ...]
    allowed: tuple[str, ...]
    #: Whether the budget was replayed from the op's reference, and not derived.
    estimated: bool
    #: The largest share of its budget that an element of a recorded call used.
    budget_used: float
    #: Whether the calls pass under `strict=True`. None in FP32, and where that was not found out.
    strict: bool | None = None
    #: The family of each variation that has one.
    families: dict[str, str] = field(default_factory=dict, hash=False)
    #: Optional arguments that stayed None in every variation.
    never_given: tuple[str, ...] = ()
    #: Whether a large call passed after few draws, so that more would lower `budget_used`.
    is_upper_bound: bool = False

    @property
    def use(self) -> str:
        return f"the worst element uses {'at most ' * self.is_upper_bound}{self.budget_used:.0%} of its rounding budget"

    def __str__(self) -> str:
        parts = [
            f"{self.judged} of {self.calls} recorded calls judged in {self.layers} layers, {self.refused} refused"
            if self.layers
            else f"the given call {'was judged' if self.judged else 'was not judged'}",
            f"phases {', '.join(self.phases) or 'none'}"
            + (f" ({', '.join(self.untested)} untested)" if self.untested else ""),
            f"{' and '.join(self.dtypes)} on {self.device}",
            f"{len(self.variations)} variations judged, {len(self.refused_variations)} refused",
            *([f"allowed: {', '.join(self.allowed)}"] if self.allowed else []),
            *(["the budget is an estimate, replayed from the reference"] if self.estimated else []),
        ]
        return "; ".join(parts)


@dataclass(frozen=True, repr=False, eq=False)
class Verdict:
    op: str
    findings: list[Finding]
    coverage: Coverage
    _rows: list[Row] = field(default_factory=list)
    #: What `allow` would make it a pass.
    _waivers: tuple[str, ...] = ()
    _error_maps: dict[str, ErrorMap] = field(default_factory=dict)
    _reproduce: Callable[[Path, str | None], Path] | None = None
    #: Torch's flags that are on, and let its own kernels do what those waivers admit.
    _flags: tuple[str, ...] = ()
    #: The kernel's name, where `op` is only that of its reference.
    _kernel: str | None = None

    @property
    def status(self) -> str:
        """`pass`, `imprecise`, `fail` or `inconclusive`."""
        return next((worst for worst in SEVERITIES[:-1] if any(f.severity == worst for f in self.findings)), "pass")

    @cached_property
    def profile(self) -> "pd.DataFrame":
        """The kernel's error against FP64 on the calls as they were, with `budget_used` as a further column."""
        from peat_lightning.profiler.profile import to_frame  # here, since a check in pytest needs no pandas

        return to_frame(self._rows).assign(budget_used=[row["budget_used"] for row in self._rows])

    @property
    def can_reproduce(self) -> bool:
        return self._reproduce is not None

    def write_reproducer(self, folder: str | PathLike[str] = "peat-repro", *, kernel: str | None = None) -> Path:
        """Shrinks the worst call into a pytest file that needs only torch and the kernel. Returns that file.

        `kernel` is `module:function` or `file.py:function`. The default is where the checked function was defined.
        """
        if self._reproduce is None:
            raise PeatError(f"this verdict is {self.status!r}, and holds no call to reproduce")
        return self._reproduce(Path(folder), kernel)

    def __repr__(self) -> str:
        return f"Verdict({self.status!r}, {self.op}, {len(self.findings)} findings)"

    def __str__(self) -> str:
        subject = f"{self._kernel} against {self.op}" if self._kernel else self.op
        title = f"{self.status.upper()}  {subject} {' and '.join(self.coverage.dtypes)}"
        if self.status == "pass":
            title += f": {self.coverage.use}"
            title += _STRICTNESS[self.coverage.strict]
            title += f"; not judged: {', '.join(gaps)}" if (gaps := list(self._gaps())) else ""
        lines = [*self._finding_lines(), *self._hints(), f"covered: {self.coverage}"]
        return "\n".join([title, *(f"  {line}" for line in lines)])

    def _gaps(self) -> Iterator[str]:
        coverage = self.coverage
        if coverage.refused:
            yield f"{coverage.refused} of {coverage.calls} calls (refused)"
        if refused := coverage.refused_variations:
            yield f"{len(refused)} of {len({*refused, *coverage.variations})} variations (refused)"
        yield from (f"{phase} (untested)" for phase in coverage.untested)
        yield from (f"{name} (always None)" for name in coverage.never_given)
        for kind, reason in (
            ("blind", "blind in part"),
            ("untested", "all zeros" + " in some layers" * bool(coverage.layers)),
        ):
            yield from dict.fromkeys(f"{f.output} ({reason})" for f in self.findings if f.kind == kind and f.output)

    def _finding_lines(self) -> Iterator[str]:
        """One entry for each problem, however many layers and variations show it."""
        problems: dict[tuple, list[Finding]] = {}
        for finding in self.findings:
            problems.setdefault((finding.severity, finding.kind, finding.phase, finding.output), []).append(finding)
        for (severity, kind, phase, output), findings in problems.items():
            layers = list(dict.fromkeys(finding.layer for finding in findings if finding.layer))
            variations = list(dict.fromkeys(f.variation for f in findings if f.variation != RECORDED))
            words = ["note:" if severity == NOTE else "", kind, phase and f"in {phase}", output and f"({output})"]
            line = " ".join(filter(None, words))
            if layers:
                line += f": {len(layers)} of {self.coverage.layers} layers ({listing(layers, most=3)})"
            more = f" or {len(variations) - _MOST_NAMED} more" if len(variations) > _MOST_NAMED else ""
            yield line + (f", with {' or '.join(variations[:_MOST_NAMED])}{more}" if variations else "")
            messages = [finding.message for finding in findings if finding.variation == RECORDED and not layers]
            yield from (f"    {message}" for message in messages or [findings[0].message])

    def _hints(self) -> Iterator[str]:
        faults = [finding for finding in self.findings if finding.severity != NOTE]
        yield from self._waiver_lines()
        families = {self.coverage.families.get(finding.variation) for finding in faults}
        if faults and None not in families:
            rest = [family for family in DEFAULT_FAMILIES if family not in families]
            yield f"if the kernel never promised such calls, make it raise on them, or keep to vary={rest or False!r}"
        yield from self._signature()

    def _waiver_lines(self) -> Iterator[str]:
        if self._waivers:
            yield f"it would pass with allow={list(self._waivers) if len(self._waivers) > 1 else self._waivers[0]!r}"
        if self._flags:
            yield f"PyTorch's own kernels may compute so while this is on: {', '.join(self._flags)}"
        if "tf32" in self._waivers and self.coverage.device == "cuda":
            yield 'Triton\'s tl.dot uses TF32 unless it is given input_precision="ieee"'
        if self.status != "pass" and "bfloat16" in self.coverage.dtypes and os.environ.get("TRITON_INTERPRET") == "1":
            yield "Triton's interpreter truncates and miscomputes bfloat16 by itself; check float16 or float32 in it"

    def _signature(self) -> Iterator[str]:
        """The paper's Detector needs scores from a run's many steps."""
        kinds = ("mismatch", "imprecise", "bias")
        numerical = [f for f in self.findings if f.kind in kinds and f.variation == RECORDED and f.layer is not None]
        if not numerical:
            return
        from peat_lightning.detector import FP16, classify

        rows = self.profile[self.profile["layer"].isin({finding.layer for finding in numerical})]
        for row in (
            classify(rows).head(1).itertuples() if len(rows := rows[rows["output"] == numerical[0].output]) else ()
        ):
            reason = row.evidence.partition(":")[0]
            if row.signature == FP16 and numerical[0].kind == "mismatch":
                reason += ", so its scores alone would take this for a loss of precision"
            yield f"the paper's signature for {numerical[0].output}: {row.signature} ({reason})"
