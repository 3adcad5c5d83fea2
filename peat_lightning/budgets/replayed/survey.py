"""Computes the answer, and notes on the way what the draws need to know of it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT, root_mean_square
from peat_lightning.budgets.fp32_range import held_by_fp32
from peat_lightning.budgets.replayed.formats import Formats
from peat_lightning.budgets.taped.calls import OpKind, TapedCall, kind_of
from peat_lightning.budgets.taped.memory import Memory, Tensors, rounds, unit_of
from peat_lightning.budgets.taped.pieces import MATRIX_PRODUCTS, on_changed
from peat_lightning.budgets.taped.replay import Exact, evaluate
from peat_lightning.budgets.thresholds import TRANSFORM_GROWTH
from peat_lightning.ops.dry_run import WITH_A_DOMAIN

#: Most elements of so small a result can be near zero by chance, or by design as a centred advantage's mean is.
_FEW = 16
_CARRIERS = ("_to_copy", "mul")
#: A factor on both operands, so that the squares of a gradient's small terms still fit FP32.
_LIFT = 2.0**16


class NestedSums:
    """Follows a product's error through casts and factors, as far as a sum.

    That may be taken in the other order, where the other inner sum errs by itself. Flash attention's backward does
    that: for the sum of P * (dO @ V.T) it takes the sum of dO * O. Where the reference cancels exactly, it does not.
    """

    def __init__(self, calls: Sequence[TapedCall], held_unit: float) -> None:
        """`held_unit` is that of the dtype, if the other inner sum may be held in it, as O is."""
        #: By storage, the last call that needs it.
        self._wanted: dict[int, int] = {}
        for index, call in reversed(list(enumerate(calls))):
            if call.name == "sum" or (call.name in _CARRIERS and call.outputs[0].storage in self._wanted):
                for place in (place for place in call.inputs if place.dtype.is_floating_point):
                    self._wanted.setdefault(place.storage, index)
        self._errors, self._known, self._held_unit = Memory(), set[int](), held_unit

    def other_error(self, index: int, call: TapedCall, operands: Tensors, sizes: Tensors | None) -> Tensor | None:
        """For such a sum, that of the other inner sums. `sizes` are the root of a product's terms, and its spread."""
        inner = [i for i, place in enumerate(call.inputs) if place.storage in self._known]
        wanted, error = len(call.outputs) == 1 and call.outputs[0].storage in self._wanted, None
        if inner and call.name == "sum":
            terms = self._errors.read(call.inputs[0]).abs()
            error = evaluate(call, [terms])[0] if self._held_unit else evaluate(call, [terms.square_()])[0].sqrt_()
        elif wanted and sizes and kind_of(call.op) is OpKind.PRODUCT:
            self._keep(call, sizes[0] * self._held_unit if self._held_unit else sizes[1].clone())
        elif wanted and len(inner) == 1 and call.name in _CARRIERS:
            errors = [self._errors.read(call.inputs[i]) if i in inner else x for i, x in enumerate(operands)]
            self._keep(call, evaluate(call, errors)[0])
        for storage in {call.inputs[i].storage for i in inner if self._wanted[call.inputs[i].storage] <= index}:
            self._errors.free(storage)
            self._known.remove(storage)
        return None if error is None else error.nan_to_num_(0.0, 0.0)

    def _keep(self, call: TapedCall, error: Tensor) -> None:
        self._errors.create(call.outputs[0], error)
        self._known.add(call.outputs[0].storage)


