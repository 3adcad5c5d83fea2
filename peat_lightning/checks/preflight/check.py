"""Runs each check in turn, in the same ranks. One that does not apply gives its reason in place of a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from peat_lightning.checks.model.promises.check import WAIVERS as OF_A_MODEL
from peat_lightning.checks.preflight.promises import promises_of
from peat_lightning.checks.resume import check as resume
from peat_lightning.checks.resume import runs
from peat_lightning.checks.resume.judging import summary as resume_words
from peat_lightning.checks.resume.judging.losses import WAIVERS as OF_A_RESUME
from peat_lightning.checks.resume.judging.losses import Kind
from peat_lightning.checks.resume.judging.ruling import NeedsAFlag, saves_in
from peat_lightning.checks.resume.judging.ruling import ResumeRuling as Resumed
from peat_lightning.checks.training.baseline import Baseline
from peat_lightning.checks.training.check import Settings, compare
from peat_lightning.checks.training.judging.points import Hint, Point
from peat_lightning.checks.training.judging.records import WAIVERS as OF_TRAINING
from peat_lightning.checks.training.judging.ruling import NoTrainer, TrainingRuling
from peat_lightning.checks.training.judging.summary import how_it_ran, is_its_own_plain_run, verdict_of
from peat_lightning.checks.training.running.runs import TrainingProgram
from peat_lightning.checks.training.trace import CANDIDATE, HUGGING_FACE, LIGHTNING, Against
from peat_lightning.support.messages import counted
from peat_lightning.support.progress import progress_bar
from peat_lightning.verdict.coverage import StageCoverage
from peat_lightning.verdict.findings import NOTE, SEVERITIES, Finding, Label
from peat_lightning.verdict.verdict import Verdict

STEPS, RESUME, DATA, MODEL = CHECKS = "steps", "resume", "data", "model"
WAIVERS = tuple(dict.fromkeys((*OF_TRAINING, *OF_A_RESUME, *OF_A_MODEL)))
_REFERENCES = {Against.GIVEN: "the reference", Against.DERIVED: "the plain run", Against.STORED: "the baseline"}
_PLAIN_ALREADY = "it is a plain run already, with no accumulation, ranks, checkpointing or compiling"
_FOR_EACH_PART = (
    "BatchNorm normalises each rank's micro-batch alone, as is usual, so the steps were judged in its eval mode"
)


class Preflight(NamedTuple):
    command: str
    #: The worst first.
    verdicts: dict[str, Verdict]
    #: The other checks, each with its reason.
    not_checked: dict[str, str]
    #: What really ran, in words.
    ran: list[str]

    @property
    def status(self) -> str:
        """The data alone says too little for a pass."""
        worst = next(iter(self.verdicts.values())).status if self.verdicts else "inconclusive"
        return "inconclusive" if worst == "pass" and self.verdicts.keys() <= {DATA} else worst


def preflight(
    title: str,
    program: TrainingProgram,
    reference: TrainingProgram | Baseline | None,
    again: Sequence[str] | None,
    settings: Settings,
) -> Preflight:
    found: dict[str, Verdict | str] = {}
    with progress_bar("Preflight") as progress:
        progress(0, 3)
        for generation in (0, 1):  # the processes for the resume import meanwhile
            program.launcher.prepare([runs.__name__], generation=generation)
        ruling = _steps(program, reference, settings)
        found[STEPS] = steps = _with_batch_norm(_of_the_steps(title, ruling), ruling)
        if any(finding.kind == "crash" for finding in steps.findings):
            found |= dict.fromkeys((RESUME, DATA, MODEL), "the run itself stops")
        else:
            progress(1, 3)
            resumed = resume.ruling_on_a_command(program.launcher, again)
            found[RESUME] = _resume(title, resumed, settings.allow, is_told=again is not None)
            progress(2, 3)
            is_too_large = ruling.pair.records.derives and ruling.pair.records.mode.shares_ranks
            allow = tuple(waiver for waiver in settings.allow if waiver in OF_A_MODEL)
            found[MODEL] = (
                "it does not fit on one device; give --shrink" if is_too_large else promises_of(program, allow)
            )
            points = [*ruling.alone, *resume_words.shown_alone(resumed, settings.allow)]
            found[DATA] = _data(
                points, max(len(resumed.whole[0].steps), steps.coverage.judged), program.launcher.processes
            )
    if ruling.judged and is_its_own_plain_run(ruling.pair) and steps.status in ("pass", "inconclusive"):
        found[STEPS] = (
            _PLAIN_ALREADY
            if ruling.pair.derivation
            else "a loop has no plain run that could be derived; give --reference"
        )
    verdicts = {name: answer for name in CHECKS if isinstance(answer := found[name], Verdict)}
    verdicts = dict(sorted(verdicts.items(), key=lambda item: (*SEVERITIES, "pass").index(item[1].status)))
    reasons = {name: answer for name in CHECKS if isinstance(answer := found[name], str)}
    return Preflight(title, verdicts, reasons, list(_what_ran(ruling, program)))


def _steps(
    program: TrainingProgram, reference: TrainingProgram | Baseline | None, settings: Settings
) -> TrainingRuling:
    allow = [waiver for waiver in settings.allow if waiver in OF_TRAINING]
    if reference is not None:
        return compare(program, reference, settings._replace(allow=allow))
    try:
        return compare(program, None, settings._replace(allow=allow, splits_batch_norm=True))
    except NoTrainer:
        return compare(program, Against.ITSELF, settings._replace(allow=allow))


def _with_batch_norm(verdict: Verdict, ruling: TrainingRuling) -> Verdict:
    pair = ruling.pair
    if not (ruling.judged and pair.series.freezes_batch_norm and pair.ranks[0].setup.has_batch_norm):
        return verdict
    return replace(verdict, findings=[*verdict.findings, Label().finding("depends_on_split", NOTE, _FOR_EACH_PART)])


def _of_the_steps(title: str, ruling: TrainingRuling) -> Verdict:
    """What the run shows alone has a row of its own."""
    verdict = verdict_of(title, ruling._replace(points=ruling.points[: len(ruling.points) - len(ruling.alone)]))
    if not verdict:
        return verdict
    against, setup = ruling.pair.records.mode.against, ruling.pair.ranks[0].setup
    others = [
        *["on every rank"] * (len(ruling.pair.ranks) > 1),
        *["without compiling"] * setup.is_compiled,
        *["without checkpointing"] * (setup.recomputes and not ruling.pair.records.mode.sketches),
    ]
    where = " and ".join(others) if against is Against.ITSELF else f"as in {_REFERENCES[against]}"
    steps, used = counted(verdict.coverage.judged, "step"), verdict.coverage.budget_used
    return replace(verdict, reason=f"the same {steps} {where}, within {used:.0%} of the rounding budget")


def _resume(title: str, ruling: Resumed, allow: Sequence[str], *, is_told: bool) -> Verdict | str:
    """A script that was not told to resume need not."""
    waivers, life = tuple(waiver for waiver in allow if waiver in OF_A_RESUME), ruling.whole[0]
    verdict = resume_words.verdict_of(title, ruling, waivers, with_data=False)
    if life.steps and not (life.failure or life.obstacle or saves_in(ruling.whole)):
        return verdict.findings[0].message
    firsts = (resume.ranks[0].steps[0].weights for run in ruling.runs for resume in run[:1])
    starts_anew = Kind.RESTART in ruling.kinds or (Kind.WEIGHTS in ruling.kinds and life.steps[0].weights in firsts)
    starts_anew &= life.setup.trainer not in (HUGGING_FACE, LIGHTNING)  # those were handed their checkpoint
    if not is_told and (starts_anew or any(isinstance(point, NeedsAFlag) for point in ruling.points)):
        return "this command does not go on from a checkpoint; give --again the flags that make it do so"
    return verdict


def _data(points: Sequence[Point], steps: int, ranks: int) -> Verdict | str:
    """The other checks' runs have shown it."""
    if not steps:
        return "no step was seen"
    by_kind: dict[str, Finding] = {}
    for finding in sorted(
        (point for point in points if isinstance(point, Finding)),
        key=lambda finding: SEVERITIES.index(finding.severity),
    ):
        by_kind.setdefault(finding.kind, finding)
    scope = counted(steps, "step") + f" on {ranks} ranks" * (ranks > 1)
    hints = tuple(dict.fromkeys(str(point) for point in points if isinstance(point, Hint)))
    verdict = Verdict(
        DATA, [*by_kind.values()], StageCoverage(judged=steps, stages=("samples",), scope=(scope,)), DATA, hints
    )
    return replace(verdict, reason=f"no rank, worker or epoch repeats another in {scope}") if verdict else verdict


def _what_ran(ruling: TrainingRuling, program: TrainingProgram) -> Iterator[str]:
    traces = [traces[0] for run, traces in ruling.pair.records.traces.items() if run.side == CANDIDATE]
    ranks = program.launcher.processes
    for setup in [trace.setup for trace in traces if trace.setup.device][:1]:
        yield how_it_ran(setup) + f" on {ranks} ranks" * (ranks > 1)
    yield from dict.fromkeys(setting for trace in traces for setting in trace.shrunk)
    if not_run := dict.fromkeys(setting for trace in traces for setting in trace.not_run):
        yield f"could not run here: {', '.join(not_run)}"
