"""Attention in FP64, a block of queries at a time, with its rounding budget. Memory follows the block."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT, Budget
from peat_lightning.budgets.rounding import Rounding
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT

BLOCK_SCORES = 2**21
#: Independent errors, each within its own bound, stay within this many times the root of the bounds' squares.
_SPREAD = 2.5
_ARGUMENTS = {"dQ": "query", "dK": "key", "dV": "value", "dMask": "attn_mask"}


class _Block(NamedTuple):
    rows: slice
    query: Tensor
    #: The scores' distance from their row's largest, and that largest score.
    gaps: Tensor
    peak: Tensor
    probabilities: Tensor


class _Product(NamedTuple):
    """A sum of terms: their squares, the squares of their errors, and what underflow may take."""

    squares: Tensor
    error_squares: Tensor
    underflow: Tensor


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
        by_row: dict[str, list[Tensor]] = defaultdict(list)
        by_key = {"dK": torch.zeros_like(self.key), "dV": torch.zeros_like(self.value)}
        for block in self._blocks():
            by_row[OUTPUT].append(output := block.probabilities @ self.value)
            if self.grad_output is not None:
                gradient = self.grad_output[..., block.rows, :]
                scores = block.probabilities * (gradient @ self.value.mT - (gradient * output).sum(-1, keepdim=True))
                by_row["dQ"].append(scores @ self.key * self.scale)
                by_key["dK"] += scores.mT @ block.query * self.scale
                by_key["dV"] += block.probabilities.mT @ gradient
                if self.mask_has_gradient:
                    by_row["dMask"].append(self._over_mask(scores))
        whole = {name: torch.cat(parts, -2) for name, parts in by_row.items()} | (
            by_key if self.grad_output is not None else {}
        )
        return {name: self._gather(name, whole[name]) for name in (OUTPUT, *_ARGUMENTS) if name in whole}

    def budgets(self, results: Mapping[str, Tensor], rounding: Rounding) -> dict[str, Budget]:
        by_row: dict[str, list[_Product]] = defaultdict(list)
        by_key: dict[str, _Product] = {}
        for block in self._blocks():
            for name, product in self._products(block, rounding):
                if name not in ("dK", "dV"):
                    by_row[name].append(product)
                elif by_key.setdefault(name, product) is not product:
                    for total, part in zip(by_key[name], product, strict=True):
                        total += part
        products = {
            name: _Product(*(torch.cat(p, -2) for p in zip(*parts, strict=True))) for name, parts in by_row.items()
        }
        return {
            name: self._budget(name, results[name], product, rounding) for name, product in (products | by_key).items()
        }

    def _budget(self, name: str, value: Tensor, product: _Product, rounding: Rounding) -> Budget:
        squares, error_squares, underflow = (self._gather(name, part) for part in product)
        queries, keys, root = self.query.shape[-2], self.key.shape[-2], squares.sqrt()
        repeats = product.squares.numel() // max(value.numel(), 1)
        count = keys if name in (OUTPUT, "dQ") else queries * repeats
        summation = rounding.dot_product(count, value, math.sqrt(count) * root, root)
        limit = rounding.result(value) + summation + _SPREAD * error_squares.sqrt() + underflow
        return Budget(limit, summation, root, self.query[..., 0].numel())

    def _products(self, block: _Block, rounding: Rounding) -> Iterator[tuple[str, _Product]]:
        unit, probabilities, key, value = rounding.unit, block.probabilities, self.key, self.value
        exponent_error = self._dot_error(block.query * self.scale, key, rounding)
        exponent_error += 4 * FP32_UNIT * (1 + block.gaps + 2 * block.peak.abs())
        # Scores are FP32. Probabilities may be held in the dtype, and the denominator may be summed from those.
        # Under a huge mask FP32 loses a row's scores altogether, and any key near its peak may get any weight.
        is_lost = exponent_error >= block.gaps.clamp(min=1)
        errors = (probabilities * (exponent_error.clamp_(max=1) + unit)).masked_fill_(is_lost, 1)
        denominator = errors.square().sum(-1, keepdim=True).sqrt() + 3 * FP32_UNIT * math.sqrt(key.shape[-2])
        lost = probabilities.clamp(max=rounding.step)

        output, forward = probabilities @ value, _product(probabilities, errors, lost, value)
        forward.error_squares.add_((denominator * output).square())
        yield OUTPUT, forward
        if self.grad_output is None:
            return
        gradient, errors = self.grad_output[..., block.rows, :], errors + probabilities * denominator
        yield (
            "dV",
            self._by_head(_product(probabilities.mT, errors.mT, lost.mT, gradient), probabilities.mT @ gradient, unit),
        )

        # dS = P * (dP - D). A flash kernel takes D = sum(dO * O) from the output that it rounded.
        d_probabilities = gradient @ value.mT
        centred = d_probabilities - (gradient * output).sum(-1, keepdim=True)
        d_scores = probabilities * centred
        d_errors = probabilities * (unit * d_probabilities.abs() + self._dot_error(gradient, value, rounding))
        output_errors = (
            forward.error_squares + (2 * unit * output).square() + (rounding.step + forward.underflow).square()
        )
        offset_error = (
            (gradient.square() * output_errors).sum(-1, keepdim=True) + d_errors.square().sum(-1, keepdim=True)
        ).sqrt()
        errors = d_errors + errors * (centred.abs() + offset_error) + unit * d_scores.abs()
        lost = lost * centred.abs() + d_scores.abs().clamp(max=rounding.step / min(abs(self.scale) or 1, 1))

        queries = _product(d_scores, errors, lost, key * self.scale)
        queries.error_squares.add_((offset_error * (probabilities @ key) * self.scale).square())
        yield "dQ", queries
        errors += probabilities * offset_error
        scaled = block.query * self.scale
        yield "dK", self._by_head(_product(d_scores.mT, errors.mT, lost.mT, scaled), d_scores.mT @ scaled, unit)
        if self.mask_has_gradient:
            yield "dMask", _Product(*map(self._over_mask, (d_scores.square(), errors.square(), lost)))

    @staticmethod
    def _by_head(product: _Product, value: Tensor, unit: float) -> _Product:
        """With grouped heads, each query head's share may be rounded before they are added."""
        product.error_squares.add_((unit * value).square())
        return product

    @staticmethod
    def _dot_error(left: Tensor, right: Tensor, rounding: Rounding) -> Tensor:
        root = (left.square() @ right.square().mT).sqrt_()
        count = left.shape[-1]
        # The bound is for the worst of many elements, and these are combined as typical ones.
        return rounding.dot_product(count, left @ right.mT, math.sqrt(count) * root, root).div_(_SPREAD)

    def _blocks(self) -> Iterator[_Block]:
        (queries, keys), mask = (self.query.shape[-2], self.key.shape[-2]), self.call["attn_mask"]
        size = max(BLOCK_SCORES // self.key[..., 0].numel(), 1)
        for start in range(0, queries, size):
            rows = slice(start, start + size)
            query = self.query[..., rows, :]
            scores = query @ self.key.mT * self.scale
            if mask is not None:
                part = mask.expand(*mask.shape[:-2], queries, keys)[..., rows, :]
                scores = scores + part if part.is_floating_point() else scores.masked_fill(~part, -math.inf)
            if self.call["is_causal"]:
                future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu_(start + 1)
                scores.masked_fill_(future, -math.inf)
            peak = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
            gaps = peak - scores
            weights = (-gaps).exp_()
            # A row with no key to attend to is zero, as in torch.
            yield _Block(rows, query, gaps.clamp_(max=1e3), peak, weights / weights.sum(-1, keepdim=True).clamp(min=1))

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


def _product(left: Tensor, errors: Tensor, lost: Tensor, right: Tensor) -> _Product:
    squares = right.square()
    return _Product(left.square() @ squares, errors.square() @ squares, lost @ right.abs())
