"""What a process of a run is asked, and the plain data that it leaves behind."""

import math
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from peat_lightning.checks.training.data.records import Fetch, Seen
from peat_lightning.checks.training.trace import USERS_FOLDER, Ending, Setup, name_for

ACCELERATE = "Accelerate"
#: What a step computes, in the order in which it does. Each average of the weights comes under its own name.
WEIGHTS, BUFFERS, LOSS, GRADIENT = "weights", "buffers", "loss", "gradient"


class RunConditions(NamedTuple):
    """How all the runs of one comparison differ from the user's own."""

    #: Whether a Trainer's epochs are cut short.
    shortens: bool = True
    #: Whether the generators are reset all the time, so that their state does not matter.
    has_fixed_seeds: bool = False
    #: Whether a new process gets the first one's seed. An unseeded process that is started anew has another.
    seeds_alike: bool = False
    #: Whether the runs go on for as long as a check can wait.
    goes_on: bool = False


class Stop(NamedTuple):
    #: The step that the checkpoint was written before, and the step in which the process dies.
    checkpoint: int
    death: int


class ResumeRun(NamedTuple):
    terms: RunConditions
    stops: tuple[Stop, ...] = ()
    #: How many steps it takes at most. The first whole run decides that for the others.
    steps: int | None = None
    #: Tells the repeats of a run apart.
    repeat: int = 0


class ResumePlan(NamedTuple):
    """Of one life: the processes between a start and a death."""

    folder: Path
    run: ResumeRun
    processes: int
    #: How many deaths came before it.
    deaths: int
    #: Whether we resume the Trainer, and what the lives before gave it and wrote.
    resumes_trainer: bool
    shrinks: bool = False
    first_argument: str | None = None
    checkpoint: str | None = None

    def path(self, rank: int, *key: object) -> Path:
        return self.folder / f"{rank}-{name_for(self.run, self.deaths, key)}"

    @property
    def users_folder(self) -> Path:
        return self.folder / USERS_FOLDER

    @property
    def first_step(self) -> int:
        """If it goes on from the last checkpoint."""
        return self.run.stops[self.deaths - 1].checkpoint if self.deaths else 0

    @property
    def stop(self) -> Stop | None:
        """In its own steps."""
        next_stop = self.run.stops[self.deaths : self.deaths + 1]
        return Stop(*(step - self.first_step for step in next_stop[0])) if next_stop else None


class Values(msgspec.Struct):
    """Some tensors' norm, and sums of their elements. Those are linear, so they tell the norm of a difference."""

    norm: float
    sums: list[float]
    #: The spacing of their dtype, and how many they are.
    step: float
    count: int

    def distance(self, other: "Values") -> float:
        """As a share of the norm. What overflowed in both is alike."""
        if not math.isfinite(self.norm) or not math.isfinite(other.norm):
            return math.inf if math.isfinite(self.norm) or math.isfinite(other.norm) else 0.0
        apart = max(math.dist(self.sums, other.sums), abs(self.norm - other.norm))
        return apart and apart / max(self.norm, other.norm)


class Update(msgspec.Struct):
    """What the optimizer has for one parameter, just before it steps."""

    #: The dtype and a digest of each entry of its state.
    state: dict[str, tuple[str, int]]
    settings: dict[str, Any]


class WeightCopyDigest(msgspec.Struct):
    """Tensors that look like the weights."""

    digest: int
    #: Whether the weights once had these very values, and whether an object that is named as an average keeps it.
    is_a_copy: bool
    has_keeper: bool
    #: One of the weights that it follows.
    follows: str
    #: Those of them that lie in the model.
    parameters: list[str]


class ResumeStep(msgspec.Struct):
    """All but what it computes is as it was at the step's start. Tensors are this rank's shards."""

    seen: Seen = msgspec.field(default_factory=Seen)
    #: Whether something was saved since the step before, and whether that held an optimizer's state.
    is_saved: bool = False
    is_saved_in_full: bool = False
    #: Its backward passes, and whether something was saved between two of them.
    backwards: int = 0
    is_saved_inside: bool = False
    weights: dict[str, int] = {}
    #: The number of elements, and a digest.
    buffers: dict[str, tuple[int, int]] = {}
    in_eval_mode: set[str] = set()
    frozen: set[str] = set()
    mirrors: dict[str, WeightCopyDigest] = {}
    #: Each scheduler's coming rates, or its own numbers if it follows a metric. Only at a checkpoint.
    schedules: dict[str, list[float]] = {}
    #: The loss scale, and the steps since it last changed.
    scale: tuple[float, int] | None = None
    #: Each generator's state, and those that the step drew from.
    generators: dict[str, int] = {}
    drawn: set[str] = set()
    #: The numbers in the user's own variables and objects, and a digest of each tensor there.
    variables: dict[str, float | str] = {}
    updates: dict[str, Update] = {}
    values: dict[str, Values] = {}


class Option(Enum):
    """What a Trainer was told that bears on a resume."""

    SAVES_NOTHING = "it saves no checkpoint"
    SAVES_ONLY_THE_MODEL = "it saves only the model"
    IGNORES_THE_DATA = "it does not skip the data that it has seen"
    EVALUATES_LATER = "it saves by steps, and evaluates by epochs"
    NO_CHECKPOINT = "it was given no checkpoint"


class ProcessTrace(Ending):
    steps: list[ResumeStep] = []
    has_ended: bool = False
    #: Whether it has read a checkpoint, or tried to.
    has_loaded: bool = False
    fetches: list[Fetch] = []
    setup: Setup = msgspec.field(default_factory=Setup)
    options: set[Option] = set()
    #: What the user's code told its Trainer to resume from, and the last checkpoint that the Trainer wrote.
    argument: str | None = None
    checkpoint: str | None = None
    #: How many steps the real epochs have, if they were cut short.
    real_epoch: int | None = None
    is_brought_forward: bool = False
    elements: int = 0
    #: The global generators that it drew from, and did not seed.
    unseeded: list[str] = []
