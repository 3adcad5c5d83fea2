"""The peak memory of this process."""

import re
from contextlib import contextmanager
from pathlib import Path

import torch


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory():
    """In KiB, from Linux's own count, since `getrusage` starts a child at its parent's peak."""
    return _status("VmHWM")


@contextmanager
def added_peak(device):
    """Yields a function that tells, afterwards, by how many bytes the peak in here exceeded what was held before."""
    on_gpu = torch.device(device).type == "cuda"
    torch.cuda.reset_peak_memory_stats() if on_gpu else Path("/proc/self/clear_refs").write_text("5")
    peak = torch.cuda.max_memory_allocated if on_gpu else lambda: 1024 * peak_memory()
    before = peak()
    yield lambda: added
    added = peak() - before
