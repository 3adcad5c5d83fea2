"""Where a budget is so wide that zeros would pass, nothing is judged. This says where, and finds a way around it."""

from typing import NamedTuple

from peat_lightning.budgets.expected import Expected
from peat_lightning.ops.call import Call
from peat_lightning.verdict.judge.aggregates import is_blind
from peat_lightning.verdict.judge.place import locate

#: With more of its elements blind than this, a result is not judged at all.
_NEARLY_ALL = 0.9


class Blindness(NamedTuple):
    place: str
    is_total: bool


def blind_results(expected: Expected) -> dict[str, Blindness]:
    found = {}
    for name in expected.forms:
        if (lost := expected.lost(name)) is not None and is_blind(lost, live := expected.live(name)):
            place = locate(lost, live, expected.call.op.axes(name, lost, expected.call)).text
            found[name] = Blindness(place, int(lost.count_nonzero()) > _NEARLY_ALL * int((live | lost).count_nonzero()))
    return found


def without_blind_rows(expected: Expected) -> Call | None:
    """A row that lost its values, as under a mask of `finfo.min`, widens the budget of every gradient that it feeds."""
    call, changed = expected.call, {}
    for name, gradient in call.grad_outputs.items():
        if (lost := expected.lost(name)) is not None and lost.shape == gradient.shape:
            rows = lost.any(-1, keepdim=True) if lost.dim() > 1 else lost
            changed[name] = gradient.masked_fill(rows.to(gradient.device), 0)
    return call.but(grad_outputs={**call.grad_outputs, **changed}) if changed else None
