"""Runs a taped call again, for one draw or a batch of them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from peat_lightning.budgets.taped.calls import TapedCall
from peat_lightning.budgets.taped.memory import Place, is_fp8, rounds, working, working_in
from peat_lightning.budgets.taped.tape import UNWRITTEN, not_in_fp64
from peat_lightning.support.flags import plain_arithmetic
from peat_lightning.support.messages import one_line, without_warnings
from peat_lightning.support.torch_names import without_vmap_fallback


class Exact:
    """The arithmetic of the answer. Every tensor has a first axis for the draws, which may be of length one."""

    alters_constants = False

    def constant(self, storage: int, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return rows

    def renamed(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
        """For an exact cast or a clone that needs no copy."""
        return operands

    def call(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
        try:
            return evaluate(call, operands)
        except Exception as error:
            raise not_in_fp64(call.op, one_line(error)[:200]) from error


@contextmanager
def undisturbed(device: torch.device, dtype: torch.dtype = torch.float64) -> Iterator[None]:
    with torch.no_grad(), plain_arithmetic(device), without_vmap_fallback(), working_in(dtype), without_warnings():
        yield


def evaluate(call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
    if isinstance(call.kept, float):
        return []
    if call.kept is not None:
        return [kept.to(working(kept.dtype), copy=True)[None] for kept in call.kept]
    if call.name in UNWRITTEN:
        return [blank(place, 1) for place in call.outputs]
    values = _batched(call, operands)
    return [_as_stored(call, place, value) for place, value in zip(call.outputs, values, strict=True)]


def evaluate_draws(call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
    """A draw whose noise took an operand out of the op's domain is left blank, and the others in its batch are not."""
    try:
        return evaluate(call, operands)
    except (RuntimeError, IndexError) as error:
        if isinstance(error, torch.OutOfMemoryError) or "memory" in str(error):
            raise
    if (draws := max(map(len, operands), default=1)) == 1:
        return [blank(place, 1) for place in call.outputs]
    turns = [evaluate_draws(call, [x[draw % len(x), None] for x in operands]) for draw in range(draws)]
    return [torch.cat(values) for values in zip(*turns, strict=True)]


def blank(place: Place, draws: int) -> Tensor:
    value = math.nan if rounds(place.dtype) else 0
    return torch.full((draws, *place.shape), value, dtype=working(place.dtype), device=place.device)


def _as_stored(call: TapedCall, place: Place, value: Tensor) -> Tensor:
    if value.dtype != working(place.dtype) and rounds(place.dtype):
        raise TypeError(f"it returned {value.dtype}")
    if is_fp8(place.dtype):  # to quantise is the function's purpose, and no accident of its precision
        largest = torch.finfo(place.dtype).max
        return value.clamp(-largest, largest).to(place.dtype).to(value.dtype)
    return value.to(working(place.dtype))


def _batched(call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
    draws = max(map(len, operands), default=1)
    if draws == 1:
        return [value[None] for value in call.run([operand[0] for operand in operands])]
    if call.name == "copy_":
        source = _aligned(operands[1], call.outputs[0]).to(operands[0].dtype, copy=True)
        return [source.expand(len(source), *call.outputs[0].shape).contiguous()]
    operands = [x.expand(draws, *x.shape[1:]) if i in call.written else x for i, x in enumerate(operands)]
    with suppress(Exception):  # few ops lack a rule for a batch, and those take the draws in turn
        if _broadcasts(call):
            return call.run([_aligned(operand, call.outputs[0]) for operand in operands])
        if call.op.namespace == "aten":
            axes = tuple(0 if len(operand) > 1 else None for operand in operands)
            shared = [operand if len(operand) > 1 else operand[0] for operand in operands]
            return torch.vmap(lambda *each: call.run(each), axes)(*shared)
    turns = [call.run([operand[draw % len(operand)] for operand in operands]) for draw in range(draws)]
    return [torch.stack(values) for values in zip(*turns, strict=True)]


def _broadcasts(call: TapedCall) -> bool:
    elementwise = torch.Tag.pointwise in call.op.tags or call.name == "_to_copy"
    return elementwise and len(call.outputs) == 1 and call.arguments[1].get("memory_format") is None


def _aligned(operand: Tensor, output: Place) -> Tensor:
    missing = len(output.shape) + 1 - operand.dim()
    return (operand[(slice(None), *[None] * missing)] if missing else operand).to(output.device)
