"""What a verdict is made of: what was found, in which case, and what was looked at."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

Name = str | None
NOTE = "note"
#: From the worst down. The worst of a verdict's findings is its status.
SEVERITIES = ("fail", "imprecise", "inconclusive", NOTE)
#: The id of the call as it was given or recorded, and the family of the other runs of that very call.
GIVEN = "given"
#: The families of variations that a check tries by default.
DEFAULT_FAMILIES = ("layout", "size", "value", "option", "sequence")
#: Launch settings are other runs of the very same call, so they are always tried.
FAMILIES = (*DEFAULT_FAMILIES, "shape", "launch")
OUT_OF_TIME = "the time was up"


def family_of(variation_id: str) -> str:
    return variation_id.partition(".")[0]


def parts_of(variation_id: str) -> list[str]:
    """The id of several changes at once joins theirs with a plus."""
    return re.split(rf"\+(?=(?:{'|'.join(FAMILIES)})\.)", variation_id)


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, or that could not be judged, in one case.

    `verdict.findings[0].kind` may be `"mismatch"`, and its `variation_id` `"layout.transposed[gate]"`.
    """

    #: `mismatch`, `crash`, `nan_lost` and so on. The page "My check failed" lists them.
    kind: str
    #: `fail`, `imprecise`, `inconclusive`, or `note`, which leaves the status alone.
    severity: str
    #: The module, or in a training set-up the parameter. None for a kernel on example arguments.
    layer: str | None
    #: `fwd`, `input_grad` or `weight_grad`.
    phase: str | None
    #: The result that it is about, such as `output` or `grad of x`.
    output: str | None
    #: The variation that shows it, in words.
    variation: str
    #: What is wrong, and the likely cause.
    message: str
    #: The training step, if it has one.
    step: int | None = None
    #: Pass it as `vary` to run this case again. It stays the same when the words change.
    variation_id: str = GIVEN
    #: Which of the check's calls it is about, from 0.
    call: int = 0
    #: What `allow` would make it a note.
    waivers: tuple[str, ...] = ()


class Label(NamedTuple):
    """Tells a case from the others in its check."""

    call: int = 0
    layer: str | None = None
    step: int | None = None
    variation_id: str = GIVEN
    variation: str = "recorded"
    #: Its number from 1, where `args` holds several.
    example: int | None = None

    @property
    def is_given(self) -> bool:
        return self.variation_id == GIVEN

    @property
    def where(self) -> str:
        if self.example:
            return f", in example {self.example}"
        return "" if self.step is None else f", at step {self.step} of {self.layer!r}"

    def finding(self, kind: str, severity: str, message: str, phase: Name = None, output: Name = None) -> Finding:
        place = self.layer, phase, output, self.variation
        return Finding(kind, severity, *place, message, self.step, self.variation_id, self.call)


UNNAMED = Label()


@dataclass(frozen=True)
class Coverage:
    """What a check looked at, and what it could not.

    Start with `variations`, `refused_variations` and `untried_variations`. `print` sums it up in one line.
    """

    #: The calls that were chosen, and how many were judged, stopped by the kernel, or beyond judging.
    calls: int = 0
    judged: int = 0
    refused: int = 0
    unjudged: int = 0
    #: The elements of those calls' results that were judged.
    elements: int = 0
    #: The recorded layers, or a model's changed modules. 0 for example arguments.
    layers: int = 0
    #: The phases that were judged. `untested` has the others.
    phases: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    device: str = ""
    #: The variations that were judged, in words.
    variations: tuple[str, ...] = ()
    #: Those on which the kernel raised on purpose.
    refused_variations: tuple[str, ...] = ()
    #: Each variation that could not be built or judged, with the reason.
    untried_variations: dict[str, str] = field(default_factory=dict, hash=False)
    allowed: tuple[str, ...] = ()
    #: Whether the budget was replayed from the op's reference, and not derived.
    estimated: bool = False
    #: The largest share of its budget that an element of a given call used.
    budget_used: float = 0.0
    #: Whether a large call passed on a lower bound of its budget, so that it uses at most `budget_used`.
    is_upper_bound: bool = False
    #: Whether the calls pass under `strict=True`. None in FP32, and where that was not found out.
    strict: bool | None = None
    #: Optional arguments that stayed None in every variation.
    never_given: tuple[str, ...] = ()
    #: The lines of the kernel and of the reference that no case reached.
    never_run: tuple[str, ...] = ()
    #: Whether Triton's kernels ran in its interpreter.
    interpreted: bool = False
    #: Of a model, each changed module's class, in the order in which they finish. None for other checks.
    modules: dict[str, str] | None = field(default=None, hash=False)
    #: Of a training set-up, the stages of a step that were judged. None for other checks.
    stages: tuple[str, ...] | None = None
    #: In words: what was looked at, and what else a pass must say that it left out.
    scope: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.stages is not None:
            tried = [f"also with {' and with '.join(self.variations)}"] * bool(self.variations)
            return "; ".join([*self.scope, *tried, *[f"allowed: {', '.join(self.allowed)}"] * bool(self.allowed)])
        counts = f"{len(self.variations)} variations judged, {len(self.refused_variations)} refused"
        counts += f", {len(self.untried_variations)} not tried" if self.untried_variations else ""
        parts = [
            *self.scope,
            f"phases {', '.join(self.phases) or 'none'}"
            + (f" ({', '.join(self.untested)} untested)" if self.untested else ""),
            *([f"{' and '.join(self.dtypes)} on {self.device}"] if self.dtypes else []),
            *([counts] if self.modules is None else []),
            *([f"allowed: {', '.join(self.allowed)}"] if self.allowed else []),
            *(["the budget was estimated by rerunning the reference with rounding noise"] if self.estimated else []),
        ]
        return "; ".join(parts)
