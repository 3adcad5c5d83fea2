"""How a run's Triton kernels are launched, and what was seen of them."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from types import CodeType
from typing import NamedTuple

import torch

from peat_lightning.interpreter.pretence import as_cuda
from peat_lightning.support.torch_names import as_written


class Launch(NamedTuple):
    """What a GPU decides by itself, and we decide in its place."""

    #: Which of its distinct configurations each autotuner picks.
    config: int = 0
    #: Whether autotuners first time their configurations, as on a first call.
    tuning: bool = False
    #: Whether the interpreter runs a grid's last program first.
    reverse: bool = False


class Rejected(RuntimeError):
    """Triton's compiler would refuse this launch."""


class Uninterpretable(RuntimeError):
    """The interpreter cannot finish this launch, which says nothing about the kernel."""


class OutOfTime(Uninterpretable):
    pass


@dataclass
class Launches:
    launch: Launch = field(default_factory=Launch)
    #: On the clock of `time.monotonic`.
    deadline: float = math.inf
    #: The launches that were interpreted, and all their programs.
    count: int = 0
    programs: int = 0
    #: In words, the configurations of the autotuner that has the most, and whether any would time them.
    configs: list[str] = field(default_factory=list)
    would_tune: bool = False
    #: Each access outside the launch's tensors, and whether it was in the backward pass.
    strays: dict[str, bool] = field(default_factory=dict)
    lines: dict[CodeType, set[int]] = field(default_factory=dict)
    #: Whether a GPU would have done one of the products in TF32.
    has_tf32: bool = False


def can_interpret() -> bool:
    """Triton is only touched if the user's code has imported it. Releases before 3.6 cannot undo their own patches."""
    return "triton" in sys.modules and hasattr(import_module("triton.runtime.interpreter"), "_LangPatchScope")


@contextmanager
def launching(launches: Launches, *, pretend: bool) -> Iterator[None]:
    """With `pretend`, the user's code takes the CPU for a CUDA device."""
    with ExitStack() as inside:
        if can_interpret():
            from peat_lightning.interpreter.executing import executing
            from peat_lightning.interpreter.tuning import tuning

            inside.enter_context(executing(launches))
            inside.enter_context(tuning(launches))
        if pretend:
            inside.enter_context(as_cuda())
            inside.enter_context(as_written())
        yield


@contextmanager
def interpreted(config: int = 0, *, tuning: bool = False, reverse: bool = False, cuda: bool = True) -> Iterator[None]:
    """Runs Triton kernels on the CPU as a check does, for a reproducer or a script of your own.

        with interpreted():
            y = softmax(torch.randn(8, 100, device="cuda"))

    Each autotuner takes its `config`-th configuration, with `tuning` after timing them. `reverse` runs a grid's last
    program first. With `cuda`, and no GPU, the CPU stands in for one. An access outside a tensor raises `IndexError`.
    """
    import_module("triton")
    launches = Launches(Launch(config, tuning, reverse))
    with launching(launches, pretend=cuda and not torch.cuda.is_available()):
        yield
    if launches.strays:
        raise IndexError(next(iter(launches.strays)))