class Survey(Exact):
    def __init__(self, formats: Formats, calls: Sequence[TapedCall], *, is_large: bool) -> None:
        self.formats, self._is_large = formats, is_large
        holds = formats.dtype.itemsize == 2 and not formats.strict
        self._nested = NestedSums(() if formats.strict else calls, unit_of(formats.dtype) if holds else 0.0)
        self._last = len(calls) - 1
        #: By call: the error of each output beyond its last rounding, and the true operands of a decision.
        self.spreads: dict[int, list[Tensor]] = {}
        self.decided_on: dict[int, list[Tensor]] = {}
        #: The calls on an accelerator whose operands noise may move out of the range that they assert.
        self.may_assert: set[int] = set()
        self._undecided: set[int] = set()
        #: By call, a large product that no noise reaches, and so is the same in every draw.
        self.noise_free: dict[int, Tensor] = {}
        self._noisy: set[int] = set()
        self._finds_noise_free = is_large and not (formats.alters_constants or formats.scaled_step)
        #: By storage, for those of few elements: the size of the terms that were summed to make it.
        self.terms: dict[int, float] = {}
        #: The share by which a matrix unit may shrink the longest product, if its terms have one sign.
        self.shrinkage = 0.0

    def call(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
        return self._noted(index, call, operands, super().call(index, call, operands))

    def renamed(self, index: int, call: TapedCall, operands: list[Tensor]) -> list[Tensor]:
        return self._noted(index, call, operands, operands)

    def _noted(self, index: int, call: TapedCall, operands: Tensors, values: Tensors) -> Tensors:
        kind, roots = kind_of(call.op), None
        if call.decides or any(place.storage in self._undecided for place in call.inputs):
            self._undecided.update(place.storage for place in call.outputs)
        indices = (p for p in call.inputs if p.dtype in (torch.int32, torch.int64) and p.device.type != "cpu")
        has_domain = call.name in WITH_A_DOMAIN and any(place.device.type != "cpu" for place in call.inputs)
        if has_domain or any(place.storage in self._undecided for place in indices):
            self.may_assert.add(index)
        self._note_noise(index, call, values)
        if call.decides:
            self.decided_on[index] = [operand.clone() for operand in operands]
        elif call.inexact and kind in (OpKind.SUM, OpKind.PRODUCT):
            roots = _roots_in_fp32(call, operands, values[0]) if self._is_large else None
            roots = roots or [square.sqrt_() for square in _on(call, operands, _squared)]
            self.spreads[index] = self._spreads(call, operands, values, roots)
        elif call.inexact and kind is OpKind.OPAQUE:
            self.spreads[index] = [self._opaque_spread(value) for value in values]
        sizes = roots and [roots[0], self.spreads[index][0]]
        if (error := self._nested.other_error(index, call, operands, sizes)) is not None:
            self.spreads[index] = [error.add_(self.spreads[index][0]) if call.inexact else error]
        if self._is_large and index in self.spreads:  # they are kept for every draw, and need few digits
            self.spreads[index] = [spread.bfloat16() for spread in self.spreads[index]]
        if index == self._last:
            self._nested = NestedSums((), 0.0)  # the draws need none of its tensors
        for position, place in enumerate(call.outputs):
            if place.size <= _FEW and rounds(place.dtype):
                carried = self._carried_terms(call, operands, values[position])
                self.terms[place.storage] = max(carried, root_mean_square(roots[position])) if roots else carried
        return values

    def _note_noise(self, index: int, call: TapedCall, values: Tensors) -> None:
        self._finds_noise_free &= not isinstance(call.kept, float)  # any later number may then be in doubt
        is_reached = bool(call.unheld) or any(place.storage in self._noisy for place in call.inputs)
        if self._finds_noise_free and call.name in MATRIX_PRODUCTS and not is_reached:
            self.noise_free[index] = values[0].float()
        if is_reached or call.inexact or call.decides:
            self._noisy.update(place.storage for place in call.outputs)

    def _spreads(self, call: TapedCall, operands: Tensors, values: Tensors, roots: Tensors) -> Tensors:
        plain = call.name in MATRIX_PRODUCTS
        counts = [roots[0].new_tensor(operands[0].shape[-1])] if plain else _on(call, operands, torch.ones_like)
        spreads = []
        for value, count, root in zip(values, counts, roots, strict=True):
            growth = count.sqrt()
            if kind_of(call.op) is OpKind.PRODUCT and self.formats.unit > FP32_UNIT:
                growth = growth + count / 32  # matrix units truncate the running sum every few terms
                self.shrinkage = max(self.shrinkage, float(count.max()) / 4 * FP32_UNIT)
            spread = value.abs().mul_(0.7).add_(root, alpha=2).mul_(growth * self.formats.working_unit)
            if self.formats.transforms and call.name.startswith("convolution") and spread.dim() > 3:
                spread = TRANSFORM_GROWTH * spread.amax(list(range(3, spread.dim())), keepdim=True).expand_as(spread)
            if self.formats.has_narrow_sums:  # some sixteen partial sums, each rounded and then added in the dtype
                spread.add_(value.abs().mul_(0.5).add_(root, alpha=1.5), alpha=self.formats.allowed_unit)
            spreads.append(spread.nan_to_num_(0.0, 0.0))
        return spreads

    def _opaque_spread(self, value: Tensor) -> Tensor:
        """It may spread its rounding over all that it computes."""
        sizes = value.abs().double().nan_to_num_(0.0, 0.0)
        return sizes.square().mean().sqrt() * 2 * self.formats.working_unit * (sizes > 0)

    def _carried_terms(self, call: TapedCall, operands: list[Tensor], value: Tensor) -> float:
        """An addition keeps its operands' terms. Any other op scales them as it scales the value."""
        floats = [(place, x) for place, x in zip(call.inputs, operands, strict=True) if rounds(place.dtype)]
        if call.name in ("add", "sub") or kind_of(call.op) is OpKind.SUM:
            return max((self.terms.get(place.storage) or root_mean_square(x) for place, x in floats), default=0.0)
        known = [(terms, root_mean_square(x)) for place, x in floats if (terms := self.terms.get(place.storage))]
        return max((terms / size for terms, size in known if size), default=0.0) * root_mean_square(value)


def _squared(values: Tensor) -> Tensor:
    return (values.abs() if values.is_complex() else values).square().nan_to_num_(0.0, 0.0)


def _roots_in_fp32(call: TapedCall, operands: Tensors, value: Tensor) -> Tensors | None:
    """Of a matrix product's squared terms, in half the time. None if FP32's range does not hold them."""
    if call.name not in MATRIX_PRODUCTS or value.is_complex():
        return None
    squares = on_changed(call, operands, lambda x: x.float().mul_(_LIFT).square_(), lambda pair: [torch.matmul(*pair)])
    return [squares[0].sqrt_().double().div_(_LIFT**2)] if held_by_fp32(squares[0], value) else None


def _on(call: TapedCall, operands: list[Tensor], change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    run = partial(evaluate, call)
    values = on_changed(call, operands, lambda x: change(x).to(x.dtype) if rounds(x.dtype) else x, run)
    return [value.abs().double() for value in values]
