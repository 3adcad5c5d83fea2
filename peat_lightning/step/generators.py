"""Random generators of any library behind one interface: torch's, NumPy's and Python's, global or the user's own."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import get_worker_info

from peat_lightning.step.patching import replaced

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: object) -> bool:
    return issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    defaults = getattr(getattr(torch, device.type, None), "default_generators", ()) if device else ()
    of_device = {f"{device.type}'s": defaults[device.index or 0]} if device and defaults else {}
    return {"torch's": torch.default_generator, **of_device, "NumPy's": np.random, "Python's": random}


def accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator, np.random.Generator):
        return lambda: generator.bit_generator.state, partial(setattr, generator.bit_generator, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def state_digest(generator: Any) -> int:
    state = accessors(generator)[0]()
    if isinstance(state, torch.Tensor):
        return xxhash.xxh3_64_intdigest(state.numpy().data)
    parts = (part.tobytes() if isinstance(part, np.ndarray) else part for part in state)
    return xxhash.xxh3_64_intdigest(repr(state if isinstance(state, dict) else [*parts]).encode())


def reseed(generators: Iterable[Any], seed: int) -> None:
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


@contextmanager
def put_back(generators: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for read, write in map(accessors, generators):
            undo.callback(write, read())
        yield


@contextmanager
def without_entropy(seed: int) -> Iterator[None]:
    """`default_rng()` and `Random()` ask the system for a seed. In here they get one from a series."""
    numbers, seed_python = count(), random.Random.seed

    def draw(*_: Any) -> int:
        worker = get_worker_info()
        return xxhash.xxh3_64_intdigest(repr((seed, next(numbers), worker and worker.seed)).encode())

    def seed_anew(generator: random.Random, a: Any = None, version: int = 2) -> None:
        seed_python(generator, draw() if a is None else a, version)

    with replaced(np.random.bit_generator, "randbits", draw), replaced(random.Random, "seed", seed_anew):
        yield
