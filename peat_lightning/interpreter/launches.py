"""How a run's Triton kernels are launched, and what was seen of them."""

import math
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple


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
