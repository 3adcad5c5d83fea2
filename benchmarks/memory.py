"""The peak memory of this process."""

import re
from pathlib import Path


def peak_memory():
    """In KiB, from Linux's own count, since `getrusage` starts a child at its parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
