"""One error, at one site of one call. Everything random about it follows from its seed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

import numpy as np
import torch
import xxhash
from torch import Tensor

from peat_lightning.faults.corruption import CORRUPTIONS, put, take, unravel
from peat_lightning.step.state import isolated_rng
from peat_lightning.support.messages import PeatError
from peat_lightning.support.precisions import PRECISIONS

PHASES = ("fwd", "input_grad", "weight_grad")
ERRORS = (*PRECISIONS, *CORRUPTIONS)
CUSTOM = "custom"
#: The operand that stands for a phase's own result.
RESULT = "output"
#: Of the elements that a user's function changes in one call, this many are listed.
_MOST_WITNESSED = 16

CustomError = Callable[[Tensor, torch.Generator], Tensor]


@dataclass(frozen=True)
class Strike:
    error: str
    phase: str
    operand: str | None = None
    num_pos: int = 1
    bit: int | None = None
    seed: int = 0
    #: The label of the runtime fault that it belongs to.
    fault: str | None = None
    function: CustomError | None = None
    #: The elements to strike, in place of random ones.
    indices: tuple[tuple[int, ...], ...] | None = None
    #: Told of the tensor's shape, the struck positions, and their old and new values.
    witness: Callable[..., None] | None = field(default=None, compare=False)

    @property
    def is_precision(self) -> bool:
        return self.error in PRECISIONS

    def draw(self, tensor: Tensor) -> tuple[list[int], Tensor, Tensor]:
        """The struck elements' positions in row-major order, and their old and new values."""
        random, tensor = Random(self.seed), tensor.detach()
        positions = random.sample(range(tensor.numel()), min(self.num_pos, tensor.numel()))
        if self.indices:  # they are drawn all the same, so that the values are those of the random strike
            positions = [int(np.ravel_multi_index(index, tensor.shape, mode="wrap")) for index in self.indices]
        old, new = take(tensor, positions), CORRUPTIONS[self.error](tensor, positions, random, self.bit)
        if self.witness:
            self.witness(self, tensor.shape, positions, old, new)
        return positions, old, new

    def missing_index(self, tensor: Tensor) -> tuple[int, ...] | None:
        """One of the chosen elements that the tensor lacks."""
        for index in self.indices or ():
            if len(index) != tensor.dim() or any(not -n <= i < n for i, n in zip(index, tensor.shape, strict=True)):
                return index
        return None

    def corrupt(self, tensor: Tensor) -> Tensor:
        """A struck copy. The tensor itself is never written."""
        struck = tensor.detach().clone()
        if self.function is not None:
            struck = self._apply_custom(self.function, struck)
            self._witness_changes(tensor.detach(), struck)
            return struck
        if struck.numel():
            positions, _, values = self.draw(tensor)
            put(struck, [unravel(position, struck.shape) for position in positions], values)
        return struck

    def check(self, tensor: Tensor, layer: str, *, may_grow: bool = False) -> None:
        """Raise unless the tensor has the elements and the bit to be struck. One that `may_grow` may get an index."""
        if (index := self.missing_index(tensor)) is not None and not (may_grow and len(index) == tensor.dim()):
            raise PeatError(
                f"index={index} is not in the {self.operand} of {layer!r}, whose shape is {tuple(tensor.shape)}; "
                "give one number for each dimension, from 0"
            )
        if self.error in CORRUPTIONS and self.num_pos > tensor.numel():
            raise PeatError(
                f"num_pos={self.num_pos} is more than the {tensor.numel()} elements of the {self.operand} "
                f"of {layer!r}; lower num_pos or leave that layer out"
            )
        if self.bit is not None and self.bit >= (width := 8 * tensor.element_size()):
            raise PeatError(
                f"bit={self.bit} does not exist in the {self.operand} of {layer!r}, which is {tensor.dtype}; "
                f"choose a bit from 0 to {width - 1}"
            )

    def _witness_changes(self, old: Tensor, new: Tensor) -> None:
        if self.witness and old.numel():
            changed = ((old != new) & ~(old.isnan() & new.isnan())).flatten().nonzero()[:_MOST_WITNESSED, 0].tolist()
            self.witness(self, old.shape, changed, take(old, changed), take(new, changed))

    def _apply_custom(self, function: CustomError, tensor: Tensor) -> Tensor:
        # A function that ignores its generator must not shift the run's dropout masks.
        with isolated_rng(tensor.device):
            struck = function(tensor, torch.Generator(tensor.device).manual_seed(self.seed))
        if not isinstance(struck, Tensor) or struck.shape != tensor.shape:
            received = tuple(struck.shape) if isinstance(struck, Tensor) else type(struck).__name__
            raise PeatError(f"fault {self.fault!r} returned {received}; return a tensor of shape {tuple(tensor.shape)}")
        return struck.detach().to(tensor)


def derive_seed(seed: int, *, step: int, layer: str, rank: int, site: tuple, draw: int, micro_batch: int = 0) -> int:
    """Stateless, so a checkpoint's second forward pass, a resumed run and playback all draw alike.

    `site` is the error, the phase and the operand.
    """
    return xxhash.xxh3_64_intdigest(repr((seed, step, micro_batch, layer, rank, site, draw)).encode()) >> 11
