"""One call on a tape: what kind of op it is, and what it lost to rounding in the reference's own run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT, root_mean_square
from peat_lightning.budgets.taped.memory import Place, is_fp8, leaves, mapped, rounds, unit_of, working
from peat_lightning.budgets.tiles import blocks, tile_size
from peat_lightning.support.torch_names import OpOverload, name_of


class OpKind(Enum):
    """How an op rounds, if it does."""

    #: Once, at its result.
    ARITHMETIC = auto()
    #: In a sum of terms, or of products. The same call on ones counts the terms, and on squares gives their size.
    SUM = auto()
    PRODUCT = auto()
    #: An elementwise function, which is right for a slightly different argument, as `exp` by `exp2` is.
    FUNCTION = auto()
    #: In ways unknown, as a transform or a factorisation does.
    OPAQUE = auto()


_NAMES = {
    OpKind.ARITHMETIC: """add sub rsub mul div reciprocal sqrt rsqrt _to_copy copy copy_ clone lift_fresh where clamp
        clamp_min clamp_max masked_fill fill full full_like new_full scalar_tensor constant_pad_nd arange leaky_relu
        hardtanh nan_to_num cat""",
    OpKind.SUM: """sum nansum cumsum embedding_dense_backward index_add scatter_add index_put _unsafe_index_put put
        trace col2im unfold_backward""",
    OpKind.PRODUCT: "mm bmm mv dot vdot addbmm convolution convolution_backward _trilinear",
}
#: They decide, though their results are floats.
_STEPS = frozenset(["round", "floor", "ceil", "trunc", "sign", "floor_divide", "heaviside"])
#: Common ops that only move values. To know them saves time, and an op that is missing here is simply measured.
_MOVES = """clone copy_ stack neg zeros zeros_like new_zeros select_backward slice_backward gather index_select
    embedding amax amin""".split()  # noqa: SIM905
_SAMPLED = 1024
_GROSS = 2.0**-14


@cache
def kind_of(op: OpOverload) -> OpKind:
    listed = (kind for kind, names in _NAMES.items() if name_of(op) in names.split())
    return next(listed, OpKind.FUNCTION if torch.Tag.pointwise in op.tags else OpKind.OPAQUE)


class Loss(NamedTuple):
    """What rounding did to one result of a call."""

    underflows: bool = False
    #: The relative error that all elements share, as equal values do.
    shared: float = 0.0
    #: The error of an FP32 op that does worse than round its result: of each element, or their RMS.
    measured: Tensor | float | None = None


@dataclass
class TapedCall:
    op: OpOverload
    #: Positional and keyword arguments, with a Place for each tensor.
    arguments: list[Any]
    inputs: list[Place]
    #: The indices of the inputs that it writes to.
    written: list[int]
    #: Those inputs, and then the new tensors that it returns, which are at `returned` among all that it returns.
    outputs: list[Place]
    returned: list[int]
    #: For each output, or None if it lost nothing.
    losses: list[Loss | None] = field(default_factory=list)
    #: The indices of a sum's operands that a kernel could not hold in the dtype without rounding them.
    unheld: tuple[int, ...] = ()
    #: Its results as they were, if later shapes depend on them, or the Python number that it gave.
    kept: Any = None
    #: Whether it stands for numbers that came from Python, as `torch.tensor` does.
    literal: bool = False
    #: The call that it is a piece of.
    whole: "TapedCall | None" = None

    @property
    def name(self) -> str:
        return name_of(self.op)

    @property
    def inexact(self) -> bool:
        return any(loss is not None for loss in self.losses)

    @property
    def decides(self) -> bool:
        """Equality is left out: it finds a maximum again, and a magnified maximum may equal no element."""
        if self.kept is not None or self.name in ("eq", "ne") or not any(rounds(x.dtype) for x in self.inputs):
            return False
        if self.name in ("_to_copy", "copy_") and is_fp8(self.outputs[0].dtype):
            return True
        return self.name in _STEPS or any(not rounds(place.dtype) for place in self.outputs)

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Its outputs for these operands, which it leaves as they are. Floats are made in the working dtype."""
        operands = [x.clone() if i in self.written else x for i, x in enumerate(operands)]
        following = iter(operands)
        filled = lambda leaf: next(following) if isinstance(leaf, Place) else working(leaf)  # noqa: E731
        args, kwargs = mapped(filled, (Place, torch.dtype), self.arguments)
        returns = leaves(Tensor, self.op(*args, **kwargs))
        return [operands[i] for i in self.written] + [returns[i] for i in self.returned]


