"""What happens in a step, whichever trainer drives it: forward, backward, rescaling, and the update.

A step's beginning and its end are told by the trainer's adapter, which alone knows them.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from peat_lightning.step.patching import around, replaced, replaced_item
from peat_lightning.support import torch_names as names


class Rescaling(NamedTuple):
    """One of torch's own changes to the gradients, between the backward pass and the update."""

    kind: str
    parameters: Sequence[Tensor]
    #: Does the same to the gradients that the parameters have then. None if it is not known how.
    again: Callable[[], object] | None
    #: For a clip by norm: the norm before it, which norm that is, and the most that it leaves.
    norm: Tensor | None = None
    order: float | None = None
    limit: float | None = None
    #: The norm of these gradients as torch gave it. `again` is true to the clip only if `norm` equals this.
    measured: Tensor | None = None


CLIP_BY_NORM, CLIP_BY_VALUE, UNSCALE = "clip by norm", "clip by value", "unscale"


class Cancelled(BaseException):
    """Raised in `before_update`, by a listener that also stands around the optimizer's step to catch it."""

    #: What the step's closure returned.
    loss: Any = None


class Listener:
    """Only what a subclass defines is watched for."""

    #: Where one optimizer steps another, whether `before_update` is told of the inner one in place of the outer.
    waits_for_inner_optimizer = False

    def around_forward(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Each call of a module. `call` takes the module first."""
        return call(module, *args, **kwargs)

    def after_forward(self, module: nn.Module, output: Any) -> None:
        """Cheaper than `around_forward`. Nothing is put on the module, where it would turn torch's fast paths off."""

    def before_backward(self, losses: list[Tensor]) -> None:
        """The losses are the single numbers that it starts from, so that no trainer has to hand them over."""

    def after_backward(self) -> None: ...

    def before_rescaling(self, rescaling: Rescaling) -> None: ...

    def after_rescaling(self, rescaling: Rescaling) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """The last moment before the optimizer reads the gradients: after its closure, and after the user's hooks."""

    def inside_update(self, optimizer: Optimizer) -> AbstractContextManager[object]:
        """Around each further call of the closure. Its backward passes and its rescalings are not told."""
        return nullcontext()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    def wants(*events: str) -> bool:
        return any(getattr(type(listener), event) is not getattr(Listener, event) for event in events)

    with ExitStack() as patches:
        taps = _Taps(listener, patches)
        if wants("around_forward"):
            patches.enter_context(replaced(nn.Module, "__call__", _module_call(listener)))
        if wants("after_forward"):
            patches.enter_context(_hearing_outputs(listener))
        if wants("before_backward", "after_backward"):
            patches.enter_context(around(torch.autograd, "backward", taps.backward))
        if wants("before_rescaling", "after_rescaling"):
            # Accelerate calls the two halves of `clip_grad_norm_` by their public names.
            for owner, name in (names.TOTAL_NORM, (nn.utils, "get_total_norm")):
                patches.enter_context(around(owner, name, taps.total_norm))
            for owner, name in (names.CLIPPING, (nn.utils, "clip_grads_with_norm_")):
                patches.enter_context(around(owner, name, taps.clip_by_norm))
            patches.enter_context(around(nn.utils, "clip_grad_value_", taps.clip_by_value))
            patches.enter_context(around(GradScaler, "unscale_", taps.unscale))
        if wants("before_update"):
            patches.enter_context(register_optimizer_step_pre_hook(partial(_on_step, taps)))
            patches.callback(taps.unhook)
        yield


def _module_call(listener: Listener) -> Callable[..., Any]:
    call = nn.Module.__call__
    watched = torch.compiler.disable(type(listener).around_forward, recursive=False)  # torch 2.6 cannot mark a method

    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(module, *args, **kwargs)
        return watched(listener, call, module, args, kwargs)

    return __call__


_output_listeners: list[Listener] = []


def _on_output(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _output_listeners:
            listener.after_forward(module, output)


@contextmanager
def _hearing_outputs(listener: Listener) -> Iterator[None]:
    """The hook and its key are the same in every step, or a compiled function would be compiled anew in each."""
    _output_listeners.append(listener)
    try:
        with replaced_item(names.GLOBAL_FORWARD_HOOKS, -1, _on_output):
            yield
    finally:
        _output_listeners.remove(listener)


class _Taps:
    def __init__(self, listener: Listener, patches: ExitStack) -> None:
        self._listener, self._patches = listener, patches
        #: The last norm that was taken: of which tensors, which norm it is, and its value.
        self._last_norm: tuple[list[int], float, Tensor] | None = None
        self._hooks: dict[int, Any] = {}
        self._tapped_bases: set[type] = set()
        self._is_deaf = False

    def backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_deaf or names.in_backward_pass():  # as reentrant checkpointing calls it
            return backward(tensors, *args, **kwargs)
        leaves = [tensors] if isinstance(tensors, Tensor) else names.tree_leaves(tensors)
        self._listener.before_backward([t.detach().sum() for t in leaves if isinstance(t, Tensor) and t.numel() == 1])
        backward(tensors, *args, **kwargs)
        return self._listener.after_backward()

    def total_norm(self, total: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
        norm = total(tensors := _listed(tensors), *args, **kwargs)
        self._last_norm = [*map(id, tensors)], args[0] if args else kwargs.get("norm_type", 2), norm.clone()
        return norm

    def clip_by_norm(
        self, clip: Callable[..., Any], parameters: Any, max_norm: Any, total_norm: Tensor, *rest: Any, **kwargs: Any
    ) -> Any:
        parameters, last, self._last_norm = _listed(parameters), self._last_norm, None
        rescaling = Rescaling(CLIP_BY_NORM, parameters, None, total_norm, limit=max_norm)
        if last and last[0] == [id(parameter.grad) for parameter in parameters if parameter.grad is not None]:
            again = partial(nn.utils.clip_grad_norm_, parameters, max_norm, last[1], False, *rest, **kwargs)
            rescaling = rescaling._replace(again=again, order=last[1], measured=last[2])
        return self._rescale(rescaling, partial(clip, parameters, max_norm, total_norm, *rest, **kwargs))

    def clip_by_value(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        action = partial(clip, parameters := _listed(parameters), *args, **kwargs)
        return self._rescale(Rescaling(CLIP_BY_VALUE, parameters, action), action)

    def unscale(self, unscale: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer) -> Any:
        if not scaler.is_enabled():
            return unscale(scaler, optimizer)
        rescaling = Rescaling(UNSCALE, parameters_of(optimizer), partial(names.unscale_again, scaler, optimizer))
        return self._rescale(rescaling, partial(unscale, scaler, optimizer))

    def _rescale(self, rescaling: Rescaling, action: Callable[[], Any]) -> Any:
        if self._is_deaf:
            return action()
        self._listener.before_rescaling(rescaling)
        returned = action()
        self._listener.after_rescaling(rescaling)
        return returned

    def on_step(self, optimizer: Optimizer) -> None:
        """Torch calls global hooks before an optimizer's own, so this one puts ours at the end of those."""
        self.unhook(optimizer)
        if not self._listener.waits_for_inner_optimizer:
            is_wanted = len(names.stepping_optimizers()) <= 1
        elif (base := _base_that_steps(optimizer)) is not None:
            is_wanted = False
            if base not in self._tapped_bases:
                self._tapped_bases.add(base)
                self._patches.enter_context(around(base, "step", self._step_of_base))
        else:
            is_wanted = not _wraps_another(optimizer)
        if is_wanted:
            self._hooks[id(optimizer)] = optimizer.register_step_pre_hook(partial(_before_step, self))

    def unhook(self, *optimizers: Optimizer) -> None:
        for key in self._hooks.keys() & map(id, optimizers) if optimizers else list(self._hooks):
            self._hooks.pop(key).remove()

    def _step_of_base(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        given = (optimizer, *args), kwargs
        args, kwargs = (_base_that_steps(optimizer) and self.before_step(optimizer, *given)) or given
        return step(*args, **kwargs)

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Lightning runs the micro-batch inside the step, as its closure."""
        if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
            return self._listener.before_update(optimizer)
        has_run = False

        def watched() -> Any:
            nonlocal has_run
            if has_run:  # L-BFGS goes on from gradients of its own
                with replaced(self, "_is_deaf", True), self._listener.inside_update(optimizer):
                    return closure()
            has_run, loss = True, closure()
            try:
                self._listener.before_update(optimizer)
            except Cancelled as cancelled:
                cancelled.loss = loss
                raise
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": watched})


@torch.compiler.disable
def _on_step(taps: _Taps, optimizer: Optimizer, *_: Any) -> None:
    taps.on_step(optimizer)


_before_step = torch.compiler.disable(_Taps.before_step)


def _listed(parameters: Any) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _base_that_steps(optimizer: Optimizer) -> type | None:
    """The class of torch's whose `step` a subclass ends in. That subclass may scrub the gradients first."""
    for kind in (kind for kind in type(optimizer).__mro__[:-1] if "step" in vars(kind)):
        if kind.__module__.startswith("torch."):
            return None if kind.step is type(optimizer).step or kind is Optimizer else kind  # type: ignore[attr-defined]
        if not {"super", "step"} <= {
            *getattr(getattr(inspect.unwrap(vars(kind)["step"]), "__code__", None), "co_names", ())
        }:
            break
    return None


def _wraps_another(optimizer: Optimizer) -> bool:
    inner = (value for value in vars(optimizer).values() if isinstance(value, Optimizer))
    return any({*parameters_of(other)} == {*parameters_of(optimizer)} for other in inner)
