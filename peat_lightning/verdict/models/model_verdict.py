"""The verdict on a model, whose text has one entry for each fault, however many blocks repeat it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from peat_lightning.support.messages import listing
from peat_lightning.support.names import printable
from peat_lightning.verdict.verdict import NOTE, Finding, Verdict

_MOST_RESULTS = 3


@dataclass(frozen=True, repr=False, eq=False)
class ModelVerdict(Verdict):
    #: Each changed module's class, in the order in which they run.
    _classes: dict[str, str] = field(default_factory=dict)
    #: What was looked at, and what a pass must say that it left out.
    _covered: str = ""
    _left_out: tuple[str, ...] = ()

    def __str__(self) -> str:
        faults = [finding for finding in self.findings if finding.severity != NOTE]
        blamed, changed = {finding.layer for finding in faults} - {None}, len(self._classes)
        if blamed or not faults:
            title = f"{len(blamed)} of {changed} changed modules" if faults else f"{changed} changed modules"
        else:
            title = f"the whole model, and none of {changed} changed modules alone"
        if not faults and self.coverage.calls:
            title += f": {self.coverage.use}"
        elif not faults:
            title += ": every result is bit-identical, so see that the change took effect"
        title += f"; not judged: {', '.join(self._left_out)}" if self._left_out and not faults else ""
        lines = [*self._entries(), *self._waiver_lines(), f"covered: {self._covered}"]
        return "\n".join([f"{self.status.upper()}  {title}", *(f"  {printable(line)}" for line in lines)])

    def _entries(self) -> Iterator[str]:
        groups: dict[tuple[str | None, ...], list[Finding]] = {}
        for finding in self.findings:
            pattern = finding.layer and re.sub(r"(?<![^.])\d+(?![^.])", "*", finding.layer)
            kind = finding.kind if finding.severity == NOTE else None
            groups.setdefault((pattern, self._classes.get(finding.layer), kind), []).append(finding)  # type: ignore[arg-type]
        for (pattern, kind, note), findings in groups.items():
            layers = list(dict.fromkeys(finding.layer for finding in findings))
            where = (
                "the whole"
                if pattern is None
                else f"{(layers[0] if len(layers) == 1 else pattern) or 'the root'} ({kind})"
            )
            where += f" in {len(layers)} modules, first {layers[0]}" if len(layers) > 1 else ""
            results = {finding.output: finding for finding in reversed(findings)}
            first, *others = (results[output] for output in dict.fromkeys(finding.output for finding in findings))
            yield f"{'note: ' if note else ''}{where}{', ' + first.output if first.output else ''}: {first.message}"
            yield from (f"    {other.output or 'also'}: {other.message}" for other in others[: _MOST_RESULTS - 1])
            if rest := others[_MOST_RESULTS - 1 :]:
                yield f"    and {listing([str(other.output) for other in rest], most=3)}"
