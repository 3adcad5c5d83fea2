"""The rounding budget of ops whose every output element is a dot product: linear layers and convolutions."""

from collections.abc import Mapping

from torch import Tensor

from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.rounding import Rounding
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import OUTPUT
from peat_lightning.ops.running import run

#: A transform's intermediates are a few times larger than the results that they cancel to.
_TRANSFORM_GROWTH = 4


def product_budgets(
    call: Call, results: Mapping[str, Tensor], rounding: Rounding, *, channel_dim: int
) -> dict[str, Budget]:
    absolute, squares = (run(call.map(change), call.operands) for change in (Tensor.abs, Tensor.square))
    counts = _term_counts(call, results[OUTPUT])
    budgets = {}
    for name, value in results.items():
        root = squares[name].clamp_(min=0).sqrt_()
        summation = rounding.dot_product(counts[name], value, absolute[name], root)
        if rounding.transformed and (plane := tuple(range(channel_dim + 1, 0))) and name != "dB":
            summation = _TRANSFORM_GROWTH * summation.amax(plane, keepdim=True).expand_as(value)
        budgets[name] = Budget(rounding.result(value).add_(summation), summation, root)
    if (bias := call["bias"]) is not None:  # the product may be rounded before the bias is added
        bias = bias.reshape(-1, *[1] * (-1 - channel_dim))
        budgets[OUTPUT].limit.add_((results[OUTPUT] - bias).abs_(), alpha=rounding.unit)
    return budgets


def _term_counts(call: Call, output: Tensor) -> dict[str, int]:
    weight = call["weight"]
    positions = output.numel() // weight.shape[0]
    input_channels = weight.shape[1] * call.arguments.get("groups", 1)
    return {OUTPUT: weight[0].numel() + 1, "dA": weight.numel() // input_channels, "dW": positions, "dB": positions}
