"""Pairs two models' outputs, whatever they are wrapped in."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.checks.model.rounding_noise import finite

#: Tensors that differ by more than this share are not one quantity.
_CLOSE = 1 / 8
#: A vocabulary is padded to a multiple of this at most.
_MOST_PADDED = 512
Cut = Callable[[Tensor], Tensor]


class Link(NamedTuple):
    #: The original's output and the port's, and for each what makes it the part that both have.
    names: tuple[str, str]
    cuts: tuple[Cut, Cut]


def distance(original: Tensor, other: Tensor) -> float:
    """As a share of the norm."""
    first, second = finite(original), finite(other).to(original.device)
    difference = (first - second).masked_fill(first.isnan() & second.isnan(), 0).nan_to_num(torch.inf)
    is_masked = (original.detach().abs() > 1e30) != (other.detach().abs() > 1e30).to(original.device)
    return float("inf") if is_masked.any() else float(difference.norm()) / (float(first.nan_to_num().norm()) or 1)


def _cuts(original: Tensor, port: Tensor, real: Tensor | None) -> tuple[Cut, Cut] | None:
    """A port may flatten its rows, give only the last position, or pad its vocabulary. Padded rows do not count."""
    shape = original.shape
    is_by_position = real is not None and shape[:2] == real.shape

    def kept(tensor: Tensor) -> Tensor:
        return tensor[real.to(tensor.device)] if real is not None and is_by_position else tensor

    if original.numel() == port.numel() and (
        shape[-1:] == port.shape[-1:] or original.squeeze().shape == port.squeeze().shape
    ):
        return kept, lambda tensor: kept(tensor.reshape(shape))
    if (
        len(shape) > 1
        and shape[:-1] == port.shape[:-1]
        and 0 < port.shape[-1] - shape[-1] < min(_MOST_PADDED, shape[-1])
    ):
        return kept, lambda tensor: kept(tensor[..., : shape[-1]])
    if len(shape) == 3 and port.shape == (shape[0], 1, shape[2]):
        return lambda tensor: tensor[:, -1:], lambda tensor: tensor
    return None


def _field(name: str) -> str:
    """The same for a key of a dict and for an attribute. A place in a tuple is no name."""
    return "".join(re.findall(r"[A-Za-z_]\w*", name)[1:][-1:])


def links_between(original: Mapping[str, Tensor], port: Mapping[str, Tensor], real: Tensor | None) -> list[Link]:
    """The original's main output has a partner if any fits. Another needs one that has its name, or that is close."""
    links, fallback = list[Link](), list[Link]()
    main = next((name for name, tensor in original.items() if tensor.dim()), None)
    for name, output in original.items():
        fitting = [Link((name, key), cuts) for key, other in port.items() if (cuts := _cuts(output, other, real))]
        apart = [distance(link.cuts[0](output), link.cuts[1](port[link.names[1]])) for link in fitting]
        if fitting:
            least, best = min(
                zip(apart, fitting, strict=True),
                key=lambda pair: (_field(pair[1].names[1]) != _field(name) or not _field(name), pair[0]),
            )
            is_sure = name == main or _field(best.names[1]) == _field(name) != "" or least <= _CLOSE
            (links if is_sure else fallback).append(best)
    taken = {link.names[1] for link in links}
    # What is left on both sides, such as two losses, is meant to agree too.
    return links + [link for link in fallback if link.names[1] not in taken and not taken.add(link.names[1])]  # type: ignore[func-returns-value]
