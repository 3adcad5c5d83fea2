"""The arithmetic of a draw: FP64 or FP32, with noise wherever a correct kernel may round."""

from contextlib import nullcontext

import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT
from peat_lightning.budgets.replayed.baked_numbers import BakedNumbers
from peat_lightning.budgets.replayed.noise import NoisePool
from peat_lightning.budgets.replayed.survey import Survey
from peat_lightning.budgets.taped.calls import Loss, OpKind, TapedCall, kind_of
from peat_lightning.budgets.taped.memory import Place, is_fp8, rounds, unit_of
from peat_lightning.budgets.taped.replay import Exact, evaluate_draws
from peat_lightning.ops.dry_run import InRange

#: A rare flip of a decision moves a result far. With the error magnified, every draw has a fair chance to show it.
_MAGNIFY = 3
_TIES = {torch.float64: 2.0**-36, torch.float32: 2.0**-23}
#: A draw in FP32 rounds the op's result, the noise and their product by itself. This share of 2 u32 makes up the rest.
_NOISE_LEFT_IN_FP32 = 0.93


class Rounded(Exact):
    """One batch of draws."""

    def __init__(self, survey: Survey, noise: NoisePool, outermost: set[int]) -> None:
        self._survey, self._formats, self._noise, self._outermost = survey, survey.formats, noise, outermost
        self._baked, formats = BakedNumbers(noise), survey.formats
        self.alters_constants = formats.alters_constants
        is_fp32 = torch.get_default_dtype() == torch.float32
        self._fp32_noise = 2 * formats.working_unit * (_NOISE_LEFT_IN_FP32 if is_fp32 else 1)

    def constant(self, storage: int, rows: Tensor, dtype: torch.dtype) -> Tensor:
        self._noise.at(storage)
        if not dtype.is_floating_point:
            return rows
        if self._formats.backward_stable and dtype.itemsize > 1 and rows.numel() > 1:
            rows = self._noise.scaled(rows, 2 * FP32_UNIT)
        if self._formats.flush_denormals:
            rows = self._noise.shifted(rows, rows.abs().where(rows.abs() < torch.finfo(dtype).smallest_normal, 0))
        if (unit := self._formats.waived(rows.numel())) > unit_of(dtype) and rows.nan_to_num().frac().any():
            rows = self._noise.scaled(rows, unit)
        return rows

    def call(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
        if isinstance(call.kept, float):
            self._baked.note(call.kept, operands[0])
            return []
        operands = [self._operand(index, call, position, operand) for position, operand in enumerate(operands)]
        with InRange() if index in self._survey.may_assert else nullcontext():
            values = self._baked.doubted(call, operands, self._decided(index, call, operands))
        spreads = self._survey.spreads.get(index)
        for position, (place, loss) in enumerate(zip(call.outputs, call.losses, strict=False)):
            if loss is not None and not is_fp8(place.dtype):
                self._noise.at(index, 0, position, stride=place.stride)
                value = self._rounded(values[position], place, loss)
                values[position] = self._noise.shifted(value, spreads[position], in_place=True) if spreads else value
            elif spreads and not call.inexact:  # a sum of one term, which another algebra need not get exactly
                self._noise.at(index, 0, position, stride=place.stride)
                values[position] = self._noise.shifted(values[position], spreads[position])
        return values

    def _operand(self, index: int, call: TapedCall, position: int, operand: Tensor) -> Tensor:
        kind, formats = kind_of(call.op), self._formats
        if not rounds(operand.dtype):
            return operand
        self._noise.at(index, 1, position, stride=call.inputs[position].stride)
        if kind is OpKind.PRODUCT and formats.allowed_unit:
            operand = self._noise.scaled(operand, formats.allowed_unit)
        if kind is OpKind.PRODUCT and formats.scaled_step and operand.numel():
            sizes = operand.abs().nan_to_num_(0.0, 0.0)
            operand = self._noise.shifted(operand, sizes.clamp(max=formats.scaled_step * sizes.amax()))
        if position in call.unheld and not formats.strict:  # as flash attention holds its probabilities
            operand = self._noise.scaled(operand, unit_of(formats.dtype))
            return self._underflowed(operand, formats.dtype) if formats.dtype == torch.float16 else operand
        if call.inexact and (kind is OpKind.OPAQUE or (kind is OpKind.FUNCTION and position == 0)):
            return self._noise.scaled(operand, 2 * formats.working_unit)
        return operand

    def _decided(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
        if call.name == "nonzero" and len(operands[0]) == self._noise.draws:
            return [torch.stack([_as_many(mask.nonzero(), call.kept[0]) for mask in operands[0]])]
        if index in self._survey.noise_free and torch.get_default_dtype() == torch.float32:
            return [self._survey.noise_free[index].clone()]
        if (truths := self._survey.decided_on.get(index)) is None:
            return evaluate_draws(call, operands)
        far = [
            x + (x - truth.to(x.dtype)).nan_to_num_(0.0, 0.0, 0.0).mul_(_MAGNIFY - 1) if x.is_floating_point() else x
            for x, truth in zip(operands, truths, strict=True)
        ]
        if call.name == "topk" or (call.name == "sort" and not call.arguments[1].get("stable")):
            self._noise.at(index, 2)
            dtype = torch.get_default_dtype()  # either of a tie is right
            far[0] = self._noise.shifted(self._noise.scaled(far[0], _TIES[dtype]), 64 * torch.finfo(dtype).tiny)
        decisions = evaluate_draws(call, far)
        if len(decisions) == 1:
            return decisions
        values = evaluate_draws(call, operands)
        return [value if rounds(value.dtype) else decision for value, decision in zip(values, decisions, strict=True)]

    def _rounded(self, value: Tensor, place: Place, loss: Loss) -> Tensor:
        formats, dtype = self._formats, self._formats.held_in(place.dtype)
        unit = unit_of(dtype) if dtype.itemsize == 2 else self._fp32_noise
        if place.storage in self._outermost:
            unit = max(unit, formats.waived(place.size))
        value = self._noise.scaled(value, unit, in_place=0 not in value.stride())
        if loss.shared and not formats.strict:
            value = value * (1 + loss.shared / 2 * self._noise.per_draw(value))
        if loss.measured is not None:
            value = self._noise.shifted(value, loss.measured * (formats.working_unit / FP32_UNIT))
        return self._underflowed(value, dtype) if loss.underflows or formats.flush_denormals else value

    def _underflowed(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        return self._noise.shifted(value, value.abs().clamp_(max=self._formats.step(dtype) / 2))


def _as_many(found: Tensor, taped: Tensor) -> Tensor:
    """Later shapes depend on how many positions `nonzero` found. One in the middle makes up the difference."""
    if not len(found):
        return taped
    middle, surplus = min(len(found), len(taped)) // 2, len(found) - len(taped)
    filling = found[middle : middle + 1].expand(max(-surplus, 0), -1)
    return torch.cat([found[:middle], filling, found[middle + max(surplus, 0) :]])
