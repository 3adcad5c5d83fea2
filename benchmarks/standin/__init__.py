"""A second device, `"standin"`, for a machine with no GPU. It computes with the CPU's kernels, in host memory.

Like CUDA, it refuses an op that mixes devices, runs backward passes on a thread of its own, has its own generator, and
dies for good of an index that is out of range. It has no streams, and its autocast only narrows products.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

NAME = "standin"


def provide(device: str) -> str:
    """Builds and registers the stand-in if `device` names it. That must come before the process's first backward."""
    if device == NAME and not hasattr(torch, NAME):
        _register()
    return device


def _register() -> None:
    import ninja
    from torch.utils.cpp_extension import load

    torch.utils.rename_privateuse1_backend(NAME)
    with patch.dict(os.environ, PATH=ninja.BIN_DIR + os.pathsep + os.environ["PATH"]):
        load(f"peat_{NAME}", [str(Path(__file__).with_name("device.cpp"))], ["-O1"], is_python_module=False)
    ops = torch.ops.standin
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device=lambda index: nullcontext(),
        _utils=SimpleNamespace(_get_device_index=lambda device, optional: 0),
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: ops.random_state(),
        set_rng_state=lambda state, device=None: ops.set_random_state(state),
        manual_seed_all=lambda seed: ops.set_random_state(torch.Generator().manual_seed(seed).get_state()),
    )
    torch._register_device_module(NAME, module)


def revive() -> bool:
    """Whether it had died."""
    return torch.ops.standin.revive()


@contextmanager
def without_fp64() -> Iterator[None]:
    """As MPS is."""
    torch.ops.standin.set_fp64(False)
    try:
        yield
    finally:
        torch.ops.standin.set_fp64(True)
