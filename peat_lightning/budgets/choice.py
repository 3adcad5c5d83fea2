"""Which kind of budget a call gets."""

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.derived.expected import DerivedExpected
from peat_lightning.budgets.derived.tiled import TiledCall, derivation_for
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.memory_limit import require_memory
from peat_lightning.budgets.replayed.expected import ReplayedExpected
from peat_lightning.ops.call import Call

#: Of each argument and output: the kernel's copies, its results and their gradients.
_COPIES = 7
#: For each element of the largest tile of a derived budget.
_TILE_BYTES = 160


def expect(call: Call, allowance: Allowance) -> Expected:
    return DerivedExpected(call, allowance) if _is_derived(call) else ReplayedExpected(call, allowance)


def require_memory_for(call: Call) -> None:
    """Before anything runs. The replayed budget asks again, once its tape shows what the reference makes."""
    device, given = call.device, _COPIES * sum(t.numel() * t.itemsize for t in call.tensors.values())
    require_memory(given, device)
    if _is_derived(call):
        tiled = TiledCall(call)
        output = _COPIES * tiled.output_shape.numel() * call.input.itemsize
        require_memory(given + output + _TILE_BYTES * max(map(tiled.grid.tile_elements, tiled.grid.shapes)), device)


def _is_derived(call: Call) -> bool:
    return derivation_for(call.op) is not None and call.input.numel() > 0
