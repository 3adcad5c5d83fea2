"""Ratios of times, with the baseline interleaved, so that a machine's drift cancels."""

import statistics
import time

import torch


def seconds(work):
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    start = time.perf_counter()
    work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def spread(ratios):
    """The median, and the range: of all rounds, or of the middle half where there are many."""
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}x"
    low, _, high = statistics.quantiles(ratios) if len(ratios) >= 8 else (min(ratios), None, max(ratios))
    return f"{statistics.median(ratios):.2f}x ({low:.2f}..{high:.2f})"


def speedup(baseline, ours, rounds):
    return spread([seconds(baseline) / seconds(ours) for _ in range(rounds)])
