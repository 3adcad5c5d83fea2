"""From a ruling to its verdict, which says what really ran, what was seen, and what was not."""

from collections.abc import Iterator, Sequence

from peat_lightning.checks.resume.epochs import epochs_of, has_indices, samples_of
from peat_lightning.checks.resume.judging.data import seen_by
from peat_lightning.checks.resume.judging.losses import OF_CHANCE, Kind
from peat_lightning.checks.resume.judging.remedies import remedy_for
from peat_lightning.checks.resume.judging.resumes import Resume, averages_in
from peat_lightning.checks.resume.judging.ruling import ResumeRuling, saves_in
from peat_lightning.checks.resume.trace import ProcessTrace
from peat_lightning.checks.training.judging.points import Hint, LikelyCause, Point, Unseen
from peat_lightning.checks.training.judging.single_run import Alone, of_training, what_one_run_shows
from peat_lightning.checks.training.judging.summary import as_it_was_shrunk, fsdp_that_did_not_run, how_it_ran
from peat_lightning.support.messages import listing
from peat_lightning.verdict.coverage import StageCoverage
from peat_lightning.verdict.findings import NOTE, SEVERITIES, Finding
from peat_lightning.verdict.verdict import SAMPLES, Verdict

_STAGES = ("state", "samples", "loss", "gradient", "update")


def shown_alone(ruling: ResumeRuling, allow: Sequence[str]) -> list[Point]:
    life = ruling.whole[0]
    return list(what_one_run_shows(_alone(ruling.whole), allow)) if life.steps and not life.failure else []


def verdict_of(name: str, ruling: ResumeRuling, allow: tuple[str, ...], *, with_data: bool = True) -> Verdict:
    whole = ruling.whole
    points = [*_losses(ruling, allow), *ruling.points, *shown_alone(ruling, allow) * with_data]
    findings = sorted(
        (point for point in points if isinstance(point, Finding)),
        key=lambda finding: SEVERITIES.index(finding.severity),
    )
    hints = tuple(dict.fromkeys(str(point) for point in points if isinstance(point, Hint)))
    coverage, title, reason = StageCoverage(allowed=allow), name, ""
    if ruling.runs:
        failing = [run for run in ruling.runs if any(resume.lost for resume in run)]
        is_a_pass = all(finding.severity == NOTE for finding in findings)
        title = "resumed " + _joined(
            [*dict.fromkeys(map(_where, ruling.runs if is_a_pass else failing or ruling.runs))]
        )
        title = name if ruling.kinds == {Kind.RESTART} else title
        coverage = _coverage(ruling, allow, [str(point) for point in points if isinstance(point, Unseen)])
        reason = _sameness(ruling) * is_a_pass
    title += f" on {len(whole)} ranks" * (len(whole) > 1)
    verdict = Verdict(
        name,
        findings,
        coverage,
        title,
        hints,
        reason=reason,
        _drawings={SAMPLES: _samples(ruling)} if ruling.runs else {},
    )
    return as_it_was_shrunk(verdict, whole[:1])


def _joined(parts: Sequence[str]) -> str:
    return " and ".join(parts) if len(parts) < 3 else f"{', '.join(parts[:-1])}, and {parts[-1]}"


def _where(run: Sequence[Resume]) -> str:
    return f"at step {run[0].at}" if len(run) == 1 else f"at steps {run[0].at} and {run[1].at} in a row"


def _sameness(ruling: ResumeRuling) -> str:
    if ruling.lost:
        return "it loses only its random state"
    if ruling.spread_used is not None:
        return f"the same steps, within {ruling.spread_used:.0%} of the limit that the run's own spread sets"
    is_exact = all(resume.rounds_from is None for run in ruling.runs for resume in run)
    return "the same steps, bit for bit" if is_exact else "the same steps, but for rounding"


def _losses(ruling: ResumeRuling, allow: Sequence[str]) -> Iterator[Point]:
    """Each kind once, from the first resume that shows it."""
    told = set[Kind]()
    for run in ruling.runs:
        for resume, lost in ((each, lost) for each in run for lost in each.lost):
            if lost.kind not in told:
                told.add(lost.kind)
                message = "after a second resume, " * (resume is not run[0]) + f"{lost.kind.value[1]}: {lost.message}"
                cause = LikelyCause(lost.kind.key, message, remedy_for(lost.kind, resume.ranks[0]) or "")
                if lost.kind in OF_CHANCE and lost.kind.key in allow:
                    cause = LikelyCause(cause.kind, f"{message} (allowed)", severity=NOTE)
                elif lost.kind in OF_CHANCE:
                    cause = cause._replace(severity="imprecise", waivers=(cause.kind,))
                yield from cause.points([lost.name], resume.at)


