"""Puts two runs on one footing: the same seed, no dropout and no shuffling. Afterwards all is as it was."""

import copy
import os
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler

from peat_lightning.checks.model.patches import Patches
from peat_lightning.support.flags import read_flags, write_flags
from peat_lightning.support.randomness import own_randomness
from peat_lightning.support.torch_names import set_deterministic

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_A_RATE = re.compile(r"dropout|layerdrop|drop_(prob|path|rate)|pdrop|jitter_noise")
_A_DROPPING_MODULE = re.compile(r"Drop|StochasticDepth")


@contextmanager
def steadied(seed: int) -> Iterator[None]:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    with ExitStack() as inside:
        inside.enter_context(own_randomness(device or torch.device("cpu")))
        inside.enter_context(_process_restored())
        for module in (random, np.random):
            module.seed(seed)
        torch.manual_seed(seed)
        for name in _DROPOUTS:
            inside.enter_context(patch.object(F, name, _no_dropout))
        attention = _without_dropout(F.scaled_dot_product_attention)
        inside.enter_context(patch.object(F, "scaled_dot_product_attention", attention))
        for sampler, in_order in _IN_ORDER.items():
            inside.enter_context(patch.object(sampler, "__iter__", in_order))
        inside.enter_context(torch.inference_mode(False))
        inside.enter_context(torch.enable_grad())
        yield


def stop_dropping(root: nn.Module, undo: ExitStack) -> None:
    """Some modules hand their rate to a fused kernel, or draw for themselves."""
    for module in root.modules():
        for name, value in list(vars(module).items()):
            is_rate = _A_RATE.search(name) or (name == "p" and _A_DROPPING_MODULE.search(type(module).__name__))
            if is_rate and type(value) is float and 0 < value <= 1:
                vars(module)[name] = 0.0
                undo.callback(vars(module).update, {name: value})


def _no_dropout(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input


def _without_dropout(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    return scaled_dot_product_attention


def _unshuffled(sampler: DistributedSampler, iterate: Any = DistributedSampler.__iter__) -> Iterator[int]:
    with patch.object(sampler, "shuffle", False):
        return iterate(sampler)


_IN_ORDER: dict[type, Callable[[Any], Iterator[int]]] = {
    RandomSampler: lambda sampler: (index % len(sampler.data_source) for index in range(sampler.num_samples)),
    SubsetRandomSampler: lambda sampler: iter(sampler.indices),
    DistributedSampler: _unshuffled,
}


@contextmanager
def _process_restored() -> Iterator[None]:
    """What a side sets for the whole process would reach the other side, and then the user."""
    generators, flags, dtype = (random.getstate(), np.random.get_state()), read_flags(), torch.get_default_dtype()
    had_group, states = dist.is_initialized(), [copy.copy(state) for state in _accelerates_states()]
    modes = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        with patch.dict(os.environ), Patches(nn.Module()).noted():
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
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
