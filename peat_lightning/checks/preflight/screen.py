"""One screen: a row for each check, the worst first, and then what was not checked."""

import textwrap
from collections.abc import Iterator
from typing import Any

from peat_lightning.checks.preflight.check import MODEL, RESUME, Preflight
from peat_lightning.support.names import printable
from peat_lightning.verdict.findings import NOTE
from peat_lightning.verdict.verdict import Verdict

#: Of a row's findings, and of the lines of its advice or its traceback.
_MOST_FINDINGS, _MOST_HINTS = 4, 8


def screen_of(result: Preflight, width: int) -> str:
    lines = [f"{result.status.upper()}  {printable(result.command)}"]
    label = max((len(verdict.status) for verdict in result.verdicts.values()), default=0)
    for name, verdict in result.verdicts.items():
        lines += _block(f"  {verdict.status.upper():{label}}  {name:6}  ", list(_row(name, verdict)), width)
    lines += _block("  ", result.ran, width)
    told = " ".join(result.ran)
    gaps = {
        name: [gap for gap in verdict.coverage.left_out if gap not in told] for name, verdict in result.verdicts.items()
    }
    if MODEL in gaps:  # most have no use for such a model, which the report explains
        gaps[MODEL] = [gap.partition(" (")[0] for gap in gaps[MODEL]]
    reasons = result.not_checked | {name: ", ".join(names) for name, names in gaps.items() if names}
    lines += ["  not checked:"] * bool(reasons)
    for name, reason in reasons.items():
        lines += _block(f"    {name:6}  ", [f"all of it: {reason}" if name in result.not_checked else reason], width)
    return "\n".join(lines)


def _block(start: str, paragraphs: list[str], width: int) -> Iterator[str]:
    for index, text in enumerate(paragraphs):
        first, rest = " " * len(start) if index else start, " " * (len(start) + 2)
        wrapper = textwrap.TextWrapper(width, first, rest, break_long_words=False, break_on_hyphens=False)
        yield from wrapper.wrap(printable(text))


def _row(name: str, verdict: Verdict) -> Iterator[str]:
    if verdict:
        yield f"{verdict.title}: {verdict.reason}" if name in (RESUME, MODEL) else verdict.reason
    messages = {
        finding.message: "note: " * (finding.severity == NOTE) + f"step {finding.step}: " * (finding.step is not None)
        for finding in reversed(verdict.findings)
    }
    shown = list(dict.fromkeys(finding.message for finding in verdict.findings))
    yield from (messages[message] + message for message in shown[:_MOST_FINDINGS])
    yield from [f"and {len(shown) - _MOST_FINDINGS} more, which --json lists"] * (len(shown) > _MOST_FINDINGS)
    yield from [f"it would pass with --allow {','.join(verdict.waivers)}"] * bool(verdict.waivers)
    yield from verdict.hints[-_MOST_HINTS:]


def document_of(result: Preflight) -> dict[str, Any]:
    checks = {name: verdict.to_dict() for name, verdict in result.verdicts.items()}
    return {
        "status": result.status,
        "command": result.command,
        "ran": result.ran,
        "checks": checks,
        "not_checked": result.not_checked,
    }
