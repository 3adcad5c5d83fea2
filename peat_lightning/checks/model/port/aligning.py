"""Where two traces part. A tensor is accounted for if it has a twin, or if anything that is computed from it has one.

That absorbs fused projections and another algebra.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from peat_lightning.budgets.thresholds import NOISE_MARGIN
from peat_lightning.checks.model.port.tracing import Node

#: A limit above this would match unrelated tensors.
_LOOSEST = 0.02


class TensorGraph(NamedTuple):
    nodes: Sequence[Node]
    #: Those of the outputs that are compared.
    ends: Sequence[Node]

    def needed(self) -> list[Node]:
        wanted = set(self.ends)
        for node in reversed(self.nodes):
            wanted.update(node.parents if node in wanted else ())
        return [node for node in self.nodes if node in wanted]


def twins_of(
    original: TensorGraph, draws: Sequence[TensorGraph], port: TensorGraph, step: float, margin: float = NOISE_MARGIN
) -> dict[Node, Node]:
    """Both ways. `draws` are the original with other roundings, and `step` is the least that a tensor may differ by."""
    pool: dict[int, list[Node]] = defaultdict(list)
    for node in (node for node in port.nodes if node.size):
        pool[node.size].append(node)
    twins, usable = dict[Node, Node](), [draw.nodes for draw in draws if len(draw.nodes) == len(original.nodes)]
    for index, node in ((index, node) for index, node in enumerate(original.nodes) if node.size):
        moved = (node.distance(draw[index]) for draw in usable if draw[index].size == node.size)
        limit = min(margin * max([step, *moved]), _LOOSEST)
        for other in (
            candidate for candidate in pool[node.size] if abs(candidate.norm - node.norm) <= limit * node.norm
        ):
            if node.distance(other) <= limit:
                twins |= {node: other, other: node}
    return twins


def first_unaccounted(trace: TensorGraph, twins: dict[Node, Node]) -> Node | None:
    accounted = set[Node]()
    for node in reversed(trace.nodes):
        if node in twins or node in accounted:
            accounted.update((node, *node.parents))
    return next((node for node in trace.needed() if node.size and node not in accounted), None)


def difference_of(
    original: TensorGraph, draws: Sequence[TensorGraph], port: TensorGraph, step: float
) -> tuple[Node | None, Node | None]:
    """A mistake that is hardly above rounding leaves twins behind it. So the margin is narrowed until it shows."""
    for margin in (NOISE_MARGIN, NOISE_MARGIN / 4, NOISE_MARGIN / 8):
        twins = twins_of(original, draws, port, step, margin)
        if any(places := (first_unaccounted(original, twins), first_unaccounted(port, twins))):
            break
    return places


def matches_along(original: TensorGraph, twins: dict[Node, Node]) -> dict[str, tuple[int, int]]:
    """For each module in turn: how many of its tensors have a twin, and how many it has."""
    counts: dict[str, tuple[int, int]] = {}
    for node in (node for node in original.needed() if node.size):
        matched, total = counts.get(node.module, (0, 0))
        counts[node.module] = matched + (node in twins), total + 1
    return counts
