"""`peat preflight`, `peat check-training` and `peat check-resume`. Each takes a training command as it is typed."""

import json
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from peat_lightning.checks.options import parse_choices
from peat_lightning.checks.training import check as training
from peat_lightning.checks.training.baseline import Baseline, read_baseline, require_writable
from peat_lightning.checks.training.judging.summary import verdict_of
from peat_lightning.checks.training.launching.command import Command, run_script, words_of
from peat_lightning.checks.training.launching.launch import CommandLaunch, launched
from peat_lightning.checks.training.launching.ranks import Launcher, default_launcher
from peat_lightning.checks.training.running.runs import TrainingProgram
from peat_lightning.checks.training.shrinking.settings import MOST_RANKS
from peat_lightning.cli.check import EXIT_CODES, show
from peat_lightning.cli.outputs import Outputs, console
from peat_lightning.cli.request import Answer
from peat_lightning.support.messages import PeatError, format_bytes, require_integer
from peat_lightning.support.names import printable
from peat_lightning.support.progress import progress_bar
from peat_lightning.verdict.verdict import Verdict

#: It gets the command, and the reference if there is one.
Work = Callable[[TrainingProgram, TrainingProgram | Baseline | None], Answer]


@dataclass(frozen=True)
class Job:
    command: str
    reference: str | None
    processes: int
    timeout: float
    shrinks: bool
    shared: Path | None
    outputs: Outputs

    @property
    def title(self) -> str:
        return repr(self.command) + f" against {self.reference!r}" * (self.reference is not None)

    def run(self, work: Work) -> int:
        require_integer("processes", self.processes, 1)
        training.checked_timeout(self.timeout)
        reference: Command | TrainingProgram | Baseline | None
        command, reference = Command.of(self.command), None if self.reference is None else _reference(self.reference)
        if self.shared and not self.shared.is_dir():
            raise PeatError(f"--shared {str(self.shared)!r} is not a folder; give one that every node sees")
        shared = self.shared.resolve() if self.shared else Path.cwd() if command.may_span_nodes else None
        self.outputs.check()
        with ExitStack() as inside:
            inside.enter_context(_cleaning_up_when_ended())
            launch, launcher = self._start(command, self.processes, shared, inside)
            if launcher is None:
                answer = Answer(*launch.answer)  # type: ignore[union-attr]
            else:
                if isinstance(reference, Command):
                    other = self._start(reference, 1, shared, inside, is_second=True)[1]
                    assert other is not None  # only the leader starts it
                    reference = TrainingProgram(run_script, other)
                answer = work(TrainingProgram(run_script, launcher), reference)
                launch.tell_followers(answer) if launch else None
        show(answer, as_json=self.outputs.as_json)
        return EXIT_CODES[answer.status]

    def _start(
        self, command: Command, processes: int, shared: Path | None, inside: ExitStack, *, is_second: bool = False
    ) -> tuple[CommandLaunch | None, Launcher | None]:
        """A node that follows another has no launcher."""
        launch = None
        if command.is_our_own_python:
            launcher = inside.enter_context(default_launcher(processes, self.timeout, command.words[1:]))
        else:
            launch = inside.enter_context(launched(command, shared, is_second=is_second))
            with progress_bar("Launching"):
                if not (slots := launch.slots(self.timeout)):
                    return launch, None
            if len(slots) > 1 and processes not in (1, len(slots)):
                raise PeatError(f"the command starts {len(slots)} ranks itself; leave --processes {processes} out")
            launcher = Launcher(slots, max(len(slots), processes), self.timeout, shared)
        launcher.shrinks = self.shrinks
        is_on_a_laptop = self.shrinks and not (torch.accelerator.is_available() or shared or self.reference)
        if is_on_a_laptop and launcher.processes > MOST_RANKS:
            launcher.not_run = [f"{launcher.processes} ranks ({MOST_RANKS} ran)"]
            launcher.processes = MOST_RANKS
        return launch, launcher

    def answer(self, verdict: Verdict, *lines: str) -> Answer:
        if self.outputs.report:
            self.outputs.save(verdict.profile, verdict)
        return self.answer_with(verdict.status, verdict.to_dict(), "\n".join([str(verdict), *map(printable, lines)]))

    def answer_with(self, status: str, document: dict[str, Any], text: str) -> Answer:
        if self.outputs.as_json:
            return Answer(status, json.dumps(document | self.outputs.files, indent=2, default=str))
        return Answer(status, "\n".join([re.sub(r"(?<=\s)steps=(?=[),])", "--steps", text), *self.outputs.lines()]))


def _reference(text: str) -> Command | Baseline:
    """A lone word that names no script is a baseline's path."""
    path = Path(text).expanduser()
    is_a_path = path.suffix == ".peat" or (len(text) < 256 and path.is_file() and path.suffix != ".py")
    return read_baseline(path) if is_a_path else Command.of(text)


@contextmanager
def _cleaning_up_when_ended() -> Iterator[None]:
    """As a CI job's time limit ends it, or a closed terminal."""
    before = {
        signum: signal.signal(signum, lambda number, _: sys.exit(128 + number))
        for signum in (signal.SIGTERM, signal.SIGHUP)
    }
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)


def run_check_training(job: Job, steps: int, allow: Sequence[str], baseline: Path | None) -> int:
    settings = training.checked_settings(steps, allow)
    if baseline and job.reference is not None:
        raise PeatError("--save-baseline and --reference do not go together; save first, and then compare")
    require_writable(baseline) if baseline else None

    def work(program: TrainingProgram, reference: TrainingProgram | Baseline | None) -> Answer:
        if baseline is None:
            return job.answer(verdict_of(job.title, training.compare(program, reference, settings)))
        verdict = training.save(f"{job.title} against itself", program, baseline, settings)
        return job.answer(verdict, f"saved {baseline} ({format_bytes(baseline.stat().st_size)})")

    return job.run(work)


def run_check_resume(job: Job, again: str | None, allow: Sequence[str]) -> int:
    from peat_lightning.checks.resume.check import ruling_on_a_command
    from peat_lightning.checks.resume.judging import losses, summary

    waivers, flags = tuple(parse_choices("allow", allow, losses.WAIVERS)), words_of(again) if again else None
    return job.run(
        lambda program, _: job.answer(
            summary.verdict_of(job.title, ruling_on_a_command(program.launcher, flags), waivers)
        ),
    )


def run_preflight(job: Job, again: str | None, steps: int, allow: Sequence[str]) -> int:
    from peat_lightning.checks.preflight.check import WAIVERS, preflight
    from peat_lightning.checks.preflight.screen import document_of, screen_of

    settings = training.Settings(require_integer("steps", steps, 1), parse_choices("allow", allow, WAIVERS))
    flags = words_of(again) if again else None

    def work(program: TrainingProgram, reference: TrainingProgram | Baseline | None) -> Answer:
        result = preflight(job.command, program, reference, flags, settings)
        if job.outputs.report:
            from peat_lightning.report.html import write_summary

            write_summary(screen_of(result, 110), result.verdicts, job.outputs.report)
        return job.answer_with(result.status, document_of(result), screen_of(result, console().width))

    return job.run(work)
