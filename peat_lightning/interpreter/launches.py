"""How a run's Triton kernels are launched, and what was seen of them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, NamedTuple

from peat_lightning.interpreter.targets import TARGETS

if TYPE_CHECKING:
    from peat_lightning.interpreter.builds import Build


class Launch(NamedTuple):
    """What a GPU decides by itself, and we decide in its place."""

    #: Which of its distinct configurations each autotuner picks.
    config: int = 0
    #: Whether autotuners first time their configurations, as on a first call.
    tuning: bool = False
    #: Whether the interpreter runs a grid's last program first.
    reverse: bool = False
    #: Whether `tl.dot` keeps all of FP32, where NVIDIA's GPUs would cut its operands to TF32.
    ieee: bool = False


class Uninterpretable(RuntimeError):
    """The interpreter cannot finish this launch, which says nothing about the kernel."""


class Builds(NamedTuple):
    """Of one launch."""

    each: Sequence[Build]
    #: Whether its autotuner has other configurations, which may fit where these do not.
    has_others: bool = False


@dataclass
class Launches:
    launch: Launch = field(default_factory=Launch)
    #: A launch raises unless it compiles for one of these.
    targets: Sequence[str] = tuple(TARGETS)
    #: The masked loads, by their lines, whose undefined lanes get NaN and not zero.
    poisoned: Collection[str] = ()
    #: If it is a list, it gets each launch's builds. With `every_config`, an autotuner's launch has one for each.
    builds: list[Builds] | None = None
    every_config: bool = False
    #: The launches that were interpreted, and all their programs.
    count: int = 0
    programs: int = 0
    #: In words, the configurations of the autotuner that has the most, and whether any would time them.
    configs: list[str] = field(default_factory=list)
    would_tune: bool = False
    #: Whether a launch got a tensor that was made with no `device=`.
    has_met_the_host: bool = False
    #: Each access outside the launch's tensors, and whether it was in the backward pass.
    strays: dict[str, bool] = field(default_factory=dict)
    lines: dict[CodeType, set[int]] = field(default_factory=dict)
    #: The lines of the masked loads that left some lanes undefined.
    undefined: set[str] = field(default_factory=set)
    #: Whether one of the products was done in TF32.
    has_tf32: bool = False
