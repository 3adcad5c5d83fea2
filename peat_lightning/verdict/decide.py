"""From a check's cases to its verdict: cases -> run -> judge -> explain -> `Verdict`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from peat_lightning.support.randomness import own_randomness
from peat_lightning.support.work import Progress, map_samples, own_share
from peat_lightning.verdict.case import Case
from peat_lightning.verdict.conclude import conclude, untested_results
from peat_lightning.verdict.examine import Examined, examine
from peat_lightning.verdict.explain.explain import explain
from peat_lightning.verdict.findings import SEVERITIES
from peat_lightning.verdict.judge.ruling import Ruling
from peat_lightning.verdict.verdict import Verdict

#: Examines a given call's case, and whatever further cases follow from it.
Follow = Callable[[Case], Iterable[Examined]]


def decide(
    name: str,
    cases: Sequence[Case],
    device: torch.device,
    *,
    backward: bool = False,
    follow: Follow = lambda case: [examine(case)],
    progress: Progress = None,
    distributed: bool = False,
) -> Verdict:
    """With `backward`, a pass must have judged a gradient. A layer's cases stay together, in one process."""
    by_layer: dict[str | None, list[Case]] = {}
    for case in cases:
        by_layer.setdefault(case.label.layer, []).append(case)
    layers = list(by_layer.values())
    total, done = sum(map(len, own_share(layers, distributed=distributed))), 0

    def examined(layer: Sequence[Case]) -> Iterator[Examined]:
        nonlocal done
        for case in layer:
            yield from follow(case)
            done += 1
            if progress:
                progress(done, total)

    with checking_on(device):
        shares = map_samples(lambda layer: explained(examined(layer)), layers, None, distributed=distributed)
    rulings = sorted((ruling for share in shares for ruling in share), key=lambda ruling: ruling.label.call)
    return conclude(name, rulings, cases[0].allowance, device, untested_results(rulings, backward=backward))


def explained(layer: Iterable[Examined]) -> list[Ruling]:
    """Of one layer's findings that differ only in their call, the worst stands for all. Each of those is explained."""
    rulings, faulty = [], []
    for each in layer:
        rulings.append(each.ruling)
        faulty += [(each.case, each.ruling)] if each.ruling.faults else []
        del each  # its tensors, before the next case makes its own
    ranked = [
        (SEVERITIES.index(finding.severity), -ruling.used_by(finding), ruling.label.call, finding, ruling)
        for ruling in rulings
        for finding in ruling.findings
    ]
    for ruling in rulings:
        ruling.findings = []
    first: dict[object, Ruling] = {}
    for *_, finding, ruling in sorted(ranked, key=lambda entry: entry[:3]):
        if first.setdefault((finding.kind, finding.phase, finding.output, finding.variation_id), ruling) is ruling:
            ruling.findings.append(finding)
    explain(faulty)
    return rulings


@contextmanager
def checking_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, whichever holds its tensors. The user's random state stays as it is."""
    with ExitStack() as inside:
        inside.enter_context(torch.inference_mode(False))
        inside.enter_context(torch.enable_grad())
        inside.enter_context(own_randomness(device))
        if device.type == "cuda":
            inside.enter_context(torch.cuda.device(device))
        yield
