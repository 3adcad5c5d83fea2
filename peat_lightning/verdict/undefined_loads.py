"""A masked load with no `other=` leaves its lanes undefined. Most GPUs give zeros today, and none promises to."""

from collections.abc import Callable, Collection

from peat_lightning.ops.call import Call
from peat_lightning.support.tensors import same_bits
from peat_lightning.verdict.case import Breach, Outcome


def undefined_loads(outcome: Outcome, call: Call, run: Callable[[Collection[str]], Outcome]) -> list[Breach]:
    """`outcome` had zeros in those lanes. `run` gives the loads on some lines other values there."""

    def reached(lines: Collection[str]) -> list[str | None]:
        other = run(lines)
        changed = (n for n, t in outcome.results.items() if n in other.results and not same_bits(t, other.results[n]))
        return [*changed, *[None] * (len(other.breaches) > len(outcome.breaches))]

    lines = sorted(outcome.launches.undefined)
    if not (results := reached(lines)) or reached(()):  # the second is a kernel that does not repeat itself
        return []
    blamed = next(([line] for line in lines if len(lines) > 1 and results[0] in reached([line])), lines)
    message = f"the masked load at {' or '.join(blamed)} has no other=, so its hidden lanes are undefined, and they "
    message += f"reach {results[0] or 'an address'}; pass other=, or hide them with tl.where"
    return [Breach("undefined_load", call.phase_of(results[0] or ""), results[0], message)]
