"""What a verdict is made of: what was found, in which case, and what was looked at."""

import re
from dataclasses import dataclass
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
COMPILE_ERROR = "compile_error"
#: The kinds of finding that say that the kernel raised.
STOPPING = ("refusal", "crash", COMPILE_ERROR)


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
