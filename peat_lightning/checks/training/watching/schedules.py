"""Runs a copy of each scheduler on past the steps that were seen."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from peat_lightning.checks.training.reachable import Found
from peat_lightning.checks.training.trace import Forecast, TrainingStep
from peat_lightning.support.code import captured_by

#: Every one of the first steps, and then ever fewer, up to a million.
_POINTS = sorted({*range(1, 256), *(round(256 * 1.02**power) for power in range(418))})
#: Only a scheduler with a formula can jump. Any other is stepped, this many times at most.
_MOST_STEPPED = 10_000


class Schedules:
    def __init__(self) -> None:
        #: Each scheduler with its copy after the first step, and with its count of steps after each.
        self._seen: list[tuple[Any, Any, list[int]]] = []

    def after_step(self, objects: Sequence[Found], *, is_first: bool) -> None:
        if is_first:
            every = [found.value for found in objects if issubclass(type(found.value), LRScheduler)]
            outer = [one for one in every if not any(one in _parts(other) for other in every)]
            # Of two on one optimizer, only the loop knows which is stepped when.
            for scheduler in (one for one in outer if sum(other.optimizer is one.optimizer for other in outer) == 1):
                with suppress(Exception):
                    self._seen.append((scheduler, _detached_copy(scheduler), []))
        for scheduler, _, counts in self._seen:
            counts.append(_count(scheduler))

    def forecasts(self, parameters: Mapping[str, Tensor], steps: Sequence[TrainingStep]) -> Iterator[Forecast]:
        """Only those that tell the rates of the steps that were seen."""
        names = {id(tensor): name for name, tensor in parameters.items()}
        for _, twin, counts in self._seen:
            paces = {after - before for before, after in pairwise(counts[:-1] if len(counts) > 2 else counts)}
            pace = paces.pop() if len(paces) == 1 else 0
            horizon = max(_numbers_in(twin, 0), default=0) // max(pace, 1) + 1
            rates = dict(_rates(twin, max(pace, 1)))
            for index, group in enumerate(twin.optimizer.param_groups):
                held = [names[id(tensor)] for tensor in group["params"] if id(tensor) in names]
                of_the_group = {point: each[index] for point, each in rates.items()}
                points = range(1, len(steps)) if pace else [1 + count - counts[0] for count in counts]
                seen = [
                    (of_the_group.get(p), s.settings.get(held[0], {}).get("lr"))
                    for p, s in zip(points, steps[1:], strict=False)
                    if held
                ]
                if (
                    len(of_the_group) > 1
                    and seen
                    and all(a is None or b is None or math.isclose(a, b, rel_tol=1e-6) for a, b in seen)
                ):
                    yield Forecast(held, pace, horizon, of_the_group)


def coming_rates(scheduler: Any) -> list[float]:
    """Of its first group, as far as a copy of it runs."""
    return [rates[0] for _, rates in _rates(_detached_copy(scheduler), 1)]


def _parts(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def _count(scheduler: Any) -> int:
    return scheduler.last_epoch if hasattr(scheduler, "last_epoch") else _count(_parts(scheduler)[0])


def _detached_copy(scheduler: Any) -> Any:
    optimizer = object.__new__(type(scheduler.optimizer))
    groups = scheduler.optimizer.param_groups
    vars(optimizer).update(vars(scheduler.optimizer))
    vars(optimizer)["param_groups"] = [
        {k: v if k == "params" else copy.deepcopy(v) for k, v in g.items()} for g in groups
    ]
    if optimizer.param_groups[0] is groups[0]:  # a wrapper hands out the groups of the optimizer inside it
        optimizer = type("Groups", (), {"param_groups": vars(optimizer)["param_groups"], "step": None})()
    functions = {
        id(function): function
        for part in (scheduler, *_parts(scheduler))
        for function in getattr(part, "lr_lambdas", ())
    }
    return copy.deepcopy(scheduler, {id(scheduler.optimizer): optimizer} | functions)


def _rates(twin: Any, pace: int) -> Iterator[tuple[int, list[float]]]:
    """The copy stands before step 1. It ends where it raises, as OneCycleLR does."""
    done, first = 0, _count(twin)
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for point in _POINTS:
            if (wanted := (point - 1) * pace) > done and type(twin) is LambdaLR:
                twin.last_epoch, done = first + wanted - 1, wanted - 1
            if wanted - done + done * (type(twin) is not LambdaLR) > _MOST_STEPPED:
                return
            for _ in range(wanted - done):
                twin.step()
            done = wanted
            yield point, [float(group["lr"]) for group in twin.optimizer.param_groups]


def _numbers_in(value: Any, depth: int) -> Iterator[int]:
    """Its milestones, its warm-up and its length, wherever it keeps them."""
    parts: Iterable[Any] = ()
    if type(value) in (int, float) and 1 < value < math.inf:
        yield int(value)
    elif isinstance(value, partial):
        parts = (*value.args, *value.keywords.values())
    elif isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        parts = (*value.__code__.co_consts, *captured_by(value), *(v for v in named if isinstance(v, int | float)))
    elif isinstance(value, LRScheduler):
        parts = (part for name, part in vars(value).items() if name != "optimizer")
    elif isinstance(value, dict | list | tuple):
        parts = (*value, *(value.values() if isinstance(value, dict) else ()))
    for part in parts if depth < 5 else ():
        yield from _numbers_in(part, depth + 1)
