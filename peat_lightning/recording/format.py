"""The JSON of a recording, as `docs/recording-format.md` describes it. Nothing read from disk is trusted."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from peat_lightning.faults.strike import CUSTOM, ERRORS
from peat_lightning.ops.op import OUTPUT
from peat_lightning.recording.settings import Unstorable, decode, encode
from peat_lightning.support.messages import PeatError
from peat_lightning.support.tensors import span

FORMAT = "peat-recording"
#: Each version so far only adds to the one before, so one reader opens them all.
VERSION = 3
MANIFEST, CURVES = "manifest.json", "peat_curves.json"
#: Joins the names of the gradients of one tensor that a call got twice. Only their sum can be seen.
SHARED = " + "
MAX_JSON_BYTES = 64 * 2**20
MAX_ELEMENTS = 2**36

STEP_FILE = re.compile(r"step(\d{8,})-rank\d+\.json")
TENSOR_FILE = re.compile(r"tensors/rank\d+/[0-9a-f]{32}\.safetensors")

Count = Annotated[int, Meta(ge=0, le=2**53)]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=16)]
FloatName = Literal["float64", "float32", "float16", "bfloat16"]
DtypeName = Literal[
    FloatName, "float8_e4m3fn", "float8_e5m2", "complex64", "int64", "int32", "int16", "int8", "uint8", "bool"
]


def span_is_reasonable(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Restoring strides allocates the gaps too, so they are bounded."""
    return span(shape, strides) <= max(2**26, 16 * math.prod(shape))


class TensorEntry(Struct, frozen=True):
    file: str
    dtype: DtypeName
    shape: Sizes
    strides: Sizes
    requires_grad: bool = False
    #: Its checksum, under which it lies in a file of many small tensors.
    key: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$")] | None = None

    @property
    def checksum(self) -> str:
        return self.key or Path(self.file).stem

    def __post_init__(self) -> None:
        if not TENSOR_FILE.fullmatch(self.file):
            raise ValueError(f"{self.file!r} points outside the recording's tensors folder")
        if len(self.shape) != len(self.strides):
            raise ValueError(f"shape {self.shape} and strides {self.strides} differ in length")
        if math.prod(self.shape) > MAX_ELEMENTS or not span_is_reasonable(self.shape, self.strides):
            raise ValueError(f"shape {self.shape} with strides {self.strides} is too large to be true")


class StrikeEntry(Struct, frozen=True):
    fault: str
    error: str
    phase: Literal["fwd", "input_grad", "weight_grad"]
    operand: str | None
    num_pos: Annotated[int, Meta(ge=1)]
    bit: Annotated[int, Meta(ge=0, lt=64)] | None
    seed: Count
    #: What a user's function made of the operand. Code is never stored.
    struck: TensorEntry | None = None
    #: The elements that were chosen with `index=`.
    indices: tuple[tuple[int, ...], ...] | None = None

    def __post_init__(self) -> None:
        if self.error not in (*ERRORS, CUSTOM) or (self.error == CUSTOM) != (self.struck is not None):
            raise ValueError(f"{self.error!r} is not an error model that can be applied again")


class SampleEntry(Struct, omit_defaults=True):
    layer: str
    op: str
    call: Count
    tensors: dict[str, TensorEntry]
    #: Python's values in memory, and encoded on disk.
    settings: dict[str, Any]
    device: Annotated[str, Meta(pattern=r"^[a-z]+$")]
    #: Of a call on an accelerator, the tensors that lay on the CPU.
    on_cpu: tuple[str, ...] = ()
    autocast: FloatName | None = None
    #: What autocast made of a built-in op's operands: a dtype, or None if it left them alone.
    cast: FloatName | UnsetType | None = UNSET
    #: A registered op's positional and keyword arguments, and which of its tensors are parameters.
    form: tuple[tuple[str, ...], tuple[str, ...]] | None = None
    parameters: tuple[str, ...] = ()
    #: Whether the call drew random numbers.
    random: bool = False
    grad_outputs: dict[str, TensorEntry] = {}
    #: How versions 1 and 2 hold their only dO.
    grad_output: TensorEntry | None = None
    loss_scale: Annotated[float, Meta(gt=0)] = 1.0
    strikes: list[StrikeEntry] = []
    results: dict[str, TensorEntry] = {}

    def __post_init__(self) -> None:
        if self.grad_output is not None:
            self.grad_outputs, self.grad_output = {OUTPUT: self.grad_output}, None

    @property
    def key(self) -> tuple[str, str, int]:
        """Tells it from the step's other calls."""
        return self.layer, self.op, self.call

    def stored(self) -> list[TensorEntry]:
        struck = (strike.struck for strike in self.strikes if strike.struck)
        return [*self.tensors.values(), *self.grad_outputs.values(), *struck, *self.results.values()]

    def relocate(self, move: Callable[[TensorEntry], TensorEntry]) -> None:
        for table in (self.tensors, self.grad_outputs, self.results):
            table.update({name: move(entry) for name, entry in table.items()})
        self.strikes = [replace(strike, struck=strike.struck and move(strike.struck)) for strike in self.strikes]

    def encoded(self) -> bytes:
        """Its JSON. Raises `Unstorable` unless that reads back."""
        settings = {}
        for name, value in self.settings.items():
            try:
                settings[name] = encode(value)
            except Unstorable as error:
                raise Unstorable(f"its argument {name!r} is not a plain value: {error}") from None
        try:
            msgspec.json.decode(content := msgspec.json.encode(replace(self, settings=settings)), type=SampleEntry)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise Unstorable(f"the format has no place for it: {error}") from None
        return content


