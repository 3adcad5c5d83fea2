"""`campaign`: trains once for each fault and seed, and says what came of each run."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from itertools import count, islice
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash
from filelock import FileLock, Timeout

from peat_lightning.campaigns.outcomes import CleanRuns
from peat_lightning.campaigns.report import summary_of, write_campaign_report
from peat_lightning.campaigns.running import Train, run_job
from peat_lightning.campaigns.store import GOLDEN, CampaignJob, Record, claim
from peat_lightning.faults.fault import Fault
from peat_lightning.profiler.csv_files import write_csv
from peat_lightning.support.messages import PeatError, listing, log, require_integer, warn
from peat_lightning.support.names import slug

#: Fewer clean runs have no spread to speak of.
LEAST_CLEAN_RUNS = 3


def campaign(
    train: Train,
    faults: Fault | Iterable[Fault] | Mapping[str, Fault],
    path: str | PathLike[str],
    *,
    seeds: int | Sequence[int] = 3,
    clean_runs: int = LEAST_CLEAN_RUNS,
    guard: bool = False,
) -> pd.DataFrame:
    """Returns a row for each fault and seed, with its `outcome`. `path` also gets `campaign.csv` and `report.html`.

    Finished runs are kept in `path`, so the same call goes on after an interruption. Processes that make the same
    call, as under `torchrun`, share the runs out, and each returns the whole table.

    Args:
        train: `train(callbacks, seed)` seeds everything, and trains a new model with all of those callbacks, in a
            Trainer or through `attach`. It may return final metrics as a dict.
        faults: One for each run. A dict's keys name the runs' folders.
        path: The campaign's folder.
        seeds: How many seeds each fault is run with, or which.
        clean_runs: The least number of clean seeds. More give a narrower band, and so show smaller harm.
        guard: Make every run a second time with a `Guard`. The table gains `guarded_outcome` and `guard_action`.
    """
    if not callable(train):
        raise PeatError(f"train={train!r} is not a function; give one that takes the callbacks and a seed")
    named, folder, struck_seeds = _named(faults), Path(path).expanduser().absolute(), _seeds(seeds)
    spare = (seed for seed in count() if seed not in struck_seeds)
    more = islice(spare, max(require_integer("clean_runs", clean_runs, LEAST_CLEAN_RUNS) - len(struck_seeds), 0))
    clean = [CampaignJob(folder / f"seed{seed}" / GOLDEN, seed) for seed in (*struck_seeds, *more)]
    faulty = [CampaignJob(folder / f"seed{seed}" / name, seed, named[name]) for name in named for seed in struck_seeds]
    claim(folder)
    guarded_clean, guarded = ([job.guarded() for job in jobs if guard] for jobs in (clean, faulty))
    worker = _Worker(train, [*clean, *faulty, *guarded_clean, *guarded])
    goldens = {job.seed: record for job, record in zip(clean, worker.finish(clean), strict=True)}
    runs, band = worker.finish(faulty), CleanRuns(list(goldens.values()))
    table = pd.DataFrame(_row(job, run, goldens[job.seed], band) for job, run in zip(faulty, runs, strict=True))
    table = table.astype({"step": "Int64", "bit": "Int64"})
    watched, saved = worker.finish(guarded_clean), worker.finish(guarded)
    if guard:
        outcomes = [band.outcome(run, goldens[job.seed]) for job, run in zip(guarded, saved, strict=True)]
        table.insert(table.columns.get_loc("outcome") + 1, "guarded_outcome", outcomes)
        table["guard_action"] = [
            ", ".join(dict.fromkeys(action for _, action in run.incidents)) or None for run in saved
        ]
    _warn_of_gaps(band, [job for job, run in zip(faulty, runs, strict=True) if _strays_early(run, goldens[job.seed])])
    with FileLock(folder / "locks" / "campaign"):
        write_csv(table, folder / "campaign.csv")
        write_campaign_report(table, runs, band, watched, folder / "report.html")
    log.info(f"{' '.join(list(summary_of(table, band))[:-1])} The report is {folder / 'report.html'}")
    return table


class _Worker:
    def __init__(self, train: Train, jobs: Sequence[CampaignJob]) -> None:
        self._train, self._total = train, len(jobs)
        self._waiting = [job for job in jobs if job.load() is None]
        self._unchecked = [job.fault for job in self._waiting if job.fault]
        self._start, self._done_before = time.monotonic(), self._total - len(self._waiting)
        if self._done_before:
            log.info(f"{self._done_before} of the campaign's {self._total} runs are finished already")

    def finish(self, jobs: Sequence[CampaignJob]) -> list[Record]:
        """First takes the runs that no other process has, and then waits for the rest, or takes them over."""
        for patience in (0, -1):
            for job in (job for job in jobs if job in self._waiting):
                try:
                    lock = job.lock.acquire(timeout=patience)
                except Timeout:
                    continue
                with lock:
                    if job.load() is None:
                        job.save(run_job(self._train, job, self._unchecked))
                        self._unchecked = []
                        self._announce(job)
        return [record for job in jobs if (record := job.load())]

    def _announce(self, job: CampaignJob) -> None:
        """In lines, since the trainer may have a progress bar of its own."""
        self._waiting = [other for other in self._waiting if not other.is_finished]
        done = self._total - len(self._waiting)
        pace = (time.monotonic() - self._start) / (done - self._done_before)
        left = timedelta(seconds=round(pace * len(self._waiting)))
        which = f"{job.description or 'clean'}, seed {job.seed}{', guarded' * job.is_guarded}"
        log.info(f"run {done} of {self._total}, {left} left: {which}")


def _named(faults: Any) -> dict[str, Fault]:
    """By what they are, so that adding or reordering faults keeps the finished runs."""
    given = faults.values() if isinstance(faults, Mapping) else faults
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or not all(isinstance(fault, Fault) for fault in listed):
        raise PeatError(f"faults={faults!r:.200} is not valid; give one Fault or more, as random_faults returns")
    if isinstance(faults, Mapping):
        if GOLDEN in faults:
            raise PeatError(f"{GOLDEN!r} names the clean runs; give that fault another name")
        return {slug(str(name)): fault for name, fault in faults.items()}
    seen: Counter[str] = Counter()
    named = {}
    for fault in listed:
        seen[text := repr(fault)] += 1
        named[xxhash.xxh3_64_hexdigest(f"{text} {seen[text]}".encode())[:12]] = fault
    return named


def _seeds(seeds: int | Sequence[int]) -> list[int]:
    if not isinstance(seeds, Sequence) or not seeds:
        return list(range(require_integer("seeds", seeds, 1)))
    return list(dict.fromkeys(require_integer("seeds", seed, 0) for seed in seeds))


def _row(job: CampaignJob, run: Record, golden: Record, band: CleanRuns) -> dict[str, Any]:
    assert job.fault is not None
    fault, strike = job.fault, run.strike
    row = {
        "name": job.folder.name,
        "fault": run.fault,
        "seed": job.seed,
        "outcome": band.outcome(run, golden),
        "step": run.fired_at,
        "layer": strike.get("layer", fault.layers if isinstance(fault.layers, str) else None),
        **{name: strike.get(name, getattr(fault, name)) for name in ("phase", "operand", "bit")},
        "index": tuple(strike["index"]) if strike else None,
        **{name: strike.get(name, float("nan")) for name in ("old", "new")},
        **band.signs(run)._asdict(),
        "crash": run.crash,
    }
    return row | {f"final_{name}" if name in row else name: value for name, value in run.metrics.items()}


def _strays_early(run: Record, golden: Record) -> bool:
    before = run.steps.index(run.fired_at) if run.fired_at in run.steps else len(run.steps)
    return repr(run.loss[:before]) != repr(golden.loss[:before])


def _warn_of_gaps(band: CleanRuns, strays: Sequence[CampaignJob]) -> None:
    if strays:
        warn(
            f"{len(strays)} runs ({listing((job.folder.name for job in strays), most=2)}) left their clean run before "
            "the fault fired, so they cannot be found masked; have train seed everything and use deterministic "
            "kernels, and give a changed train a new path"
        )
    if not band.has_losses:
        warn("no loss was seen, since train calls backward() on no single number; only its metrics were judged")
    if not band.metrics:
        log.info("train returns no metrics, so no run can be found to have low test accuracy")
