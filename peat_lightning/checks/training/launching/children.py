"""A run that starts the processes that train. Those would train unwatched to their end, and write where they like."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path
from traceback import walk_stack
from typing import Any, NoReturn

import torch

from peat_lightning.checks.training.launching.command import LAUNCHERS, is_python
from peat_lightning.checks.training.trace import Ending, Handover
from peat_lightning.step.outside_patches import everywhere
from peat_lightning.step.patching import around

_STARTS_PROCESSES = (
    "it starts processes of its own; pass the function that each of them runs, with processes=, or a torchrun command"
)
_LAUNCHING = ("accelerate.commands.launch", "deepspeed.launcher.runner", "deepspeed.launcher.launch")
_TRAINS = re.compile(rb"\.backward\(|\btrainer\.(fit|train)\(")


@contextmanager
def handing_over(ending: Ending, stop: Callable[[], NoReturn]) -> Iterator[None]:
    """The run ends there, and the check goes on with what it was about to start."""

    def refuse(*_: Any, **__: Any) -> None:
        ending.obstacle = _STARTS_PROCESSES
        stop()

    def start(start: Callable[..., None], *args: Any, **kwargs: Any) -> Any:
        words, environment = _words(args[1] if args[1:] else kwargs["args"]), dict(kwargs.get("env") or os.environ)
        is_a_rank = environment.get("LOCAL_RANK", os.environ.get("LOCAL_RANK")) != os.environ.get("LOCAL_RANK")
        if not (script := _script_in(words)) or not (is_a_rank or _trains(script)):
            return start(*args, **kwargs)
        ending.wants_ranks = int(environment.get("WORLD_SIZE", 1)) if is_a_rank else 0
        ending.obstacle = None if is_a_rank else _STARTS_PROCESSES
        if Path(shutil.which(words[0]) or "").parent == Path(sys.executable).parent:
            ending.handover = Handover(script, environment, str(Path(kwargs.get("cwd") or ".").resolve()))
        return stop()

    def run(run: Callable[..., int], command: str) -> int:
        return refuse() if (script := _script_in(_words(command))) and _trains(script) else run(command)  # type: ignore[func-returns-value, return-value]

    with (
        everywhere({torch.multiprocessing.start_processes: refuse, os.system: run}),
        around(subprocess.Popen, "__init__", start),
    ):
        yield


def _words(command: Any) -> list[str]:
    if not isinstance(command, str | bytes | os.PathLike):
        return [os.fsdecode(word) for word in command]
    try:
        return shlex.split(os.fsdecode(command))
    except ValueError:  # the shell will refuse it too
        return []


def _script_in(words: list[str]) -> list[str]:
    words = list(dropwhile(lambda word: not (is_python(word) or Path(word).name in LAUNCHERS), words))
    if not words or not is_python(words[0]):
        return words and [shutil.which(words[0]) or words[0], *words[1:]]
    script = list(dropwhile(lambda word: word.startswith("-") and word not in ("-m", "-c"), words[1:]))
    return [] if script[:1] == ["-c"] else script


def _trains(script: list[str]) -> bool:
    main = script[min(script[0] == "-m", len(script) - 1)]
    callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(inspect.currentframe()))
    is_launched = "cpuinfo" not in main and any(name in _LAUNCHING for name in callers)
    source = Path(f"{main.replace('.', '/')}.py" if script[0] == "-m" else main)
    return (
        is_launched or Path(main).name in LAUNCHERS or (source.is_file() and bool(_TRAINS.search(source.read_bytes())))
    )
