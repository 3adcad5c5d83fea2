"""Follows one process from step to step, and changes nothing that it computes."""

import inspect
import pickle
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from traceback import walk_stack
from typing import Any, NoReturn

import numpy as np
import safetensors
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from peat_lightning.budgets.thresholds import RESUME_SECONDS, RESUME_STEPS, RESUME_STEPS_IN_A_TRAINER, RESUME_WAITS
from peat_lightning.checks.resume.epochs import epochs_of
from peat_lightning.checks.resume.trace import ACCELERATE, GRADIENT, LOSS, ProcessTrace, ResumePlan, ResumeStep
from peat_lightning.checks.resume.watching.inventory import Inventory, schedules_among, values_of, variables_among
from peat_lightning.checks.training.data.sample_tracker import SampleTracker
from peat_lightning.checks.training.reachable import frames_of_the_side, reachable
from peat_lightning.checks.training.watching import setup
from peat_lightning.checks.training.watching.tracer import plainly
from peat_lightning.step.events import Listener, listening
from peat_lightning.step.generators import global_generators, reseed, state_digest
from peat_lightning.step.outside_patches import everywhere
from peat_lightning.step.patching import around, replaced
from peat_lightning.support import torch_names as names
from peat_lightning.support.messages import one_line

_SAVERS = (torch.save, safetensors.serialize_file, safetensors.serialize, pickle.dump, np.savez, np.savez_compressed)
#: A recorder and a guard save tensors too.
_OUR_SAVERS = ("peat_lightning.recording", "peat_lightning.runtime", "peat_lightning.verdict")
#: Another rank may be a step ahead when the first one decides where the run ends.
_NOTICE = 2
_MOST_BACKWARDS = 4096


