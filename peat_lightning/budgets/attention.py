"""Attention in FP64, a block of queries at a time, with its rounding budget. Memory follows the block."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT, Budget, Terms
from peat_lightning.budgets.fp32_range import held_by_fp32, scale_toward
from peat_lightning.budgets.rounding import Rounding
from peat_lightning.budgets.tiles import Cut, tile_size
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT

#: A call with fewer scores has its budget in FP64, which costs it little.
_LEAST_FOR_FP32 = 2**20
_LEAST_ROWS = 16
#: Independent errors, each within its own bound, stay within this many times the root of the bounds' squares.
_SPREAD = 2.5
_ARGUMENTS = {"dQ": "query", "dK": "key", "dV": "value", "dMask": "attn_mask"}


class _Block(NamedTuple):
    rows: slice
    query: Tensor
    #: Under a causal mask, only the first keys and values.
    key: Tensor
    value: Tensor
    #: The scores' distance from their row's largest, and that largest score.
    gaps: Tensor
    peak: Tensor
    probabilities: Tensor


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
    attention = BlockedAttention(call)
    answers, rows = attention.results(), attention.query[..., 0].numel()
    is_large = rows * attention.key.shape[-2] >= _LEAST_FOR_FP32
    products = (is_large and _products_in_fp32(call, answers, rounding)) or attention.products(rounding)
    statistics = rows * whole["query"].numel() / call["query"].numel()
    return {
        name: Terms.complete(answers[name], attention.budget(name, answers[name], products[name], rounding, statistics))
        for name in (OUTPUT, *(operand.gradient for operand in call.differentiable if call.grad_outputs))
    }


def _products_in_fp32(call: Call, answers: Mapping[str, Tensor], rounding: Rounding) -> dict[str, _Product] | None:
    """None if FP32's range does not hold them. Where it does, a step as small as FP32's or bf16's is negligible."""
    has_step = rounding.step > torch.finfo(torch.float32).smallest_normal
    scale = 1.0 if has_step else scale_toward(1.0, call.grad_output)
    scaled = call.but(grad_outputs={name: tensor * scale for name, tensor in call.grad_outputs.items()})
    products = BlockedAttention(scaled.to(torch.float32)).products(rounding if has_step else replace(rounding, step=0))
    if not all(held_by_fp32(product.error_squares, answers[name]) for name, product in products.items()):
        return None
    for name, product in products.items():
        powers = (0, 0, 0) if name == OUTPUT else (2, 2, 1)
        products[name] = _Product(*(t.double() / scale**power for t, power in zip(product, powers, strict=True)))
    return products


class BlockedAttention:
    def __init__(self, call: Call) -> None:
        self.call, self.grad_output = call, call.grad_output
        query = call["query"]
        self.scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
        key, value = (self._for_each_head(call[name]) for name in ("key", "value"))
        batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
        self.query, self.key, self.value = (t.expand(*batch, *t.shape[-2:]) for t in (query, key, value))
        self.mask_has_gradient = bool(call.grad_outputs) and any(o.gradient == "dMask" for o in call.differentiable)

    def results(self) -> dict[str, Tensor]:
        totals = _Totals(self)
        for block in self._blocks():
            totals.add(OUTPUT, [output := block.probabilities @ block.value])
            if self.grad_output is not None:
                gradient = self.grad_output[..., block.rows, :]
                scores = (gradient @ block.value.mT).sub_((gradient * output).sum(-1, keepdim=True))
                scores *= block.probabilities
                totals.add("dQ", [scores @ block.key * self.scale])
                totals.add("dK", [scores.mT @ (block.query * self.scale)])
                totals.add("dV", [block.probabilities.mT @ gradient])
                if self.mask_has_gradient:
                    totals.add("dMask", [self._over_mask(scores)])
        return {name: self._gather(name, parts[0]) for name, parts in totals.whole().items()}

    def products(self, rounding: Rounding) -> dict[str, _Product]:
        totals = _Totals(self)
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

    def _products(self, block: _Block, rounding: Rounding) -> Iterator[tuple[str, Sequence[Tensor]]]:
        """Each product, and for dK and dV their values.

        Most of the time goes into passes over the scores, so they are made in place.
        """
        unit, probabilities, key, value = rounding.unit, block.probabilities, block.key, block.value
        scaled, gaps = block.query * self.scale, block.gaps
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
        output_errors = (
            forward.error_squares + (2 * unit * output).square() + (rounding.step + forward.underflow).square()
        )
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

    def _blocks(self) -> Iterator[_Block]:
        (queries, keys), mask = (self.query.shape[-2], self.key.shape[-2]), self.call["attn_mask"]
        size = max(tile_size(self.query.device) // 2 // self.key[..., 0].numel(), _LEAST_ROWS)
        for start in range(0, queries, size):
            rows, seen = slice(start, start + size), slice(start + size if self.call["is_causal"] else None)
            seen = slice(None) if self.mask_has_gradient else seen
            query, key = self.query[..., rows, :], self.key[..., seen, :]
            scores = (query @ key.mT).mul_(self.scale)
            if mask is not None:
                part = mask.expand(*mask.shape[:-2], queries, keys)[..., rows, seen]
                scores = scores + part if part.is_floating_point() else scores.masked_fill(~part, -math.inf)
            if self.call["is_causal"]:
                late = scores[..., start:]
                late.masked_fill_(torch.ones(late.shape[-2:], dtype=torch.bool, device=late.device).triu_(1), -math.inf)
            peak = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
            weights = scores.sub_(peak).exp()
            weights /= weights.sum(-1, keepdim=True).clamp(min=1)  # a row with no key to attend to is zero, as in torch
            yield _Block(rows, query, key, self.value[..., seen, :], scores.neg_().clamp_(max=1e3), peak, weights)

    def _for_each_head(self, tensor: Tensor) -> Tensor:
        if not self.call["enable_gqa"]:
            return tensor
        return tensor.repeat_interleave(self.call["query"].shape[-3] // tensor.shape[-3], -3)

    def _over_mask(self, block: Tensor) -> Tensor:
        """Summed over the batch dimensions that the mask is broadcast along."""
        return block.sum_to_size(*self.call["attn_mask"].shape[:-2], *block.shape[-2:])

    def _gather(self, name: str, tensor: Tensor) -> Tensor:
        """Summed over all that shares one element of the argument."""
        if name == OUTPUT:
            return tensor
        argument = self.call[_ARGUMENTS[name]]
        if name in ("dK", "dV") and self.call["enable_gqa"]:
            tensor = tensor.unflatten(-3, (argument.shape[-3], -1)).sum(-3)
        return tensor.sum_to_size(argument.shape)


class _Totals:
    """Each result's tensors over all blocks. A block has rows of its own, and adds to those of the keys."""

    def __init__(self, attention: BlockedAttention) -> None:
        self._keys = attention.key.shape[-2]
        self._by_row: dict[str, list[Sequence[Tensor]]] = defaultdict(list)
        self._by_key: dict[str, list[Tensor]] = {}

    def add(self, name: str, parts: Sequence[Tensor]) -> None:
        if name not in ("dK", "dV"):
            self._by_row[name].append(parts)
            return
        if name not in self._by_key:
            self._by_key[name] = [part.new_zeros(*part.shape[:-2], self._keys, part.shape[-1]) for part in parts]
        for total, part in zip(self._by_key[name], parts, strict=True):
            total[..., : part.shape[-2], :] += part

    def whole(self) -> dict[str, list[Tensor]]:
        by_row = {name: [torch.cat(t, -2) for t in zip(*own, strict=True)] for name, own in self._by_row.items()}
        return by_row | self._by_key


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
