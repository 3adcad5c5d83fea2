"""Which kind of reference a call gets."""

from peat_lightning.budgets.derived import TiledCall, derivation_for
from peat_lightning.budgets.room import require_room
from peat_lightning.ops.call import Call
from peat_lightning.verdict.derived_reference import DerivedReference
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.reference import Reference
from peat_lightning.verdict.replayed_reference import ReplayedReference

#: Of each argument and output: the kernel's copies, its results and their gradients.
_COPIES = 7
#: For each element of the largest tile of a derived budget.
_TILE_BYTES = 160


def reference_for(call: Call, options: Options) -> Reference:
    return DerivedReference(call, options) if _is_derived(call) else ReplayedReference(call, options)


def require_room_for(call: Call) -> None:
    """Before anything runs. The replayed budget asks again, once its tape shows what the reference makes."""
    device, given = call.device, _COPIES * sum(t.numel() * t.itemsize for t in call.tensors.values())
    require_room(given, device)
    if _is_derived(call):
        tiled = TiledCall(call)
        output = _COPIES * tiled.output_shape.numel() * call.input.itemsize
        require_room(given + output + _TILE_BYTES * max(map(tiled.grid.tile_elements, tiled.grid.shapes)), device)


def _is_derived(call: Call) -> bool:
    return derivation_for(call.op) is not None and call.input.numel() > 0
