"""The one printer. A verdict's text has one entry for each problem, however many layers and variations show it."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from peat_lightning.support.messages import listing
from peat_lightning.support.names import printable
from peat_lightning.verdict.coverage import Coverage
from peat_lightning.verdict.findings import GIVEN, NOTE, Finding

_MOST_NAMED, _MOST_RESULTS = 6, 3
_STRICTNESS = {
    True: "; it passes strict=True too, so it is as good as FP32 rounded once",
    False: "; it would not pass strict=True, since it rounds more than once, as PyTorch's own kernels often do",
    None: "",
}


def text_of(verdict: Any) -> str:
    findings, coverage, waivers, status = verdict.findings, verdict.coverage, verdict.waivers, verdict.status
    first = f"{status.upper()}  {verdict.title}"
    first += f": {verdict.reason}" if verdict.reason else ""
    if status == "pass":
        share = f"{'at most ' * coverage.is_upper_bound}{coverage.budget_used:.0%}"
        worst = "tensor" if coverage.stages else "element"
        first += (
            ""
            if verdict.reason
            else f": the worst {worst} uses {share} of its rounding budget{_STRICTNESS[coverage.strict]}"
        )
        first += f"; not judged: {', '.join(gaps)}" if (gaps := list(_gaps(findings, coverage))) else ""
    if coverage.stages is not None:
        lines = list(_by_cause(findings))
    else:
        lines = [
            *(_by_problem(findings, coverage) if coverage.modules is None else _by_module(findings, coverage.modules))
        ]
    lines += [f"it would pass with allow={list(waivers) if len(waivers) > 1 else waivers[0]!r}"] if waivers else []
    lines += [*verdict.hints, *_untried(coverage.untried_variations)]
    if coverage.never_run and status != "fail":
        lines.append(f"these lines never ran, so add an example that reaches them: {_some(coverage.never_run, '; ')}")
    lines += [f"covered: {coverage}"] * bool(coverage.scope)
    return "\n".join(map(printable, [first, *(f"  {line}" for line in lines)]))


def _gaps(findings: Sequence[Finding], coverage: Coverage) -> Iterator[str]:
    if coverage.refused:
        yield f"{coverage.refused} of {coverage.calls} calls (refused)"
    total = len({*coverage.variations, *coverage.refused_variations, *coverage.untried_variations})
    late = coverage.out_of_time
    counts = len(coverage.refused_variations), len(coverage.untried_variations) - late, late
    for count, reason in zip(counts, ("refused", "could not be tried", "out of time; give more seconds"), strict=True):
        yield from [f"{count} of {total} variations ({reason})"] * bool(count)
    yield from ["some lines (never ran)"] * bool(coverage.never_run)
    yield from (f"{phase} (untested)" for phase in coverage.untested)
    yield from (f"{name} (always None)" for name in coverage.never_given)
    reasons = {"blind": "partly lost in rounding", "untested": "all zeros" + " in some layers" * bool(coverage.layers)}
    own_results = (f for f in findings if f.kind in reasons and f.output and coverage.modules is None)
    yield from dict.fromkeys(f"{finding.output} ({reasons[finding.kind]})" for finding in own_results)
    yield from coverage.left_out


def left_out(verdict: Any) -> Iterator[str]:
    """What was refused, waived or left untried, for a summary of many checks."""
    coverage = verdict.coverage
    if coverage.refused_variations:
        yield f"refused: {_some(coverage.refused_variations, ', ')}"
    if coverage.allowed:
        yield f"waived: {', '.join(coverage.allowed)}"
    yield from _untried(coverage.untried_variations)
    if coverage.never_run:
        yield f"never ran: {_some(coverage.never_run, '; ')}"


def grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    groups: dict[Hashable, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _some(names: Sequence[str], joint: str) -> str:
    more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return joint.join([*names[:_MOST_NAMED], *more])


def _by_problem(findings: Sequence[Finding], coverage: Coverage) -> Iterator[str]:
    for group in grouped(findings, lambda f: (f.severity, f.kind, f.phase, f.output)):
        first, layers = group[0], list(dict.fromkeys(finding.layer for finding in group if finding.layer))
        variations = list(dict.fromkeys(f.variation for f in group if f.variation_id != GIVEN))
        line = "note: " * (first.severity == NOTE) + first.kind
        line += (f" in {first.phase}" if first.phase else "") + (f" ({first.output})" if first.output else "")
        line += f": {len(layers)} of {coverage.layers or 1} layers ({listing(layers, most=3)})" if layers else ""
        yield line + (f", with {_some(variations, ' or ')}" if variations else "")
        messages = [finding.message for finding in group if finding.variation_id == GIVEN and not layers]
        yield from (f"    {message}" for message in messages or [first.message])


def _by_cause(findings: Sequence[Finding]) -> Iterator[str]:
    """In a training set-up, one cause shows in many parameters."""
    for first, *_ in grouped(findings, lambda finding: finding.message):
        yield "note: " * (first.severity == NOTE) + f"step {first.step}: " * (first.step is not None) + first.message


def _by_module(findings: Sequence[Finding], classes: Mapping[str, str]) -> Iterator[str]:
    """In a model the place matters most, and one fault shows in many of a module's results."""

    def place(finding: Finding) -> tuple[str | None, ...]:
        pattern = finding.layer and re.sub(r"(?<![^.])\d+(?![^.])", "*", finding.layer)
        return pattern, classes.get(finding.layer or ""), finding.kind if finding.severity == NOTE else None

    for group in grouped(findings, place):
        (pattern, kind, note), layers = place(group[0]), list(dict.fromkeys(finding.layer for finding in group))
        where = f"{(layers[0] if len(layers) == 1 else pattern) or 'the root'} ({kind})"
        where += f" in {len(layers)} modules, first {layers[0]}" if len(layers) > 1 else ""
        first, *others = (alike[0] for alike in grouped(group, lambda finding: (finding.kind, finding.output)))
        where = "note: " * bool(note) + ("the whole" if pattern is None else where)
        yield f"{where}{', ' + first.output if first.output else ''}: {first.message}"
        yield from (f"    {other.output or 'also'}: {other.message}" for other in others[: _MOST_RESULTS - 1])
        if rest := others[_MOST_RESULTS - 1 :]:
            yield f"    and {listing([other.output or other.kind for other in rest], most=3)}"


def _untried(reasons: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == reason]
        yield f"not tried, since {reason}: {_some(names, ', ')}"
