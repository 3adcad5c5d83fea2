"""From the examinations of all calls to one verdict."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from peat_lightning.faults.strike import PHASES
from peat_lightning.verdict.crashes import Breach
from peat_lightning.verdict.diagnosis import CANCELS, Diagnosis, diagnose
from peat_lightning.verdict.examination import POISONED, RECORDED, REPEAT, Examination
from peat_lightning.verdict.measure import Measurement
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.place import ErrorMap
from peat_lightning.verdict.retrial import Retrial
from peat_lightning.verdict.subjects import Subject
from peat_lightning.verdict.variations.sizes import LONGER
from peat_lightning.verdict.verdict import NOTE, SEVERITIES, Coverage, Finding, Verdict

Examined = Sequence[tuple[Subject, Examination]]
#: Runs the kernel again on a variation of a call.
Retry = Callable[[Subject, Examination, str], Retrial]
#: Of the variations that show an error in one result, so many are diagnosed. The rest take the last one's word.
_MOST_DIAGNOSES = 4
_MOST_WAIVER_TRIALS = 6


class Located(NamedTuple):
    finding: Finding
    subject: Subject | None = None
    found: Examination | None = None


def judge(
    op: str,
    examined: Examined,
    options: Options,
    retry: Retry,
    reproduce: Callable[[Located], Callable[[Path, str | None], Path]] | None = None,
) -> Verdict:
    maps: dict[str, ErrorMap] = {}
    numerical = _Numerical(retry, maps)
    located = [*numerical.findings(examined), *_contract(examined, options), *_gaps(examined, options)]
    located.sort(key=lambda entry: (SEVERITIES.index(entry.finding.severity), entry.finding.variation != RECORDED))
    findings = [entry.finding for entry in located]
    faults = [
        entry for entry in located if entry.finding.severity != NOTE and entry.finding.kind not in ("unjudged", "blind")
    ]
    waivers = _waivers(findings, numerical.worst, options)
    flags = numerical.worst[0][0].flags if numerical.worst else {}
    return Verdict(
        op,
        findings,
        _coverage(examined, options, findings),
        [row for _, found in examined for row in found.rows],
        waivers,
        maps,
        reproduce(faults[0]) if reproduce and faults and faults[0].subject else None,
        tuple(flag for flag, precision in flags.items() if precision in waivers),
    )


class _Numerical:
    """The worst call of each result and variation is diagnosed. A variation is reported if it shows something worse."""

    def __init__(self, retry: Retry, maps: dict[str, ErrorMap]) -> None:
        self._retry, self._maps = retry, maps
        #: A way to run each reported call again, with the result that is wrong in it.
        self.worst: list[tuple[Retrial, str]] = []
        self._latest: tuple[Subject, str] | None = None
        self._recorded: dict[str, str] = {}
        self._recorded_use: dict[str, float] = {}
        self._forward_bits: dict[str, float] = {}
        self._diagnoses: dict[str, list[Diagnosis]] = defaultdict(list)

    def findings(self, examined: Examined) -> Iterator[Located]:
        groups: dict[tuple[str, str], list[tuple[Subject, Examination, Measurement]]] = defaultdict(list)
        for subject, found in examined:
            for key, measured in found.measurements.items():
                if measured.excess:
                    groups[key].append((subject, found, measured))

        def order(key: tuple[str, str]) -> tuple[bool, bool, float]:
            _, found, measured = groups[key][0]
            return key[0] != RECORDED, found.phase_of(key[1]) != "fwd", 0 if key[0] == RECORDED else -measured.used

        for variation, result in sorted(groups, key=order):
            if self._recorded.get(result) != "fail":
                yield from self._of(
                    variation, result, sorted(groups[variation, result], key=lambda call: -call[2].used)
                )

    def _of(
        self, variation: str, result: str, calls: list[tuple[Subject, Examination, Measurement]]
    ) -> Iterator[Located]:
        subject, found, worst = calls[0]
        retrial, phase = self._retrial(subject, found, variation), found.phase_of(result)
        self.worst.append((retrial, result))
        if self._only_amplifies(found.variations.get(variation), result, worst):
            return
        kind, cause = self._diagnose(retrial, variation, result, worst, phase)
        severity = "imprecise" if kind in ("imprecise", "bias") else "fail"
        if variation == RECORDED:
            self._recorded[result] = severity
            self._recorded_use[result] = worst.used
        elif self._recorded.get(result) == severity:
            return
        worst_of_layers = {call[0].layer: call for call in reversed(calls)}
        for rank, (subject, found, measured) in enumerate(sorted(worst_of_layers.values(), key=lambda c: -c[2].used)):
            assert measured.excess
            extent = f"{_times(measured.used)} the rounding budget" if measured.used > 1 else "biased"
            message = f"{extent if not measured.nonfinite else 'not finite'} {measured.excess.place.text}"
            message += f", at step {subject.step} of {subject.layer!r}" if subject.stored else ""
            message += f", for {retrial.call.describe()}" if rank == 0 and variation.startswith(LONGER) else ""
            message += f": {cause}" if rank == 0 else f"; in the worst layer {cause}"
            if rank == 0:
                where = f" of {subject.layer}, step {subject.step}" if subject.stored else ""
                shown = f", {variation}" if subject.stored or variation != RECORDED else ""
                self._maps[f"{result}{where}{shown}"] = measured.excess.error_map
            finding = Finding(kind, severity, subject.layer, phase, result, variation, message, subject.step)
            yield Located(finding, subject, found)

    def _retrial(self, subject: Subject, found: Examination, variation: str) -> Retrial:
        if self._latest != (subject, variation):
            for earlier, _ in self.worst[-1:]:
                earlier.kept.clear()
            self._latest = subject, variation
            return self._retry(subject, found, variation)
        return self.worst[-1][0]

    def _only_amplifies(self, family: str | None, result: str, worst: Measurement) -> bool:
        """Whether the call itself is imprecise, and this is the same loss, or more of it from longer sums."""
        if self._recorded.get(result) != "imprecise" or worst.nonfinite or not worst.excess:
            return False
        is_harder = family in ("size", "value") and not worst.excess.place.confined
        return is_harder or worst.used < 4 * max(self._recorded_use[result], 1)

    def _diagnose(self, retrial: Retrial, variation: str, result: str, worst: Measurement, phase: str) -> Diagnosis:
        earlier = self._diagnoses[result]
        if len(earlier) >= _MOST_DIAGNOSES and not worst.nonfinite and earlier[-1].kind != "nonfinite":
            return Diagnosis(earlier[-1].kind, "as with the variations before it")
        inherited = self._forward_bits.get(variation, self._forward_bits.get(RECORDED)) if phase != "fwd" else None
        cancels = any(diagnosis.cause.startswith(CANCELS) for diagnosis in earlier)
        earlier.append(diagnose(retrial, variation, result, worst, inherited, cancels=cancels))
        if phase == "fwd" and earlier[-1].kind == "imprecise" and worst.excess:
            self._forward_bits[variation] = worst.excess.bits
        return earlier[-1]


def _contract(examined: Examined, options: Options) -> Iterator[Located]:
    """Once for each layer. What the call itself shows is not repeated for its variations."""
    seen = set()
    for subject, found in examined:
        for variation, breach in found.breaches:
            key = (subject.layer, breach.kind, breach.phase, breach.output)
            own = breach.message if variation == RECORDED and not subject.stored else None
            if (*key, variation, own) not in seen and (variation == RECORDED or (*key, RECORDED) not in seen):
                seen |= {(*key, variation), (*key, variation, own)}
                severity = _severity(breach, variation, options)
                message = breach.message + (" (allowed)" if breach.kind in options.allow else "")
                where = (subject.layer, breach.phase, breach.output, variation)
                yield Located(Finding(breach.kind, severity, *where, message, subject.step), subject, found)


def _severity(breach: Breach, variation: str, options: Options) -> str:
    if breach.kind in (*options.allow, "nondeterminism", "second_backward"):
        return NOTE
    if breach.kind == "unjudged":
        return "inconclusive"
    if breach.kind == "refusal":
        return "inconclusive" if variation in (RECORDED, REPEAT, POISONED) else NOTE
    return NOTE if breach.kind in ("nan_lost", "stale_state") and not options.strict else "fail"


def _gaps(examined: Examined, options: Options) -> Iterator[Located]:
    """Nothing wrong was seen in these, but nor were they judged."""
    obstacles = {subject.layer: (subject, found) for subject, found in reversed(examined) if found.obstacle}
    for subject, found in reversed(obstacles.values()):
        remedy = f" at step {subject.step}; check a wider dtype, or leave the layer out"
        message = f"{found.obstacle}{remedy if subject.stored else '; give other arguments, or a wider dtype'}"
        message = str(found.obstacle) if ";" in str(found.obstacle) else message  # it has its own remedy
        yield Located(Finding("unjudged", "inconclusive", subject.layer, None, None, RECORDED, message, subject.step))
    yield from _blind(examined)
    phases = {
        name: found.phase_of(name) for _, found in examined for key, name in found.measurements if key == RECORDED
    }
    zeros = sorted(phases.keys() - {name for _, found in examined for name in found.informative})
    is_recorded = any(subject.stored for subject, _ in examined)
    for name in zeros:
        message = (
            "in every call, which shows nothing; record later steps" if is_recorded else "here, which shows little"
        )
        severity = "inconclusive" if is_recorded or len(zeros) == len(phases) else NOTE
        yield Located(
            Finding("untested", severity, None, phases[name], name, RECORDED, f"{name} is all zeros {message}")
        )
    for layer, name in _zeros_by_layer(examined):
        if name not in zeros:
            message = f"{name} is all zeros in every call of this layer, which shows nothing"
            yield Located(Finding("untested", NOTE, layer, phases[name], name, RECORDED, message))
    severities = {_severity(breach, name, options) for _, found in examined for name, breach in found.breaches}
    if not obstacles and severities <= {NOTE}:  # otherwise the cause is reported already
        is_forward = set(phases.values()) == {"fwd"} and not any(found.updates for _, found in examined)
        if not phases or (options.backward and is_forward):
            message = "no gradient was judged; pass backward=False to judge the forward pass alone"
            yield Located(
                Finding(
                    "untested", "inconclusive", None, None, None, RECORDED, message if phases else "no call was judged"
                )
            )


def _zeros_by_layer(examined: Examined) -> list[tuple[str | None, str]]:
    informative = {(subject.layer, name) for subject, found in examined for name in found.informative}
    judged = ((s.layer, name) for s, found in examined for key, name in found.measurements if key == RECORDED)
    return [pair for pair in dict.fromkeys(judged) if pair not in informative]


def _blind(examined: Examined) -> Iterator[Located]:
    """A result that is wholly blind in all of a layer's calls cannot pass."""
    calls = Counter(subject.layer for subject, found in examined if found.measurements)
    total = Counter((s.layer, name) for s, found in examined for name, blind in found.blind.items() if blind.is_total)
    first = {(s.layer, name): (s, found) for s, found in reversed(examined) for name in found.blind}
    for (layer, name), (subject, found) in reversed(first.items()):
        severity = "inconclusive" if total[layer, name] >= calls[layer] else NOTE
        message = (
            f"{name} is not judged {found.blind[name].place}, where rounding leaves the reference no digit, "
            "as in a row that a huge mask hides whole"
        )
        yield Located(Finding("blind", severity, layer, found.phase_of(name), name, RECORDED, message, subject.step))


