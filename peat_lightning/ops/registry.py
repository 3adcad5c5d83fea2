"""The known ops, and the `op=` argument."""

from peat_lightning.ops import builtin
from peat_lightning.ops.op import Op
from peat_lightning.support.messages import require_choice
from peat_lightning.support.names import modules_in
from peat_lightning.support.selection import Names, as_names

OPS: dict[str, Op] = {op.name: op for module in modules_in(builtin) for op in getattr(module, "BUILT_IN", ())}


def choose_ops(op: Names) -> list[Op]:
    """By default, those that are layers in `torch.nn`."""
    names = as_names("op", op)
    if names is None:
        return [known for known in OPS.values() if known.layer]
    for name in names:
        require_choice("op", name, [*OPS, "all"])
    return [known for known in OPS.values() if known.name in names or "all" in names]
