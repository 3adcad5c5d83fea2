"""What rounding may do to one result, whether that was derived or replayed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.randomness import SUBSAMPLE_STRIDE

FP32_UNIT = 2.0**-24
_WITNESSES = 8192


class Draws(NamedTuple):
    """The first draws at a result's witnesses. More draws leave them alone, and so change no aggregate test."""

    #: The witnesses' flat indices, and their limits after these draws.
    picks: Tensor
    limit: Tensor
    #: A row for each draw.
    deviations: Tensor


class Budget(NamedTuple):
    """For each element of one result."""

    #: The largest error that rounding explains.
    limit: Tensor
    #: The part of it that comes from summing in FP32, which may lean to one side in every element.
    summation: Tensor
    #: The size of what went into the element: the root of its terms' sum of squares.
    scale: Tensor
    #: How many separately rounded statistics the elements share among them.
    statistics: float = math.inf
    draws: Draws | None = None
    #: The witnesses of a budget that has no draws, once they are chosen.
    picks: Tensor | None = None
    #: The elements whose budget is blown up, where `scale` cannot show that.
    swamped: Tensor | None = None
    #: The share by which a waiver lets the whole result shrink: see `allowed_drift`.
    drift: float = 0.0


def allowed_drift(allowed_unit: float) -> float:
    """Truncation takes 0.72 units from an operand, and a gradient has passed through some four of them."""
    return min(3 * allowed_unit, 0.18)


def witnesses(answer: Tensor, unit: float) -> Tensor:
    """The flat indices of the elements that aggregates are measured on. Equal values round alike, and count once."""
    live = (answer.isfinite() & (answer != 0)).flatten().nonzero()[:, 0]
    if len(live) > _WITNESSES:
        live = live[torch.arange(_WITNESSES, device=live.device) * SUBSAMPLE_STRIDE % len(live)]
    values = answer.take(live)
    classes, order = ((values.abs().log() / (min(unit, 2.0**-8) / 4)).round() + 0.5 * (values < 0)).sort(stable=True)
    return live[order[classes != torch.cat([classes[:1] - 1, classes[:-1]])]]


def slope_weights(answer: Tensor, limit: Tensor) -> Tensor:
    """What makes a slope of errors. Each counts by how well it is known, so no outlier and no blind part decides."""
    known = answer.double() / limit
    return (known / limit / known.square().sum()).nan_to_num_(0.0, 0.0, 0.0)


def root_mean_square(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) / math.sqrt(max(values.numel(), 1))
