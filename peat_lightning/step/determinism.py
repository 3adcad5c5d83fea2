"""Dropout and shuffling: what a run has of them, and a switch for both. Afterwards all is as it was."""

import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler

from peat_lightning.step.outside_patches import everywhere
from peat_lightning.step.patching import replaced, replaced_item
from peat_lightning.step.state import RandomState, has_drawn_since, random_state, set_random_state
from peat_lightning.support.torch_names import in_backward_pass

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_A_RATE = re.compile(r"dropout|layerdrop|drop_(prob|path|rate)|pdrop|jitter_noise")
_A_DROPPING_MODULE = re.compile(r"Drop|StochasticDepth")
_FIRST_INDICES = 64


class Randomness(msgspec.Struct):
    """As the user wrote it, whether or not it was switched off."""

    #: Each rate that a module holds, by its name. It is 0 in a module that is in eval mode.
    rates: list[tuple[str, float]] = []
    #: Up to the first backward pass: the rates that were handed to a function, how many modules of dropout ran, and
    #: how many calls of fused attention there were. Those do an eager attention's dropout with no module.
    given_rates: list[float] = []
    modules_run: int = 0
    attentions: int = 0
    #: How often the first layer ran in that time.
    passes: int = 0
    shuffles: bool = False
    #: Whether a checkpointed block drew other masks when it was computed again.
    draws_anew: bool = False
    #: A digest of each mask and each order that was drawn. Two runs with equal lists drew the same.
    draws: list[int] = []

    @property
    def all_rates(self) -> list[float]:
        return [rate for rate in (*(rate for _, rate in self.rates), *self.given_rates) if rate]


@contextmanager
def seeded(seed: int, shift: int = 0) -> Iterator[None]:
    """`shift` is added to each seed that the user's code sets, too."""

    def shifted(set_seed: Callable[..., Any], seed: Any = None, *args: Any, **kwargs: Any) -> Any:
        return set_seed((seed + shift) % 2**32 if isinstance(seed, int) else seed, *args, **kwargs)

    with ExitStack() as inside:
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed + shift)
        if shift:
            inside.enter_context(everywhere(dict.fromkeys((np.random.seed, torch.manual_seed), shifted)))
        inside.enter_context(torch.inference_mode(False))
        inside.enter_context(torch.enable_grad())
        yield


def rates_of(module: nn.Module) -> dict[str, float]:
    is_dropping = _A_DROPPING_MODULE.search(type(module).__name__)
    numbers = ((name, value) for name, value in vars(module).items() if type(value) in (float, int) and 0 <= value <= 1)
    rates = ((name, value) for name, value in numbers if _A_RATE.search(name) or (name == "p" and is_dropping))
    return {name: float(value) for name, value in rates if type(value) is float or not value}