class StepEntry(Struct):
    step: Count
    epoch: Count
    rank: Count
    #: A digest of the batch, by which two runs are lined up.
    batch: str | None = None
    #: In a plain loop, which shows no batch, a digest of what the model was given.
    inputs: str | None = None
    fault_active: bool = False
    samples: list[SampleEntry] = []

    @property
    def file(self) -> str:
        return f"steps/step{self.step:08d}-rank{self.rank}.json"

    def files(self) -> set[str]:
        return {self.file, *(entry.file for sample in self.samples for entry in sample.stored())}

    def encoded(self) -> bytes:
        samples = [msgspec.Raw(sample.encoded()) for sample in self.samples]
        if len(content := msgspec.json.encode(msgspec.structs.asdict(self) | {"samples": samples})) > MAX_JSON_BYTES:
            raise Unstorable(f"its {len(samples)} calls are too many for one step's file; choose fewer layers")
        return content


class Manifest(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    #: Identifies the run that is writing.
    writer: str
    #: Each chosen layer's op, in the model's order. The callers of a registered function are not known in advance.
    layers: dict[str, str]
    #: Layers that were chosen but are not recorded, and why.
    left_out: dict[str, str] = {}
    #: The share of the model's parameters that the chosen layers hold, and the classes that hold the rest.
    covered: float | None = None
    uncovered: dict[str, int] = {}
    faults: list[str] = []
    environment: dict[str, str] = {}
    #: Whether the model went through `torch.compile`. Its recorded steps ran eagerly all the same.
    compiled: bool = False
    #: Whether the run was so short that some of the default steps were left out.
    thinned: bool = False
    #: The first step whose loss was seen to be NaN or infinite.
    nonfinite_loss_at: Count | None = None

    @property
    def flaws(self) -> list[str]:
        """Why it is no golden run."""
        found = [f"it was trained with {', '.join(self.faults)}"] if self.faults else []
        step = self.nonfinite_loss_at
        return found + ([] if step is None else [f"its loss was not finite at step {step}"])


class _Header(Struct):
    format: str = ""
    version: int = 0


Document = TypeVar("Document", bound=Struct)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"it holds no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise PeatError(f"{str(folder)!r} is not a recording: {cause}; give the path that PlaybackRecorder was given")
    header = read_json(path, _Header)
    if header.format != FORMAT:
        raise PeatError(f"{str(folder)!r} is not a recording: its {MANIFEST} does not have the format {FORMAT!r}")
    if not 1 <= header.version <= VERSION:
        raise PeatError(
            f"{str(folder)!r} has format version {header.version}, and this release reads versions 1 to {VERSION}; "
            "for a newer version, upgrade peat-lightning"
        )
    return read_json(path, Manifest)


def read_steps(folder: Path, rank: int | None = None) -> list[StepEntry]:
    """The finished steps, in order. A step's file is written last, so each is whole."""
    steps = []
    for path in (folder / "steps").glob(f"*-rank{'*' if rank is None else rank}.json"):
        if STEP_FILE.fullmatch(path.name):
            steps.append(step := read_json(path, StepEntry))
            if folder / step.file != path:
                raise PeatError(f"{str(path)!r} is damaged: it says it is step {step.step} of rank {step.rank}")
    return sorted(steps, key=lambda step: (step.step, step.rank))


def read_json(path: Path, kind: type[Document]) -> Document:
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise ValueError(f"it has {size} bytes, over the limit of {MAX_JSON_BYTES}")
        document = msgspec.json.decode(path.read_bytes(), type=kind)
        for sample in document.samples if isinstance(document, StepEntry) else ():
            sample.settings = {name: decode(value) for name, value in sample.settings.items()}
        return document
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        remedy = "restore it or record again" if path.name == MANIFEST else "delete it to open the other steps"
        raise PeatError(f"{str(path)!r} is damaged: {error}; {remedy}") from None
