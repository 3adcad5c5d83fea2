"""What one run of a side is asked, and the plain data that it leaves behind."""

import math
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor

from peat_lightning.checks.training.data.records import Fetch, Seen
from peat_lightning.step.determinism import Randomness

#: The gradient before clipping, the gradient that the optimizer reads, the weights after the step, and the buffers.
GRADIENT, READ, UPDATE, BUFFER = STAGES = "gradient", "optimizer's gradient", "update", "buffer"
REFERENCE, CANDIDATE = "reference", "candidate"
#: What a derived check adds to a step's own batches.
UNEVEN, SHORT = "uneven label counts", "a short last window"
#: Sketches of the inputs of each model, of its first layer, and of the first layer in each micro-batch alone. One of
#: those is the same under any wrapper.
PLACES = ("model", "layer", "first")
#: For each row of the last layer that has a gradient: its micro-batch, that gradient's norm, and a sketch of the row.
HEAD = "head"
LIGHTNING, HUGGING_FACE = "Lightning", "Hugging Face"
#: In a check's folder, the one that is empty at the start of each run, for the user's checkpoints.
USERS_FOLDER = "checkpoints"
PIPELINE = "a pipeline schedule"


class Noise(NamedTuple):
    """Moves each module's output and gradient, as other roundings would."""

    seed: int
    #: In steps of the tensor's dtype, or in `least_step` if that is larger. The sign turns every draw around.
    size: float = 1.0
    least_step: float = 0.0


class Series(NamedTuple):
    """The terms on which runs are compared with one run of the reference."""

    steps: int
    #: Whether dropout and shuffling stay on.
    is_as_written: bool
    freezes_batch_norm: bool = False
    triggers: tuple[str, ...] = ()


class Purpose(Enum):
    JUDGED = "its steps"
    ROUNDING = "other roundings"
    UNCHANGED = "once more"
    OTHER_DRAWS = "other random numbers"
    OTHER_SEED = "another seed"
    COUPLING = "whether its loss compares samples"
    PACKING = "whether packed documents see each other"
    BATCHES = "its first batches"
    FIRST_BATCH = "the model's promises"
    #: Nothing of ours is in it, so that what it raises is its own.
    UNWATCHED = "unwatched"


class TrainingRun(NamedTuple):
    series: Series
    side: str
    purpose: Purpose = Purpose.JUDGED
    noise: Noise | None = None

    @property
    def is_the_reference(self) -> bool:
        return (self.side, self.purpose) == (REFERENCE, Purpose.JUDGED)

    @property
    def reference(self) -> "TrainingRun":
        return TrainingRun(self.series, REFERENCE)


class Against(Enum):
    GIVEN = "a reference of the user's"
    DERIVED = "the plain run of its Trainer"
    ITSELF = "itself, with no compiling and no checkpointing"
    STORED = "a baseline"


class Mode(NamedTuple):
    """How a whole check compares."""

    against: Against = Against.GIVEN
    #: Whether tensors are sketched and not stored, and whether the reference runs on the candidate's ranks.
    sketches: bool = False
    shares_ranks: bool = False
    #: Whether the reference is to become a baseline.
    saves: bool = False


class TrainingPlan(NamedTuple):
    folder: Path
    run: TrainingRun
    mode: Mode = Mode()
    #: On how many ranks the candidate runs, and this run.
    processes: int = 1
    ranks: int = 1
    most_scale: float = math.inf
    #: Whether it runs in the user's own process, where what it changes must be put back.
    is_borrowed: bool = False
    shrinks: bool = False

    @property
    def derives(self) -> bool:
        return self.mode.against is Against.DERIVED

    def path(self, rank: int, *key: object) -> Path:
        return self.folder / f"{rank}-{name_for(self.run, key)}"

    def tensor_path(self, *key: object) -> Path:
        """Of a tensor of the reference's. Only those of the latest series are kept."""
        return self.folder / "reference" / name_for(key)

    @property
    def batches_path(self) -> Path:
        return self.folder / name_for("batches", self.run.series.steps, self.run.series.triggers)

    @property
    def reference(self) -> "TrainingPlan":
        return self._replace(run=self.run.reference)


def name_for(*key: object) -> str:
    return xxhash.xxh128_hexdigest(repr(key).encode())


class Sketch(msgspec.Struct):
    #: Signed sums of a tensor's elements, in little-endian FP32, as shares of its norm.
    shares: bytes
    norm: float


