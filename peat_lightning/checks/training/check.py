"""`check_training` and `assert_training`: does a training set-up take the same steps as the plain one?"""

import inspect
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from peat_lightning.checks.options import Choices, parse_choices
from peat_lightning.checks.training.derived.hugging_face import is_trainer, train_a_copy
from peat_lightning.checks.training.judging.records import WAIVERS, Missing, Records
from peat_lightning.checks.training.judging.ruling import rule
from peat_lightning.checks.training.judging.words import verdict_of
from peat_lightning.checks.training.running.ranks import Launcher
from peat_lightning.checks.training.running.runs import Recorder
from peat_lightning.checks.training.running.servers import serving
from peat_lightning.checks.training.running.side import Side
from peat_lightning.checks.training.trace import CANDIDATE, REFERENCE
from peat_lightning.ops.function import name_of
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.support.progress import progress_bar
from peat_lightning.verdict.verdict import Verdict, asserting


def check_training(
    candidate: Any,
    *,
    reference: Side | None = None,
    processes: int = 1,
    steps: int = 3,
    allow: Choices = (),
    timeout: float = 600,
) -> Verdict:
    """Runs two training set-ups for a few steps, and judges each parameter's gradient and update, and each buffer.

        check_training(train)  # which runs a Lightning or a Hugging Face Trainer
        check_training(train_sharded, reference=train_plainly, processes=2)

    It also compares their first weights, dropout, schedules and averages. No file that you already had is changed.

    Args:
        candidate: A function of no arguments that trains, or a Hugging Face `Trainer`, which stays untouched.
        reference: A function that trains in the plain way, on the same global batches. It runs several times.
            None is needed if the candidate is a `Trainer`, or runs one.
        processes: The candidate runs in so many, as it would under `torchrun`. The reference runs in this one.
        steps: How many optimizer steps are judged.
        allow: `"batch_norm"`, `"buffers"`, `"lost_updates"`, `"short_window"`, `"uneven_labels"`, `"same_samples"`,
            `"same_noise"`, `"same_order"`, or a precision that the candidate may use: `"tf32"`, `"bf16"` or `"fp16"`.
        timeout: The seconds after which ranks that make no forward or backward pass count as hung.
    """
    settings = checked_settings(processes, steps, allow, timeout)
    if is_trainer(candidate) and processes > 1:
        raise PeatError(
            f"a Trainer that is built already cannot run in processes={processes}; "
            "pass a function that builds and trains it"
        )
    if is_trainer(candidate):
        title, candidate = (
            f"{type(candidate).__name__} of {type(candidate.model).__name__}",
            partial(train_a_copy, candidate),
        )
    else:
        title = name_of(_function(candidate, CANDIDATE))
    if reference is not None:
        title += f" against {name_of(_function(reference, REFERENCE))}"
    return compare(title, candidate, reference, settings)


assert_training = asserting(check_training)


class Settings(NamedTuple):
    processes: int
    steps: int
    allow: Sequence[str]
    timeout: float


def checked_settings(processes: int, steps: int, allow: Choices, timeout: float) -> Settings:
    counts = require_integer("processes", processes, 1), require_integer("steps", steps, 1)
    return Settings(*counts, parse_choices("allow", allow, WAIVERS), checked_timeout(timeout))


def checked_timeout(timeout: float) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise PeatError(f"timeout={timeout!r} is not valid; give a number of seconds above 0")
    return timeout


def compare(
    title: str, candidate: Side, reference: Side | None, settings: Settings, *, are_scripts: bool = False
) -> Verdict:
    """The judge is asked again after each run that it lacked, so no run is made that the verdict does not need."""
    with TemporaryDirectory(prefix="peat-") as folder, serving() as servers, progress_bar("Checking the training"):
        launcher = Launcher(servers, settings.processes, settings.timeout)
        recorder = Recorder(candidate, reference, Path(folder).resolve(), launcher, are_scripts=are_scripts)
        records = Records({}, settings.steps, tuple(settings.allow), reference is None, settings.processes > 1)
        while True:
            try:
                return verdict_of(title, rule(records))
            except Missing as missing:
                run = missing.run
            records = records.with_traces(run, recorder.record(run))


def _function(side: Any, name: str) -> Side:
    if not callable(side) or hasattr(side, "named_parameters"):
        example = "lambda: trainer.fit(model)" if hasattr(side, "fit") else "lambda: train(...)"
        raise PeatError(f"the {name} is a {type(side).__name__}; pass a function that trains, such as {example}")
    try:
        inspect.signature(side).bind()
    except TypeError as error:
        raise PeatError(f"the {name}, {name_of(side)}, needs arguments ({error}); wrap it in a lambda") from None
    except ValueError:  # it has no signature to read
        pass
    return side
