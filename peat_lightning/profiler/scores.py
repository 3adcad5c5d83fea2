"""The paper's four scores of an absolute error, and a tensor's own statistics."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    max: float
    mean: float
    #: The exact mean of the largest `ceil(n / 10)` errors.
    top10: float
    variance: float


class Moments(NamedTuple):
    mean: float = math.nan
    variance: float = math.nan
    largest: float = math.nan


def score(result: Tensor, golden: Tensor) -> Scores:
    """A NaN or an infinity in either tensor shows in the scores."""
    if result.numel() == 0:
        return Scores(0.0, 0.0, 0.0, 0.0)
    error = (result.double() - golden.double()).abs().flatten()
    variance = error.var(correction=0)
    top = error.topk(math.ceil(error.numel() / 10), sorted=False).values
    return Scores(error.max().item(), error.mean().item(), top.mean().item(), variance.item())


def moments(tensor: Tensor | None) -> Moments:
    if tensor is None or tensor.numel() == 0:
        return Moments()
    variance, mean = torch.var_mean(tensor.double(), correction=0)
    return Moments(mean.item(), variance.item(), tensor.abs().max().item())
