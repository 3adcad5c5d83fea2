"""Makes a run: a fresh process for each of its lives, each of which but the last is killed in the middle of a step."""

import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

import cloudpickle
import torch

from peat_lightning.checks.resume.trace import ProcessTrace, ResumePlan, ResumeRun
from peat_lightning.checks.resume.watching.tracer import ResumeTracer
from peat_lightning.checks.resume.watching.trainers import in_trainers
from peat_lightning.checks.training.data.fetching import Fetching, Seeding
from peat_lightning.checks.training.launching.ranks import Launcher
from peat_lightning.checks.training.launching.servers import read_on_import, slow_imports
from peat_lightning.checks.training.running.side import contained, note_failure, to_its_end
from peat_lightning.checks.training.trace import save_trace
from peat_lightning.step.files.overlay import Overlay
from peat_lightning.step.files.protecting import await_writers
from peat_lightning.step.generators import global_generators, reseed, without_entropy
from peat_lightning.support.progress import doing

#: It gets the folder for its checkpoints, and whether it has died before.
Train = Callable[[Path, bool], object]
#: A run's lives, each with its ranks.
Lives = list[list[ProcessTrace]]
_SEED, _MOST_HANDOVERS = 7919, 4


class ResumeRunner:
    def __init__(self, train: bytes, folder: Path, launcher: Launcher, *, resumes_trainer: bool) -> None:
        self._train, self._folder, self._launcher, self._resumes_trainer = train, folder, launcher, resumes_trainer
        self._known: dict[ResumeRun, Lives] = {}

    def __call__(self, run: ResumeRun) -> Lives:
        if run not in self._known:
            for _ in range(_MOST_HANDOVERS):
                if not self._launcher.follows((lives := self._record(run))[0][0]):
                    break
            self._known[run] = lives
        return self._known[run]

    def _record(self, run: ResumeRun) -> Lives:
        """The lives share one view of the files, as they would share a disk."""
        plan, lives = (
            ResumePlan(self._folder, run, self._launcher.processes, 0, self._resumes_trainer, self._launcher.shrinks),
            Lives(),
        )
        plan.users_folder.mkdir()
        try:
            for deaths in range(len(run.stops) + 1):
                plan = plan._replace(deaths=deaths)
                doing(
                    f"from step {plan.first_step} to " + (f"step {run.stops[deaths].death}" if plan.stop else "the end")
                )
                self._prepare([__name__])
                work, patience = partial(run_life, self._train, plan), self._launcher.timeout / 2
                lives.append(ranks := self._launcher.run(work, plan, ProcessTrace, patience, generation=min(deaths, 1)))
                if ranks[0].failure or ranks[0].obstacle or ranks[0].has_ended or ranks[0].wants_ranks:
                    break
                plan = plan._replace(
                    first_argument=lives[0][0].argument, checkpoint=ranks[0].checkpoint or plan.checkpoint
                )
            self._prepare(lives[0][0].imports)
        finally:
            _overlay_of(plan).end_run()
            shutil.rmtree(plan.users_folder, ignore_errors=True)
        return lives

    def _prepare(self, imports: list[str]) -> None:
        for generation in (0, 1):
            self._launcher.prepare(imports, generation=generation)


def _overlay_of(plan: ResumePlan) -> Overlay:
    return Overlay(plan.folder / "files")


def run_life(sent: bytes, plan: ResumePlan, rank: int, on_progress: Callable[[], object]) -> None:
    """It never unwinds, since a job that is preempted runs no `finally` and no exit handler."""
    life, overlay, threads = ProcessTrace(rank), _overlay_of(plan), set(threading.enumerate())
    variables = read_on_import()
    fetching = Fetching(
        plan.path(rank, "fetches"), Seeding.CONSTANT if plan.run.terms.has_fixed_seeds else Seeding.AS_WRITTEN
    )

    def on_pass() -> None:
        overlay.training_begins()
        on_progress()

    def end() -> NoReturn:
        await_writers(threads)  # a checkpoint may be saved in the background
        life.fetches, life.imports = fetching.noted(), slow_imports(variables)
        save_trace(life, plan)
        while True:  # the other ranks may still need this one. The check kills them all
            threading.Event().wait()

    tracer, seed = (
        ResumeTracer(plan, life, on_pass, end),
        _SEED * (1 + plan.deaths * (not plan.run.terms.seeds_alike)) + rank,
    )
    with ExitStack() as inside:
        inside.enter_context(contained(life, plan, overlay, end))
        inside.enter_context(in_trainers(tracer))
        inside.enter_context(fetching.watching())
        try:
            reseed(global_generators().values(), 0)  # what its module makes on import belongs to the function
            train = cloudpickle.loads(sent)
            reseed(global_generators().values(), seed)
            torch.manual_seed(seed)
            inside.enter_context(without_entropy(seed))
            inside.enter_context(tracer.standing_in())
            to_its_end(partial(train, plan.users_folder, plan.deaths > 0))
            tracer.end_step()
            life.has_ended = True
        except Exception as error:
            tracer.end_step()
            note_failure(life, error)
        end()
