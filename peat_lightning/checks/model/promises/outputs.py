"""Judges a pair of calls, and finds the first module in which they part."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from peat_lightning.budgets.thresholds import NOISE_MARGIN
from peat_lightning.checks.model.promises.pairs import CallPair, ModelCall, Untried, View, distances
from peat_lightning.checks.model.promises.subject import Batch, ModelUnderTest
from peat_lightning.checks.model.rounding_noise import RoundingNoiseMode, plain_tensors
from peat_lightning.checks.training.trace import Noise

_MOST_FEATURES, _MOST_DRAWN = 4096, 24


class OutputMismatch(NamedTuple):
    output: str
    #: The largest change of a position, as a share of a usual one's norm, and of the limit.
    share: float
    used: float
    #: Counted among those that must agree.
    positions: list[int]


class Judge:
    def __init__(self, subject: ModelUnderTest, batch: Batch) -> None:
        self._subject, self._without_rows = subject, subject.outputs_without_rows(batch)
        #: For each output, how far rounding has been seen to move a position.
        self._noise: dict[str, float] = {}
        #: How coarsely the buffers were rounded, where the two calls may read different ones.
        self.table_step = 0.0
        #: Several pairs in a row share their first call.
        self._latest: tuple[Any, Any] = None, None
        self._step = max(
            torch.finfo(tensor.dtype).eps
            for tensor in (*subject.model.parameters(), torch.empty(0, dtype=torch.float32))
            if tensor.is_floating_point()
        )

    def limit(self, name: str) -> float:
        return NOISE_MARGIN * max(self._noise.get(name, 0.0), self._step)

    def breach(self, pair: CallPair) -> OutputMismatch:
        """The worst output's. Rounding is measured anew on any call that seems to differ."""
        if self._latest[0] is not pair.first.run:
            self._latest = pair.first.run, pair.first.run()
        first, second = pair.first.outputs(self._latest[1]), pair.second.outputs()
        names = [name for name in first if name in second and first[name].shape == second[name].shape]
        names = [name for name in names if name not in self._without_rows]
        if not names:
            raise Untried("no output has a place for each position")
        found = {name: distances(first[name], second[name]) for name in names}
        if any(distance.max() > self.limit(name) for name, distance in found.items()):
            self._measure(pair.first, first)
        name = max(names, key=lambda name: float(found[name].max()) / self.limit(name))
        share, over = float(found[name].max()), (found[name] > self.limit(name)).nonzero()[:, 0].tolist()
        return OutputMismatch(name, share, share / self.limit(name), over)

    def _measure(self, call: ModelCall, plain: dict[str, Tensor]) -> None:
        """The nearer of two draws counts, since one may have flipped a router."""
        draws, buffers = [], [buffer for buffer in self._subject.model.buffers() if buffer.is_floating_point()]
        for seed in (1, 2):
            with RoundingNoiseMode(self._subject.model, (), Noise(seed), self.table_step, buffers):
                draws.append(call.outputs())
        for name, output in plain.items():
            moved = min(float(distances(output, draw[name]).max()) for draw in draws)
            self._noise[name] = max(self._noise.get(name, 0.0), moved if moved < torch.inf else 0.0)

    def culprit(self, pair: CallPair, breach: OutputMismatch) -> str:
        """The first module to return something else, though it was given the same."""
        if any(
            isinstance(module, torch.jit.ScriptModule) for module in self._subject.model.modules()
        ):  # it takes no hook
            return ""
        views = pair.second.last[::-1] if pair.second.last else (pair.first.view, pair.second.view)
        first, second = (
            _module_calls(self._subject.model, *call_and_view)
            for call_and_view in zip((pair.first, pair.second), views, strict=True)
        )
        # Early modules have less rounding than the output, and a leak there may be smaller too.
        for limit in (self.limit(breach.output), NOISE_MARGIN * self._step):
            for key in (key for key in second if key in first):
                given, returned = (_differ(*both, limit) for both in zip(first[key], second[key], strict=True))
                is_a_table = isinstance(self._subject.model.get_submodule(key[0]), nn.Embedding)  # its indices differ
                if returned and not given and key[0] and not is_a_table:
                    return key[0]
        return ""


def _differ(first: list[Tensor | None], second: list[Tensor | None], limit: float) -> bool:
    pairs = ((one, other) for one, other in zip(first, second, strict=False) if one is not None and other is not None)
    return any(one.shape == other.shape and len(one) and distances(one, other).max() > limit for one, other in pairs)


def _module_calls(
    model: nn.Module, call: ModelCall, view: View
) -> dict[tuple[str, int], tuple[list[Tensor | None], ...]]:
    """Of the model's last call, in the order in which its modules finish: what each was given, and what it returned."""
    module_calls: dict[tuple[str, int], tuple[list[Tensor | None], ...]] = {}
    counts, waiting = Counter[str](), list[list[Tensor | None]]()
    view = view._replace(whole_rows=None) if view.masks else view

    def picked(tree: Any) -> list[Tensor | None]:
        seen = (view.of(tensor, is_inside=True) for tensor in plain_tensors(tree) if tensor.is_floating_point())
        return [
            None if tensor is None else tensor[:, :: tensor.shape[1] // _MOST_FEATURES + 1].clone() for tensor in seen
        ]

    def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not name:
            module_calls.clear()
            counts.clear()
        waiting.append(picked((args, kwargs)))

    def after(name: str, _: nn.Module, args: Any, output: Any) -> None:
        module_calls[name, counts[name]] = waiting.pop(), picked(output)[:1]
        counts[name] += 1

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        call.run()
    return module_calls


def leak_map(subject: ModelUnderTest, batch: Batch, name: str) -> Iterator[tuple[int, list[float]]]:
    """For some positions of the first row's input: how far each of its outputs moves when that one changes."""
    rows, length = batch[name].shape[:2]
    mask = torch.zeros(rows, length, dtype=torch.bool, device="cpu")
    mask[0] = True

    def outputs(given: Batch) -> list[Tensor]:
        return [*ModelCall(partial(subject, given), View(rows, {length: mask})).outputs().values()]

    plain = outputs(batch)
    for position in range(0, length, -(-length // _MOST_DRAWN)) if plain else ():
        moved = outputs(subject.changed(batch, name, (0, position), moves_special=True))
        yield position, distances(plain[0], moved[0]).tolist()