def _alone(whole: Sequence[ProcessTrace]) -> Alone:
    steps, first_ranks_steps = [[step.seen for step in life.steps] for life in whole], whole[0].steps
    moved = {
        name
        for life in whole
        for step in life.steps
        for name, digest in step.weights.items()
        if life.steps[0].weights.get(name, digest) != digest
    }
    idle = (
        [
            name
            for name in first_ranks_steps[-1].weights
            if name not in moved and any(name in step.weights.keys() - step.frozen for step in first_ranks_steps)
        ]
        if moved
        else []
    )
    held = {name for step in first_ranks_steps for name in step.updates}
    has_masters = not held & first_ranks_steps[-1].weights.keys()
    unheld = [name for name in idle if name not in held and not has_masters]
    fetches = [of_training(life.fetches, seen) for life, seen in zip(whole, steps, strict=True)]
    return Alone(steps, fetches, whole[0].setup, unheld, [name for name in idle if name not in unheld])


def _coverage(ruling: ResumeRuling, allow: tuple[str, ...], unseen: Sequence[str]) -> StageCoverage:
    life, resumes = ruling.whole[0], [resume for run in ruling.runs for resume in run]
    starts, averages = epochs_of(seen_by(ruling.whole)).starts, averages_in(life)
    last = life.steps[-1]
    tried = {
        "inside an epoch": any(resume.at not in starts for resume in resumes),
        "at an epoch's end": any(resume.at and resume.at in starts for resume in resumes),
        "twice in a row": any(len(run) > 1 for run in ruling.runs),
    }
    scope = [
        f"{len(life.steps)} steps of {len(last.weights)} parameters and {len(last.buffers)} buffers",
        *[f"the average {listing(averages, most=2)}"] * bool(averages),
        *[f"from checkpoints {_joined([where for where, holds in tried.items() if holds])}"] * any(tried.values()),
        how_it_ran(life.setup),
        *[f"epochs were cut from {life.real_epoch} steps"] * bool(life.real_epoch),
        *["checkpoints were brought forward"] * life.is_brought_forward,
        *["it has no seed, so the check seeded it" + " alike at each start" * ruling.terms.seeds_alike]
        * bool(life.unseeded),
    ]
    gaps = [
        f"a resume {where} (no checkpoint came there in these steps)"
        for where, holds in tried.items()
        if not holds and where != "twice in a row"
    ]
    gaps += ["a second resume (it saved only once in these steps)"] * (len(saves_in(ruling.whole)) < 2)
    gaps += [
        f"the numbers after step {resume.rounds_from} (the new process rounds otherwise)"
        for resume in resumes
        if resume.rounds_from is not None
    ][:1]
    if ruling.counters and not ruling.lost and (not life.has_ended or life.real_epoch):
        gaps.append(f"what these counts decide later ({', '.join(ruling.counters[:3])})")
    return StageCoverage(
        calls=len(resumes),
        judged=len(resumes),
        layers=len(last.weights),
        device=life.setup.device,
        allowed=allow,
        budget_used=ruling.spread_used or 0.0,
        stages=_STAGES,
        scope=tuple(scope),
        left_out=(*fsdp_that_did_not_run(life.setup), *unseen, *gaps),
    )


def _samples(ruling: ResumeRuling) -> dict[str, list[tuple[int, int]]]:
    """For each run, a step and a sample's number. Samples are numbered as the whole run first saw them."""
    runs = {"the whole run": (0, seen_by(ruling.whole))}
    runs |= {f"resumed {_where(run)}": (run[-1].at, seen_by(run[-1].ranks)) for run in ruling.runs}
    by_index, numbers = all(has_indices(steps) for _, steps in runs.values()), dict[int, int]()
    return {
        name: [
            (step, numbers.setdefault(sample, len(numbers)))
            for step, samples in enumerate(samples_of(steps, by_index=by_index), start=at)
            for sample in samples
        ]
        for name, (at, steps) in runs.items()
    }