class Distance(msgspec.Struct, omit_defaults=True):
    """One tensor against the reference's, in norms. For an update, `size` and `along` are of the change."""

    size: float
    #: The spacing of the coarser of the two dtypes, and the norm of what was rounded to it.
    step: float
    rounded: float
    apart: float = 0.0
    #: The dot product of the difference with the reference's tensor.
    along: float = 0.0
    #: Of an update, whether no element moved.
    is_zero: bool = False
    #: The spacing of this side's own dtype.
    own_step: float = 0.0
    #: Equal on ranks that agree.
    digest: int = 0
    sketch: Sketch | None = None


class InitStatistics(msgspec.Struct):
    """A mean and a standard deviation, each with its own standard error."""

    mean: float
    mean_error: float
    deviation: float
    deviation_error: float


class Start(msgspec.Struct):
    """A tensor as this side made it, before anything was copied over it."""

    digest: int
    #: If it differs from the reference's by more than rounding: its moments, and the reference's.
    moments: tuple[InitStatistics, InitStatistics] | None = None
    #: If it holds the reference's very draws at another scale.
    factor: float | None = None
    #: Where tensors are sketched: its dtype's spacing too, and of the reference whether another seed changes it.
    sketch: Sketch | None = None
    step: float = 0.0
    own_moments: InitStatistics | None = None
    is_drawn: bool = False


class ModuleRecord(msgspec.Struct):
    kind: str
    settings: dict[str, float]
    #: Over the first step's rows that have a gradient: the sums of some columns, and then those of their squares.
    rows: int = 0
    input: list[float] = []
    output: list[float] = []
    #: Whether its class is a library's. The user's own may hold a batch size, or a count of ranks.
    is_installed: bool = False


class Pull(msgspec.Struct):
    """How far an average went towards its weight in one step. For an EMA that is one less its decay."""

    share: float
    #: As shares of the same way: what rounding may add, and how far it went in other directions.
    rounding: float
    aside: float


class Average(msgspec.Struct):
    """Tensors that follow the weights, such as an EMA or a teacher."""

    name: str
    #: The class that keeps it, and its decay and the like.
    keeper: str = ""
    settings: dict[str, float] = {}
    #: By step, and then by the parameter that is followed.
    pulls: dict[int, dict[str, Pull]] = {}
    #: Whether it ever moved to values that the weights never had.
    is_averaging: bool = False


class Forecast(msgspec.Struct):
    """What a copy of a scheduler does when it runs on."""

    parameters: list[str]
    #: How often it is stepped in a step. At 0, as for one that goes by epochs, `rates` count its own steps.
    pace: int
    #: The last step that its own settings speak of.
    horizon: int
    rates: dict[int, float]


class TrainingStep(msgspec.Struct):
    stages: dict[str, dict[str, Distance]] = msgspec.field(default_factory=lambda: {stage: {} for stage in STAGES})
    #: For each parameter that was stepped: its optimizer's class and options, and whether that had state for it.
    settings: dict[str, dict[str, Any]] = {}
    #: The parameters that got a gradient, and those whose update could not be made from the reference's gradient.
    with_gradient: set[str] = set()
    unforced: set[str] = set()
    backwards: int = 0
    clips: int = 0
    rows: int = 0
    #: About how many terms the longest sum has.
    terms: int = 1
    scale: float = 1.0
    #: Whether gradients were there before the first backward pass, or gone before a later one.
    is_stale: bool = False
    is_cleared: bool = False
    #: Whether the model got tokens, whether a row held several documents, and whether that had an attention mask.
    has_tokens: bool = False
    is_packed: bool = False
    has_mask: bool = False
    #: Whether the model got blends of the batch's samples.
    is_mixed: bool = False
    #: A collective that was given a part of the loss, and that autograd does not see.
    collective: str = ""
    #: Of the samples and of the last layer's rows, in the format of safetensors.
    sketches: bytes = b""
    seen: Seen = msgspec.field(default_factory=Seen)


class Setup(msgspec.Struct):
    """As it was seen, and not as it was asked for."""

    trainer: str = ""
    #: Whether a subclass of the Trainer computes the loss.
    has_own_loss: bool = False
    wrappers: list[str] = []
    device: str = ""
    #: The coarsest format that it computed in, or kept its weights in.
    precision: str = "fp32"
    #: Whether ranks may share a batch, since they hold other parts of a layer.
    splits_the_model: bool = False
    asks_for_fsdp: bool = False
    recomputes: bool = False
    is_compiled: bool = False
    is_deepspeed: bool = False
    had_an_empty_step: bool = False
    has_batch_norm: bool = False
    #: Whether cuDNN's convolutions were allowed TF32, and whether the check took that away from one.
    allows_tf32: bool = False
    lost_tf32: bool = False
    clip: float | None = None
    versions: dict[str, str] = {}


