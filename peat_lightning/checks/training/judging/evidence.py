"""What the sketches of a step say: whether the sides saw the same samples, and where their passes part."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
import xxhash
from safetensors.torch import load, save
from torch import Tensor

from peat_lightning.checks.training.joining import holding_the_ends
from peat_lightning.checks.training.trace import HEAD, PLACES, Trace
from peat_lightning.checks.training.watching.rounding_noise import step_of

_MOST_QUERIES = 512
#: A baseline keeps this many of the last layer's rows: those whose sketch begins no higher than this key's number.
_MOST_STORED, _HIGHEST = 2048, "highest"
_BUCKETS = 32


class FirstDifference(Enum):
    #: The last layer's rows differ; they are the same, and each micro-batch has a weight of its own; each row has;
    #: their gradients are the same too, but for one factor; or those rows were not seen.
    FORWARD, WEIGHTS, LOSS, BACKWARD, UNKNOWN = auto(), auto(), auto(), auto(), auto()


class Head(NamedTuple):
    difference: FirstDifference
    #: For each micro-batch of each rank: the rows with a gradient, and their weight against the reference's.
    counts: list[int] = []
    weights: list[float] = []

    @property
    def is_a_mean_of_means(self) -> bool:
        """Each micro-batch counts the same, however many labels it has. No rounding does that."""
        return self._goes_with_the_counts(-1)

    @property
    def mends_a_mean_of_means(self) -> bool:
        """The reference has one over the same micro-batches."""
        return self._goes_with_the_counts(1)

    def _goes_with_the_counts(self, power: int) -> bool:
        if (
            self.difference is not FirstDifference.WEIGHTS
            or min(self.counts) < 4
            or max(self.counts) < 1.15 * min(self.counts)
        ):
            return False
        shares = [weight / count**power for count, weight in zip(self.counts, self.weights, strict=True)]
        return max(shares) < 1.05 * min(shares)


class StepEvidence:
    def __init__(self, reference: Trace, ranks: Sequence[Trace], step: int) -> None:
        ends = holding_the_ends(ranks, list(reference.shapes))
        self._theirs = load(reference.steps[step].sketches)
        self._first, self._last = ([load(trace.steps[step].sketches) for trace in end] for end in ends)
        self._rounding = max(step_of(trace.setup.precision) for trace in (reference, *ranks))

    def _parts(self, place: str) -> tuple[Tensor | None, list[Tensor]]:
        return self._theirs.get(place), [
            sketches[place] for sketches in (self._last if place == HEAD else self._first) if place in sketches
        ]

    def saw_other_samples(self) -> bool:
        """Ranks that split a layer, and not the batch, all see the same rows."""
        answers = []
        for theirs, ours in map(self._parts, PLACES):
            kinds = {tensor.is_floating_point() for tensor in ours}
            if theirs is not None and kinds == {theirs.is_floating_point()}:
                answers.append(any(self._are_alike(torch.cat(tensors), theirs) for tensors in (ours, _distinct(ours))))
        return bool(answers) and not any(answers)

    def _are_alike(self, ours: Tensor, theirs: Tensor) -> bool:
        ours = _fingerprint(ours) if theirs.dtype in (torch.uint8, torch.float64) else ours
        if ours.dtype == torch.uint8:
            return int((ours != theirs).sum()) <= (2 if theirs.count_nonzero() > 12 else 1)
        if not ours.is_floating_point():  # padding and packing change the counts of one or two tokens
            counts, other = Counter(ours.tolist()), Counter(theirs.tolist())
            return len((counts - other) + (other - counts)) <= (2 if len(other) > 16 else 1)
        if len(ours) != len(theirs) or not len(ours):
            return len(ours) == len(theirs)
        apart = (ours.sort().values - theirs.sort().values).abs().max()
        return bool(apart <= max(1e-4, 2 * self._rounding) * theirs.square().mean().sqrt())

    def counts(self) -> list[int]:
        return [
            count
            for part in _distinct(self._parts(HEAD)[1])
            for count in part[:, 0].unique(return_counts=True)[1].tolist()
        ]

    def are_coupled(self) -> bool | None:
        """Of a run whose first sample was changed: whether nearly all other rows got another gradient by it."""
        theirs, ours = self._parts(HEAD)
        if theirs is None or not len(theirs) or not ours:
            return None
        rows = ours[0][:: len(ours[0]) // _MOST_QUERIES + 1]
        nearest = _distances(rows, theirs).min(1)
        is_same = nearest.values <= 1e-5 * theirs[:, 2:].norm(dim=1).mean()
        moved = (rows[:, 1] / theirs[nearest.indices, 1] - 1).abs()[is_same] > 1e-6
        return None if is_same.all() or len(moved) < 2 else bool(moved.float().mean() > 0.7)

    @property
    def resolution(self) -> float:
        """The least share by which two rows' gradients are seen to differ."""
        return max(1e-3, 4 * self._rounding)

    def head(self) -> Head:
        theirs, ours = self._parts(HEAD)
        batches = [part[part[:, 0] == index] for part in ours for index in part[:, 0].unique()]
        if theirs is None or not len(theirs) or not batches:
            return Head(FirstDifference.UNKNOWN)
        most = max(_MOST_QUERIES // len(batches), 8)
        near, size, ratios = [], theirs[:, 2:].std(0, correction=0).norm(), []
        kept = [batch[batch[:, 2] <= self._theirs.get(_HIGHEST, torch.inf)] for batch in batches]
        if not all(map(len, kept)):
            return Head(FirstDifference.UNKNOWN)
        for rows in (part[:: len(part) // most + 1] for part in kept):
            nearest = _distances(rows, theirs).min(1)
            near.append(nearest.values <= max(1e-3, 8 * self._rounding) * size)
            ratios.append(rows[:, 1] / theirs[nearest.indices, 1])
        if torch.cat(near).float().mean() < 0.8:
            return Head(FirstDifference.FORWARD)
        weights, close = [float(ratio.median()) for ratio in ratios], self.resolution
        deviations = torch.cat([ratio / weight - 1 for ratio, weight in zip(ratios, weights, strict=True)]).abs()
        if (deviations > close).float().mean() > 0.3:
            return Head(FirstDifference.LOSS)
        is_even = max(weights) <= (1 + close) * min(weights)
        return Head(FirstDifference.BACKWARD if is_even else FirstDifference.WEIGHTS, list(map(len, batches)), weights)


def _distances(ours: Tensor, theirs: Tensor) -> Tensor:
    return torch.cdist(ours[:, 2:], theirs[:, 2:], compute_mode="donot_use_mm_for_euclid_dist")


def _distinct(parts: list[Tensor]) -> list[Tensor]:
    return [part for index, part in enumerate(parts) if not any(torch.equal(part, other) for other in parts[:index])]


def _fingerprint(samples: Tensor) -> Tensor:
    """Some quantiles of the numbers. Of tokens, one byte for the counts of all that fall in a bucket."""
    if samples.is_floating_point():
        places = torch.linspace(0, len(samples) - 1, min(len(samples), _BUCKETS), dtype=torch.float64, device="cpu")
        return samples.sort().values[places.long()].double()
    buckets = [0] * _BUCKETS
    for token, count in Counter(samples.tolist()).items():
        buckets[xxhash.xxh64_intdigest(b"%d" % token) % _BUCKETS] += xxhash.xxh64_intdigest(b"%d %d" % (token, count))
    return torch.tensor([bucket % 256 for bucket in buckets], dtype=torch.uint8, device="cpu")


def without_samples(sketches: bytes) -> bytes:
    """For a baseline, from which no sample can be read."""
    parts = {place: tensor if place == HEAD else _fingerprint(tensor) for place, tensor in load(sketches).items()}
    if HEAD in parts:
        parts[HEAD] = rows = parts[HEAD][parts[HEAD][:, 2].argsort()]
        parts |= (
            {HEAD: rows[:_MOST_STORED], _HIGHEST: rows[_MOST_STORED - 1, 2].clone()} if len(rows) > _MOST_STORED else {}
        )
    return save(parts)
