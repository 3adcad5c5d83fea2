"""What each rule may have to say: a finding, a line of advice, or something that it could not judge."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from peat_lightning.checks.training.trace import GRADIENT, READ
from peat_lightning.verdict.findings import Finding, Label

#: One cause is named for no more than this many of the tensors that show it.
_MOST_NAMED = 4


class Hint(str):
    pass


class Unseen(str):
    pass


Point = Finding | Hint | Unseen


class LikelyCause(NamedTuple):
    kind: str
    message: str
    remedy: str = ""
    severity: str = "fail"
    waivers: tuple[str, ...] = ()

    def points(
        self, names: Sequence[str | None] = (None,), step: int | None = None, stage: str | None = None
    ) -> Iterator[Point]:
        phase = "weight_grad" if stage in (GRADIENT, READ) else None
        for name in names[:_MOST_NAMED]:
            finding = Label(layer=name, step=step).finding(self.kind, self.severity, self.message, phase, stage)
            yield replace(finding, waivers=self.waivers)
        yield from [Hint(f"to fix it: {self.remedy}")] * bool(self.remedy)


def doubt(message: str, step: int | None = None) -> Finding:
    return Label(step=step).finding("unjudged", "inconclusive", message)


def shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def here_and_there(ours: object, theirs: object) -> str:
    return f"{shown(ours)} here and {shown(theirs)} in the reference"
