"""The gradient of a logarithm, such as a scan's decay, may be taken from the other operands' gradients.

Linear attention's kernels sum `q dq - k dk` along time for it. Those terms nearly cancel, and leave their rounding.
"""

import math

from peat_lightning.budgets.budget import FP32_UNIT
from peat_lightning.ops.call import Call, Results

#: Roundings of the largest term. The others are several times smaller, so this covers some thousand steps.
_ROUNDINGS = 32


def floors(call: Call, answers: Results) -> dict[str, float]:
    """For each gradient of an operand that is never positive, and so is taken for a logarithm."""
    own = {o.gradient: call[o.argument].detach() for o in call.differentiable if o.gradient in answers}
    own = {name: tensor for name, tensor in own.items() if tensor.is_floating_point() and tensor.numel() > 1}
    logarithms = [name for name, tensor in own.items() if tensor.max() <= 0 > tensor.min()]
    found = {}
    for name in logarithms:
        terms = (
            float((tensor * answers[other]).abs().nan_to_num_(0.0, 0.0).max())
            * math.sqrt(tensor.numel() / own[name].numel())
            for other, tensor in own.items()
            if other not in logarithms and tensor.numel() >= own[name].numel()
        )
        found[name] = _ROUNDINGS * FP32_UNIT * max(terms, default=0.0)
    return found