class Packing(msgspec.Struct):
    #: Whether a row's later documents see its first.
    leak: bool
    has_full_mask: bool


class Sizes(msgspec.Struct):
    """In bytes."""

    trained: int
    frozen: int
    #: What one device has, and what the host could take off it.
    memory: int
    spill: int
    #: Whether the run cannot be made in one process, as when DeepSpeed builds its optimizer.
    needs_its_ranks: bool = False


class Derivation(msgspec.Struct):
    #: For each step, what was added to its batches.
    triggers: list[list[str]]
    accumulation: int
    #: Whether a step has several micro-batches, on all ranks together.
    is_split: bool
    left_out: list[str]
    sizes: Sizes


class Handover(msgspec.Struct):
    """A script that a run was about to start, as a launcher does."""

    words: list[str]
    environment: dict[str, str]
    folder: str


class Ending(msgspec.Struct):
    """What any kind of trace says of how its process fared."""

    rank: int = 0
    #: How many processes its Trainer would have started for itself.
    wants_ranks: int = 0
    handover: Handover | None = None
    #: Why it could not be watched to its end, and the traceback or the stack if it raised or hung.
    obstacle: str | None = None
    failure: str | None = None
    stack: str = ""
    #: Whether it ended itself with an exit code, so that only its output says why.
    has_exited: bool = False
    #: The words of a `PeatError` about the input, from another process.
    refusal: str = ""
    #: The slow libraries that it imported.
    imports: list[str] = []
    #: How `--shrink` changed the model, and the settings that could not run here.
    shrunk: list[str] = []
    not_run: list[str] = []


class Trace(Ending):
    steps: list[TrainingStep] = []
    #: The steps after the judged ones, of which only the settings were kept; and whether the run ended by itself.
    later: list[TrainingStep] = []
    has_ended: bool = False
    #: The first of those steps to follow a resume or a reload.
    reloads_at: int | None = None
    #: Under the reference's names, where they have one there. A tied tensor is under each of its names.
    shapes: dict[str, tuple[int, ...]] = {}
    buffers: dict[str, tuple[int, ...]] = {}
    ties: dict[str, str] = {}
    frozen: set[str] = set()
    #: Those that an optimizer holds, those in no module, and this side's own names for what matches nothing.
    optimized: set[str] = set()
    loose: set[str] = set()
    unmatched: list[str] = []
    starts: dict[str, Start] = {}
    modules: dict[str, ModuleRecord] = {}
    #: Keys that `load_state_dict` looked for, and did not find.
    missing_keys: list[str] = []
    averages: list[Average] = []
    forecasts: list[Forecast] = []
    setup: Setup = msgspec.field(default_factory=Setup)
    randomness: Randomness = msgspec.field(default_factory=Randomness)
    derivation: Derivation | None = None
    packing: Packing | None = None
    draws_numbers: bool = False
    is_resumed: bool = False
    #: The loss scale at which a step was skipped, and the backward passes that no step followed.
    overflowed: float | None = None
    leftover: int = 0
    fetches: list[Fetch] = []
    #: Whether the failure is an exception that may be of our making.
    may_be_ours: bool = False


class Places(Protocol):
    @property
    def folder(self) -> Path: ...

    @property
    def shrinks(self) -> bool: ...

    def path(self, rank: int, *key: object) -> Path: ...


Kind = TypeVar("Kind", bound=Ending)


def save_trace(trace: Ending, plan: Places) -> None:
    path = plan.path(trace.rank, "trace")
    path.with_suffix(".part").write_bytes(msgspec.msgpack.encode(trace))
    path.with_suffix(".part").rename(path)  # another process waits for it


def load_ending(plan: Places, rank: int, kind: type[Kind]) -> Kind | None:
    path = plan.path(rank, "trace")
    return msgspec.msgpack.decode(path.read_bytes(), type=kind) if path.exists() else None


def load_trace(plan: TrainingPlan) -> Trace | None:
    return load_ending(plan, 0, Trace)


def save_tensor(tensor: Tensor, path: Path) -> None:
    path.unlink(missing_ok=True)  # it may be mapped, or a link to another's
    save_file({"tensor": tensor.cpu().contiguous()}, path)


def load_tensor(path: Path) -> Tensor | None:
    return load_file(path)["tensor"] if path.exists() else None
