"""Finds the tensors that follow the weights, as an EMA does, and measures how far each step pulls them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.checks.training.reachable import Found
from peat_lightning.checks.training.trace import Average, Pull
from peat_lightning.step.distributed import is_partitioned, is_sharded, local
from peat_lightning.support.tensors import is_plain, is_real, spread_sample
from peat_lightning.support.torch_names import storage_address

_SAMPLED = 2**14
#: Anything else with the weights' shapes, such as their gradients, points elsewhere.
_LEAST_COSINE = 0.9
_A_KEEPER = re.compile(r"EMA|Ema(?![a-z])|Averag|Polyak")
_A_SETTING = re.compile(r"decay|beta|momentum|tau$|update_(every|after|start)|warmup|gamma|power")
Shapes = tuple[tuple[int, ...], ...]


class WeightCopy(NamedTuple):
    found: Found
    #: By the name of the parameter that each follows.
    tensors: dict[str, Tensor]


def _is_dense(value: Any) -> bool:
    return is_plain(value) or (issubclass(type(value), Tensor) and is_sharded(value))


def _sample(tensor: Tensor) -> Tensor:
    return spread_sample(local(tensor.detach()), _SAMPLED).to("cpu", torch.float64, copy=True)


def _shapes(tensors: Iterable[Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


class Averages:
    def __init__(self, averages: list[Average]) -> None:
        self._averages = averages
        self._trained: Mapping[str, Tensor] = {}
        #: For each sequence of shapes that a part of the model has: the names there, with None for what does not train.
        self._layouts: dict[Shapes, list[list[str | None]]] = {}
        self._taken: set[int] = set()
        #: By an average's parameters and its place among those of the same: its record, and its last values.
        self._known: dict[tuple[tuple[str, ...], int], tuple[Average, dict[str, Tensor]]] = {}
        self._last_weights: dict[str, Tensor] = {}
        self._blind_steps = 0

    def learn(self, roots: Iterable[nn.Module], trained: Mapping[str, Tensor], others: Iterable[Tensor]) -> None:
        """`others` are no averages either, as an optimizer's master copies are not."""
        self._trained = {
            n: t
            for n, t in trained.items()
            if _is_dense(t) and is_real(t) and local(t).numel() and not is_partitioned(t)
        }
        self._taken = {storage_address(local(t)) for t in (*self._trained.values(), *others) if _is_dense(t)}
        names, self._layouts = {id(tensor): name for name, tensor in self._trained.items()}, {}
        for module in (module for root in roots for module in root.modules()):
            every = [p for p in module.parameters() if not nn.parameter.is_lazy(p)]
            if training := [parameter for parameter in every if id(parameter) in names]:
                for tensors in (every, training, list(_state_of(module))):
                    layouts = self._layouts.setdefault(_shapes(tensors), [])
                    layouts += [layout] if (layout := [names.get(id(t)) for t in tensors]) not in layouts else []

    def find(self, objects: Iterable[Found]) -> list[WeightCopy]:
        """The largest first, so that a copy of a layer is not taken for one of its own."""
        listed = ((found, self._tensors_in(found.value)) for found in objects)
        mirrors, taken = [], set(self._taken)
        for found, tensors in sorted((pair for pair in listed if pair[1]), key=lambda pair: -len(pair[1])):
            if _shapes(tensors) in self._layouts and taken.isdisjoint(places := {*map(_address, tensors)}):
                options = (
                    {n: t for n, t in zip(names, tensors, strict=True) if n}
                    for names in self._layouts[_shapes(tensors)]
                )
                cosine, best = max(((self._cosine(option), option) for option in options), key=lambda pair: pair[0])
                if cosine > _LEAST_COSINE:
                    mirrors.append(WeightCopy(found, best))
                    taken |= places
        return mirrors

    def _tensors_in(self, value: Any) -> list[Tensor]:
        if issubclass(kind := type(value), nn.Module) and "_parameters" in vars(value):
            first = next(value.parameters(), None)
            tensors = list(value.parameters()) if _is_dense(first) and _address(first) not in self._taken else []
        elif is_plain(value):  # all of them in one vector
            weights = list(self._trained.values())
            is_flat = len(weights) > 1 and value.shape == (sum(sizes := [w.numel() for w in weights]),)
            tensors = (
                [p.view(w.shape) for p, w in zip(value.detach().split(sizes), weights, strict=True)] if is_flat else []
            )
        else:
            items = dict.values(value) if issubclass(kind, dict) else value if issubclass(kind, list | tuple) else ()
            tensors = list(items) if _is_dense(next(iter(items), None)) else []
        return tensors if all(map(_is_dense, tensors)) else []

    def _cosine(self, tensors: Mapping[str, Tensor]) -> float:
        pairs = [(local(tensor), local(self._trained[name])) for name, tensor in tensors.items()]
        if not all(is_real(ours) and ours.shape == weight.shape for ours, weight in pairs):
            return 0.0
        ours, weights = (
            torch.cat([spread_sample(t, 256).cpu().double() for t in side]) for side in zip(*pairs, strict=True)
        )
        return float((ours @ weights / ours.norm() / weights.norm()).nan_to_num())

    def copies_among(self, mirrors: Sequence[WeightCopy]) -> Callable[[], None]:
        """Returns the function that makes them copies again, once the weights have taken over the reference's."""
        pairs = [(local(t.detach()), local(self._trained[n].detach())) for m in mirrors for n, t in m.tensors.items()]
        equal = [(ours, weight) for ours, weight in pairs if torch.equal(ours, weight.to(ours))]

        def copy_again() -> None:
            for ours, weight in equal:
                if not torch.equal(ours, weight.to(ours)):
                    ours.data.copy_(weight)

        return copy_again

    def look_away(self) -> None:
        """For a validation, the average and the weights may have changed places. That spoils two measurements."""
        self._blind_steps = 2

    def measure(self, mirrors: Sequence[WeightCopy], step: int) -> None:
        """After the step of that number, and before the weights take over the reference's."""
        if self._blind_steps:
            self._blind_steps -= 1
            return
        weights = {name: _sample(self._trained[name]) for mirror in mirrors for name in mirror.tensors}
        for key, mirror in self._keyed(mirrors):
            now = {name: _sample(tensor) for name, tensor in mirror.tensors.items()}
            if key not in self._known:
                self._begin(key, mirror)
                continue
            average, before = self._known[key]
            steps = {name: torch.finfo(tensor.dtype).eps for name, tensor in mirror.tensors.items()}
            pulls = ((name, _pull(before[name], now[name], weights[name], steps[name])) for name in now)
            average.pulls[step] = {name: pull for name, pull in pulls if pull}
            average.is_averaging |= not any(
                _are_equal(now, other, mirror) for other in (before, weights, self._last_weights)
            )

    def remember(self, mirrors: Sequence[WeightCopy]) -> None:
        self._last_weights = {name: _sample(self._trained[name]) for mirror in mirrors for name in mirror.tensors}
        for key, mirror in self._keyed(mirrors):
            average = self._known[key][0] if key in self._known else self._begin(key, mirror)
            self._known[key] = average, {name: _sample(tensor) for name, tensor in mirror.tensors.items()}

    def _begin(self, key: tuple[tuple[str, ...], int], mirror: WeightCopy) -> Average:
        average = Average(mirror.found.name.removeprefix("self."))
        for keeper in keepers_of(mirror.found):
            numbers = ((n, v) for n, v in getattr(keeper, "__dict__", {}).items() if isinstance(v, int | float))
            average.keeper = type(keeper).__name__
            average.settings |= {name: float(value) for name, value in numbers if _A_SETTING.search(name)}
        self._averages.append(average)
        self._known[key] = average, {}
        return average

    def _keyed(self, mirrors: Sequence[WeightCopy]) -> Iterator[tuple[tuple[tuple[str, ...], int], WeightCopy]]:
        for index, mirror in enumerate(mirrors):
            yield (
                (tuple(mirror.tensors), sum(m.tensors.keys() == mirror.tensors.keys() for m in mirrors[:index])),
                mirror,
            )


