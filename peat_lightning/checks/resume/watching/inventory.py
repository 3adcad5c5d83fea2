"""All that a step starts from, wherever the user keeps it: a checkpoint must hold it, or be able to rebuild it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from peat_lightning.checks.resume.trace import BUFFERS, WEIGHTS, ResumeStep, Update, Values, WeightCopyDigest
from peat_lightning.checks.training.reachable import Found, generators_held_by, variables_in
from peat_lightning.checks.training.watching.averages import Averages, is_a_keeper, keepers_of
from peat_lightning.checks.training.watching.models import owner_of, tensors_of
from peat_lightning.checks.training.watching.schedules import coming_rates
from peat_lightning.checks.training.watching.tracer import KERNEL_OPTIONS
from peat_lightning.step.distributed import local
from peat_lightning.step.generators import global_generators, is_generator
from peat_lightning.support.code import is_installed
from peat_lightning.support.tensors import as_real, digest_of, is_plain
from peat_lightning.support.torch_names import is_ddp, plain_name, reshard

#: A prime, so that it divides no layer's width.
_SUMS = 61
_LARGEST_VARIABLE, _MOST_ITEMS = 2**20, 64
#: They choose a kernel, or only a new scheduler reads them.
_NO_SETTINGS = ("params", "param_names", "initial_lr", *KERNEL_OPTIONS)
_OF_A_PLATEAU = ("best", "num_bad_epochs", "cooldown_counter")


def shard_of(tensor: Tensor) -> Tensor:
    return local(getattr(tensor, "ds_tensor", tensor).detach())  # ZeRO 3 keeps it there


def values_of(tensors: Iterable[Tensor]) -> Values:
    tensors = list(tensors)
    sums, square, step = torch.zeros(_SUMS, dtype=torch.float64, device="cpu"), 0.0, 0.0
    for tensor in map(shard_of, tensors):
        step = max(step, torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0)
        flat = as_real(tensor).reshape(-1).to(torch.promote_types(as_real(tensor).dtype, torch.float32))
        sums = sums.roll(1) + F.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0).cpu()
        square += float(flat.norm()) ** 2
    return Values(square**0.5, sums.tolist(), step, len(tensors))


def _number(value: Any) -> Any:
    """A count or a rate may come back as a tensor."""
    if isinstance(value, Tensor | np.ndarray | np.number) and np.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, int | float) else value


def _entry(value: Any) -> tuple[str, int]:
    if isinstance(value := _number(value), Tensor):
        return str(value.dtype).removeprefix("torch."), digest_of(shard_of(value))
    if isinstance(value, dict | list | tuple):
        return "", hash(tuple(_entry(part)[1] for part in (value.values() if isinstance(value, dict) else value)))
    return "", xxhash.xxh3_64_intdigest(repr(value if isinstance(value, float | str) else None).encode())


class Inventory:
    def __init__(self) -> None:
        #: Each model that has been called, with what its names begin with.
        self._roots: dict[nn.Module, str] = {}
        self._modules: set[nn.Module] = set()
        self._names: dict[int, str] = {}
        self._averages = Averages([])
        self._past: dict[str, set[int]] = defaultdict(set)
        self.device: torch.device | None = None
        self.elements = 0

    def meet(self, module: nn.Module) -> nn.Module | None:
        """The whole model, if it is a new one."""
        if module in self._modules:
            return None
        root, variable = owner_of(module)
        self._roots[root] = f"{variable}." * bool(self._roots)
        self._modules |= {*root.modules()}
        self.device = self.device or next(root.parameters()).device
        return root

    def note_models(self, step: ResumeStep) -> None:
        """What the step has of them already is kept."""
        parameters, buffers = dict[str, Tensor](), dict[str, Tensor]()
        self._names = {}
        for root, prefix in self._roots.items():
            reshard(root) if not step.weights else None
            weights, places = tensors_of(root)
            for table, tensors in (
                (parameters, weights),
                (buffers, {n: getattr(*place) for n, place in places.items()}),
            ):
                for name, tensor in tensors.items():
                    table |= (
                        {prefix + name: tensor}
                        if self._names.setdefault(id(tensor), prefix + name) == prefix + name
                        else {}
                    )
            modes = (
                (prefix + plain_name(path), part.training) for path, part in root.named_modules() if not is_ddp(part)
            )
            step.in_eval_mode |= {name for name, is_training in modes if not is_training}
        for name in parameters.keys() - step.weights.keys():
            self._past[name].add(step.weights.setdefault(name, digest_of(shard_of(parameters[name]))))
        step.weights = {name: step.weights[name] for name in parameters}
        step.buffers = {name: (t.numel(), digest_of(shard_of(t))) for name, t in buffers.items()} | step.buffers
        step.frozen |= {name for name, tensor in parameters.items() if not tensor.requires_grad}
        trained = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        self._averages.learn(self._roots, trained, ())
        self.elements = sum(tensor.numel() for tensor in parameters.values())
        step.values[WEIGHTS] = values_of(trained.values())
        step.values.setdefault(BUFFERS, values_of(t for t in buffers.values() if t.is_floating_point()))

    def note_mirrors(self, step: ResumeStep, objects: Sequence[Found], *, with_buffers: bool) -> None:
        for mirror in self._averages.find(objects):
            name, holder = _shown(mirror.found.name), mirror.found.value
            digests = {key: digest_of(shard_of(tensor)) for key, tensor in mirror.tensors.items()}
            buffers = holder.buffers() if with_buffers and isinstance(holder, nn.Module) else ()
            digest = hash((*digests.values(), *(digest_of(shard_of(t)) for t in buffers if t.is_floating_point())))
            inside = [self._names[id(t)] for t in mirror.tensors.values() if id(t) in self._names]
            is_a_copy = all(digest in self._past[n] for n, digest in digests.items())
            step.mirrors[name] = WeightCopyDigest(
                digest, is_a_copy, bool(keepers_of(mirror.found)), next(iter(digests)), inside
            )
            step.values[name] = values_of(mirror.tensors.values())

    def note_update(self, step: ResumeStep, optimizer: Optimizer) -> list[Tensor]:
        """Returns the gradients. A tensor in no model is a master copy, and so is a part of the state."""
        gradients = []
        for group in optimizer.param_groups:
            numbers = ((key, _number(value)) for key, value in group.items() if key not in _NO_SETTINGS)
            settings = {key: [*map(_number, v)] if isinstance(v, tuple | list) else v for key, v in numbers}
            settings = {
                k: v
                for k, v in settings.items()
                if all(isinstance(n, float) for n in (v if isinstance(v, list) else [v]))
            }
            for tensor in group["params"]:
                state = {str(key): _entry(value) for key, value in optimizer.state.get(tensor, {}).items()}
                if (name := self._names.get(id(tensor))) is None:
                    name, state["values"] = f"tensor {len(step.updates)} of {tuple(tensor.shape)}", _entry(tensor)
                step.updates[name] = Update(state, settings)
                gradients += [] if tensor.grad is None else [tensor.grad]
        return gradients

    def generators(self, objects: Sequence[Found]) -> dict[str, Any]:
        data = {_shown(held.name): held.value for held in objects if issubclass(type(held.value), DataLoader | Dataset)}
        found = {_shown(held.name): held.value for held in objects if is_generator(held.value)} | generators_held_by(
            data
        )
        common = global_generators(self.device)
        return common | {
            name: generator
            for name, generator in found.items()
            if all(generator is not other for other in common.values())
        }


def _shown(name: str) -> str:
    return name.removeprefix("self.")


def schedules_among(objects: Sequence[Found]) -> dict[str, list[float]]:
    schedulers = [held.value for held in objects if issubclass(type(held.value), LRScheduler)]
    found = {}
    for index, scheduler in enumerate(schedulers):
        with suppress(Exception):  # not every one can be copied. Its rates in the steps that follow are still compared
            is_plateau = all(hasattr(scheduler, name) for name in _OF_A_PLATEAU)
            numbers = (
                [float(getattr(scheduler, name)) for name in _OF_A_PLATEAU] if is_plateau else coming_rates(scheduler)
            )
            found[f"{type(scheduler).__name__} {index}"] = numbers
    return found


def variables_among(frames: Sequence[FrameType], objects: Sequence[Found]) -> dict[str, float | str]:
    """Any of them may be a counter that the loss reads."""
    found: dict[str, float | str] = {}
    for name, value in _variables(frames, objects):
        if issubclass(type(value), int | float | np.number) or (is_plain(value) and value.numel() == 1):
            found.setdefault(_shown(name), number if isinstance(number := _number(value), float) else repr(number))
        elif is_plain(value) and value.numel() <= _LARGEST_VARIABLE and not value.requires_grad:
            found.setdefault(_shown(name), f"{digest_of(value):x}")
        elif type(value) is np.ndarray and value.size <= _LARGEST_VARIABLE and value.dtype != object:
            found.setdefault(_shown(name), xxhash.xxh3_64_hexdigest(value.tobytes()))
    return found


def _attributes_of(holder: Any) -> dict[str, Any]:
    """An average may count its updates in a buffer."""
    attributes = getattr(holder, "__dict__", {})
    return attributes | attributes.get("_buffers", {}) if is_a_keeper(holder) else attributes


def _variables(frames: Sequence[FrameType], objects: Sequence[Found]) -> Iterator[tuple[str, Any]]:
    """Those of the models and the user's own objects first, since a loop's own are mostly for its log."""
    own_frames = [frame for frame in frames if not is_installed(str(frame.f_globals.get("__name__")))]
    names = {
        id(value): name
        for frame in reversed(own_frames)
        for name, value in variables_in(frame).items()
        if name != "self"
    }
    users = {
        id(held.value)
        for held in objects
        if issubclass(type(held.value), nn.Module)
        or is_a_keeper(held.value)
        or not is_installed(type(held.value).__module__)
    }
    for held in objects:
        name = names.get(id(held.value), held.name)
        if id(held.value) in users:
            yield from (
                (f"{name}.{key}", value) for key, value in _attributes_of(held.value).items() if key != "training"
            )
        elif (
            type(held.value) in (dict, list)
            and len(held.value) <= _MOST_ITEMS
            and (id(held.value) in names or (held.holder and id(held.holder.value) in users))
        ):
            items = held.value.items() if type(held.value) is dict else enumerate(held.value)
            yield from ((f"{name}[{key!r}]", value) for key, value in items)
    for frame in own_frames:
        yield from variables_in(frame).items()
