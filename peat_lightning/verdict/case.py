"""A case is one call to judge, with the way to the results under test. A kind of check only makes these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.choice import expect
from peat_lightning.budgets.expected import Expected
from peat_lightning.interpreter.launches import Launches
from peat_lightning.ops.call import Call, Results
from peat_lightning.profiler.context import Row
from peat_lightning.verdict.findings import UNNAMED, Label


class Breach(NamedTuple):
    """A broken promise that shows without any answer."""

    kind: str
    phase: str | None
    output: str | None
    message: str
    #: What `allow` would excuse it, if that is not its kind.
    waiver: str | None = None


@dataclass
class Outcome:
    """What one run gave."""

    #: Copies, made at once: no buffer is ever compared with itself.
    results: Results = field(default_factory=dict)
    breaches: list[Breach] = field(default_factory=list)
    #: Torch's flags that let its kernels work in a narrower format during the run, each with that format.
    flags: Mapping[str, str] = field(default_factory=dict)
    launches: Launches = field(default_factory=Launches)


class CannotJudge(Exception):
    """A case's `load` or `expect` raises it, with the reason. The verdict counts and names the case."""


class Reruns(Enum):
    #: It runs on any values; it has stored results, which may be held to another budget; or even that costs too much.
    ANY, SAME, NONE = auto(), auto(), auto()


#: From a call, and what its results should be like, to those results.
Run = Callable[[Call, Expected], Outcome]


@dataclass(frozen=True, eq=False)
class Case:
    #: Makes the call on demand, since keeping every one would take a recording's size in memory.
    load: Callable[[], Call]
    run: Run
    allowance: Allowance = field(default_factory=Allowance)
    label: Label = UNNAMED
    reruns: Reruns = Reruns.ANY
    expect: Callable[[Call, Allowance], Expected] = expect
    #: Its columns in a profile, and a way to the results of plain FP32, whose error is the paper's unit.
    columns: Row = field(default_factory=dict)
    in_fp32: Callable[[Call], Results] | None = None
    #: For values that we chose: a run of the reference itself, and each result's RMS in the call that was given.
    control: Run | None = None
    usual_sizes: Mapping[str, float] = field(default_factory=dict)
