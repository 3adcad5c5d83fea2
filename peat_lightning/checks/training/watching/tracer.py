"""Follows one run from step to step. `hooks.py` tells it what torch is doing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from types import FrameType
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from peat_lightning.budgets.thresholds import LATER_STEPS, LATER_WORK
from peat_lightning.checks.training.data.sample_tracker import SampleTracker
from peat_lightning.checks.training.reachable import frames_of_the_side, reachable
from peat_lightning.checks.training.sketching.measuring import Sketcher
from peat_lightning.checks.training.sketching.modules import Modules
from peat_lightning.checks.training.trace import (
    BUFFER,
    GRADIENT,
    READ,
    UPDATE,
    Distance,
    Purpose,
    Trace,
    TrainingPlan,
    TrainingStep,
)
from peat_lightning.checks.training.watching import setup
from peat_lightning.checks.training.watching.averages import Averages
from peat_lightning.checks.training.watching.initial_values import Starts
from peat_lightning.checks.training.watching.measuring import Measurer
from peat_lightning.checks.training.watching.models import Models
from peat_lightning.checks.training.watching.samples import InputSketches
from peat_lightning.checks.training.watching.schedules import Schedules
from peat_lightning.step import distributed
from peat_lightning.step.determinism import Switch
from peat_lightning.step.events import parameters_of
from peat_lightning.support.torch_names import is_batch_norm, without_autocast

#: A run that takes no step must end too, and so must one with an optimizer that hardly ever steps.
_MOST_BACKWARDS, _MOST_TURNS = 4096, 6
_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "dampening", "nesterov", "amsgrad", "maximize", "alpha")
KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
_SCHEDULED = ("lr", "betas", "momentum")


class Enough(BaseException):
    """Ends the side. It is no `Exception`, so that a trainer does not take it for an error to recover from."""


class TrainingTracer:
    def __init__(self, plan: TrainingPlan, trace: Trace, reference: Trace | None, undo: ExitStack) -> None:
        self.plan, self.trace, self._reference, self._undo = plan, trace, reference, undo
        self.models, self.samples, self.step = Models(trace, reference), InputSketches(), TrainingStep()
        sketcher = Sketcher(plan, reference) if plan.mode.sketches else None
        self._starts, self.measurer = (
            Starts(plan, trace, reference, undo, sketcher),
            sketcher or Measurer(plan, reference),
        )
        self._modules = Modules(trace.modules) if sketcher and self._is_in_full else None
        self._averages, self._schedules, self.seeing = Averages(trace.averages), Schedules(), SampleTracker()
        self.switch = Switch(trace.randomness, is_off=not plan.run.series.is_as_written, on_draw=self._after_draw)
        #: Those that the side has made. Any other is the user's, and is put back as it was.
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        #: The gradients as the last backward pass left them. None once a clip has had them measured.
        self._left: dict[str, Any] | None = {}
        self._counts: dict[str, int] = {}
        self._frames: list[FrameType] = []
        #: How many steps after the judged ones are looked at. None until those are done.
        self._later_steps: int | None = None
        self._is_over = self._has_reloaded = self.is_paused = self.has_begun = False
        undo.callback(setattr, self, "_frames", [])

    @property
    def _index(self) -> int:
        return len(self.trace.steps) + len(self.trace.later)

    @property
    def is_judging(self) -> bool:
        return self._later_steps is None

    @property
    def is_a_rank(self) -> bool:
        return self.plan.ranks > 1

    @property
    def modules(self) -> Modules | None:
        return None if self.trace.steps else self._modules

    @property
    def _is_in_full(self) -> bool:
        """The other runs only measure a limit, or answer one question."""
        return self.plan.run.purpose is Purpose.JUDGED

    @property
    def wanted_steps(self) -> int:
        return max(
            self.plan.run.series.steps, len(self._reference.steps + self._reference.later) if self._reference else 0
        )

    def before_forward(self, module: nn.Module, *, trains: bool) -> None:
        self.has_begun = True
        has_stepped = bool(self.trace.steps or self.step.settings)
        if self.models.is_new(module, trains=trains, has_stepped=has_stepped):
            with plainly():
                self._meet(module, trains=trains, has_stepped=has_stepped)
        if not trains and not module.training and self.step.settings and self._is_trained(module):
            self._averages.look_away()
        self.end_step()

    def _is_trained(self, module: nn.Module) -> bool:
        return not {id(self.models.parameters[name]) for name in self.step.settings}.isdisjoint(
            map(id, module.parameters())
        )

    def _meet(self, module: nn.Module, *, trains: bool, has_stepped: bool) -> None:
        if not self.is_judging:
            self.end_step()
            self._note_reload()
        root, names = self.models.meet(module, trains=trains, has_stepped=has_stepped)
        if any(isinstance(part, nn.DataParallel) and len(part.device_ids) > 1 for part in root.modules()):
            self.give_up("nn.DataParallel runs copies of the model in threads; use DDP with processes=, or one GPU")
        if trains:
            setup.without_tf32(self.trace.setup, root, self._reference.setup if self._reference else None)
            setup.note_model(self.trace.setup, root)
        self.trace.setup.has_batch_norm |= any(is_batch_norm(part) and part.training for part in root.modules())
        self._modules.meet(root) if self._modules else None
        self.switch.meet(root)
        self._frames = frames_of_the_side()
        held = [tensor for optimizer in self.optimizers for tensor in parameters_of(optimizer)]
        trained = self._owned() or {name for name, tensor in self.models.distinct() if tensor.requires_grad}
        self._averages.learn(self.models.roots(), {n: t for n, t in self.models.distinct() if n in trained}, held)
        mirrors = self._averages.find(reachable(self._frames))
        self._starts.keep(tensor for mirror in mirrors for tensor in mirror.tensors.values())
        copy_again = self._averages.copies_among(mirrors)
        self._starts.begin(self.models, names)
        copy_again()
        if not has_stepped:
            self._averages.remember(mirrors)

    def keep_for_the_user(self, module: nn.Module) -> None:
        """All that an unwatched run does to the model is to be undone."""
        if self.models.is_new(module, trains=True, has_stepped=False):
            root, _ = self.models.meet(module, trains=True, has_stepped=False)
            self._averages.learn([root], dict(self.models.distinct()), ())
            mirrors = self._averages.find(reachable(frames_of_the_side()))
            self._starts.keep([*root.parameters(), *root.buffers(), *(t for m in mirrors for t in m.tensors.values())])

    def keep_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            if self.plan.is_borrowed:
                self._undo.callback(optimizer.load_state_dict, deepcopy(optimizer.state_dict()))

    def before_backward(self) -> None:
        self.has_begun = True
        self.end_step()
        if self._has_reloaded:
            self._note_reload()
        step = self.step
        if self.is_judging:
            has_gradients = distributed.has_gradients(self.models.parameters.values())
            step.is_stale |= has_gradients and not step.backwards
            step.is_cleared |= bool(self._left) and step.backwards > 0 and not has_gradients
            self.samples.before_backward(step.backwards)
        self.switch.before_backward()
        self.seeing.end_micro_batch()
        step.backwards, self._left = step.backwards + 1, {}
        if step.backwards > _MOST_BACKWARDS:
            self.stop()

    def after_backward(self) -> None:
        self.switch.after_backward()
        self.modules.add_up() if self.modules else None
        if self.is_judging:
            with plainly():
                gradients = ((name, parameter.grad) for name, parameter in self.models.distinct())
                self._left = {
                    name: self.measurer.kept(name, gradient) for name, gradient in gradients if gradient is not None
                }

    def before_clip(self, limit: float) -> None:
        """Whatever the loop did between the backward pass and here, such as an all-reduce, belongs to the gradient."""
        self.trace.setup.clip = self.trace.setup.clip or limit
        if self._left is not None and not self.step.settings and self.is_judging:
            self.step.clips += 1
            self._left = None
            with plainly():
                for name, parameter in self.models.distinct():
                    self.measure(GRADIENT, name, distributed.gradient_of(parameter, self.measurer.view))

    def before_update(self, optimizer: Optimizer) -> None:
        groups = {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}
        self.keep_optimizer(optimizer)
        # A fused optimizer takes scaled gradients, and the word that they overflowed.
        scale, found_inf = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        # DeepSpeed steps once before any pass, to make the optimizer's state.
        if (found_inf is not None and found_inf.item()) or not self.has_begun:
            return
        with plainly():
            if self.is_judging and self._starts.begin(self.models, self.models.add_loose(parameters_of(optimizer))):
                self.trace.obstacle = (
                    "tensors that lie in no module begin with different values on each side; seed them"
                )
            for name, parameter in ((name, p) for name, p in self.models.distinct() if id(p) in groups):
                self.note_settings(name, optimizer, groups[id(parameter)], parameter)
                if self.is_judging:
                    self._read(name, parameter, 1.0 if scale is None else float(scale))

    def _read(self, name: str, parameter: Tensor, scale: float) -> None:
        read = divided(distributed.gradient_of(parameter, self.measurer.view), scale)
        if self._left is not None or name not in self.step.stages[GRADIENT]:
            left = (self._left or {}).pop(name, None)  # an optimizer may step inside the backward pass
            self.measure(GRADIENT, name, read if left is None else divided(left, self.step.scale))
        self.measure(READ, name, read)
        if (theirs := self.taken_over(READ, name, read)) is not None:
            distributed.overwrite_gradient(parameter, theirs if scale == 1 else theirs * scale)

    def after_loading(self, owner: Any, missing_keys: Sequence[str]) -> None:
        if not self.trace.steps and not self.step.settings:
            self.trace.missing_keys += missing_keys
        elif not self.is_judging:
            loaded = parameters_of(owner) if isinstance(owner, Optimizer) else list(owner.parameters())
            trained = {id(tensor) for name, tensor in self.models.distinct() if name in self.trace.optimized}
            self._has_reloaded |= not trained.isdisjoint(map(id, loaded))

    def _note_reload(self) -> NoReturn:
        self.trace.reloads_at = self._index
        self.stop()

    def after_an_overflow(self, scale: float) -> NoReturn:
        """The step was skipped, and its batch is lost to this side alone."""
        self.trace.overflowed = scale if self.is_judging else None
        self.stop()

    def _after_draw(self) -> None:
        ours = self.trace.randomness.draws
        is_compared = self._reference and self.plan.run.purpose in (Purpose.JUDGED, Purpose.ROUNDING)
        if is_compared and self._reference and ours[-1:] != self._reference.randomness.draws[len(ours) - 1 : len(ours)]:
            self.stop()

    def end_step(self) -> None:
        """A step ends when the next pass begins, since a loop may change the weights after its optimizer has."""
        if self._is_over:
            raise Enough
        if not (step := self.step).settings:
            return
        self._frames, step.seen = [*frames_of_the_side()] or self._frames, self.seeing.take()
        with plainly():
            objects = list(reachable(self._frames)) if self._is_in_full else []
            mirrors = self._averages.find(objects)
            self._averages.measure(mirrors, self._index)
            self._schedules.after_step(objects, is_first=not self._index)
            self._end_judged_step() if self.is_judging else self.trace.later.append(step)
            self._averages.remember(mirrors)
        self.step = TrainingStep(scale=step.scale)
        if self._later_steps is not None and len(self.trace.later) >= self._later_steps:
            self.stop()

    def _end_judged_step(self) -> None:
        step, trace, owned = self.step, self.trace, self._owned()
        waiting = owned & (self._left or {}).keys()
        trace.optimized |= owned | step.settings.keys()
        trace.frozen = {name for name, parameter in self.models.distinct() if not parameter.requires_grad}
        for name, parameter in self.models.distinct():
            if name not in trace.optimized:
                self._unowned(name, parameter)
            self._take_over(UPDATE, name, parameter)
        for name, buffer in self.models.buffers():
            self._take_over(BUFFER, name, buffer)
        self.modules.add_up() if self.modules else None
        step.sketches = self.samples.take_sketches()
        trace.steps.append(step)
        names = {*self._counts, *waiting, *step.settings}
        self._counts = {name: self._counts.get(name, 0) + (name in step.settings) for name in names}
        wanted = self.plan.run.series.steps
        if self.plan.run.purpose is Purpose.OTHER_SEED:
            self.stop()
        elif self._reference and self._index >= len(self._reference.steps):
            self._look_past(len(self._reference.later) * self._is_in_full)
        elif not self._reference and (min(self._counts.values()) >= wanted or self._index >= _MOST_TURNS * wanted):
            work = (
                sum(math.prod(trace.shapes[name]) for name, _ in self.models.distinct())
                * step.terms
                * max(step.backwards, 1)
            )
            if self.is_a_rank:  # the ranks must agree, and their batches differ
                work = _agreed(work, self.models.roots()[0])
            self._look_past(0 if self.plan.derives else min(LATER_STEPS, int(LATER_WORK / work)))

    def _look_past(self, steps: int) -> None:
        self._later_steps, self.switch.is_noting, self._left = steps, False, None

    def after_the_end(self) -> None:
        self.trace.has_ended = True
        self.end_step()
        self.trace.leftover = self.step.backwards
        self.stop()

    def after_an_exception(self) -> None:
        """A side may have data for no more than the judged steps. Returns only if the exception counts."""
        if self.plan.run.purpose in (Purpose.UNWATCHED, Purpose.BATCHES, Purpose.FIRST_BATCH):
            return
        if self.step.settings and not self.is_judging:
            self.end_step()
        if not self.is_judging and self._reference is None:
            self.stop()

    def give_up(self, obstacle: str) -> NoReturn:
        self.trace.obstacle = obstacle
        self.stop()

    def stop(self) -> NoReturn:
        if not self._is_over:
            self._is_over = True
            steps = [*self.trace.steps, *self.trace.later]
            self.trace.forecasts = list(self._schedules.forecasts(dict(self.models.distinct()), steps))
        raise Enough

    def _unowned(self, name: str, parameter: Tensor) -> None:
        """It may still be updated, by hand or through a master copy, but not from a gradient that we can replace."""
        if self._left is not None:
            self.measure(GRADIENT, name, divided(self._left.pop(name, None), self.step.scale))
        self.step.unforced.add(name)

    def _take_over(self, stage: str, name: str, tensor: Tensor) -> None:
        found = self.measure(stage, name, viewed := self.measurer.view(tensor))
        if (theirs := self.taken_over(stage, name, viewed)) is not None and not tensor.is_inference():
            distributed.overwrite(tensor, theirs)
        if found and stage == UPDATE and name in self.trace.frozen and not (found.size or found.apart):
            del self.step.stages[stage][name]

    def measure(self, stage: str, name: str, tensor: Any) -> Distance | None:
        if not self.is_judging or self.plan.run.purpose is Purpose.OTHER_SEED:
            return None
        found = self.measurer.measure(self._index, stage, name, tensor)
        self.step.stages[stage] |= {name: found} if found else {}
        self.step.with_gradient |= {name} if stage == GRADIENT and tensor is not None else set()
        return found

    def taken_over(self, stage: str, name: str, tensor: Tensor | None) -> Tensor | None:
        """What this run goes on with in its place, once it has been measured."""
        found = self.step.stages[stage].get(name)
        return (
            None if tensor is None or not found else self.measurer.taken_over(self._index, stage, name, tensor, found)
        )

    def reference_gradient(self, name: str) -> Tensor | None:
        is_stored = self.is_judging and isinstance(self.measurer, Measurer)
        return self.measurer.stored(self._index, GRADIENT, name) if is_stored else None  # type: ignore[union-attr]

    def note_settings(self, name: str, optimizer: Optimizer, group: dict[str, Any], key: Tensor) -> None:
        if self.plan.derives and self.is_a_rank and self._reference and not self.plan.mode.shares_ranks:
            # In one process, the same code may work out another rate, or another length for its schedule.
            theirs = self._reference.steps[self._index].settings.get(name, {})
            group |= {k: tuple(v) if k == "betas" else v for k, v in theirs.items() if k in _SCHEDULED and k in group}
        # An optimizer may keep state among its options, which differs by rounding.
        given = (
            key for key, value in optimizer.defaults.items() if group.get(key) is value and key not in KERNEL_OPTIONS
        )
        options = {key: _plain(group[key]) for key in (*_SETTINGS, *given) if key in group and _is_numeric(group[key])}
        options.pop("decoupled_weight_decay", None)
        if "decoupled_weight_decay" in group and options.get("weight_decay"):
            options["decoupled_weight_decay"] = bool(group["decoupled_weight_decay"])
        has_state = bool(optimizer.state.get(key)) or (not optimizer.state and hasattr(optimizer, "optim"))
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        kind = {"optimizer": type(optimizer).__name__, "is_torchs": is_torchs, "has_state": has_state}
        self.step.settings[name] = kind | options

    def _owned(self) -> set[str]:
        held = {id(tensor) for optimizer in self.optimizers for tensor in parameters_of(optimizer)}
        return {name for name, tensor in self.models.distinct() if id(tensor) in held}


@contextmanager
def plainly() -> Iterator[None]:
    with torch.no_grad(), without_autocast():
        yield


def divided(gradient: Any, scale: float) -> Any:
    return gradient if gradient is None or scale == 1 else gradient / scale


def _agreed(work: int, model: nn.Module) -> int:
    if not torch.distributed.is_initialized():
        return work
    return max(distributed.on_every_rank(lambda: work, distributed.communication_device(model)))


def _is_numeric(value: Any) -> bool:
    return (
        all(map(_is_numeric, value))
        if isinstance(value, tuple | list)
        else isinstance(value, int | float | Tensor | None)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return None if value is None else float(value)
