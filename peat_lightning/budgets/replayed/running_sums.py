"""A gradient that is a running sum of the other gradients' terms may be computed as one.

That holds for a scan's log-decay, and linear attention's kernels sum `q dq - k dk` along time for it. The terms nearly
cancel, and leave their rounding. The FP64 answers show whether a gradient is such a sum, so nothing is guessed.
"""

import math
from itertools import permutations

from torch import Tensor

from peat_lightning.budgets.budget import FP32_UNIT
from peat_lightning.ops.call import Call, Results
from peat_lightning.support.tensors import in_fp64

#: Roundings of the largest term. The others are several times smaller, so this covers some thousand steps.
_ROUNDINGS = 32
#: The identity must hold to FP64's own accuracy, on this many indices of each axis.
_EXACT, _CORNER = 2.0**-40, 4
_MOST_OPERANDS = 8


def floors(call: Call, answers: Results) -> dict[str, float]:
    """What each such gradient's budget gains."""
    inputs = {o.gradient: call[o.argument] for o in call.differentiable if o.phase == "input_grad"}
    factors = dict([*inputs.items()][:_MOST_OPERANDS] + [*call.grad_outputs.items()][:1]) if call.grad_outputs else {}
    factors = {name: t.detach() for name, t in factors.items() if t.is_floating_point() and t.dim() and t.numel()}
    corners = {name: _corner(answers[name]) * in_fp64(_corner(factor)) for name, factor in factors.items()}
    found = {}
    for name, *pair in permutations(factors, 3):
        if name in inputs and _is_running_sum(answers[name], *(corners[other] for other in pair)):
            largest = max(
                float((in_fp64(factors[gradient]) * answers[gradient]).abs().nan_to_num_(0, 0).max())
                for gradient in pair
            )
            found[name] = _ROUNDINGS * FP32_UNIT * largest * math.sqrt(answers[pair[0]].numel() / answers[name].numel())
    return found


def _corner(tensor: Tensor, axes: int | None = None) -> Tensor:
    return tensor[(slice(_CORNER),) * (tensor.dim() - 1 if axes is None else axes)]


def _is_running_sum(gradient: Tensor, added: Tensor, taken: Tensor) -> bool:
    """A decay that all features of a head share gets the sum of their terms."""
    gradient = _corner(gradient, min(added.dim() - 1, gradient.dim()))
    if added.shape != taken.shape or gradient.shape not in (added.shape, added.shape[:-1], (*added.shape[:-1], 1)):
        return False
    steps = (added - taken).reshape(*gradient.shape, -1).sum(-1)
    misses = (
        float((gradient.diff(dim=axis) + steps.narrow(axis, 0, length - 1)).abs().max())
        for axis, length in enumerate(gradient.shape)
        if length > 1
    )
    return min(misses, default=math.inf) < _EXACT * float(added.abs().max())
