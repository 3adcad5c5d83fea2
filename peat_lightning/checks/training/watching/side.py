"""Runs one side, and tells its watcher of the step's events."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from peat_lightning.checks.training.trace import REFERENCE, Plan, Trace, load_trace, save_trace
from peat_lightning.checks.training.watching.shaking import Shaker, precision_of, step_of
from peat_lightning.checks.training.watching.watcher import Enough, Watcher
from peat_lightning.interpreter.launches import Launches
from peat_lightning.interpreter.running import launching
from peat_lightning.step.determinism import deterministic
from peat_lightning.step.events import CLIP_BY_NORM, Listener, Rescaling, listening
from peat_lightning.step.patching import Around, around, replaced
from peat_lightning.step.state import has_drawn_since, own_randomness, random_state
from peat_lightning.support.messages import one_line
from peat_lightning.support.torch_names import as_written, in_autograd_function, in_backward_pass, tree_leaves

Side = Callable[[], object]
_OUR_FOLDERS = Path(__file__).parent, Path(inspect.getfile(Listener)).parent


def run_side(side: Side, plan: Plan, rank: int = 0, on_progress: Callable[[], object] = lambda: None) -> None:
    """Each rank gets a seed of its own, as unseeded processes have."""
    trace, reference = Trace(rank), None if plan.run == REFERENCE else load_trace(plan.reference)
    with ExitStack() as undo:
        watcher = Watcher(plan, trace, reference, undo)
        try:
            with suppress(Enough), deterministic(rank), _Taps(watcher, on_progress).standing_in():
                _to_its_end(side)
                watcher.end_step()
                trace.leftover = watcher.step.backwards
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if Path(frame.filename).parent not in _OUR_FOLDERS]
            trace.failure, trace.stack = f"raised {one_line(error)[:400]}", "".join(traceback.format_list(own))
    save_trace(trace, plan)


def _to_its_end(side: Side) -> None:
    try:
        side()
    except SystemExit as exit:
        if exit.code:
            raise RuntimeError(f"it exited with {exit.code!r}") from exit


class _Taps(Listener):
    def __init__(self, watcher: Watcher, on_progress: Callable[[], object]) -> None:
        self._watcher, self._on_progress, self._inside = watcher, on_progress, ExitStack()
        self._shaker = watcher.plan.noise and Shaker(watcher.plan.noise)
        #: How deep in modules the side is.
        self._modules = 0
        self._trains, self._dtypes = False, set[torch.dtype]()
        self._in_deepspeed: Callable[[Optimizer], None] | None = None

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        with self._inside as inside:
            inside.enter_context(listening(self))
            inside.enter_context(around(Optimizer, "add_param_group", self._add_group))
            inside.enter_context(around(GradScaler, "scale", self._scale))
            inside.enter_context(around(GradScaler, "update", self._update_scale))
            inside.enter_context(launching(Launches(), pretend=False))
            inside.enter_context(as_written() if self._shaker else nullcontext())
            yield

    def around_forward(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        is_outermost = not self._modules and not in_backward_pass()
        self._modules += 1
        try:
            with self._forward(module, args, kwargs) if is_outermost else nullcontext():
                return self._layer(call, module, args, kwargs)
        finally:
            self._modules -= 1

    @contextmanager
    def _forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        watcher, self._trains = self._watcher, torch.is_grad_enabled() or in_autograd_function()
        self._on_progress()
        watcher.before_forward(module, trains=self._trains)
        self._tap_deepspeed(module)
        if (parameter := next(module.parameters(), None)) is None:
            yield
            return
        if self._trains:
            watcher.samples.enter(watcher.step, args, kwargs)
        state = random_state(parameter.device)
        with own_randomness(parameter.device) if watcher.plan.reseeds else nullcontext():
            if watcher.plan.reseeds:
                torch.manual_seed(12345 + watcher.step.backwards)
            yield
        watcher.trace.draws_numbers |= has_drawn_since(state, parameter.device)

    def _layer(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        has_weights, samples = next(module.parameters(recurse=False), None) is not None, self._watcher.samples
        is_seen = has_weights and self._trains and not in_backward_pass()
        if is_seen:
            samples.enter_layer(args)
        if self._shaker and has_weights and args and isinstance(args[0], Tensor) and not args[0].requires_grad:
            args = self._shaker.shaken(args)  # or nothing would move a first layer's sums
        output = call(module, *args, **kwargs)
        if self._shaker and (has_weights or next(module.children(), None) is None):
            output = self._shaker.shaken(output)
        if is_seen:
            samples.leave_layer(self._watcher.step, output)
        if self._trains and (has_weights or self._modules == 1):
            self._note_precision(output)
        return output

    def _note_precision(self, output: Any) -> None:
        trace = self._watcher.trace
        for tensor in (own for own in tree_leaves(output) if isinstance(own, Tensor) and own.dtype not in self._dtypes):
            self._dtypes.add(tensor.dtype)
            trace.precision = max(trace.precision, precision_of(tensor), key=step_of)

    def before_backward(self, losses: list[Tensor]) -> None:
        self._on_progress()
        self._watcher.before_backward()

    def after_backward(self) -> None:
        self._watcher.after_backward()

    def before_rescaling(self, rescaling: Rescaling) -> None:
        if rescaling.kind == CLIP_BY_NORM:
            self._watcher.before_clip()

    def before_update(self, optimizer: Optimizer) -> None:
        (self._in_deepspeed or self._watcher.before_update)(optimizer)

    def inside_update(self, optimizer: Optimizer) -> AbstractContextManager[object]:
        self._watcher.step.unforced |= self._watcher.step.settings.keys()
        return replaced(self._watcher, "end_step", lambda: None)

    def _add_group(self, add: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        self._watcher.optimizers.add(optimizer)
        add(optimizer, *args, **kwargs)

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if scaler.get_scale() > self._watcher.plan.most_scale:
            scaler.load_state_dict(scaler.state_dict() | {"scale": self._watcher.plan.most_scale})
        self._watcher.step.scale = scaler.get_scale()
        return scale(scaler, outputs)

    def _update_scale(self, update: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        update(scaler, *args, **kwargs)
        if scaler.get_scale() < before:  # the step was skipped, and its batch is lost to this side alone
            self._watcher.trace.overflowed = before
            self._watcher.stop()

    def _tap_deepspeed(self, engine: Any) -> None:
        """Without ZeRO, its engine steps an ordinary optimizer."""
        kind = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
        if not isinstance(engine, kind) or "_take_model_step" in vars(engine) or not engine.zero_optimization():
            return
        if engine.zero_optimization_stage() > 2:
            self._watcher.trace.obstacle = "ZeRO stage 3 cannot be watched; check the same set-up at stage 2"
            self._watcher.stop()

        def take_step(take: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            with self._watcher.deepspeeds_update(engine) as self._in_deepspeed:
                take(*args, **kwargs)
            self._in_deepspeed = None

        self._inside.callback(Around.join(engine, take_step, "_take_model_step"))
