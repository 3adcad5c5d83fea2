"""Ratios of times, with the baseline interleaved, so that a machine's drift cancels."""

import statistics
import time

import torch

#: Asked once, since asking takes longer than an idle callback does.
HAS_ACCELERATOR = torch.accelerator.is_available()


def now():
    if HAS_ACCELERATOR:
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(work):
    start = now()
    work()
    return now() - start


def spread(ratios):
    """The median, and the range: of all rounds, or of the middle half where there are many."""
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}x"
    low, _, high = statistics.quantiles(ratios) if len(ratios) >= 8 else (min(ratios), None, max(ratios))
    return f"{statistics.median(ratios):.2f}x ({low:.2f}..{high:.2f})"
