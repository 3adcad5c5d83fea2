"""Two calls that must agree, and the part of each one's tensors that must."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.checks.model.calling import outputs_of
from peat_lightning.checks.model.rounding_noise import finite


class Untried(Exception):
    """Why a promise cannot be tried. It has no words if the model does not make that promise."""


class View(NamedTuple):
    """The positions of a batch that are compared, for each length that its tensors may have."""

    rows: int
    masks: Mapping[int, Tensor]
    #: The rows that count in a result that has no positions, such as a class's logits.
    whole_rows: list[int] | None = None

    def of(self, tensor: Tensor, *, is_inside: bool = False) -> Tensor | None:
        """One row for each position. Inside a model, time may be another axis."""
        axes = ((0, 1), (1, 0), (0, tensor.dim() - 1))[: 3 if is_inside else 1]
        for rows, time in axes if tensor.dim() > 1 + is_inside else ():
            if tensor.shape[rows] == self.rows and (mask := self.masks.get(tensor.shape[time])) is not None:
                picked = tensor.movedim((rows, time), (0, 1))[mask.to(tensor.device)]
                return finite(picked).reshape(len(picked), -1)
        # A prompt that the model puts in front gives its outputs another length, and padding among them.
        has_other_length = tensor.dim() > 2 and not all(
            mask.all() or not mask[-1].any() or not mask[0].any() for mask in self.masks.values()
        )
        if self.whole_rows is not None and tensor.shape[:1] == (self.rows,) and not has_other_length:
            return finite(tensor[self.whole_rows]).reshape(len(self.whole_rows), -1)
        return None


def span(rows: int, length: int, start: int = 0, stop: int | None = None, *, row: int | None = None) -> View:
    mask = torch.zeros(rows, length, dtype=torch.bool, device="cpu")
    mask[slice(None) if row is None else row, start:stop] = True
    return View(rows, {length: mask})


class ModelCall(NamedTuple):
    run: Callable[[], Any]
    view: View
    #: Where it calls the model several times: the view of the last of those, and of the other call for that one.
    last: tuple[View, View] | None = None

    def outputs(self, returned: Any = None) -> dict[str, Tensor]:
        """`returned` is what it gave before."""
        every = outputs_of(self.run() if returned is None else returned)
        picked = ((name, self.view.of(tensor)) for name, tensor in every.items())
        return {name: tensor for name, tensor in picked if tensor is not None and len(tensor)}


class CallPair(NamedTuple):
    first: ModelCall
    second: ModelCall
    #: What is done in the second, as in "when the tokens from position 5 on change".
    words: str
    #: The batch in whose first row a leak can be drawn, and the input that leaks.
    leaking: tuple[dict[str, Any], str] | None = None


def distances(first: Tensor, second: Tensor) -> Tensor:
    """For each position, as a share of a usual position's norm."""
    difference = (first - second).masked_fill(first.isnan() & second.isnan(), 0)
    size = first.nan_to_num().double().norm() / len(first) ** 0.5
    return (difference.norm(dim=1) / size.clamp(min=1e-30)).nan_to_num(torch.inf)
