"""What a profile's row says of the call that it belongs to."""

from typing import Any

from peat_lightning.ops.call import Call
from peat_lightning.profiler.scores import moments

Row = dict[str, Any]


def call_context(call: Call) -> Row:
    """The columns that all rows of a call share, but for its place in the run."""
    named = call.get("weight")
    weight = (
        named if named is not None else next((call[name] for name in call.tensors if name in call.parameters), None)
    )
    activation = call.input
    context: Row = {"op": call.op.name}
    for name, tensor in (("weight", weight), ("activation", activation)):
        context |= dict(zip((f"{name}_mean", f"{name}_var", f"{name}_max"), moments(tensor), strict=True))
    return context | {
        "grad_output_max": moments(call.grad_output).largest / call.loss_scale,
        "weight_shape": None if weight is None else "x".join(map(str, weight.shape)),
        "input_shape": "x".join(map(str, activation.shape)),
        "device": activation.device.type,
        "fault": None,
        "num_pos": 0,
        "operand": None,
        "trial": 0,
    }
