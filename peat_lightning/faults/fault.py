"""`Fault` and `Swap`: what a `PEATCallback` does to a run, where and when."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from peat_lightning.faults.corruption import CORRUPTIONS
from peat_lightning.faults.strike import CUSTOM, ERRORS, PHASES, RESULT, CustomError
from peat_lightning.faults.window import Window
from peat_lightning.support.messages import PeatError, listing, require_choice, require_integer
from peat_lightning.support.precisions import PRECISIONS
from peat_lightning.support.selection import Names, as_names

_PAPER_OPERANDS = {
    "fwd": ("weight", "activation", RESULT),
    "input_grad": ("weight", "grad_output", RESULT),
    "weight_grad": ("activation", "grad_output", RESULT),
}


@dataclass(frozen=True, repr=False)
class Fault:
    """An error in the kernels of some layers, for `PEATCallback` to inject.

    Args:
        error: `fp64`, `fp16`, `bf16`, `tf32`, `fp8_e4m3`, `fp8_e5m2`, `rv`, `rz`, `rv_stealthy`, `bitflip`, `nan`,
            or a function `(tensor, generator) -> tensor`.
        layers: Globs over module names. The default is every layer.
        op: Op names, or `"all"`. The default is convolutions, linear layers and norms.
        phase: `fwd` (the default), `input_grad` or `weight_grad`. A precision error covers all three by default.
        operand: `activation`, `weight` or `grad_output`. The default is `weight`, and `activation` for `weight_grad`.
            `output` is the phase's own result: O, dA or dW.
        num_pos: How many elements are struck in each call.
        window: When the fault is active. The default is the whole run.
        every: Strike on every n-th optimizer step of the window.
        bit: For `bitflip`, the bit to flip, where 0 is the least significant. The default is a random one.
        ranks: The processes that are struck. The default is all.
        index: The element to strike, as a tuple, or a list of them. The default is `num_pos` random ones.
    """

    error: str | CustomError
    _: KW_ONLY
    layers: str | Sequence[str] | None = None
    op: str | Sequence[str] | None = None
    phase: str | None = None
    operand: str | None = None
    num_pos: int = 1
    window: Window | None = None
    every: int = 1
    bit: int | None = None
    ranks: int | Sequence[int] | None = None
    index: Sequence[int] | Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        if not callable(self.error):
            require_choice("error", self.error, ERRORS)
        if self.phase is not None:
            require_choice("phase", self.phase, PHASES)
        object.__setattr__(self, "num_pos", require_integer("num_pos", self.num_pos, 1))
        check_scope(self.layers, self.op, self.window, self.ranks)
        require_integer("every", self.every, 1)
        self._check_bit()
        self._check_index()
        self._check_site()

    def __repr__(self) -> str:
        defaults = {"num_pos": 1, "every": 1}
        settings = {key: value for key, value in vars(self).items() if key != "error" and value != defaults.get(key)}
        error = self.error if isinstance(self.error, str) else getattr(self.error, "__name__", CUSTOM)
        return f"Fault({', '.join([repr(error), *(f'{key}={value!r}' for key, value in settings.items())])})"

    @property
    def indices(self) -> tuple[tuple[int, ...], ...] | None:
        index: Any = self.index
        return None if index is None else index if index and isinstance(index[0], tuple) else (index,)

    def _check_index(self) -> None:
        if self.index is None:
            return
        if self.error not in CORRUPTIONS:
            raise PeatError(f"index={self.index!r} means nothing to an error that takes a whole tensor; drop it")
        try:
            is_many = isinstance(next(iter(self.index), None), Sequence)
            given: Any = self.index if is_many else [self.index]
            indices = tuple(dict.fromkeys(tuple(map(operator.index, index)) for index in given))
        except TypeError:
            raise PeatError(f"index={self.index!r} is not valid; give whole numbers, such as (0, 3)") from None
        if self.num_pos not in (1, len(indices)):
            raise PeatError(f"num_pos={self.num_pos} is not the number of elements in index={self.index!r}; drop it")
        object.__setattr__(self, "index", indices if is_many else indices[0])
        object.__setattr__(self, "num_pos", len(indices))

    def _check_bit(self) -> None:
        if self.bit is not None:
            if self.error != "bitflip":
                raise PeatError(f"bit={self.bit!r} applies only to 'bitflip', not to {self.error!r}; drop it")
            object.__setattr__(self, "bit", require_integer("bit", self.bit, 0))

    def _check_site(self) -> None:
        if self.num_pos != 1 and (callable(self.error) or self.error in PRECISIONS):
            raise PeatError(f"num_pos={self.num_pos} means nothing to {self}, which takes a whole tensor; drop it")
        if self.operand is None:
            return
        if isinstance(self.error, str) and self.error in PRECISIONS:
            raise PeatError(f"{self.error!r} rounds every operand, so operand={self.operand!r} means nothing; drop it")
        phase = self.phase or "fwd"
        # Other ops declare operands of their own; those are checked once the layers are known.
        if self.op is None and self.operand not in _PAPER_OPERANDS[phase]:
            raise PeatError(
                f"phase={phase!r} does not read operand={self.operand!r}; choose from {listing(_PAPER_OPERANDS[phase])}"
            )


def check_scope(layers: Names, op: Names, window: object, ranks: int | Sequence[int] | None) -> None:
    as_names("layers", layers)
    as_names("op", op)
    as_ranks(ranks)
    if window is not None and not isinstance(window, Window):
        raise PeatError(f"window={window!r} is not a Window; use Window.epochs, Window.steps or Window.fraction")


def as_ranks(ranks: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if ranks is None:
        return None
    listed = ranks if isinstance(ranks, Sequence) and ranks and not isinstance(ranks, str) else [ranks]
    return tuple(sorted({require_integer("ranks", rank, 0) for rank in listed}))


@dataclass(frozen=True, repr=False)
class Swap:
    """Replaces an op's kernel in some layers, for `PEATCallback`, which judges it at each observed step.

    Args:
        kernel: A drop-in for the op's function in `torch.nn.functional`.
        op: The op that it computes.
        layers: Globs over module names. The default is every layer of that op.
        window: When it is used. The default is the whole run.
        shadow: Only judge it, and leave training untouched.
        allow: What its verdict accepts, as for `check_kernel`.
        ranks: The processes that use it. The default is all.
    """

    kernel: Callable[..., Tensor]
    _: KW_ONLY
    op: str
    layers: str | Sequence[str] | None = None
    window: Window | None = None
    shadow: bool = False
    allow: str | Sequence[str] = ()
    ranks: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not callable(self.kernel):
            raise PeatError(f"kernel={self.kernel!r} is not a function")
        if not isinstance(self.op, str) or self.op == "all":
            raise PeatError(f"op={self.op!r} is not valid; name the one op that the kernel computes, such as 'linear'")
        check_scope(self.layers, self.op, self.window, self.ranks)

    def __repr__(self) -> str:
        given = ((key, value) for key, value in vars(self).items() if value not in (None, (), False))
        settings = [f"{key}={value!r}" for key, value in given if key != "kernel"]
        return f"Swap({getattr(self.kernel, '__name__', type(self.kernel).__name__)}, {', '.join(settings)})"
