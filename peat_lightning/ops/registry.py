"""The known ops, and the `op=` argument."""

from peat_lightning.messages import require_choice
from peat_lightning.ops.attention import Attention
from peat_lightning.ops.base import Op
from peat_lightning.ops.batch_norm import BatchNorm
from peat_lightning.ops.conv import Conv
from peat_lightning.ops.group_norm import GroupNorm
from peat_lightning.ops.layer_norm import LayerNorm, RMSNorm
from peat_lightning.ops.linear import Linear
from peat_lightning.selection import Names, as_names

OPS: dict[str, Op] = {
    op.name: op
    for op in (Linear(), Conv(1), Conv(2), Conv(3), BatchNorm(), LayerNorm(), RMSNorm(), GroupNorm(), Attention())
}


def choose_ops(op: Names) -> list[Op]:
    names = as_names("op", op)
    if names is None:
        return [known for known in OPS.values() if known.by_default]
    for name in names:
        require_choice("op", name, [*OPS, "all"])
    return [known for known in OPS.values() if known.name in names or "all" in names]
