"""Every tensor that a model computes, with its parents, its module and its line. Of each, a few numbers stay."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from peat_lightning.checks.model.rounding_noise import RoundingNoiseMode, finite, name_of
from peat_lightning.checks.training.trace import Noise
from peat_lightning.support.torch_names import OpOverload, storage_address

#: Sums of sines do not depend on the order of the elements, and an error moves them as it moves a norm.
_FREQUENCIES = (1.0, 1.7, 2.9)
_NOT_THE_USERS = (
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[2]),
    str(Path(inspect.getfile(ExitStack))),
)


@dataclass(eq=False)
class Node:
    op: str
    module: str
    line: str
    parents: list["Node"]
    #: Of a tensor that comes from the weights or the inputs: its elements, its norm, and the sums.
    size: int = 0
    norm: float = 0.0
    sums: tuple[float, ...] = ()
    #: Whether it cuts a gradient off.
    is_a_cut: bool = False
    #: The weights that it reads.
    weights: list[str] = field(default_factory=list)

    def distance(self, other: "Node") -> float:
        """About as a share of the norm, if the two are one quantity in any order."""
        sums = (abs(ours - theirs) for ours, theirs in zip(self.sums, other.sums, strict=True))
        return max(abs(self.norm - other.norm) / self.norm, *sums)


class Tracer(RoundingNoiseMode):
    def __init__(self, model: nn.Module, batch: Any, noise: Noise | None, table_step: float) -> None:
        super().__init__(model, [batch], noise, table_step)
        self.nodes: list[Node] = []
        self._model, self._modules = model, [""]
        self._weights = {
            storage_address(parameter): name for name, parameter in model.named_parameters() if parameter.numel()
        }
        self._of_tensor = WeakIdKeyDictionary()
        #: By its address, what last wrote to each storage.
        self._of_storage: dict[int, Node] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as inside:
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    inside.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                    inside.enter_context(module.register_forward_hook(self._leave))
            inside.enter_context(self)
            yield

    def _enter(self, name: str, *_: Any) -> None:
        self._modules.append(name)

    def _leave(self, *_: Any) -> None:
        self._modules.pop()

    def nodes_of(self, tensor: Tensor) -> list[Node]:
        found = (self._of_tensor.get(tensor), self._of_storage.get(storage_address(tensor)))
        return [node for node in dict.fromkeys(found) if node]

    def after(self, op: OpOverload, given: list[Tensor], results: list[Tensor], *, is_live: bool) -> None:
        parents = [node for tensor in given for node in self.nodes_of(tensor)]
        weights = [self._weights[address] for address in map(storage_address, given) if address in self._weights]
        line, is_a_cut = _line(), name_of(op) == "detach" and any(tensor.requires_grad for tensor in given)
        for tensor in results:
            node = Node(name_of(op), self._modules[-1], line, parents, is_a_cut=is_a_cut, weights=weights)
            is_of_weights = len(weights) == len(given) or (not parents and op.is_view)
            if (
                is_live
                and self.is_live(tensor)
                and not is_of_weights
                and not (op.is_view and tensor.numel() >= given[0].numel())
            ):
                _note_values(node, tensor)
            self.nodes.append(node)
            self._of_tensor[tensor] = node
            if not op.is_view:
                self._of_storage[storage_address(tensor)] = node


def _note_values(node: Node, tensor: Tensor) -> None:
    """A constant tells nothing."""
    values = finite(tensor).nan_to_num().reshape(-1)
    least, most = values.aminmax()
    if least < most and (norm := float(torch.linalg.vector_norm(values, dtype=torch.float64))):
        root = len(values) ** 0.5
        # A power of two, since any other scale would be rounded, and would move all elements one way.
        values = values * 2.0 ** -round(torch.tensor(norm / root, device="cpu").log2().item() + 0.17)
        node.size, node.norm = len(values), norm
        node.sums = tuple(
            float((values * frequency).sin_().sum(dtype=torch.float64)) / frequency / root for frequency in _FREQUENCIES
        )


def _line() -> str:
    for frame, number in walk_stack(inspect.currentframe()):
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f"{Path(frame.f_code.co_filename).name}:{number}"
        if frame.f_code.co_name == "traced":
            break
    return ""
