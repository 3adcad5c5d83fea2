"""What a profile's row says of the call that it belongs to."""

from typing import Any

from peat_lightning.ops.call import Call
from peat_lightning.profiler.scores import moments

Row = dict[str, Any]


def call_context(call: Call) -> Row:
    """The columns that all rows of a call share, but for its place in the run."""
    named = call.get("weight")
    weight = next((call[n] for n in call.tensors if n in call.parameters), None) if named is None else named
    activation = call.input
    context: Row = {"op": call.op.name}
    for name, tensor in (("weight", weight), ("activation", activation)):
        context |= dict(zip((f"{name}_mean", f"{name}_var", f"{name}_max"), moments(tensor), strict=True))
    context["grad_output_max"] = moments(call.grad_output).largest / call.loss_scale
    for name, tensor in (("weight_shape", weight), ("input_shape", activation)):
        context[name] = None if tensor is None else "x".join(map(str, tensor.shape))
    return context | {"device": activation.device.type, "fault": None, "num_pos": 0, "operand": None, "trial": 0}
