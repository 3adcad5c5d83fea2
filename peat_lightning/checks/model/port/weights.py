"""Pairs two models' weights by value, whole or in slices, and sketches their gradients in a way that needs no map.

A gradient's elements are summed into bins that the bits of their weights choose. So it does not matter where in a
fused, split, transposed or permuted tensor a weight lies.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_BINS, _AT_ONCE = 32, 2**22
#: Fewer elements have the same checksum by chance.
_SHORTEST = 4
#: A side, 0 for the original, and a parameter's name there.
Key = tuple[int, str]


def _hashed(weight: Tensor) -> Tensor:
    bits = (weight.detach().float() + 0.0).view(torch.int32)  # the sum makes -0 into 0
    bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    return bits ^ (bits >> 16)


def is_constant(weight: Tensor) -> bool:
    return weight.numel() > 1 and bool(torch.eq(*weight.detach().aminmax()))


def _lines(weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each way to cut it into rows: a checksum of each, and which are not constant. Both broadcast to it."""
    hashed, weight = _hashed(weight), weight.detach()
    every = tuple(range(weight.dim()))
    for axes in dict.fromkeys((*((axis,) for axis in every), every[1:], every[:-1])):
        if axes and weight.numel() // (sums := hashed.sum(axes, keepdim=True)).numel() >= _SHORTEST:
            yield sums, weight.amin(axes, keepdim=True) < weight.amax(axes, keepdim=True)


class Matching(NamedTuple):
    #: Sets of parameters, of both sides, that hold the same values.
    groups: list[list[Key]]
    #: Of those that are matched only in part, which elements are.
    masks: dict[Key, Tensor]
    #: Those with values that the other side lacks, and those whose elements are all one value.
    lone: list[Key]
    constant: list[Key]


def match(original: Mapping[str, Tensor], port: Mapping[str, Tensor]) -> Matching:
    every = {
        (side, name): weight
        for side, table in enumerate((original, port))
        for name, weight in table.items()
        if weight.numel()
    }
    constant = [key for key, weight in every.items() if is_constant(weight)]
    weights, links = {key: weight for key, weight in every.items() if key not in constant}, list[list[Key]]()
    wholes = defaultdict(list)
    for key, weight in weights.items():
        wholes[weight.numel(), int(_hashed(weight).sum())].append(key)
    links += [keys for keys in wholes.values() if len({side for side, _ in keys}) == 2]
    rest = {key: weight for key, weight in weights.items() if not any(key in keys for keys in links)}
    masks, lone = {}, []
    lines = {key: [*_lines(weight)] for key, weight in rest.items()}
    owners: dict[tuple[int, int], set[Key]] = defaultdict(set)
    for key, ways in lines.items():
        for checksum in {line_sum for sums, varies in ways for line_sum in sums[varies].tolist()}:
            owners[key[0], checksum].add(key)
    for key, ways in lines.items():
        found = [
            (
                sums,
                varies,
                torch.tensor(
                    [(1 - key[0], line_sum) in owners for line_sum in sums.flatten().tolist()], device=sums.device
                ).view_as(sums)
                & varies,
            )
            for sums, varies in ways
        ]
        if not found or not (best := max(found, key=lambda way: float(way[2].float().mean())))[2].any():
            lone.append(key)
            continue
        masks[key] = best[2]
        links.append(
            [key, *{other for line_sum in best[0][best[2]].tolist() for other in owners[1 - key[0], line_sum]}]
        )
        lone += [key] * bool((best[1] & ~best[2]).any())
    for key in [key for key in lone if key not in masks and lines[key]]:  # a padded copy of a tied weight
        checksums = torch.cat([sums.flatten() for sums, _ in lines[key]])
        for other in (
            weight for weight in weights if weight[0] != key[0] and weight not in rest and weights[weight].dim() == 2
        ):
            is_near = 1 < weights[key].numel() / weights[other].numel() < 1.5
            if is_near and torch.isin(_hashed(weights[other]).sum(1), checksums).all():
                links.append([key, other])
                lone = [other for other in lone if other != key]
    for key, parts in _fused_vectors(
        {key: rest[key] for key in lone if key not in masks and rest[key].squeeze().dim() <= 1}
    ):
        links.append([key, *parts])
        lone = [lone_key for lone_key in lone if lone_key not in links[-1]]
    return Matching(_joined(links), masks, lone, constant)


def _fused_vectors(vectors: Mapping[Key, Tensor]) -> Iterator[tuple[Key, list[Key]]]:
    """A vector has no rows. So it must hold all the values of some of the other side's, and nothing else."""
    for key, fused in vectors.items():
        smaller = (
            (other, vector)
            for other, vector in vectors.items()
            if other[0] != key[0] and vector.numel() < fused.numel()
        )
        parts = {other: vector for other, vector in smaller if torch.isin(vector.float(), fused.float()).all()}
        if parts and sum(int(_hashed(part).sum()) for part in parts.values()) == int(_hashed(fused).sum()):
            yield key, list(parts)


def _joined(links: list[list[Key]]) -> list[list[Key]]:
    group_of: dict[Key, frozenset[Key]] = {}
    for keys in links:
        joined = frozenset(keys).union(*(group_of.get(key, ()) for key in keys))
        group_of |= dict.fromkeys(joined, joined)
    return [sorted(group) for group in dict.fromkeys(group_of.values())]


def sketch_of(gradient: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    """It is linear, so the parts of a fused weight add up, and it keeps the norm of a difference."""
    gradient = (gradient if mask is None else gradient * mask).reshape(-1)
    sums = torch.zeros(2 * _BINS, dtype=torch.float64, device="cpu")
    for values, weights in zip(gradient.split(_AT_ONCE), weight.detach().reshape(-1).split(_AT_ONCE), strict=True):
        sums += torch.bincount((_hashed(weights) & (2 * _BINS - 1)).cpu(), values.cpu().double(), 2 * _BINS)
    return sums[:_BINS] - sums[_BINS:]