class ResumeTracer(Listener):
    def __init__(
        self, plan: ResumePlan, life: ProcessTrace, on_pass: Callable[[], object], end: Callable[[], NoReturn]
    ) -> None:
        self.plan, self.life, self.end, self._on_pass = plan, life, end, on_pass
        self._inventory, self._seeing = Inventory(), SampleTracker()
        self._step: ResumeStep | None = None
        self._next, self._generators = ResumeStep(), global_generators()
        #: The modules that the step has called, and whether each was in training mode.
        self._called: dict[nn.Module, bool] = {}
        self._losses: list[Tensor] = []
        self._depth = self._backwards = 0
        self._has_updated = self._is_paused = False
        self._seeded: set[str] = set()
        self._first_states: dict[str, int] = {}
        self._began: float | None = None

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        seeders = {torch.manual_seed: "torch's", np.random.seed: "NumPy's", random.seed: "Python's"}
        wrappers: dict[Any, Any] = dict.fromkeys(_SAVERS, self._save) | {
            f: partial(self._seed, n) for f, n in seeders.items()
        }
        wrappers[torch.load] = self._read
        if self.plan.run.terms.has_fixed_seeds:  # a sampler may take its seed from there, before a reset or after one
            wrappers[torch.initial_seed] = lambda _: 0
        self._first_states = {name: state_digest(generator) for name, generator in global_generators().items()}
        with ExitStack() as inside:
            inside.enter_context(listening(self))
            inside.enter_context(self._seeing.watching())
            inside.enter_context(everywhere(wrappers))
            inside.enter_context(around(Optimizer, "state_dict", partial(self._save, is_in_full=True)))
            inside.enter_context(around(GradScaler, "scale", self._scale))
            inside.enter_context(around(GradScaler, "update", self._update_scale))
            for kind in (nn.Module, Optimizer):
                inside.enter_context(around(kind, "load_state_dict", self._load))
            inside.enter_context(around(DataLoader, names.GET_ITERATOR, self._with_fixed_seeds))
            yield

    @contextmanager
    def _carefully(self) -> Iterator[None]:
        """An error of ours must not pass for the user's."""
        try:
            with plainly():
                yield
        except Exception as error:
            self.life.obstacle = f"it could not be watched ({one_line(error)[:300]}); please report this error of ours"
            self.end()

    def _seed(self, name: str, seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._seeded.add(name)
        return seed(*args, **kwargs)

    def _fix_seeds(self) -> None:
        if self.plan.run.terms.has_fixed_seeds:
            reseed(self._generators.values(), 0)

    def _with_fixed_seeds(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.plan.run.terms.has_fixed_seeds:
            self._generators = self._inventory.generators(list(reachable(frames_of_the_side())))
            self._fix_seeds()
        return function(*args, **kwargs)

    def _read(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.life.has_loaded = True
        return read(*args, **kwargs)

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A pass before the checkpoint is loaded only tries the shapes, or warms up."""
        if not self.life.steps and not self._has_updated:
            self._backwards, self._losses = 0, []
            self._forget_a_validation()
        return self._with_fixed_seeds(load, *args, **kwargs)

    def _save(self, save: Callable[..., Any], *args: Any, is_in_full: bool = False, **kwargs: Any) -> Any:
        callers = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(inspect.currentframe()))
        if (self.life.steps or self._backwards) and not any(name.startswith(_OUR_SAVERS) for name in callers):
            self._forget_a_validation()
            self._next.is_saved = True
            if self._step is not None and not self._has_updated:
                self._step.is_saved_inside = True
            self._next.is_saved_in_full |= is_in_full
            self._fix_seeds()
        return save(*args, **kwargs)

    def _forget_a_validation(self) -> None:
        """One that leaves autograd on looks like a step's beginning, until no backward pass follows."""
        if self._step is not None and not self._backwards:
            self._next.is_saved |= self._step.is_saved
            self._next.is_saved_in_full |= self._step.is_saved_in_full
            self._step = None
            self._seeing.end_micro_batch()
            self._seeing.take()

    def around_forward(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if (
            not (self._depth or self._is_paused or names.in_backward_pass())
            and next(module.parameters(), None) is not None
        ):
            self._on_pass()
            if torch.is_grad_enabled() or names.in_autograd_function():
                with self._carefully():
                    self._enter(module, args, kwargs)
            self._fix_seeds()
        self._depth += 1
        try:
            output = call(module, *args, **kwargs)
        finally:
            self._depth -= 1
        if not self.life.steps and self._step is not None:
            setup.note_precision(self.life.setup, module, names.tree_leaves(output))
        return output

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._called.get(module, module.training) != module.training:
            self._forget_a_validation()
        if root := self._inventory.meet(module):
            setup.note_model(self.life.setup, root)
        if not self._begin_step() and root is not None and self._step:
            self._inventory.note_models(self._step)
            self._inventory.note_mirrors(
                self._step, list(reachable(frames_of_the_side())), with_buffers=not self.life.rank
            )
        self._called[module] = module.training
        self._seeing.enter(args, kwargs)

    def _begin_step(self) -> bool:
        """Unless one is under way. A step ends when the next pass begins, since a loop may do more after its update."""
        if self._has_updated:
            self.end_step()
            self._end_if_enough()
        if self._step is not None:
            return False
        step, self._next, self._called, stop = self._next, ResumeStep(), {}, self.plan.stop
        self._step, self._began, index = step, self._began or time.monotonic(), len(self.life.steps)
        objects = list(reachable(frames := frames_of_the_side()))
        self._inventory.note_models(step)
        self._inventory.note_mirrors(step, objects, with_buffers=not self.life.rank)
        if (self.plan.deaths and not index) or (stop and index == stop.checkpoint):
            step.schedules = schedules_among(objects)
        self._generators = self._inventory.generators(objects)
        self._fix_seeds()
        step.generators = {name: state_digest(generator) for name, generator in self._generators.items()}
        step.variables = variables_among(frames, objects)
        if not self.life.setup.trainer and any(type(held.value).__name__ == "Accelerator" for held in objects):
            self.life.setup.trainer = ACCELERATE
        moved = (name for name, first in self._first_states.items() if step.generators[name] != first)
        self.life.unseeded = [name for name in moved if name not in self._seeded]
        return True

    def before_backward(self, losses: list[Tensor]) -> None:
        self._on_pass()
        with self._carefully():
            self._begin_step()
            assert self._step
            self._losses += [loss.double().cpu() / (self._step.scale or (1,))[0] for loss in losses]
            self._seeing.end_micro_batch()
            self._backwards += 1
        if self._backwards > _MOST_BACKWARDS:
            self.end()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._step is not None and self._backwards:  # a step with no pass only makes the optimizer's state
            with self._carefully():
                gradients = self._inventory.note_update(self._step, optimizer)
                self._step.values.setdefault(GRADIENT, values_of(gradients))
            self._updating()

    def inside_update(self, optimizer: Optimizer) -> AbstractContextManager[object]:
        return replaced(self, "_is_paused", True)

    def _updating(self) -> None:
        """A preemption comes in the middle of a step."""
        if self._step is not None and self._backwards and not self._has_updated:
            self._has_updated, before = True, self._step.generators
            self._step.drawn = {
                name for name, generator in self._generators.items() if state_digest(generator) != before.get(name)
            }
            if self.plan.stop and len(self.life.steps) == self.plan.stop.death:
                self.end_step()
                self.end()
        self._fix_seeds()

    def _scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if self._step is not None and scaler.is_enabled() and not self._has_updated:
            self._step.scale = scaler.get_scale(), scaler.state_dict()["_growth_tracker"]
        return scale(scaler, outputs)

    def _update_scale(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """A step that overflowed has no update."""
        self._updating()
        update(*args, **kwargs)

    def end_step(self) -> None:
        if self._step is not None and self._has_updated:
            self._step.seen, self._step.values[LOSS] = self._seeing.take(), values_of(self._losses)
            self._step.backwards, self.life.elements = self._backwards, self._inventory.elements
            self.life.steps.append(self._step)
            self._step, self._losses, self._backwards, self._has_updated = None, [], 0, False

    def _end_if_enough(self) -> None:
        taken, notice, wanted = len(self.life.steps), self.plan.path(0, "last step"), self.plan.run.steps
        if wanted is None and not self.life.rank and not notice.exists() and self._has_seen_enough():
            notice.with_suffix(".part").write_text(str(taken + _NOTICE))
            notice.with_suffix(".part").rename(notice)
        if wanted is None and notice.exists():
            wanted = int(notice.read_text())
        if wanted is not None and taken >= wanted - self.plan.first_step:
            self.end()

    def _has_seen_enough(self) -> bool:
        """Two checkpoints, and two epochs' ends after the first, if those come soon."""
        steps = self.life.steps
        saves = [index for index, step in enumerate(steps) if step.is_saved_in_full]
        saves = saves or [index for index, step in enumerate(steps) if step.is_saved]
        if len(steps) + _NOTICE >= RESUME_WAITS or time.monotonic() - (self._began or 0) > RESUME_SECONDS:
            return True
        if self.plan.run.terms.goes_on or len(saves) < 2 or len(steps) < saves[1] + 2:
            return False
        ends = [start for start in epochs_of([step.seen for step in steps]).starts if start > saves[0]]
        return len(ends) >= 2 or len(steps) >= (
            RESUME_STEPS_IN_A_TRAINER if self.life.is_brought_forward else RESUME_STEPS
        )
