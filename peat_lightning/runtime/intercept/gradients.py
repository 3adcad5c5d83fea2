"""Watches the gradients that enter and leave one call, without changing a bit of what autograd computes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from peat_lightning.ops.call import Results
from peat_lightning.ops.running import graft
from peat_lightning.support.torch_names import base_of, node_number

#: A node of the graph, and one of its inputs.
Edge = tuple[Any, int]
Receive = Callable[[str, Tensor], None]


def watch_outputs(outputs: Results, first_node: int, receive: Receive) -> Results:
    """The outputs to use from here on. `receive` gets the dO of each that the call computed, and did not pass on."""
    watched = dict(outputs)
    for name, output in outputs.items():
        if output.grad_fn is not None and node_number(output.grad_fn) >= first_node:
            # A hook on a view never fires after an in-place op. One output may also feed another, and dO is only
            # what comes from outside. But a view of an argument must stay one, so that a write reaches the argument.
            base = base_of(output)
            is_own = base.grad_fn is not None and node_number(base.grad_fn) >= first_node
            if is_own and (base is not output or len(outputs) > 1):
                watched[name] = graft(output, gradient_to=output)
            watched[name].register_hook(partial(_pass_on, receive, name))
    return watched


def _pass_on(receive: Receive, name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        receive(name, gradient)


def edge_of(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def watch_operands(outputs: Results, edges: Mapping[Edge, str], first_node: int, receive: Receive) -> list[str]:
    """`receive` gets each share of an operand's gradient that comes from this call. Returns a name for each to come.

    The shares are read off the call's own nodes. A node of ours in between would change the order in which they are
    summed with those of the operand's other users.
    """
    names: list[str] = []
    for node, shares in _exits(outputs, edges, first_node):
        node.register_hook(partial(_pass_shares_on, receive, shares))
        names += shares.values()
    return names


def _pass_shares_on(receive: Receive, shares: Mapping[int, str], gradients: Any, _: Any) -> None:
    for index, name in shares.items():
        _pass_on(receive, name, gradients[index])


def _exits(outputs: Results, edges: Mapping[Edge, str], first_node: int) -> Iterator[tuple[Any, dict[int, str]]]:
    waiting, seen = [output.grad_fn for output in outputs.values()], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen or node_number(node) < first_node:
            continue
        seen.add(node)
        names = [edges.get(_past_cast(edge, edges)) for edge in node.next_functions]
        waiting += [edge[0] for edge, name in zip(node.next_functions, names, strict=True) if name is None]
        if shares := {index: name for index, name in enumerate(names) if name}:
            yield node, shares


def _past_cast(edge: Edge, edges: Mapping[Edge, str]) -> Edge:
    """Autocast keeps a weight's cast for all its calls, so a call's own share is what enters that cast."""
    node = edge[0]
    is_cast = edge not in edges and node is not None and node.name() == "ToCopyBackward0"
    return node.next_functions[0] if is_cast and hasattr(node.next_functions[0][0], "variable") else edge
