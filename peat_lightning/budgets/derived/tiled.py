"""How each built-in op rounds, a tile at a time. An op that is not listed here gets the replayed budget."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.budgets.answer import answer, widened
from peat_lightning.budgets.budget import Terms, Tile
from peat_lightning.budgets.derived.attention import attention_cuts, attention_terms
from peat_lightning.budgets.derived.norms import norm_terms
from peat_lightning.budgets.derived.products import product_terms
from peat_lightning.budgets.derived.rounding import Rounding
from peat_lightning.budgets.tiles import Cut, Grid, tile_size
from peat_lightning.ops.builtin.attention import Attention
from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.ops.builtin.linear import Linear
from peat_lightning.ops.builtin.norm import Norm
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT, Op
from peat_lightning.ops.running import run
from peat_lightning.support.flags import plain_arithmetic
from peat_lightning.support.tensors import fp64_device

#: From a tile of a call in FP64, and the whole call, to the terms of each of its results.
Derivation = Callable[[Call, Call, Rounding], dict[str, Terms]]
_DERIVATIONS = {Linear: product_terms, Conv: product_terms, Norm: norm_terms, Attention: attention_terms}


def derivation_for(op: Op) -> Derivation | None:
    return next((derive for kind, derive in _DERIVATIONS.items() if isinstance(op, kind)), None)


class _Partial(NamedTuple):
    cells: int
    sums: list[Tensor]


class TiledCall:
    """A built-in op's call, as smaller calls. A result that several of them add to is held until it is complete."""

    def __init__(self, call: Call) -> None:
        self.call = call
        cuts = attention_cuts(call) if isinstance(call.op, Attention) else list(_independent_cuts(call))
        cuts = [cut for cut in cuts if cut.length > 1]
        self._shapes = {name: tensor.shape for name, tensor in call.tensors.items()}
        self.output_shape = self._shapes[OUTPUT] = self._output_shape(cuts)
        # The larger gradient is finished first, and only the smaller is held whole.
        cuts.sort(key=lambda cut: -sum(call[name].numel() for name in cut.dims if name in call.tensors))
        self.grid = Grid(self._shapes, cuts, tile_size(fp64_device(call.device)))

    def tiles(self, call: Call, rounding: Rounding, others: Sequence[Call] = ()) -> Iterator[tuple[Tile, list[Tensor]]]:
        """`call` may want fewer gradients than the whole. With each tile come the answers there of the `others`."""
        derive, grid = derivation_for(call.op), self.grid
        assert derive is not None
        arguments = {operand.gradient: operand.argument for operand in call.operands}
        held: dict[tuple[str, str], _Partial] = {}
        for cell in grid:
            with plain_arithmetic(call.device):
                found = derive(widened(_part(call, grid, cell)), self.call, rounding)
                further = [answer(_part(other, grid, cell)) for other in others]
            for name, terms in found.items():
                where = grid.where(shaped_as := arguments.get(name, name), cell)
                cells, sums = 1, [terms.answer, *terms.sums, *(by_name.get(name, terms.answer) for by_name in further)]
                if before := held.pop((name, str(where)), None):
                    cells, sums = before.cells + 1, [total.add_(t) for total, t in zip(before.sums, sums, strict=True)]
                if cells < grid.cells_sharing(shaped_as):
                    held[name, str(where)] = _Partial(cells, sums if before else [part.clone() for part in sums])
                else:
                    count = 1 + len(terms.sums)
                    yield Tile(name, where, sums[0], terms.finish(*sums[:count])), sums[count:]

    def _output_shape(self, cuts: Sequence[Cut]) -> torch.Size:
        if self.call.grad_output is not None:
            return self.call.grad_output.shape
        smallest = _part(self.call, Grid(self._shapes, cuts, most=sys.maxsize), [range(1)] * len(cuts))
        with plain_arithmetic(self.call.device):
            shape = list(run(self.call.op.replayable(smallest).to(torch.float32))[OUTPUT].shape)
        for cut in cuts:
            shape[cut.dims[OUTPUT]] *= cut.length
        return torch.Size(shape)


def _independent_cuts(call: Call) -> Iterator[Cut]:
    for axis in (axis for axis in call.op.independent_axes(call) if OUTPUT in axis.dims):
        for dims in zip(*axis.dims.values(), strict=True):
            cut_dims = dict(zip(axis.dims, dims, strict=True))
            first = next(name for name in cut_dims if name in call.tensors)
            yield Cut(call[first].shape[cut_dims[first]], cut_dims, axis.counted_by)


def _part(call: Call, grid: Grid, cell: Sequence[range]) -> Call:
    tensors = {name: tensor[grid.where(name, cell)] for name, tensor in call.tensors.items()}
    counts = {name: len(parts) for cut, parts in zip(grid.cuts, cell, strict=True) for name in cut.counted_by}
    gradients = {name: tensor[grid.where(OUTPUT, cell)] for name, tensor in call.grad_outputs.items()}
    return call.replace(tensors | counts).but(grad_outputs=gradients)
