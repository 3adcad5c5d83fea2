"""A kernel's fault in a few words, for a verdict's first line and for a table of many."""

from peat_lightning.verdict.findings import COMPILE_ERROR, GIVEN, Finding, family_of, parts_of
from peat_lightning.verdict.verdict import Verdict

_WHEN = {
    GIVEN: "on the given call",
    "launch": "under another autotune configuration",
    "launch.tuning": "while it is tuned",
    "launch.reversed": "when its programs run in another order",
    "size": "at another size",
    "shape": "at another size",
    "option": "with another option",
    "value": "on other values",
    "sequence": "in another sequence of calls",
    "layout": "with other strides",
}
_BREACHES = {
    "mutation": "writes over its inputs",
    "nan_lost": "loses a NaN",
    "stale_state": "never updates a buffer",
    "shared_buffer": "returns one buffer twice",
    "aliasing": "returns a view where the reference copies",
    "undefined_load": "uses undefined lanes of a masked load",
}
_HOW = {
    "crash": "crashes",
    COMPILE_ERROR: "does not compile",
    "out_of_bounds": "reads or writes out of bounds",
    "imprecise": "imprecise",
    "bias": "imprecise",
}
_HOW |= {"shape": "returns the wrong shape", "dtype": "returns the wrong dtype"}


def reason_for(verdict: Verdict) -> str:
    """The gravest first. What is wrong on the given call is wrong on most others too, so that stands alone."""
    if verdict.status not in ("fail", "imprecise"):
        return ""
    faults = [finding for finding in verdict.findings if finding.severity == verdict.status]
    faults.sort(key=lambda f: (f.kind in _BREACHES, [*_WHEN].index(family_of(f.variation_id)), f.kind in _HOW))
    given = [f for f in faults if family_of(f.variation_id) == GIVEN and f.kind not in _BREACHES]
    by_case = {_when(finding) if finding.kind not in _BREACHES else finding.kind: finding for finding in faults[::-1]}
    phrases = [_words(finding) for finding in given[:1] or sorted(by_case.values(), key=faults.index)]
    # "Wrong at another size on other values" adds nothing to "wrong at another size".
    return ", ".join(
        phrase for phrase in dict.fromkeys(phrases) if not any(phrase.startswith(f"{other} ") for other in phrases)
    )


def _when(finding: Finding) -> str:
    phrases = (_WHEN.get(part) or _WHEN[family_of(part)] for part in parts_of(finding.variation_id))
    return " ".join(dict.fromkeys(phrases)).replace("given", "given" if finding.step is None else "recorded")


def _words(finding: Finding) -> str:
    if _when(finding) == _WHEN["layout"] and finding.kind not in (
        *_BREACHES,
        "crash",
        COMPILE_ERROR,
        "imprecise",
        "bias",
    ):
        return "ignores strides"
    return _BREACHES.get(finding.kind) or f"{_HOW.get(finding.kind, 'wrong')} {_when(finding)}"
