"""From a check's cases to its verdict: cases -> run -> judge -> explain -> `Verdict`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice

import torch

from peat_lightning.step.state import isolated_rng
from peat_lightning.support.work import Work
from peat_lightning.verdict.case import Case
from peat_lightning.verdict.conclude import conclude, untested_results
from peat_lightning.verdict.examine import Examined, examine
from peat_lightning.verdict.explain.explain import explain
from peat_lightning.verdict.findings import SEVERITIES, Finding
from peat_lightning.verdict.judge.ruling import Ruling
from peat_lightning.verdict.printing import grouped
from peat_lightning.verdict.verdict import Verdict

#: Examines a given call's case, and whatever further cases follow from it.
Follow = Callable[[Case], Iterable[Examined]]
#: The seconds that are left for explaining the faults of variations.
Spare = Callable[[], float]


def decide(
    name: str,
    cases: Sequence[Case],
    on: torch.device,
    backward: bool,
    work: Work,
    follow: Follow,
    spare: Spare = lambda: math.inf,
) -> Verdict:
    """With `backward`, a pass must have judged a gradient. A layer's cases stay together, in one process."""
    layers = grouped(cases, lambda case: case.label.layer)
    turns = work.each([case for layer in work.share(layers) for case in layer])

    def ruled(layer: Sequence[Case]) -> list[Ruling]:
        return explained((examined for case in islice(turns, len(layer)) for examined in follow(case)), spare)

    with checking_on(on):
        shares = work._replace(progress=None).map(ruled, layers)
    next(turns, None)  # the last case is done too
    rulings = sorted((ruling for share in shares for ruling in share), key=lambda ruling: ruling.label.call)
    return conclude(name, rulings, cases[0].allowance, on, untested_results(rulings, backward=backward))


def alone(case: Case) -> list[Examined]:
    return [examine(case)]


def explained(layer: Iterable[Examined], spare: Spare = lambda: math.inf) -> list[Ruling]:
    """Of one layer's findings that differ only in their call, the worst stands for all. Each of those is explained."""
    rulings: list[Ruling] = []
    cases: dict[int, Case] = {}
    for each in layer:
        cases |= {len(rulings): each.case} if each.ruling.faults else {}
        rulings.append(each.ruling)
        del each  # its tensors, before the next case makes its own
    ranked = [
        (SEVERITIES.index(finding.severity), -ruling.used_by(finding), ruling.label.call, finding, index)
        for index, ruling in enumerate(rulings)
        for finding in ruling.findings
    ]
    first: dict[object, int] = {}
    kept: list[list[Finding]] = [[] for _ in rulings]
    for *_, finding, index in sorted(ranked, key=lambda entry: entry[:3]):
        if first.setdefault((finding.kind, finding.phase, finding.output, finding.variation_id), index) == index:
            kept[index].append(finding)
    rulings = [replace(ruling, findings=tuple(findings)) for ruling, findings in zip(rulings, kept, strict=True)]
    worded = dict(zip(cases, explain([(case, rulings[index]) for index, case in cases.items()], spare()), strict=True))
    return [worded.get(index, ruling) for index, ruling in enumerate(rulings)]


@contextmanager
def checking_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, whichever holds its tensors. The user's random state stays as it is."""
    with ExitStack() as inside:
        inside.enter_context(torch.inference_mode(False))
        inside.enter_context(torch.enable_grad())
        inside.enter_context(isolated_rng(device))
        if device.type == "cuda":
            inside.enter_context(torch.cuda.device(device))
        yield
