"""Follows one run from step to step. `side.py` tells it what torch is doing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from peat_lightning.checks.training.trace import BUFFER, GRADIENT, READ, UPDATE, Plan, Step, Trace
from peat_lightning.checks.training.watching.measuring import Measurer
from peat_lightning.checks.training.watching.models import Models
from peat_lightning.checks.training.watching.samples import Samples
from peat_lightning.step import distributed
from peat_lightning.support.torch_names import without_autocast

#: A run that takes no step must end too, and so must one with an optimizer that hardly ever steps.
_MOST_BACKWARDS, _MOST_TURNS = 4096, 6
_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "amsgrad", "maximize", "alpha")


class Enough(BaseException):
    """Ends the side. It is no `Exception`, so that a trainer does not take it for an error to recover from."""


class Watcher:
    def __init__(self, plan: Plan, trace: Trace, reference: Trace | None, undo: ExitStack) -> None:
        self.plan, self.trace, self._reference, self._undo = plan, trace, reference, undo
        self.models, self.samples = Models(plan, trace, reference, undo), Samples()
        self.step, self._measurer = Step(), Measurer(plan, reference)
        #: Those that the side has made. Any other is the user's, and is put back as it was.
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        #: The gradients as the last backward pass left them. None once a clip has had them measured.
        self._left: dict[str, Tensor] | None = {}
        self._counts: dict[str, int] = {}
        self._is_over = False

    @property
    def _index(self) -> int:
        return len(self.trace.steps)

    def before_forward(self, module: nn.Module, *, trains: bool) -> None:
        with _plainly():
            self.models.meet(module, trains=trains, has_stepped=bool(self.trace.steps or self.step.settings))
        self.end_step()

    def before_backward(self) -> None:
        self.end_step()
        step, has_gradients = self.step, distributed.has_gradients(self.models.parameters.values())
        step.is_stale |= has_gradients and not step.backwards
        step.is_cleared |= bool(self._left) and step.backwards > 0 and not has_gradients
        self.samples.before_backward(step.backwards)
        step.backwards, self._left = step.backwards + 1, {}
        if step.backwards > _MOST_BACKWARDS:
            self.stop()

    def after_backward(self) -> None:
        self._left = {name: own.grad.detach().clone() for name, own in self._distinct() if own.grad is not None}

    def before_clip(self) -> None:
        """Whatever the loop did between the backward pass and here, such as an all-reduce, belongs to the gradient."""
        if self._left is not None and not self.step.settings:
            self.step.clips += 1
            self._left = None
            with _plainly():
                for name, parameter in self._distinct():
                    self._measure(GRADIENT, name, distributed.gradient_of(parameter))

    def before_update(self, optimizer: Optimizer) -> None:
        groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            self._undo.callback(optimizer.load_state_dict, deepcopy(optimizer.state_dict()))
        # A fused optimizer takes scaled gradients, and the word that they overflowed.
        scale, found_inf = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        if found_inf is not None and found_inf.item():
            return
        with _plainly():
            self.models.add_loose([tensor for group in optimizer.param_groups for tensor in group["params"]])
            for name, parameter in ((name, own) for name, own in self._distinct() if id(own) in groups):
                self._note_settings(name, optimizer, groups[id(parameter)], parameter)
                self._read(name, parameter, 1.0 if scale is None else float(scale))

    def _read(self, name: str, parameter: Tensor, scale: float) -> None:
        read = _divided(distributed.gradient_of(parameter), scale)
        if self._left is not None or name not in self.step.stages[GRADIENT]:
            left = (self._left or {}).pop(name, None)  # an optimizer may step inside the backward pass
            self._measure(GRADIENT, name, read if left is None else _divided(distributed.whole(left), self.step.scale))
        if (theirs := self._measure(READ, name, read)) is not None and read is not None:
            distributed.overwrite_gradient(parameter, theirs if scale == 1 else theirs * scale)

    @contextmanager
    def deepspeeds_update(self, engine: Any) -> Iterator[Callable[[Optimizer], None]]:
        """ZeRO clips flat shards inside its step. What it yields is to be told of each step of the inner optimizer."""
        scale, squares, inner = float(getattr(engine.optimizer, "loss_scale", 1.0)), [0.0], engine.optimizer.optimizer
        zero, before, self.trace.is_deepspeed, self.step.scale = engine.optimizer, {}, True, scale
        groups = {
            id(own): group for part, group in zip(zero.bit16_groups, inner.param_groups, strict=True) for own in part
        }
        with _plainly():
            for name, parameter in ((name, own) for name, own in self._distinct() if id(own) in groups):
                self._note_settings(name, inner, groups[id(parameter)], groups[id(parameter)]["params"][0])
                theirs = self._measure(GRADIENT, name, own := _divided(distributed.gradient_of(parameter), scale))
                if own is not None:
                    before[name] = float((own if theirs is None else theirs).float().square().sum())
                if theirs is not None:
                    distributed.overwrite_gradient(parameter, theirs * scale)

        def note(optimizer: Optimizer) -> None:
            shards = (own.grad for group in optimizer.param_groups for own in group["params"] if own.grad is not None)
            squares[0] += sum(float(shard.double().square().sum()) for shard in shards)

        yield note
        if getattr(zero, "overflow", False):
            self.trace.overflowed = scale
            self.stop()
        dist.all_reduce(total := torch.tensor(squares, device=engine.device))
        factor = (float(total) / (sum(before.values()) or 1)) ** 0.5
        with _plainly():
            for name in before:
                if (gradient := self._measurer.stored(self._index, GRADIENT, name)) is not None:
                    self._measure(READ, name, gradient * (1 if abs(factor - 1) < 1e-5 else float(f"{factor:.9g}")))

    def end_step(self) -> None:
        """A step ends when the next pass begins, since a loop may change the weights after its optimizer has."""
        if self._is_over:
            raise Enough
        if not (step := self.step).settings:
            return
        trace, owned = self.trace, self._owned()
        waiting = owned & (self._left or {}).keys()
        trace.optimized |= owned | step.settings.keys()
        trace.frozen = {name for name, parameter in self._distinct() if not parameter.requires_grad}
        with _plainly():
            for name, parameter in self._distinct():
                if name not in trace.optimized:
                    self._unowned(name, parameter)
                if parameter.requires_grad or self._is_trained_by_the_reference(name):
                    self._take_over(UPDATE, name, parameter)
            for name, buffer in self.models.buffers():
                self._take_over(BUFFER, name, buffer)
        self.samples.save(self.plan, trace.rank, self._index)
        trace.steps.append(step)
        self.step = Step(scale=step.scale)
        self._counts = {
            name: self._counts.get(name, 0) + (name in step.settings)
            for name in {*self._counts, *waiting, *step.settings}
        }
        if self._reference:
            is_done = self._index >= len(self._reference.steps)
        else:
            is_done = min(self._counts.values()) >= self.plan.steps or self._index >= _MOST_TURNS * self.plan.steps
        if is_done:
            self.stop()

    def stop(self) -> None:
        self._is_over = True
        raise Enough

    def _unowned(self, name: str, parameter: Tensor) -> None:
        """It may still be updated, by hand or through a master copy, but not from a gradient that we can replace."""
        if self._left is not None:
            left = self._left.pop(name, None)
            self._measure(GRADIENT, name, None if left is None else _divided(distributed.whole(left), self.step.scale))
        self.step.unforced.add(name)

    def _is_trained_by_the_reference(self, name: str) -> bool:
        return bool(self._reference and name in self._reference.steps[self._index].stages[UPDATE])

    def _take_over(self, stage: str, name: str, tensor: Tensor) -> None:
        theirs, found = self._measure(stage, name, distributed.whole(tensor)), self.step.stages[stage].get(name)
        if theirs is not None and found and found.apart and not tensor.is_inference():
            distributed.overwrite(tensor, theirs)

    def _measure(self, stage: str, name: str, tensor: Tensor | None) -> Tensor | None:
        found, theirs = self._measurer.measure(self._index, stage, name, tensor)
        self.step.stages[stage] |= {name: found} if found else {}
        self.step.with_gradient |= {name} if stage == GRADIENT and tensor is not None else set()
        return theirs

    def _note_settings(self, name: str, optimizer: Optimizer, group: dict[str, Any], key: Tensor) -> None:
        options = {own: _plain(group[own]) for own in _SETTINGS if own in group}
        has_state = bool(optimizer.state.get(key)) or (not optimizer.state and hasattr(optimizer, "optim"))
        self.step.settings[name] = {"optimizer": type(optimizer).__name__, "has_state": has_state, **options}

    def _distinct(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor) for name, tensor in self.models.parameters.items() if name not in self.trace.ties)

    def _owned(self) -> set[str]:
        held = {id(tensor) for own in self.optimizers for group in own.param_groups for tensor in group["params"]}
        return {name for name, tensor in self._distinct() if id(tensor) in held}


@contextmanager
def _plainly() -> Iterator[None]:
    with torch.no_grad(), without_autocast():
        yield


def _divided(gradient: Tensor | None, scale: float) -> Tensor | None:
    return gradient if gradient is None or scale == 1 else gradient / scale


def _plain(value: Any) -> Any:
    return (
        [_plain(item) for item in value] if isinstance(value, tuple | list) else None if value is None else float(value)
    )