def is_a_keeper(value: Any) -> bool:
    """A progress bar has an EMA too, of its speed."""
    return bool(_A_KEEPER.search(type(value).__name__)) and not type(value).__module__.startswith("tqdm")


def keepers_of(found: Found) -> list[Any]:
    """The objects near it that are named as an average is."""
    chain = (found, found.holder, found.holder and found.holder.holder)
    return [link.value for link in chain if link and is_a_keeper(link.value)]


def _address(tensor: Any) -> int:
    return storage_address(local(tensor))


def _state_of(module: nn.Module) -> Iterator[Tensor]:
    """In the order of `state_dict`, which a wrapper may answer with a collective."""
    for _, part in module.named_modules(remove_duplicate=False):
        tensors = (*part.named_parameters(recurse=False, remove_duplicate=False), *part.named_buffers(recurse=False))
        left_out = vars(part).get("_non_persistent_buffers_set", ())
        yield from (tensor for name, tensor in tensors if name not in left_out and not nn.parameter.is_lazy(tensor))


def _are_equal(now: Mapping[str, Tensor], other: Mapping[str, Tensor], mirror: WeightCopy) -> bool:
    """But for the rounding of `lerp` with a weight of 1, or of a cast."""
    steps = {name: torch.finfo(tensor.dtype).eps / 2 for name, tensor in mirror.tensors.items()}
    return all(n in other and (now[n] - other[n]).norm() <= steps[n] * now[n].norm() for n in now)


def _pull(before: Tensor, now: Tensor, weight: Tensor, step: float) -> Pull | None:
    way, moved = weight - before, now - before
    if not 0 < (length := float(way.norm())) < float("inf"):
        return None
    share = float(moved @ way) / length**2
    return Pull(share, step * float(now.norm()) / length, float((moved - share * way).norm()) / length)
