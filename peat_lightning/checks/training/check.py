"""`check_training` and `assert_training`: does a training set-up take the same steps as the plain one?"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peat_lightning.checks.options import Choices, parse_choices
from peat_lightning.checks.training.concluding import Conclusion, obstacle_in
from peat_lightning.checks.training.from_trainer import FromTrainer, is_trainer
from peat_lightning.checks.training.ranks import packed
from peat_lightning.checks.training.runs import Runner, Runs
from peat_lightning.checks.training.trace import REFERENCE
from peat_lightning.checks.training.watching.side import Side, run_side
from peat_lightning.ops.function import name_of
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.support.progress import progress_bar
from peat_lightning.verdict.findings import Coverage
from peat_lightning.verdict.verdict import Verdict, asserting

WAIVERS = ("buffers", "tf32", "bf16", "fp16")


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

        check_training(trainer)
        check_training(train_sharded, reference=train_plainly, processes=2)

    Both sides get the same first weights, and run with dropout and shuffling off.

    Args:
        candidate: A function of no arguments that trains, or a Hugging Face `Trainer`, which stays untouched.
        reference: A function that trains in the plain way, on the same global batches. It runs several times.
            A `Trainer` needs none.
        processes: The candidate runs in so many, as it would under `torchrun`. The reference runs in this one.
        steps: How many optimizer steps are judged.
        allow: `"buffers"`, or a precision that the candidate may compute in: `"tf32"`, `"bf16"` or `"fp16"`.
        timeout: The seconds after which ranks that make no forward or backward pass count as hung.
    """
    settings = checked_settings(processes, steps, allow, timeout)
    if not is_trainer(candidate):
        candidate, reference = _function(candidate, "candidate"), _function(reference, REFERENCE)
        return compare(f"{name_of(candidate)} against {name_of(reference)}", candidate, reference, *settings)
    if processes > 1:
        raise PeatError(
            f"a Trainer that is built already cannot run in processes={processes}; "
            "pass a function that builds and trains it, and another as the reference"
        )
    with TemporaryDirectory(prefix="peat-") as folder:
        for tries_short in (True, False):  # some Trainers carry a short window over into the next epoch
            derived = FromTrainer(candidate, settings[1], Path(folder), derives=reference is None, short=tries_short)
            plain = derived.plain if reference is None else _function(reference, REFERENCE)
            verdict = compare(derived.title, derived.configured, plain, *settings)
            if not derived.misfits_short_window(verdict):
                break
        return derived.completed(verdict)


assert_training = asserting(check_training)


def checked_settings(
    processes: int, steps: int, allow: Choices, timeout: float
) -> tuple[int, int, Sequence[str], float]:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise PeatError(f"timeout={timeout!r} is not valid; give a number of seconds above 0")
    counts = require_integer("processes", processes, 1), require_integer("steps", steps, 1)
    return *counts, parse_choices("allow", allow, WAIVERS), timeout


def compare(
    title: str,
    candidate: Side,
    reference: Side,
    processes: int,
    steps: int,
    allow: Sequence[str],
    timeout: float,
    runner: Runner = run_side,
) -> Verdict:
    sent = packed(candidate) if processes > 1 else candidate
    with TemporaryDirectory(prefix="peat-") as folder, progress_bar("Checking the training"):
        runs = Runs(reference, Path(folder), steps, runner)
        if obstacle := obstacle_in(runs.reference, REFERENCE):
            return Verdict(title, [obstacle], Coverage(stages=()), title)
        verdict = Conclusion(title, runs, runs.candidate(sent, processes, timeout), allow).verdict()
    return replace(verdict, title=f"{title} on {processes} ranks") if processes > 1 else verdict


def _function(side: Any, name: str) -> Side:
    if side is None:
        raise PeatError(f"there is no {name}; pass {name}= a function of no arguments that trains")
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
