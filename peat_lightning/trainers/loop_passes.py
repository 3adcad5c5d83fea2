"""Tells a plain loop's passes apart: which are training, and where one micro-batch ends and the next begins."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.runtime.intercept.quiet import is_quiet
from peat_lightning.step.patching import Override
from peat_lightning.support.torch_names import MODULE_CALL, base_of, in_autograd_function, in_backward_pass, tree_leaves


class _Gate(Override["PassTracker"]):
    """It lies outside `forward`, so that what is attached as a pass begins still sees this call."""

    attribute = MODULE_CALL

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _uncompiled_call(self, args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as inside:
            watchers = [passes for passes in self.members if passes.enter(inside, (args, kwargs))]
            returned = self.__wrapped__(*args, **kwargs)
            for passes in watchers:
                passes.await_backward(returned)
            return returned


_uncompiled_call = torch.compiler.disable(_Gate.call)


class PassTracker:
    """A micro-batch begins with the first training pass of a step, and with the first after each backward pass."""

    def __init__(
        self, begin: Callable[[Any], None], retry: Callable[[], None], is_replay: Callable[[], bool], *, strict: bool
    ) -> None:
        """Unless it is `strict`, every pass counts as training."""
        self._begin, self._retry, self._is_replay, self._strict = begin, retry, is_replay, strict
        self._hooks = ExitStack()
        self._is_inside = self._has_trained = self.is_evaluating = False
        self._awaits_batch = True

    def watch(self, model: nn.Module, parts: Iterable[nn.Module]) -> ExitStack:
        """For one step, which closing the result ends."""
        self._model, self._awaits_batch, self._hooks = model, True, ExitStack()
        for module in dict.fromkeys((model, *parts)):
            self._hooks.callback(_Gate.join(module, self))
        return self._hooks

    def enter(self, inside: ExitStack, inputs: Any) -> bool:
        """Returns whether the call belongs to a training pass."""
        if is_quiet() or in_backward_pass() or self._is_replay():
            return False
        if not self._is_inside:
            self._is_inside, self.is_evaluating = True, self._is_evaluation()
            inside.push(self._leave)
            if self._awaits_batch and not self.is_evaluating:
                self._awaits_batch = False
                self._begin(inputs)
        return not self.is_evaluating

    def await_backward(self, returned: Any) -> None:
        for leaf in tree_leaves(returned):
            if isinstance(leaf, Tensor) and base_of(leaf).grad_fn is not None:
                self._hooks.callback(base_of(leaf).register_hook(self._note_backward).remove)

    def _note_backward(self, gradient: Tensor) -> None:
        # One inside a pass, or one that builds a graph, as for a gradient penalty, ends no micro-batch.
        self._awaits_batch |= not self._is_inside and not torch.is_grad_enabled()

    def _is_evaluation(self) -> bool:
        """A model may be trained in eval mode, so that mode says evaluation only once the other has been seen."""
        if not self._strict:
            return False
        has_gradients = torch.is_grad_enabled() or in_autograd_function()
        self._has_trained |= has_gradients and self._model.training
        return not has_gradients or (self._has_trained and not self._model.training)

    def _leave(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and not self.is_evaluating:
            self._awaits_batch = True
            self._retry()
        self._is_inside = self.is_evaluating = False
