"""A large call goes on the tape as many small ones, each on a tile of its tensors.

So whatever is done for a call, from measuring its loss to adding its noise, takes the memory of a tile.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from peat_lightning.budgets.taped.calls import TapedCall
from peat_lightning.budgets.taped.memory import Place, Tensors, mapped
from peat_lightning.budgets.tiles import Cut, Grid, Where, blocks, tile_size

_ELEMENTWISE = ("_to_copy", "copy_", "clone", "zeros_like", "ones_like", "full_like")
#: Each works along the dimensions in its second argument, and apart along the others.
_ALONG_DIMS = ("sum", "amax", "amin", "cumsum", "gather", "scatter", "scatter_add")
MATRIX_PRODUCTS = ("mm", "bmm")
_ROWS, _WORTH_SAMPLING = 8, 2**16


def pieces_of(call: TapedCall) -> Iterator[tuple[TapedCall, list[Where] | None]]:
    """Each with its tile of every input, and then of the output. A call that stays whole has None."""
    places = call.inputs + call.outputs
    tilings = list(_tilings(call, places)) if _may_split(call, places) else []
    if len(tilings) < 2:
        yield call, None
        return
    for wheres in tilings:
        *inputs, output = map(_narrowed, places, wheres)
        following = iter(inputs)
        arguments = mapped(lambda _, following=following: next(following), Place, call.arguments)  # type: ignore[misc]
        yield replace(call, arguments=arguments, inputs=inputs, outputs=[output], whole=call), wheres


def on_changed(call: TapedCall, operands: Tensors, change: Callable[[Tensor], Tensor], run: Callable) -> Tensors:
    """`run` on the changed operands. Those of a long matrix product are changed a stretch of its sum at a time."""
    largest, most = max((operand.numel() for operand in operands), default=0), 4 * tile_size(call.outputs[0].device)
    if call.name not in MATRIX_PRODUCTS or largest <= most:
        return run([change(operand) for operand in operands])
    length = max(operands[0].shape[-1] * most // largest, 1)
    stretches = zip(operands[0].split(length, -1), operands[1].split(length, -2), strict=True)
    parts = (run([change(left), change(right)])[0] for left, right in stretches)
    total = next(parts)
    for part in parts:
        total += part
    return [total]


def _may_split(call: TapedCall, places: list[Place]) -> bool:
    if len(call.outputs) != 1 or call.kept is not None or call.op.namespace != "aten":
        return False
    output = call.outputs[0]
    overlaps = any(place.storage == output.storage and place != output for place in call.inputs)
    is_large = max(place.size for place in places) > tile_size(output.device)
    return is_large and not overlaps and 0 not in output.stride and not any(place.dtype.is_complex for place in places)


def _tilings(call: TapedCall, places: list[Place]) -> Iterator[list[Where]]:
    shape, most = call.outputs[0].shape, tile_size(call.outputs[0].device)
    if torch.Tag.pointwise in call.op.tags or call.name in _ELEMENTWISE:
        order = sorted(range(len(shape)), key=lambda dim: -call.outputs[0].stride[dim])
        for block in blocks([shape[dim] for dim in order], most):
            where = tuple(block[order.index(dim)] for dim in range(len(shape)))
            yield [_broadcast(where, place.shape) for place in places]
    elif call.name in (*MATRIX_PRODUCTS, *_ALONG_DIMS, "embedding_dense_backward"):
        shapes = {str(index): place.shape for index, place in enumerate(places)}
        cuts = list(_product_cuts(shape) if call.name in MATRIX_PRODUCTS else _cuts_across(call, places))
        # A product's operands are long by their sum, which no cut shortens.
        sized = {"2": shape} if call.name in MATRIX_PRODUCTS else shapes
        grid, whole = Grid(sized, cuts, most), Grid(shapes, cuts, max(place.size for place in places))
        yield from ([whole.where(name, cell) for name in shapes] for cell in grid)


def _product_cuts(shape: tuple[int, ...]) -> Iterator[Cut]:
    *batch, rows, columns = range(len(shape))
    yield from (Cut(shape[dim], dict.fromkeys("012", dim)) for dim in batch)
    yield Cut(shape[rows], dict.fromkeys("02", rows))
    yield Cut(shape[columns], dict.fromkeys("12", columns))


def _cuts_across(call: TapedCall, places: list[Place]) -> Iterator[Cut]:
    (first, *_, output), given = places, call.arguments[0][1:2]
    if call.name == "embedding_dense_backward":
        yield Cut(output.shape[1], {"0": len(first.shape) - 1, "2": 1})
        return
    along = given[0] if given and isinstance(given[0], list) else given
    if not along or None in along or any(len(place.shape) != len(first.shape) for place in call.inputs):
        return
    across = [
        dim for dim in range(len(first.shape)) if dim not in [given_dim % len(first.shape) for given_dim in along]
    ]
    for position, dim in enumerate(across):
        dims = [*[dim] * len(call.inputs), dim if len(output.shape) == len(first.shape) else position]
        if all(place.shape[its_dim] == first.shape[dim] for place, its_dim in zip(places, dims, strict=True)):
            yield Cut(first.shape[dim], {str(index): dim for index, dim in enumerate(dims)})


def _broadcast(where: Where, shape: tuple[int, ...]) -> Where:
    trailing = where[len(where) - len(shape) :]
    return tuple(part if size > 1 else slice(0, size) for part, size in zip(trailing, shape, strict=True))


def _narrowed(place: Place, where: Where) -> Place:
    offset = place.offset + sum(part.start * stride for part, stride in zip(where, place.stride, strict=True))
    return place._replace(shape=tuple(part.stop - part.start for part in where), offset=offset)


def some_rows(call: TapedCall, tensors: Tensors) -> Tensors | None:
    """Of a large call's inputs and then its output, a few rows on which it can be run alone."""
    shape = tensors[-1].shape
    if len(call.outputs) != 1 or len(shape) < 2 or shape[-2] < 2 * _ROWS or shape.numel() < _WORTH_SAMPLING:
        return None
    is_product = call.name in MATRIX_PRODUCTS
    if not (is_product or torch.Tag.pointwise in call.op.tags or call.name == "_to_copy"):
        return None
    has_rows = [tensor.dim() > 1 and tensor.shape[-2] > 1 for tensor in tensors]
    has_rows[1] &= not is_product
    return [t[..., :: shape[-2] // _ROWS, :] if is_cut else t for t, is_cut in zip(tensors, has_rows, strict=True)]