def _waivers(findings: Sequence[Finding], worst: Sequence[tuple[Retrial, str]], options: Options) -> tuple[str, ...]:
    """What `allow` would turn this verdict into a pass, as far as its worst calls tell."""
    kinds = {finding.kind for finding in findings if finding.severity != NOTE}
    needed = ("mutation",) if "mutation" in kinds else ()
    if not kinds - {"mutation"} or kinds - {"mutation", "imprecise", "bias", "mismatch"} or not worst:
        return needed if kinds == {"mutation"} else ()
    # A waiver mostly fails on the first call, and an interpreter takes a minute over a long one.
    trials = sorted(worst[:_MOST_WAIVER_TRIALS], key=lambda trial: trial[0].call.input.numel())
    for waivers in worst[0][0].plausible_waivers():
        if not {*waivers} & {*options.allow} and all(retrial.passes_with(waivers, name) for retrial, name in trials):
            return (*needed, *waivers)
    return ()


def _coverage(examined: Examined, options: Options, findings: Sequence[Finding]) -> Coverage:
    all_found = [found for _, found in examined]
    tested = {found.phase_of(name) for found in all_found for name in found.informative}
    possible = {"fwd", *(phase for found in all_found for phase in found.phases.values())}
    tried = [(name, found.was_refused(name)) for found in all_found for name in found.variations if name != RECORDED]
    refused, unjudged = sum(f.was_refused() for f in all_found), sum(f.obstacle is not None for f in all_found)
    used = [m.used for found in all_found for (variation, _), m in found.measurements.items() if variation == RECORDED]
    strict = {found.is_strict for found in all_found if found.measurements}
    return Coverage(
        calls=len(all_found),
        judged=len(all_found) - refused - unjudged,
        refused=refused,
        unjudged=unjudged,
        layers=len({subject.layer for subject, _ in examined if subject.stored}),
        phases=tuple(phase for phase in PHASES if phase in tested),
        untested=tuple(phase for phase in PHASES if phase in possible - tested),
        dtypes=tuple(dict.fromkeys(dtype for found in all_found for dtype in found.dtypes)),
        device=options.device.type,
        variations=tuple(dict.fromkeys(name for name, was_refused in tried if not was_refused)),
        refused_variations=tuple(dict.fromkeys(name for name, was_refused in tried if was_refused)),
        allowed=options.allow,
        estimated=any(found.is_replayed for found in all_found),
        budget_used=max(used, default=0.0),
        strict=True if options.strict else False if False in strict else None if strict != {True} else True,
        is_upper_bound=any(found.is_provisional for found in all_found),
        never_given=tuple(dict.fromkeys(name for found in all_found for name in found.never_given)),
        families={name: family for found in all_found for name, family in found.variations.items() if family},
    )


def _times(factor: float) -> str:
    return f"{float(f'{factor:.2g}'):,.0f}x" if 10 <= factor < 1e9 else f"{factor:.3g}x"
