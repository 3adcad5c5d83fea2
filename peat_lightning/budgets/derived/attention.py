"""The rounding budget of attention."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.blocked_attention import Block, BlockedAttention, Totals
from peat_lightning.budgets.budget import FP32_UNIT, Budget, Terms
from peat_lightning.budgets.derived.rounding import Rounding
from peat_lightning.budgets.fp32_range import held_by_fp32, scale_toward
from peat_lightning.budgets.tiles import Cut
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT

#: A call with fewer scores has its budget in FP64, which costs it little.
_LEAST_FOR_FP32 = 2**20
#: Independent errors, each within its own bound, stay within this many times the root of the bounds' squares.
_SPREAD = 2.5
#: A factor that keeps the squares of small terms clear of denormals, which are slow.
_LIFT = 2.0**24


class _Product(NamedTuple):
    """A sum of terms: their squares, the squares of their errors, and what underflow may take."""

    squares: Tensor
    error_squares: Tensor
    underflow: Tensor


def attention_cuts(call: Call) -> list[Cut]:
    """Along each leading dimension that no tensor with a gradient is broadcast over."""
    rank, cuts = max(tensor.dim() for tensor in call.tensors.values()), []
    for back in range(rank, 2, -1):
        dims = {n: t.dim() - back for n, t in call.tensors.items() if t.dim() >= back and t.shape[-back] > 1}
        if {"query", "key", "value", *(operand.argument for operand in call.differentiable)} <= dims.keys():
            length = math.gcd(*(call[name].shape[-back] for name in dims))
            cuts.append(Cut(length, dims | {OUTPUT: rank - back}))
    return cuts


def attention_terms(call: Call, whole: Call, rounding: Rounding) -> dict[str, Terms]:
    attention = _AttentionBudget(call)
    rows = attention.query[..., 0].numel()
    if rounding.is_rough and not attention.mask_has_gradient:
        sums = attention.sums(_with_squares)
        answers = {name: answer for name, (answer, _) in sums.items()}
        products = {name: _rough_product(name, squares, rounding) for name, (_, squares) in sums.items()}
    else:
        answers, is_large = attention.results(), rows * attention.key.shape[-2] >= _LEAST_FOR_FP32
        products = (is_large and _products_in_fp32(call, answers, rounding)) or attention.products(rounding)
    statistics = rows * whole["query"].numel() / call["query"].numel()
    return {
        name: Terms.complete(answers[name], attention.budget(name, answers[name], products[name], rounding, statistics))
        for name in (OUTPUT, *(operand.gradient for operand in call.differentiable if call.grad_outputs))
    }


def _with_squares(left: Tensor, right: Tensor) -> list[Tensor]:
    """Squares that leave FP32's range count as none, which keeps a lower bound one."""
    squares = left.float().square_() @ right.float().mul_(_LIFT).square_()
    return [left @ right, squares.nan_to_num_(0.0, 0.0).double().div_(_LIFT**2)]


def _rough_product(name: str, squares: Tensor, rounding: Rounding) -> _Product:
    """Each term has been rounded at least once, as a probability, and in dQ and dK once more, as dS."""
    roundings = 2 if name in ("dQ", "dK") else 1
    return _Product(squares, squares * (roundings * rounding.unit) ** 2, squares.new_zeros(()))


def _products_in_fp32(call: Call, answers: Mapping[str, Tensor], rounding: Rounding) -> dict[str, _Product] | None:
    """None if FP32's range does not hold them. Where it does, a step as small as FP32's or bf16's is negligible."""
    has_step = rounding.step > torch.finfo(torch.float32).smallest_normal
    scale = 1.0 if has_step else scale_toward(1.0, call.grad_output)
    scaled = call.but(grad_outputs={name: tensor * scale for name, tensor in call.grad_outputs.items()})
    products = _AttentionBudget(scaled.to(torch.float32)).products(rounding if has_step else replace(rounding, step=0))
    if not all(held_by_fp32(product.error_squares, answers[name]) for name, product in products.items()):
        return None
    for name, product in products.items():
        powers = (0, 0, 0) if name == OUTPUT else (2, 2, 1)
        products[name] = _Product(*(t.double() / scale**power for t, power in zip(product, powers, strict=True)))
    return products


