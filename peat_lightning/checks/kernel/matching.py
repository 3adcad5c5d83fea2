"""Which parameter of a KernelBench solution is which of the problem's. Both modules were built from one seed."""

from collections.abc import Callable, Hashable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.verdict.printing import grouped


class Match(NamedTuple):
    #: For each of the solution's parameters and buffers that has one, the name of the problem's.
    names: dict[str, str]
    #: Those that were matched by their order alone, among several of one shape.
    doubtful: list[str]
    #: Whether every parameter on either side has its partner.
    is_whole: bool


def matched(solution: nn.Module, problem: nn.Module) -> Match:
    ours, theirs = (dict(chain(module.named_parameters(), module.named_buffers())) for module in (solution, problem))
    names: dict[str, str] = {}
    doubtful: list[str] = []

    def pair_by(key: Callable[[str, Tensor], Hashable], *, in_order: bool = False) -> None:
        left = [
            (side, name, key(name, t)) for side, tensors in enumerate((ours, theirs)) for name, t in tensors.items()
        ]
        left = [entry for entry in left if entry[1] not in (names.values() if entry[0] else names)]
        for group in grouped((entry for entry in left if entry[2] is not None), lambda entry: entry[2]):
            sides = [[name for side, name, _ in group if side == wanted] for wanted in (0, 1)]
            if len(sides[0]) == len(sides[1]) and (in_order or len(group) == 2):
                names.update(zip(*sides, strict=True))
                doubtful.extend(sides[0] if len(group) > 2 else ())

    pair_by(lambda _, t: _values(t) if t.numel() and t.min() != t.max() else None)
    transposed = {_values(t.mT) for name, t in theirs.items() if t.dim() > 1 and name not in names.values()}
    is_rearranged = any(_values(t) in transposed and t.min() != t.max() for n, t in ours.items() if n not in names)
    pair_by(lambda name, t: (name, t.shape))
    pair_by(lambda name, t: (name.rpartition(".")[2], _values(t)))
    pair_by(lambda _, t: _values(t), in_order=True)
    pair_by(lambda _, t: (t.shape, t.dtype, isinstance(t, nn.Parameter)), in_order=True)
    is_whole = dict(solution.named_parameters()).keys() <= names.keys()
    is_whole &= dict(problem.named_parameters()).keys() <= {*names.values()}
    return Match(names, doubtful, is_whole and not is_rearranged)


def _values(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
