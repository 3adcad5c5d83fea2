"""Example arguments for each built-in op."""

from zoo.fused import ATTENTION
from zoo.public_bugs import drawn

BUILT_IN = {
    "linear": [(64, 48), (40, 48), (40,)],
    "conv1d": [(4, 8, 64), (8, 8, 3)],
    "conv2d": [(4, 8, 12, 12), (8, 8, 3, 3)],
    "conv3d": [(2, 4, 8, 8, 8), (8, 4, 3, 3, 3)],
    "batch_norm": [(16, 64, 8), None, None, (64,), (64,), True],
    "layer_norm": [(64, 96), [96], (96,), (96,)],
    "rms_norm": [(64, 96), [96], (96,)],
    "group_norm": [(16, 64, 8), 8, (64,), (64,)],
    ATTENTION: [(2, 4, 32, 16)] * 3,
}


def example_of(op, dtype):
    tensors = iter(drawn(*(shape for shape in BUILT_IN[op] if isinstance(shape, tuple)), dtype=dtype))
    return [next(tensors) if isinstance(shape, tuple) else shape for shape in BUILT_IN[op]]
