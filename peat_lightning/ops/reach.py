"""What one element of an operand can reach. In an op that is not listed here, it can reach every result."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from peat_lightning.ops.batch_norm import BatchNorm
from peat_lightning.ops.call import Call
from peat_lightning.ops.conv import Conv
from peat_lightning.ops.group_norm import GroupNorm
from peat_lightning.ops.layer_norm import TrailingNorm
from peat_lightning.ops.linear import Linear
from peat_lightning.ops.op import OUTPUT


class Axis(NamedTuple):
    """Along it, the op splits into parts that are computed apart from each other."""

    #: The dimensions that it spans in each argument that it runs through, and under `OUTPUT` in O and dO.
    dims: Mapping[str, tuple[int, ...]]
    #: Settings that must equal the number of parts.
    counted_by: tuple[str, ...] = ()


def independent_axes(call: Call) -> Iterator[Axis]:
    match call.op:
        case Linear():
            last = call.input.dim() - 1
            yield Axis({"input": tuple(range(last)), OUTPUT: tuple(range(last))})
            yield Axis({"weight": (0,), "bias": (0,), OUTPUT: (last,)})
            yield Axis({"input": (last,), "weight": (1,)})
        case Conv(dimensions=dimensions):
            yield from _of_convolution(call, channel=call.input.dim() - 1 - dimensions)
        case BatchNorm(state=state):
            yield Axis({**dict.fromkeys(("weight", "bias", *state), (0,)), "input": (1,), OUTPUT: (1,)})
        case GroupNorm():
            yield Axis({"input": (0,), OUTPUT: (0,)})
        case TrailingNorm():
            rows = tuple(range(call.input.dim() - len(call["normalized_shape"])))
            yield Axis({"input": rows, OUTPUT: rows})


def _of_convolution(call: Call, channel: int) -> Iterator[Axis]:
    groups = call["groups"]
    if groups == 1:
        yield Axis({"weight": (0,), "bias": (0,), OUTPUT: (channel,)})
        yield Axis({"input": (channel,), "weight": (1,)})
    elif call["weight"].shape[:2] == (groups, 1):  # depthwise
        yield Axis({"input": (channel,), "weight": (0,), "bias": (0,), OUTPUT: (channel,)}, counted_by=("groups",))
    if channel:
        yield Axis({"input": (0,), OUTPUT: (0,)})
