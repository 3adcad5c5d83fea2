"""How each built-in op rounds. An op that is not listed here gets the replayed budget."""

from collections.abc import Callable, Mapping

from torch import Tensor

from peat_lightning.budgets.attention import BlockedAttention
from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.norms import NormBudget
from peat_lightning.budgets.products import product_budgets
from peat_lightning.budgets.rounding import Rounding
from peat_lightning.ops.attention import Attention
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.conv import Conv
from peat_lightning.ops.linear import Linear
from peat_lightning.ops.norm import Norm
from peat_lightning.ops.op import Op

#: From a call in FP64 and its answers to the budget of each.
Derivation = Callable[[Call, Results, Rounding], dict[str, Budget]]


def _norm(call: Call, rounding: Rounding) -> NormBudget:
    assert isinstance(call.op, Norm)
    return NormBudget(call, call.op.layout(call), rounding)


_DERIVATIONS: Mapping[type, Derivation] = {
    Linear: lambda call, answers, rounding: product_budgets(call, answers, rounding, channel_dim=-1),
    Conv: lambda call, answers, rounding: product_budgets(
        call, answers, rounding, channel_dim=1 - call["weight"].dim()
    ),
    Norm: lambda call, answers, rounding: _norm(call, rounding).budgets(answers),
    Attention: lambda call, answers, rounding: BlockedAttention(call).budgets(answers, rounding),
}


def derivation_for(op: Op) -> Derivation | None:
    return next((derive for kind, derive in _DERIVATIONS.items() if isinstance(op, kind)), None)


def state_limits(call: Call, rounding: Rounding) -> dict[str, Tensor]:
    """For each argument that the call updates, how far the update may be off."""
    return _norm(call, rounding).running_statistics() if call.arguments.get("training") else {}