def only_moves(op: OpOverload, inputs: list[Tensor], kwargs: dict[str, Any]) -> bool:
    dtypes = {tensor.dtype for tensor in inputs}
    if name_of(op) == "_to_copy":
        return kwargs.get("dtype") == torch.float32 and dtypes <= {torch.bfloat16, torch.float16, torch.float32}
    return len(dtypes) <= 1 and name_of(op) in _MOVES


def loss_of(op: OpOverload, result: Tensor, exact: Tensor) -> Loss | None:
    """A call that loses nothing, such as a copy or a gather, gets no noise. So no list of such ops is needed."""
    if not rounds(result.dtype) or not result.numel():
        return None
    if result.shape != exact.shape:
        return Loss()
    if result.numel() > 4 * (most := tile_size(result.device)) and kind_of(op) not in (OpKind.OPAQUE, OpKind.FUNCTION):
        losses = [loss for where in blocks(result.shape, most) if (loss := loss_of(op, result[where], exact[where]))]
        return Loss(any(loss.underflows for loss in losses), max(loss.shared for loss in losses)) if losses else None
    dtype = torch.float32 if result.dtype.to_real() == torch.float64 else result.dtype.to_real()
    if dtype != result.dtype.to_real():
        result = exact.to(torch.complex64 if exact.is_complex() else dtype)
    error = result.to(exact.dtype) - exact
    sizes = error.abs().nan_to_num_(0.0, 0.0)
    if not sizes.amax():
        return None
    magnitudes = exact.abs().nan_to_num_(0.0, 0.0)
    smallest = torch.finfo(dtype).smallest_normal
    underflows = bool(magnitudes.amin() < smallest and sizes.masked_fill(magnitudes >= smallest, 0).max())
    if dtype != torch.float32:
        return Loss(underflows, shared=_shared_error(error, exact, unit_of(dtype)))
    return Loss(underflows, measured=_measured_error(kind_of(op), sizes, magnitudes))


def _shared_error(error: Tensor, exact: Tensor, unit: float) -> float:
    if error.is_complex() or error.numel() < 16:
        return 0.0
    stride = error.numel() // _SAMPLED | 1
    relative = (error.flatten()[::stride] / exact.flatten()[::stride]).clamp_(-unit, unit)
    mean, count = abs(float(relative.nanmean())), int(relative.isfinite().sum())
    return mean if count and mean > 2 * unit / math.sqrt(count) else 0.0


def _measured_error(kind: OpKind, sizes: Tensor, magnitudes: Tensor) -> Tensor | float | None:
    """A gross difference is no rounding: the sign of an eigenvector, say, or a fault of PyTorch's own."""
    if kind is OpKind.OPAQUE:
        error = root_mean_square(sizes)
        return error if error <= _GROSS * root_mean_square(magnitudes) else None
    if kind is OpKind.FUNCTION:
        excess = sizes.sub_(magnitudes, alpha=4 * FP32_UNIT).clamp_(min=0)
        if excess.max() > torch.finfo(torch.float32).smallest_normal:
            return excess.masked_fill_(excess > _GROSS * magnitudes.clamp(min=root_mean_square(magnitudes)), 0)
    return None


def absorbs(op: OpOverload, operands: list[Tensor], exact: Tensor) -> bool:
    """Whether an addition lost an operand even in FP64, as a score under a mask of `finfo.min` is lost."""
    if name_of(op) not in ("add", "sub") or len(operands) != 2 or not exact.is_floating_point() or not exact.numel():
        return False
    if float(exact.abs().nan_to_num_(0.0, 0.0).max()) < 2.0**53:
        return False
    first, second = (operand.double().abs() for operand in operands)
    smaller = torch.minimum(first, second)
    return bool(((smaller > 0) & (smaller < 2.0**-53 * exact.abs()) & exact.isfinite()).any())
