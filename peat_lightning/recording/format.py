"""The JSON of a recording, as `docs/recording-format.md` describes it. Nothing read from disk is trusted."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from peat_lightning.faults.strike import CUSTOM, ERRORS
from peat_lightning.messages import PeatError

FORMAT = "peat-recording"
#: Each version so far only adds to the one before, so one reader opens them all.
VERSION = 2
MANIFEST = "manifest.json"
MAX_JSON_BYTES = 64 * 2**20
MAX_ELEMENTS = 2**36

STEP_FILE = re.compile(r"step(\d{8,})-rank\d+\.json")
TENSOR_FILE = re.compile(r"tensors/rank\d+/[0-9a-f]{32}\.safetensors")

Count = Annotated[int, Meta(ge=0, le=2**53)]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=16)]
FloatName = Literal["float64", "float32", "float16", "bfloat16"]
DtypeName = Literal[FloatName, "int64", "int32", "int16", "int8", "uint8", "bool"]
Setting = bool | int | float | str | tuple[int | float, ...] | None


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of storage a strided tensor reaches over."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span_is_reasonable(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Restoring strides allocates the gaps too, so they are bounded."""
    return span(shape, strides) <= max(2**26, 16 * math.prod(shape))


class TensorEntry(Struct, frozen=True):
    file: str
    dtype: DtypeName
    shape: Sizes
    strides: Sizes
    requires_grad: bool = False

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

    def __post_init__(self) -> None:
        if self.error not in (*ERRORS, CUSTOM) or (self.error == CUSTOM) != (self.struck is not None):
            raise ValueError(f"{self.error!r} is not an error model that can be applied again")


class SampleEntry(Struct):
    layer: str
    op: str
    call: Count
    tensors: dict[str, TensorEntry]
    settings: dict[str, Setting]
    device: Annotated[str, Meta(pattern=r"^[a-z]+$")]
    autocast: FloatName | None = None
    grad_output: TensorEntry | None = None
    loss_scale: Annotated[float, Meta(gt=0)] = 1.0
    strikes: list[StrikeEntry] = []

    def stored(self) -> list[TensorEntry]:
        entries = [*self.tensors.values(), self.grad_output, *(strike.struck for strike in self.strikes)]
        return [entry for entry in entries if entry is not None]


class StepEntry(Struct):
    step: Count
    epoch: Count
    rank: Count
    #: A digest of the batch, by which two runs are lined up.
    batch: str | None = None
    fault_active: bool = False
    samples: list[SampleEntry] = []

    @property
    def file(self) -> str:
        return f"steps/step{self.step:08d}-rank{self.rank}.json"

    def files(self) -> set[str]:
        return {self.file, *(entry.file for sample in self.samples for entry in sample.stored())}


class Manifest(Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    #: Identifies the run that is writing.
    writer: str
    #: Each chosen layer's op, in the model's order.
    layers: dict[str, str]
    #: Layers that were chosen but are not recorded, and why.
    left_out: dict[str, str] = {}
    faults: list[str] = []
    environment: dict[str, str] = {}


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
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        remedy = "delete it to open the other steps" if kind is StepEntry else "restore it or record again"
        raise PeatError(f"{str(path)!r} is damaged: {error}; {remedy}") from None