class Switch:
    def __init__(self, seen: Randomness, *, is_off: bool, on_draw: Callable[[], None] = lambda: None) -> None:
        self._seen, self._is_off, self._on_draw, self._patches = seen, is_off, on_draw, ExitStack()
        #: The modules that hold a rate above 0.
        self._dropping: set[nn.Module] = set()
        self._known: dict[nn.Module, dict[str, float]] = {}
        self._first_layer: nn.Module | None = None
        self._device, self._is_first_pass, self._in_dropout = torch.device("cpu"), True, False
        self._states: tuple[RandomState, RandomState] | None = None
        self.is_noting = True

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        with self._patches as patches:
            for name in _DROPOUTS:
                patches.enter_context(replaced(F, name, self._dropout(name, getattr(F, name))))
            attention = self._attention(F.scaled_dot_product_attention)
            patches.enter_context(replaced(F, "scaled_dot_product_attention", attention))
            for kind in _IN_ORDER:
                patches.enter_context(replaced(kind, "__iter__", self._order(kind, kind.__iter__)))  # type: ignore[attr-defined]
            yield

    def meet(self, root: nn.Module) -> None:
        """Some modules hand their rate to a fused kernel, or draw for themselves. So the rate itself is set to 0."""
        self._device = next(root.parameters()).device
        for path, module in ((path, module) for path, module in root.named_modules() if module not in self._known):
            self._known[module] = {f"{path}.{name}".lstrip("."): rate for name, rate in rates_of(module).items()}
            for name in (name for name, rate in rates_of(module).items() if rate):
                self._dropping.add(module)
                if self._is_off:
                    self._patches.enter_context(replaced_item(vars(module), name, 0.0))
        if self._is_first_pass:  # a validation may have come first, in eval mode
            self._seen.rates = [
                (name, rate * module.training) for module, rates in self._known.items() for name, rate in rates.items()
            ]

    def before_module(self, module: nn.Module, args: Any) -> None:
        if self._first_layer is None and next(module.parameters(recurse=False), None) is not None:
            self._first_layer = module
        self._seen.passes += module is self._first_layer and self._is_first_pass
        self._in_dropout = module in self._dropping and next(module.children(), None) is None
        if module in self._dropping and module.training:
            self._seen.modules_run += self._in_dropout and self._is_first_pass
            self._note_mask(type(module).__name__, args[0] if args else None)

    def after_module(self) -> None:
        self._in_dropout = False

    def before_backward(self) -> None:
        """The generator is moved on, so a recomputation that does not put it back shows, though nothing is drawn."""
        self._is_first_pass = False
        if self._seen.all_rates and self.is_noting:
            before = random_state(self._device)
            for device in {torch.device("cpu"), self._device}:
                torch.rand(1, device=device)
            self._states = before, random_state(self._device)

    def after_backward(self) -> None:
        states, self._states = self._states, None
        if states and not has_drawn_since(states[1], self._device):
            set_random_state(states[0], self._device)

    def _note_mask(self, kind: str, tensor: Any) -> None:
        if in_backward_pass():
            self._seen.draws_anew |= self._states is not None and not has_drawn_since(self._states[1], self._device)
        elif self.is_noting and not self._is_off:
            is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
            layout = (tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type) if is_dense else ()
            states = [xxhash.xxh3_64_intdigest(state.numpy().data) for state in random_state(self._device)]
            self._note_draw((kind, layout, states))

    def _note_draw(self, what: object) -> None:
        self._seen.draws.append(xxhash.xxh3_64_intdigest(repr(what).encode()))
        self._on_draw()

    def _note_call(self, kind: str, tensor: Tensor, rate: float) -> None:
        if rate and not self._in_dropout:
            # With dropout on, a module may hand over the rate that it holds.
            is_held = not self._is_off and any(rate == held for _, held in self._seen.rates)
            self._seen.given_rates += [float(rate)] * (self._is_first_pass and not is_held)
            self._note_mask(kind, tensor)

    def _dropout(self, kind: str, dropout: Callable[..., Tensor]) -> Callable[..., Tensor]:
        is_off, is_training = self._is_off, "alpha" not in kind

        def stand_in(input: Tensor, p: float = 0.5, training: bool = is_training, inplace: bool = False) -> Tensor:
            if not torch.compiler.is_compiling():
                self._note_call(kind, input, p * training)
                if is_off and training and (p or self._in_dropout):  # a recomputation ends at the last saved tensor
                    return input * torch.ones((), dtype=input.dtype)
            return input if is_off else dropout(input, p, training, inplace)

        return stand_in

    def _attention(self, attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
        is_off = self._is_off

        def scaled_dot_product_attention(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Any = None,
            dropout_p: float = 0.0,
            *rest: Any,
            **kwargs: Any,
        ) -> Tensor:
            if not torch.compiler.is_compiling():
                self._seen.attentions += self._is_first_pass
                self._note_call("attention", query, dropout_p)
            return attention(query, key, value, attn_mask, 0.0 if is_off else dropout_p, *rest, **kwargs)

        return scaled_dot_product_attention

    def _order(self, kind: type, shuffled: Callable[[Any], Iterator[int]]) -> Callable[[Any], Iterator[int]]:
        def __iter__(sampler: Any) -> Iterator[int]:
            shuffles = getattr(sampler, "shuffle", True)
            self._seen.shuffles |= shuffles
            indices = _IN_ORDER[kind](sampler, shuffled) if self._is_off else shuffled(sampler)
            first = list(islice(indices, _FIRST_INDICES))
            if shuffles and self.is_noting and not self._is_off:
                self._note_draw(first)
            yield from chain(first, indices)

        return __iter__


def _unshuffled(sampler: DistributedSampler, iterate: Callable[[Any], Iterator[int]]) -> Iterator[int]:
    with replaced(sampler, "shuffle", False):
        return iterate(sampler)


_IN_ORDER: dict[type, Callable[[Any, Any], Iterator[int]]] = {
    RandomSampler: lambda sampler, _: (index % len(sampler.data_source) for index in range(sampler.num_samples)),
    SubsetRandomSampler: lambda sampler, _: iter(sampler.indices),
    DistributedSampler: _unshuffled,
}
