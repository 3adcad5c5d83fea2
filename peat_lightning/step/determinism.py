"""Puts two runs on one footing: the same seed, no dropout and no shuffling. Afterwards all is as it was."""

import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler

from peat_lightning.step.patching import replaced, replaced_item
from peat_lightning.step.state import process_restored

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_A_RATE = re.compile(r"dropout|layerdrop|drop_(prob|path|rate)|pdrop|jitter_noise")
_A_DROPPING_MODULE = re.compile(r"Drop|StochasticDepth")


@contextmanager
def deterministic(seed: int) -> Iterator[None]:
    with ExitStack() as inside:
        inside.enter_context(process_restored())
        for module in (random, np.random):
            module.seed(seed)
        torch.manual_seed(seed)
        for name in _DROPOUTS:
            inside.enter_context(replaced(F, name, _no_dropout))
        attention = _without_dropout(F.scaled_dot_product_attention)
        inside.enter_context(replaced(F, "scaled_dot_product_attention", attention))
        for sampler, in_order in _IN_ORDER.items():
            inside.enter_context(replaced(sampler, "__iter__", in_order))
        inside.enter_context(torch.inference_mode(False))
        inside.enter_context(torch.enable_grad())
        yield


@contextmanager
def without_dropout_rates(root: nn.Module) -> Iterator[dict[str, float]]:
    """Some modules hand their rate to a fused kernel, or draw for themselves. Yields each rate that was set to 0."""
    with ExitStack() as inside:
        rates = {}
        for path, module in root.named_modules():
            for name, value in list(vars(module).items()):
                is_rate = _A_RATE.search(name) or (name == "p" and _A_DROPPING_MODULE.search(type(module).__name__))
                if is_rate and type(value) is float and 0 < value <= 1:
                    rates[f"{path}.{name}".lstrip(".")] = value
                    inside.enter_context(replaced_item(vars(module), name, 0.0))
        yield rates


def _no_dropout(input: Tensor, *_: Any, **__: Any) -> Tensor:
    return input


def _without_dropout(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    return scaled_dot_product_attention


def _unshuffled(sampler: DistributedSampler, iterate: Any = DistributedSampler.__iter__) -> Iterator[int]:
    with replaced(sampler, "shuffle", False):
        return iterate(sampler)


_IN_ORDER: dict[type, Callable[[Any], Iterator[int]]] = {
    RandomSampler: lambda sampler: (index % len(sampler.data_source) for index in range(sampler.num_samples)),
    SubsetRandomSampler: lambda sampler: iter(sampler.indices),
    DistributedSampler: _unshuffled,
}