class _AttentionBudget(BlockedAttention):
    def products(self, rounding: Rounding) -> dict[str, _Product]:
        totals = Totals(self)
        for block in self._blocks():
            for name, product in self._products(block, rounding):
                totals.add(name, product)
        products = {}
        for name, (squares, error_squares, underflow, *shares) in totals.whole().items():
            for share in shares:  # with grouped heads, each query head's share may be rounded before they are added
                error_squares.addcmul_(share, share, value=rounding.unit**2)
            products[name] = _Product(*(self._gather(name, part) for part in (squares, error_squares, underflow)))
        return products

    def budget(self, name: str, value: Tensor, product: _Product, rounding: Rounding, statistics: float) -> Budget:
        queries, keys, root = self.query.shape[-2], self.key.shape[-2], product.squares.sqrt()
        uses = self.key.numel() if name == "dK" else self.value.numel()
        uses = math.prod(value.shape[:-2]) * queries * keys if name == "dMask" else uses
        count = keys if name in (OUTPUT, "dQ") else queries * (uses // max(value.numel(), 1))
        summation = rounding.dot_product(count, value, math.sqrt(count) * root, root)
        limit = rounding.result(value) + summation + _SPREAD * product.error_squares.sqrt() + product.underflow
        return Budget(limit, summation, root, statistics)

    def _products(self, block: Block, rounding: Rounding) -> Iterator[tuple[str, Sequence[Tensor]]]:
        """Each product, and for dK and dV their values.

        Most of the time goes into passes over the scores, so they are made in place.
        """
        unit, probabilities, key, value = rounding.unit, block.probabilities, block.key, block.value
        scaled, gaps = block.query * self.scale, block.shifted.neg_().clamp_(max=1e3)
        exponent_error = self._dot_error(scaled, key, scaled @ key.mT, rounding)
        exponent_error.add_(gaps, alpha=4 * FP32_UNIT).add_(4 * FP32_UNIT + 8 * FP32_UNIT * block.peak.abs())
        # Scores are FP32. Probabilities may be held in the dtype, and the denominator may be summed from those.
        # Under a huge mask FP32 loses a row's scores altogether, and any key near its peak may get any weight.
        is_lost = None if exponent_error.amax() < 1 else exponent_error >= gaps.clamp(min=1)
        errors = exponent_error.clamp_(max=1).add_(unit).mul_(probabilities)
        errors = errors if is_lost is None else errors.masked_fill_(is_lost, 1)
        denominator = _row_roots(errors) + 3 * FP32_UNIT * math.sqrt(self.key.shape[-2])
        lost = probabilities.clamp(max=rounding.step) if rounding.step else None

        squares = probabilities.square()
        output, forward = probabilities @ value, _product(squares, errors, lost, value)
        forward.error_squares.add_((denominator * output).square())
        yield OUTPUT, forward
        if self.grad_output is None:
            return
        gradient, errors = self.grad_output[..., block.rows, :], errors.addcmul_(probabilities, denominator)
        values = _product(squares, errors, lost, gradient, transposed=True)
        yield "dV", (*values, probabilities.mT @ gradient)

        # dS = P * (dP - D). A flash kernel takes D = sum(dO * O) from the output that it rounded.
        d_probabilities = gradient @ value.mT
        d_errors = self._dot_error(gradient, value, d_probabilities, rounding)
        d_errors.add_(d_probabilities.abs(), alpha=unit).mul_(probabilities)
        centred = d_probabilities.sub_((gradient * output).sum(-1, keepdim=True))
        d_scores = probabilities * centred
        output_errors = forward.error_squares + (2 * unit * output).square()
        output_errors += (rounding.step + forward.underflow).square()
        offset_error = ((gradient.square() * output_errors).sum(-1, keepdim=True) + _row_roots(d_errors) ** 2).sqrt()
        sizes, squares, centred = d_scores.abs(), d_scores.square(), centred.abs_()
        if lost is not None:
            lost.mul_(centred).add_(sizes.clamp(max=rounding.step / min(abs(self.scale) or 1, 1)))
        errors = d_errors.addcmul_(errors, centred.add_(offset_error)).add_(sizes, alpha=unit)

        queries = _product(squares, errors, lost, key * self.scale)
        queries.error_squares.add_((offset_error * (probabilities @ key) * self.scale).square())
        yield "dQ", queries
        errors.addcmul_(probabilities, offset_error)
        yield "dK", (*_product(squares, errors, lost, scaled, transposed=True), d_scores.mT @ scaled)
        if self.mask_has_gradient:
            lost = torch.zeros_like(squares) if lost is None else lost
            yield "dMask", _Product(*map(self._over_mask, (squares, errors.square(), lost)))

    @staticmethod
    def _dot_error(left: Tensor, right: Tensor, product: Tensor, rounding: Rounding) -> Tensor:
        root, count = (left.square() @ right.square().mT).sqrt_(), left.shape[-1]
        # The bound is for the worst of many elements, and these are combined as typical ones.
        return rounding.dot_product(count, product, math.sqrt(count) * root, root).div_(_SPREAD)


def _row_roots(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1, keepdim=True)


def _product(squares: Tensor, errors: Tensor, lost: Tensor | None, right: Tensor, transposed: bool = False) -> _Product:
    """`squares` are those of the left factor."""

    def times(left: Tensor, right: Tensor) -> Tensor:
        return (left.mT if transposed else left) @ right

    right_squares = right.square()
    total = times(squares, right_squares)
    underflow = torch.zeros_like(total) if lost is None else times(lost, right.abs())
    return _Product(total, times(errors.square(), right_squares), underflow)
