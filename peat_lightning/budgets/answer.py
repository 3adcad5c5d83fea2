"""The one FP64 reference: what a call gives with no rounding to speak of."""

from collections.abc import Sequence

import torch

from peat_lightning.budgets.blocked_attention import BlockedAttention
from peat_lightning.budgets.replayed.draws import exact_results
from peat_lightning.ops.builtin.attention import Attention
from peat_lightning.ops.call import Call, Operand, Results
from peat_lightning.ops.op import OUTPUT, BuiltinOp
from peat_lightning.ops.running import run
from peat_lightning.support.tensors import fp64_device


def widened(call: Call) -> Call:
    return call.to(torch.float64, fp64_device(call.device))


def answer(call: Call, operands: Sequence[Operand] | None = None) -> Results:
    """As `run`, in FP64."""
    operands = (call.differentiable if operands is None else operands) if call.grad_outputs else ()
    if not isinstance(call.op, BuiltinOp):
        return _of_any_function(call, operands)
    wide, wanted = widened(call), [OUTPUT, *(operand.gradient for operand in operands)]
    if isinstance(call.op, Attention) and not call.op.may_be_random(call):
        results = BlockedAttention(wide if operands else wide.but(grad_outputs={})).results()
    else:
        with torch.no_grad():
            quick = call.op.shortcut(wide, wanted) if all(operand.strikable for operand in operands) else None
        results = quick or run(wide, operands)
    return {name: results[name] for name in wanted}


def _of_any_function(call: Call, operands: Sequence[Operand]) -> Results:
    """It may cast to FP32 inside, so its ATen calls are widened. One that draws random numbers just runs."""
    if call.random_state is not None:
        return run(widened(call), operands)
    narrow = call.to(torch.float32, fp64_device(call.device))
    return exact_results(lambda: run(call if torch.float64 in call.dtypes else narrow, operands))
