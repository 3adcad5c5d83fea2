"""`check_resume` and `assert_resume`: does a run take the same steps after a crash?"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from peat_lightning.checks.options import Choices, parse_choices
from peat_lightning.checks.resume.judging.losses import WAIVERS
from peat_lightning.checks.resume.judging.ruling import ResumeRuling, rule
from peat_lightning.checks.resume.judging.summary import verdict_of
from peat_lightning.checks.resume.runs import ResumeRunner
from peat_lightning.checks.resume.watching.trainers import train_in_a_new_process
from peat_lightning.checks.training.check import checked_timeout
from peat_lightning.checks.training.derived.hugging_face import is_trainer
from peat_lightning.checks.training.launching.command import run_script
from peat_lightning.checks.training.launching.ranks import Launcher, default_launcher, packed
from peat_lightning.ops.function import name_of
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.support.progress import progress_bar
from peat_lightning.support.threads import one_at_a_time
from peat_lightning.verdict.verdict import Verdict, asserting


@one_at_a_time
def check_resume(train: Any, *, processes: int = 1, allow: Choices = (), timeout: float = 600) -> Verdict:
    """Kills a run after a checkpoint, starts it in a new process, and names all that it lost.

        def train(folder):
            trainer = Trainer(callbacks=[ModelCheckpoint(folder, save_last=True)])
            trainer.fit(model, loader, ckpt_path="last")

        print(check_resume(train))

    Shuffling and dropout stay on. No file that you already had is changed.

    Args:
        train: A function that saves checkpoints in the folder that it is given, and goes on from one if it is there.
            Or a function of no arguments that runs a Lightning or a Hugging Face `Trainer`, or a Hugging Face
            `Trainer`. Those are resumed in that trainer's own way.
        processes: It runs in so many, as it would under `torchrun`.
        allow: `"random_state"`, `"same_samples"`, `"same_noise"` or `"same_order"`.
        timeout: The seconds after which a run that makes no forward or backward pass counts as hung.
    """
    processes, timeout = require_integer("processes", processes, 1), checked_timeout(timeout)
    home, kind = None, None
    if is_trainer(train):
        if processes != 1 or train.args.world_size > 1 or train.is_deepspeed_enabled or train.is_fsdp_enabled:
            raise PeatError(
                "a Trainer that is built already runs in one process; pass a function that builds and trains it"
            )
        name, train = f"{type(train).__name__} of {type(train.model).__name__}", partial(train_in_a_new_process, train)
    elif not callable(train) or hasattr(train, "named_parameters"):
        example = "lambda: trainer.fit(model)" if hasattr(train, "fit") else "lambda folder: train(...)"
        raise PeatError(f"train is a {type(train).__name__}; pass a function that trains, such as {example}")
    else:
        name, home, kind = name_of(train), train, _kind_of_folder(train)
    function = partial(_without_folder, train) if kind is None else partial(_with_folder, train, kind)
    waivers, sent = tuple(parse_choices("allow", allow, WAIVERS)), packed(function, home)
    with default_launcher(processes, timeout) as launcher:
        return verdict_of(name, ruling_on(sent, launcher, resumes_trainer=kind is None), waivers)


assert_resume = asserting(check_resume)


def ruling_on(train: bytes, launcher: Launcher, *, resumes_trainer: bool) -> ResumeRuling:
    with launcher.folder() as folder, progress_bar("Checking the resume"):
        return rule(ResumeRunner(train, folder, launcher, resumes_trainer=resumes_trainer))


def ruling_on_a_command(launcher: Launcher, again: Sequence[str] | None) -> ResumeRuling:
    """`again` are the flags that it gets after a death. With none, its Trainer is handed the checkpoint."""
    return ruling_on(packed(partial(_as_a_script, again or ())), launcher, resumes_trainer=again is None)


def _as_a_script(again: Sequence[str], folder: Path, is_resumed: bool) -> None:
    run_script(again if is_resumed else (), folder)


def _kind_of_folder(train: Callable[..., object]) -> type | None:
    """None if it can be called with no argument, and does not ask for a folder by name."""
    signature = inspect.signature(train)
    first = next(iter(signature.parameters.values()), None)
    is_named = first is not None and first.name == "folder" and first.kind is not first.KEYWORD_ONLY
    for arguments in (("folder",),) if is_named else ((), ("folder",)):
        try:
            signature.bind(*arguments)
        except TypeError as error:
            problem = error
        else:
            return None if not arguments else str if first and first.annotation in (str, "str") else Path
    raise PeatError(f"{name_of(train)} needs more arguments than a folder ({problem}); wrap it in a lambda")


def _with_folder(train: Callable[[Any], object], kind: type, folder: Path, _: bool) -> None:
    train(kind(folder))


def _without_folder(train: Callable[[], object], *_: object) -> None:
    train()
