"""One run of a campaign. Whatever a fault makes of it, it ends in a record."""

import faulthandler
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from peat_lightning.campaigns.callback import CampaignCallback
from peat_lightning.campaigns.store import CampaignJob, Record
from peat_lightning.faults.fault import Fault
from peat_lightning.step.patching import restored
from peat_lightning.support.messages import PeatError, PeatWarning, RunStopped, log, one_line
from peat_lightning.trainers.guard import Guard
from peat_lightning.trainers.peat_callback import PEATCallback
from peat_lightning.verdict.crashes import supervised

Train = Callable[[list[Any], int], Mapping[str, Any] | None]
#: Only the first step and the strike are scored.
_NEVER_AGAIN = 2**62
#: By these a trainer would take torchrun's processes for one run's.
_LAUNCHERS = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def run_job(train: Train, job: CampaignJob, faults_to_come: Sequence[Fault]) -> Record:
    record = Record(job.description)
    if job.fault and job.last_words.is_file() and (words := job.last_words.read_text("utf-8", "replace")):
        record.crash = words.splitlines()[0]  # it killed the process that last ran it
        return record
    job.clear()
    injector = job.fault and PEATCallback(job.fault, seed=job.seed, every=_NEVER_AGAIN, log_dir=job.folder / "strike")
    guard = Guard(job.folder / "guard") if job.is_guarded else None
    callbacks = [CampaignCallback(job.folder, record, faults_to_come), *filter(None, [injector, guard])]
    try:
        with _alone(), _quiet(), _noting_fatal_signals(job):
            subject = f"{job.description or 'a clean run'}, seed {job.seed}"
            returned = supervised(subject, lambda: train(callbacks, job.seed))
    except (Exception, SystemExit) as error:
        is_misuse = isinstance(error, PeatError) and not isinstance(error, RunStopped)
        if job.fault is None or is_misuse or _is_interruption(error):
            raise
        record.crash = one_line(error)[:300]
    else:
        record.metrics = _numbers(returned)
        if not record.steps:
            raise PeatError("train took no step with the callbacks; pass all of them to the trainer, or to attach")
    if guard:
        record.incidents, record.trips = guard.incidents[["cause", "action"]].to_numpy().tolist(), guard.counts.trips
    if injector and len(strikes := injector.strikes):
        first = strikes.iloc[0]
        record.strike = {name: first[name] for name in ("layer", "phase", "operand", "index")}
        record.strike |= {"bit": None if first.isna()["bit"] else int(first["bit"])}
        record.strike |= {name: float(first[name]) for name in ("old", "new")}
    return record


def _numbers(returned: object) -> dict[str, float]:
    if not isinstance(returned, Mapping | None):
        raise PeatError(f"train returned a {type(returned).__name__}; return a dict of final metrics, or None")
    try:
        return {str(name): float(value) for name, value in (returned or {}).items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise PeatError(f"train returned a metric that is not one number ({error}); leave it out") from None


def _is_interruption(error: BaseException) -> bool:
    """Lightning turns Ctrl-C and SIGTERM into exits."""
    return isinstance(error.__context__, KeyboardInterrupt) or type(error).__name__ == "SIGTERMException"


@contextmanager
def _alone() -> Iterator[None]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    with restored(os.environ):
        if (count := torch.cuda.device_count()) > 1 and not torch.cuda.is_initialized():
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible[int(os.environ["LOCAL_RANK"]) % count]
        for name in _LAUNCHERS:
            os.environ.pop(name, None)
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """The outcomes say what these notices and warnings would."""
    with warnings.catch_warnings(), ExitStack() as restore:
        warnings.filterwarnings("ignore", "(?s).*( never fired|the loss is )", PeatWarning)
        restore.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        yield


@contextmanager
def _noting_fatal_signals(job: CampaignJob) -> Iterator[None]:
    was_enabled = faulthandler.is_enabled()
    with job.last_words.open("w") as file:
        faulthandler.enable(file)
        try:
            yield
        finally:
            faulthandler.disable()
            with suppress(AttributeError, OSError, RuntimeError, ValueError):  # there may be no real stderr
                if was_enabled:
                    faulthandler.enable(sys.__stderr__)  # type: ignore[arg-type]
    job.last_words.unlink()
