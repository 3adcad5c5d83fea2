"""Results against their answers, a tile at a time. Of a large result, only a summary and some elements are kept."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.budget import Budget, Draws, Tile, spread_over, witnesses
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.tiles import flat_positions
from peat_lightning.ops.call import Results
from peat_lightning.profiler.scores import Scores, joined, score
from peat_lightning.support.deadline import require_time
from peat_lightning.support.tensors import as_real, fp64_device, in_fp64, same_bits

#: What is kept of a large result: elements spread evenly over all of it, and offenders from each tile.
_SPREAD, _OFFENDERS = 2**17, 256
_WITNESS, _EVEN, _OFFENDER = range(3)


class Elements(NamedTuple):
    """All of a result, or some of its elements in a row."""

    values: Tensor
    answer: Tensor
    error: Tensor
    #: The share of its limit that each uses.
    used: Tensor
    budget: Budget
    #: Their flat indices in the result, unless they are all of it.
    positions: Tensor | None = None


def compare(results: Results, expected: Expected, surer: bool = False, scored: bool = False) -> "dict[str, Comparison]":
    """In one pass over the reference's tiles."""
    comparisons = {name: Comparison(result, name, expected, scored) for name, result in results.items()}
    for tile in expected.tiles(results, surer=surer):
        require_time()
        (comparison := comparisons[tile.name]).add(tile)
        if comparison.over and comparison.is_provisional and expected.is_streamed:  # the rest would be work for nothing
            expected.firm_up(results)
            return compare(results, expected, surer, scored)
    return comparisons


class Comparison:
    def __init__(self, result: Tensor, name: str, expected: Expected, scored: bool) -> None:
        self.result, self.name, self.expected = result, name, expected
        self._values, self.is_scored = as_real(result), scored
        self.is_provisional = expected.is_provisional(name)
        #: The largest share of its limit that an element uses, how many use more than all, and how many are not finite.
        self.worst, self.over, self.nonfinite = 0.0, 0, 0
        #: Once they are tested, the side that the errors lean to and their slope, each if it is over its limit.
        self.aggregates: tuple[str | None, float | None] | None = None
        self._parts: list[tuple[Elements, Tensor | None]] = []
        self._scores: list[tuple[int, Scores]] = []
        #: For each element of a large result, once one offends: the share that it uses, and whether a term went in.
        self._maps: tuple[Tensor, Tensor] | None = None

    def add(self, tile: Tile) -> None:
        values, answer, budget = self._values[tile.where].to(tile.answer.device), tile.answer, tile.budget
        error = error_of(values, answer)
        if (integers := self.expected.integers.get(self.name)) is not None:
            error = error.where(answer.abs() < 2**53, (values.long() - integers[tile.where]).to(error))
        used = error.abs().div_(budget.limit)
        if not math.isfinite(worst := float(used.amax()) if used.numel() else 0.0):
            worst = float(used.masked_fill_(error == 0, 0).nan_to_num_(math.inf, math.inf).amax())
            self.nonfinite += int((~error.isfinite()).count_nonzero())
        self.worst, elements = max(self.worst, worst), Elements(values, answer, error, used, budget)
        self.over += int((used > 1).count_nonzero()) if worst > 1 else 0
        if self.is_scored:
            self._scores.append((used.numel(), score(values, answer)))
        is_whole = answer.shape == self._values.shape
        self._parts.append((elements, None) if is_whole else self._thinned(elements, tile, worst))

    @property
    def size(self) -> int:
        return self._values.numel()

    @property
    def scores(self) -> Scores:
        return joined(self._scores)

    @cached_property
    def elements(self) -> Elements:
        """Their budget says which of them are the witnesses."""
        (kept, roles), unit = self._joined(), self.expected.unit
        if kept.budget.draws is not None:
            return kept
        even = None if roles is None else (roles == _EVEN).nonzero()[:, 0]
        picks = witnesses(kept.answer, unit) if even is None else even[witnesses(kept.answer[even], unit)]
        return kept._replace(budget=kept.budget._replace(picks=picks))

    def maps(self) -> tuple[Tensor, Tensor]:
        """For every element, the share of its limit that it uses, and whether any term went into it."""
        if self.elements.positions is None:
            return self.elements.used, self.elements.budget.scale > 0
        return self._maps or self._blank_maps()

    def _blank_maps(self) -> tuple[Tensor, Tensor]:
        used = torch.zeros(self._values.shape, dtype=torch.float16, device=fp64_device(self.result.device))
        return used, torch.ones_like(used, dtype=torch.bool)

    def _thinned(self, whole: Elements, tile: Tile, worst: float) -> tuple[Elements, Tensor]:
        used, budget, device = whole.used, whole.budget, whole.used.device
        nothing = torch.zeros(0, dtype=torch.long, device=device)
        even = spread_over(used.numel(), math.ceil(_SPREAD * used.numel() / self.size), device)
        groups = [nothing if budget.draws is None else budget.draws.picks, even, nothing]
        if worst > 1:
            offenders = (used > 1).flatten().nonzero()[:, 0]
            some = offenders[spread_over(len(offenders), _OFFENDERS, device)]
            groups[_OFFENDER] = torch.cat([used.argmax()[None], some])
            self._maps = self._maps or self._blank_maps()
            self._maps[0][tile.where] = used.where(used <= 1, used.clamp(1.01, 6e4))  # FP16 must not round it to 1
            self._maps[1][tile.where] = budget.scale > 0
        picks = torch.cat(groups)
        values, answer, error, used, limit, summation, scale = (_taken(t, picks) for t in (*whole[:4], *budget[:3]))
        budget = budget._replace(limit=limit, summation=summation, scale=scale, swamped=None)
        roles = torch.cat([torch.full_like(group, role) for role, group in enumerate(groups)])
        positions = flat_positions(picks, tile.where, self._values.shape)
        return Elements(values, answer, error, used, budget, positions), roles

    def _joined(self) -> tuple[Elements, Tensor | None]:
        if self._parts[0][1] is None:
            return self._parts[0]
        parts, roles = (
            [part for part, _ in self._parts],
            torch.cat([part for _, part in self._parts if part is not None]),
        )
        columns = zip(*((*part[:4], *part.budget[:3], part.positions) for part in parts), strict=True)
        values, answer, error, used, limit, summation, scale, positions = map(torch.cat, columns)
        budget = parts[0].budget._replace(limit=limit, summation=summation, scale=scale)
        if draws := [part.budget.draws for part in parts if part.budget.draws is not None]:
            limits = torch.cat([draw.limit for draw in draws])
            deviations = torch.cat([draw.deviations for draw in draws], 1)
            budget = budget._replace(draws=Draws((roles == _WITNESS).nonzero()[:, 0], limits, deviations))
        return Elements(values, answer, error, used, budget, positions), roles


