"""Tells a tracer what torch is doing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from peat_lightning.checks.training.trace import Purpose
from peat_lightning.checks.training.watching import setup
from peat_lightning.checks.training.watching.deepspeed import DeepSpeedSteps
from peat_lightning.checks.training.watching.packing import Probe
from peat_lightning.checks.training.watching.pipelines import noting_pipelines
from peat_lightning.checks.training.watching.rounding_noise import NoiseInjector
from peat_lightning.checks.training.watching.samples import with_another_first_sample
from peat_lightning.checks.training.watching.tracer import TrainingTracer
from peat_lightning.step.events import CLIP_BY_NORM, Listener, Rescaling, listening
from peat_lightning.step.patching import around, replaced, replaced_item
from peat_lightning.step.state import has_drawn_since, isolated_rng, random_state
from peat_lightning.support.torch_names import (
    LoaderIterator,
    as_written,
    in_autograd_function,
    in_backward_pass,
    is_batch_norm,
    tree_leaves,
)

_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor")
#: These runs change the outputs of modules, which compiled code would not let them do.
_CHANGING = (Purpose.ROUNDING, Purpose.COUPLING, Purpose.PACKING)


class TorchHooks(Listener):
    def __init__(self, tracer: TrainingTracer, on_pass: Callable[[], object]) -> None:
        self._tracer, self._on_pass, self._inside, self._run = tracer, on_pass, ExitStack(), tracer.plan.run
        self._injector = self._run.noise and NoiseInjector(self._run.noise)
        self._probe = Probe(tracer) if self._run.purpose is Purpose.PACKING else None
        self._deepspeed = DeepSpeedSteps(tracer, self._inside)
        #: How deep in modules the side is.
        self._modules, self._trains = 0, False

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        with self._inside as inside:
            inside.enter_context(self._tracer.switch.standing_in())
            inside.enter_context(listening(self))
            inside.enter_context(self._tracer.seeing.watching())
            inside.enter_context(around(Optimizer, "add_param_group", self._add_group))
            inside.enter_context(around(GradScaler, "scale", self._scale))
            inside.enter_context(around(GradScaler, "update", self._update_scale))
            for kind in (nn.Module, Optimizer):
                inside.enter_context(around(kind, "load_state_dict", self._load))
            for name in _COLLECTIVES if dist.is_available() else ():
                inside.enter_context(around(dist, name, partial(self._collective, name)))
            inside.enter_context(noting_pipelines(self._tracer))
            if self._probe:
                inside.enter_context(around(torch.autograd, "backward", self._probe.backward))
            inside.enter_context(around(LoaderIterator, "__next__", self._next_batch))
            inside.enter_context(as_written() if self._run.purpose in _CHANGING else nullcontext())
            yield

    def around_forward(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._tracer.is_paused:
            return call(module, *args, **kwargs)
        self._tracer.trace.setup.recomputes |= in_backward_pass()
        is_outermost = not self._modules and not in_backward_pass()
        is_frozen = self._run.series.freezes_batch_norm and is_batch_norm(module)
        self._modules += 1
        try:
            with (
                self._forward(module, args, kwargs) if is_outermost else nullcontext(),
                replaced_item(vars(module), "training", False) if is_frozen else nullcontext(),
            ):
                self._tracer.switch.before_module(module, args)
                return self._layer(call, module, args, kwargs)
        finally:
            self._modules -= 1
            self._tracer.switch.after_module()

    @contextmanager
    def _forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        tracer, self._trains = self._tracer, torch.is_grad_enabled() or in_autograd_function()
        if (parameter := next(module.parameters(), None)) is not None:
            self._on_pass()
        tracer.before_forward(module, trains=self._trains)
        self._deepspeed.meet(module)
        tracer.modules.begin_pass() if tracer.modules else None
        if self._trains and self._run.purpose is Purpose.JUDGED:
            tracer.seeing.enter(args, kwargs)
        self._trains &= tracer.is_judging
        if parameter is None or not tracer.is_judging:
            yield
            return
        if self._trains:
            tracer.samples.enter(tracer.step, args, kwargs)
        state, reseeds = random_state(parameter.device), self._run.purpose is Purpose.OTHER_DRAWS
        with isolated_rng(parameter.device) if reseeds else nullcontext():
            if reseeds:
                torch.manual_seed(12345 + tracer.step.backwards)
            yield
        tracer.trace.draws_numbers |= has_drawn_since(state, parameter.device)

    def _layer(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        has_weights, samples = next(module.parameters(recurse=False), None) is not None, self._tracer.samples
        is_seen = has_weights and self._trains and not in_backward_pass()
        if is_seen:
            samples.enter_layer(args)
        if self._injector and has_weights and args and isinstance(args[0], Tensor) and not args[0].requires_grad:
            args = self._injector.with_noise(args)  # or nothing would move a first layer's sums
        modules = self._tracer.modules if self._trains else None
        entered = modules.entering(args) if modules else None
        output = call(module, *args, **kwargs)
        if modules:
            modules.leaving(module, entered, output)
        if self._injector and (has_weights or next(module.children(), None) is None):
            output = self._injector.with_noise(output)
        if self._run.purpose is Purpose.COUPLING and has_weights:
            output = with_another_first_sample(output)
        if is_seen:
            samples.leave_layer(self._tracer.step, output)
        if self._trains and (has_weights or self._modules == 1):
            setup.note_precision(self._tracer.trace.setup, module, tree_leaves(output))
        return self._probe.after_module(module, args, kwargs, output) if self._probe else output

    def _next_batch(self, fetch: Callable[..., Any], iterator: Any) -> Any:
        batch = fetch(iterator)
        if self._tracer.is_judging:
            self._tracer.samples.note_given(batch)
        return batch

    def before_backward(self, losses: list[Tensor]) -> None:
        self._on_pass()
        self._tracer.before_backward()

    def after_backward(self) -> None:
        self._tracer.after_backward()

    def before_rescaling(self, rescaling: Rescaling) -> None:
        if rescaling.kind == CLIP_BY_NORM:
            self._tracer.before_clip(float(rescaling.limit or 0))

    def before_update(self, optimizer: Optimizer) -> None:
        (self._deepspeed.on_inner_step or self._tracer.before_update)(optimizer)

    def inside_update(self, optimizer: Optimizer) -> AbstractContextManager[object]:
        self._tracer.step.unforced |= self._tracer.step.settings.keys()
        return replaced(self._tracer, "end_step", lambda: None)

    def _add_group(self, add: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._tracer.optimizers.add(optimizer)
        add(optimizer, *args, **kwargs)

    def _load(self, load: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        returned = load(owner, *args, **kwargs)
        self._tracer.after_loading(owner, getattr(returned, "missing_keys", ()))
        return returned

    def _collective(self, name: str, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if torch.is_grad_enabled() and not self._tracer.step.backwards and any(t.grad_fn for t in tensors):
            self._tracer.step.collective = name
        return collective(*args, **kwargs)

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if scaler.get_scale() > self._tracer.plan.most_scale:
            scaler.load_state_dict(scaler.state_dict() | {"scale": self._tracer.plan.most_scale})
        self._tracer.step.scale = scaler.get_scale()
        return scale(scaler, outputs)

    def _update_scale(self, update: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        update(scaler, *args, **kwargs)
        if scaler.get_scale() < before:
            self._tracer.after_an_overflow(before)
