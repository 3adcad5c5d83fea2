"""The known ops, and the `op=` argument."""

from peat_lightning.messages import require_choice
from peat_lightning.ops.attention import Attention
from peat_lightning.ops.batch_norm import BatchNorm
from peat_lightning.ops.conv import Conv
from peat_lightning.ops.group_norm import GroupNorm
from peat_lightning.ops.layer_norm import LayerNorm, RMSNorm
from peat_lightning.ops.linear import Linear
from peat_lightning.ops.op import Op
from peat_lightning.selection import Names, as_names

#: What `op=None` selects: the paper's kinds. A new op never joins them, so that old programs keep their meaning.
DEFAULT_OPS: tuple[Op, ...] = (Linear(), Conv(1), Conv(2), Conv(3), BatchNorm(), LayerNorm(), RMSNorm(), GroupNorm())
OPS: dict[str, Op] = {op.name: op for op in (*DEFAULT_OPS, Attention())}


def choose_ops(op: Names) -> list[Op]:
    names = as_names("op", op)
    if names is None:
        return list(DEFAULT_OPS)
    for name in names:
        require_choice("op", name, [*OPS, "all"])
    return [known for known in OPS.values() if known.name in names or "all" in names]
