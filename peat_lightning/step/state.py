"""What a step can change in the whole process: the generators and the flags. `snapshot.py` has the model's part."""

import copy
import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from peat_lightning.step.foreign_patches import Patches
from peat_lightning.step.patching import replaced, restored
from peat_lightning.support.flags import read_flags, write_flags
from peat_lightning.support.torch_names import set_deterministic

#: Of the CPU's generator, which a model on any device may draw from, and then of the device's own.
RandomState = tuple[Tensor, ...]


def _accelerators(device: torch.device) -> list[Any]:
    module = getattr(torch, device.type, None)
    return [module] if hasattr(module, "get_rng_state") else []


def random_state(device: torch.device) -> RandomState:
    return torch.get_rng_state(), *(module.get_rng_state(device) for module in _accelerators(device))


def has_drawn_since(state: RandomState, device: torch.device) -> bool:
    return not all(map(torch.equal, state, random_state(device)))


def seeded_state(device: torch.device) -> RandomState:
    devices = [torch.device("cpu"), *(device for _ in _accelerators(device))]
    return tuple(torch.Generator(device).manual_seed(0).get_state() for device in devices)


def set_random_state(state: RandomState, device: torch.device) -> None:
    torch.set_rng_state(state[0])
    for module, device_state in zip(_accelerators(device), state[1:], strict=False):
        module.set_rng_state(device_state, device)


@contextmanager
def isolated_rng(device: torch.device, state: RandomState | None = None) -> Iterator[None]:
    """Whatever is drawn in here, the run's random numbers go on as if nothing had been. It draws from `state`."""
    before = random_state(device)
    try:
        if state is not None:
            set_random_state(state, device)
        yield
    finally:
        set_random_state(before, device)


class Generators:
    """Python's, NumPy's and torch's, as they are now. Reading them changes nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._torch = device, random_state(device)
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def put_back(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        set_random_state(self._torch, self._device)


class Circumstances:
    """What a micro-batch ran under: the generators, autocast, and whether its gradients were reduced."""

    def __init__(self, device: torch.device, switches: Sequence[tuple[Any, str]]) -> None:
        self._device, self._generators = device, Generators(device)
        self._autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        self._switches = [(owner, name, getattr(owner, name)) for owner, name in switches]

    @contextmanager
    def again(self) -> Iterator[None]:
        with ExitStack() as inside:
            inside.callback(Generators(self._device).put_back)
            self._generators.put_back()
            for switch in self._switches:
                inside.enter_context(replaced(*switch))
            inside.enter_context(torch.enable_grad())
            if self._autocast or torch.is_autocast_enabled(self._device.type):
                inside.enter_context(torch.autocast(self._device.type, self._autocast or None, bool(self._autocast)))
            yield


@contextmanager
def process_restored() -> Iterator[None]:
    """What one run sets for the whole process would reach the next, and then the user."""
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    generators, flags, dtype = Generators(device or torch.device("cpu")), read_flags(), torch.get_default_dtype()
    folder = Path.cwd()
    had_group, states = dist.is_initialized(), [copy.copy(state) for state in _accelerates_states()]
    modes = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        with restored(os.environ), Patches(nn.Module()).noted():
            yield
    finally:
        os.chdir(folder)
        generators.put_back()
        write_flags(flags)
        torch.set_default_dtype(dtype)
        set_deterministic(modes[0], warn_only=modes[1])
        for index, state in enumerate(_accelerates_states()):
            state.clear()
            state.update(states[index] if states else {})
        if dist.is_initialized() and not had_group and dist.get_world_size() == 1:
            dist.destroy_process_group()


def _accelerates_states() -> list[dict[str, Any]]:
    """Accelerate refuses a second precision in one process."""
    module = sys.modules.get("accelerate.state")
    kinds = (module.PartialState, module.AcceleratorState, module.GradientState) if module else ()
    return [kind._shared_state for kind in kinds]
