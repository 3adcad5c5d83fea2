"""What one run of a side is asked, and what it leaves behind. Only the reference stores whole tensors, on disk."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor

#: The gradient before clipping, the gradient that the optimizer reads, the weights after the step, and the buffers.
GRADIENT, READ, UPDATE, BUFFER = STAGES = "gradient", "optimizer's gradient", "update", "buffer"
REFERENCE = "reference"


class Noise(NamedTuple):
    """Moves each module's output and gradient, as other roundings would."""

    seed: int
    #: In steps of the tensor's dtype, or in `least_step` if that is larger. The sign turns every draw around.
    size: float = 1.0
    least_step: float = 0.0


class Plan(NamedTuple):
    folder: Path
    run: str
    steps: int
    noise: Noise | None = None
    #: Whether forward passes draw other random numbers than the reference's did.
    reseeds: bool = False
    most_scale: float = math.inf

    def path(self, rank: int, *key: object) -> Path:
        return self.folder / f"{self.run}-{rank}-{xxhash.xxh128_hexdigest(repr(key).encode())}"

    @property
    def reference(self) -> "Plan":
        return Plan(self.folder, REFERENCE, self.steps)


class Distance(msgspec.Struct):
    """One tensor against the reference's, in norms. For an update, `size` and `along` are of the change."""

    size: float
    #: The spacing of the tensor's dtype, and the norm of what was rounded to it.
    step: float
    rounded: float
    apart: float = 0.0
    #: The dot product of the difference with the reference's tensor.
    along: float = 0.0
    is_zero: bool = False
    #: Equal on ranks that agree.
    digest: int = 0


class Step(msgspec.Struct):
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
    #: Whether a row's positions began anew, and whether it came with an attention mask.
    is_packed: bool = False
    has_mask: bool = False


class Trace(msgspec.Struct):
    rank: int = 0
    steps: list[Step] = []
    #: Under the reference's names, where they have one there. A tied tensor is under each of its names.
    shapes: dict[str, tuple[int, ...]] = {}
    buffers: dict[str, tuple[int, ...]] = {}
    ties: dict[str, str] = {}
    frozen: set[str] = set()
    #: Those that an optimizer holds, those in no module, and this side's own names for what matches nothing.
    optimized: set[str] = set()
    loose: set[str] = set()
    unmatched: list[str] = []
    #: A digest of each parameter as this side made it.
    first_digests: dict[str, int] = {}
    #: The coarsest format that it computed in.
    precision: str = "fp32"
    has_batch_norm: bool = False
    draws_numbers: bool = False
    is_resumed: bool = False
    is_deepspeed: bool = False
    #: The loss scale at which a step was skipped, and the backward passes that no step followed.
    overflowed: float | None = None
    leftover: int = 0
    #: Why it could not be watched to its end, and the traceback or the stack if it raised or hung.
    obstacle: str | None = None
    failure: str | None = None
    stack: str = ""


def save_trace(trace: Trace, plan: Plan) -> None:
    path = plan.path(trace.rank, "trace")
    path.with_suffix(".part").write_bytes(msgspec.msgpack.encode(trace))
    path.with_suffix(".part").rename(path)  # another process waits for it


def load_trace(plan: Plan, rank: int = 0) -> Trace | None:
    path = plan.path(rank, "trace")
    return msgspec.msgpack.decode(path.read_bytes(), type=Trace) if path.exists() else None


def save_tensor(tensor: Tensor, path: Path) -> None:
    path.unlink(missing_ok=True)  # it may be mapped, or a link to another's
    save_file({"tensor": tensor.cpu().contiguous()}, path)


def load_tensor(path: Path) -> Tensor | None:
    return load_file(path)["tensor"] if path.exists() else None
