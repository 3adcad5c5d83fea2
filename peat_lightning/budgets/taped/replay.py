"""Runs a tape again in FP64, for one draw or a batch of them."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import torch
from torch import Tensor

from peat_lightning.budgets.taped.calls import TapedCall
from peat_lightning.budgets.taped.memory import Memory, Place, fp64_by_default, is_fp8, rounds, wide
from peat_lightning.budgets.taped.tape import UNWRITTEN, Tape, not_in_fp64
from peat_lightning.messages import one_line
from peat_lightning.torch_names import without_autocast, without_vmap_fallback


class Arithmetic(Protocol):
    """What a replay does with each value. Every tensor has a first axis for the draws, which may be of length one."""

    sees_exact_casts: bool

    def constant(self, rows: Tensor, dtype: torch.dtype) -> Tensor: ...

    def call(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]: ...


class Program:
    """The calls that the results depend on, and after which of them each storage is needed no more."""

    def __init__(self, tape: Tape, results: dict[str, Place]) -> None:
        self.results, self.outermost = results, tape.outermost
        needed = {place.storage for place in results.values()}
        self.steps: list[tuple[TapedCall, set[int]]] = []
        for call in reversed(tape.calls):
            if isinstance(call.kept, float) or any(place.storage in needed for place in call.outputs):
                touched = {place.storage for place in call.inputs + call.outputs}
                self.steps.append((call, touched - needed))
                needed |= touched
        self.steps.reverse()
        self.constants = {storage: values for storage, values in tape.constants.items() if storage in needed}
        self._changed = {call.inputs[i].storage for call, _ in self.steps for i in call.written}

    def sizes(self) -> list[int]:
        """The largest tensor of each call."""
        return [max(place.size for place in call.inputs + call.outputs) for call, _ in self.steps]

    def peak_size(self) -> int:
        """The most elements that one draw holds at a time."""
        live: dict[int, int] = {}
        held = peak = 0
        for call, finished in self.steps:
            for place in call.outputs:
                if place.storage not in live:
                    live[place.storage] = place.room // place.dtype.itemsize
                    held += live[place.storage]
            peak = max(peak, held)
            held -= sum(live.pop(storage, 0) for storage in finished)
        return peak

    def run(self, arithmetic: Arithmetic) -> dict[str, Tensor]:
        memory, waiting = Memory(), dict(self.constants)

        def read(place: Place) -> Tensor:
            if (values := waiting.pop(place.storage, None)) is not None:
                rows = values.to(wide(values.dtype), copy=place.storage in self._changed)[None]
                memory.load(place.storage, arithmetic.constant(rows, values.dtype), values.dtype)
            return memory.read(place)

        with undisturbed():
            for index, (call, finished) in enumerate(self.steps):
                operands = [read(place) for place in call.inputs]
                skips = not arithmetic.sees_exact_casts and self._is_renaming(call)
                values = operands if skips else arithmetic.call(index, call, operands)
                for position, (place, value) in enumerate(zip(call.outputs, values, strict=True)):
                    (memory.write if position < len(call.written) else memory.create)(place, value)
                for storage in finished:
                    memory.free(storage)
            return {name: read(place) for name, place in self.results.items()}

    def _is_renaming(self, call: TapedCall) -> bool:
        """An exact cast between floats needs no copy, unless one side is written to."""
        if call.name != "_to_copy" or call.inexact:
            return False
        source, target = call.inputs[0], call.outputs[0]
        same = source.device == target.device and wide(source.dtype) == wide(target.dtype) and not source.negated
        return same and not is_fp8(target.dtype) and not {source.storage, target.storage} & self._changed


class Exact:
    """The arithmetic of the answer."""

    sees_exact_casts = False

    def constant(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return rows

    def call(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
        try:
            values = evaluate(call, operands)
        except Exception as error:
            raise not_in_fp64(call.op, one_line(error)[:200]) from error
        return values


@contextmanager
def undisturbed() -> Iterator[None]:
    with torch.no_grad(), without_autocast(), without_vmap_fallback(), fp64_by_default(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def evaluate(call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
    if isinstance(call.kept, float):
        return []
    if call.kept is not None:
        return [kept.to(wide(kept.dtype), copy=True)[None] for kept in call.kept]
    if call.name in UNWRITTEN:
        return [blank(place, 1) for place in call.outputs]
    values = _batched(call, operands)
    return [_as_stored(call, place, value) for place, value in zip(call.outputs, values, strict=True)]


def blank(place: Place, draws: int) -> Tensor:
    value = math.nan if rounds(place.dtype) else 0
    return torch.full((draws, *place.shape), value, dtype=wide(place.dtype), device=place.device)


def _as_stored(call: TapedCall, place: Place, value: Tensor) -> Tensor:
    if value.dtype != wide(place.dtype) and rounds(place.dtype):
        raise TypeError(f"it returned {value.dtype}")
    if is_fp8(place.dtype):  # to quantise is the function's purpose, and no accident of its precision
        largest = torch.finfo(place.dtype).max
        return value.clamp(-largest, largest).to(place.dtype).double()
    return value.to(wide(place.dtype))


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