def _taken(tensor: Tensor, picks: Tensor) -> Tensor:
    return (tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor).take(picks)


def error_of(result: Tensor, answer: Tensor) -> Tensor:
    """The same infinity is no error, and nor is anything where the answer is a NaN."""
    values = as_real(result).to(answer.device).double()
    error = values - answer
    return error if math.isfinite(float(error.sum())) else error.masked_fill_((values == answer) | answer.isnan(), 0)


def are_apart(first: Tensor, second: Tensor, name: str, expected: Expected) -> bool:
    """Whether two results of one call differ by more than the budget."""
    if same_bits(first, second):
        return False
    parts = ((as_real(first)[t.where], in_fp64(as_real(second)[t.where]), t.budget) for t in expected.tiles([name]))
    return any(not (error_of(ours, theirs).abs() <= budget.limit).all() for ours, theirs, budget in parts)


def relative_error(error: Tensor, answer: Tensor, budget: Budget) -> Tensor:
    return (error / torch.maximum(budget.scale, answer.abs())).nan_to_num_(0.0, 1.0, -1.0)


def errors(result: Tensor, name: str, expected: Expected, form: Callable[..., Tensor] | None = None) -> Tensor:
    """Each element's error, flat and in FP32. `form` makes something else of a tile's error, answer and budget."""
    if form and expected.is_replayed:  # a derived budget's scale is exact from the start
        expected.make_firm([name])
    values = as_real(result)
    whole = torch.empty(values.shape, dtype=torch.float32, device=fp64_device(values.device))
    for _, where, answer, budget in expected.tiles([name]):
        error = error_of(values[where], answer)
        whole[where] = form(error, answer, budget) if form else error
    return whole.flatten()
