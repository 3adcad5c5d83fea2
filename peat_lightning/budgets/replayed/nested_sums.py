"""A sum over the results of a product may be taken in the other order, with the other inner sum held in the dtype.

Flash attention's backward does that: for the sum of P * (dO @ V.T) it takes the sum of dO * O, and O was rounded.
"""

from collections.abc import Sequence

from torch import Tensor

from peat_lightning.budgets.taped.calls import Kind, TapedCall, kind_of
from peat_lightning.budgets.taped.memory import Memory
from peat_lightning.budgets.taped.replay import evaluate

_CARRIERS = ("_to_copy", "mul")


class NestedSums:
    """Follows the size of a product's terms through casts and factors, as far as a sum."""

    def __init__(self, calls: Sequence[TapedCall]) -> None:
        self._wanted: set[int] = set()
        for call in reversed(calls):
            if call.name == "sum" or (call.name in _CARRIERS and call.outputs[0].storage in self._wanted):
                self._wanted.update(place.storage for place in call.inputs if place.dtype.is_floating_point)
        self._roots, self._known = Memory(), set[int]()

    def inner_terms(self, call: TapedCall, operands: list[Tensor], roots: list[Tensor] | None) -> Tensor | None:
        """For such a sum, how large the other inner sums can be. `roots` are those of the call's own terms."""
        inner = [i for i, place in enumerate(call.inputs) if place.storage in self._known]
        wanted = len(call.outputs) == 1 and call.outputs[0].storage in self._wanted
        if inner and call.name == "sum":
            return evaluate(call, [self._roots.read(call.inputs[0]).abs()])[0].nan_to_num_(0.0, 0.0)
        if wanted and roots and kind_of(call.op) is Kind.PRODUCT:
            self._keep(call, roots[0])
        elif wanted and len(inner) == 1 and call.name in _CARRIERS:
            sizes = [self._roots.read(call.inputs[i]) if i in inner else x for i, x in enumerate(operands)]
            self._keep(call, evaluate(call, sizes)[0])
        return None

    def _keep(self, call: TapedCall, root: Tensor) -> None:
        self._roots.create(call.outputs[0], root)
        self._known.add(call.outputs[0].storage)
