"""DeepSpeed's own optimizers step flat FP32 copies of the weights, and clip them inside their step."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from peat_lightning.checks.training.trace import GRADIENT, READ
from peat_lightning.checks.training.watching.watcher import Watcher, divided, plainly
from peat_lightning.step import distributed
from peat_lightning.step.patching import Around

#: Each of its optimizers has another name for the model's own parameters.
_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


class DeepSpeedSteps:
    def __init__(self, watcher: Watcher, patches: ExitStack) -> None:
        self._watcher, self._patches, self._engines = watcher, patches, set[int]()
        #: Inside such a step, what is to be told of each step of the inner optimizer.
        self.on_inner_step: Callable[[Optimizer], None] | None = None

    def meet(self, engine: Any) -> None:
        kinds = {kind.__name__ for kind in type(engine).__mro__}
        if "DeepSpeedEngine" not in kinds or id(engine) in self._engines:
            return
        self._engines.add(id(engine))
        stage, setup = int(engine.zero_optimization_stage()), self._watcher.trace.setup
        setup.wrappers.append(f"DeepSpeed's ZeRO {stage}" if stage else "DeepSpeed")
        if stage > 2:
            self._watcher.give_up("ZeRO stage 3 cannot be watched; check the same set-up at stage 2")
        if any(hasattr(engine.optimizer, name) for name in _GROUPS):  # otherwise it steps an ordinary optimizer
            setup.is_deepspeed = True
            if not stage:  # its copies were made of the weights as they were before they took over the reference's
                engine.optimizer.refresh_fp32_params()
                self._undo_the_empty_step(engine.optimizer.optimizer)
            self._patches.callback(Around.join(engine, partial(self._step, engine), "_take_model_step"))

    def _undo_the_empty_step(self, optimizer: Optimizer) -> None:
        """It makes Adam's state by a step on zeros. That puts the bias correction one step ahead, which fades."""
        states = list(optimizer.state.values())
        if states and all(own.get("step") == 1 and "exp_avg" in own and not own["exp_avg"].any() for own in states):
            optimizer.state.clear()
            self._watcher.trace.setup.had_an_empty_step = True

    def _step(self, engine: Any, take: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        watcher, outer, squares = self._watcher, engine.optimizer, [0.0]
        scale = watcher.step.scale = float(getattr(getattr(outer, "loss_scale_config", outer), "cur_scale", 1.0))
        before = self._take_gradients(outer, scale)

        def note(optimizer: Optimizer) -> None:
            shards = (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
            squares[0] += sum(float(shard.double().square().sum()) for shard in shards)

        self.on_inner_step = note
        try:
            take(*args, **kwargs)
        finally:
            self.on_inner_step = None
        if getattr(outer, "overflow", False):
            watcher.after_an_overflow(scale)
        total = torch.tensor(squares, device=engine.device)
        if engine.zero_optimization():
            dist.all_reduce(total)
        factor = (float(total) / (sum(before.values()) or 1)) ** 0.5
        with plainly():
            for name in before:
                if (gradient := watcher.reference_gradient(name)) is not None:
                    watcher.measure(READ, name, gradient * (1 if abs(factor - 1) < 1e-5 else float(f"{factor:.9g}")))

    def _take_gradients(self, outer: Any, scale: float) -> dict[str, float]:
        """The square of each one's norm, once it is the reference's."""
        watcher, squares = self._watcher, {}
        parts = zip(
            next(getattr(outer, n) for n in _GROUPS if hasattr(outer, n)), outer.optimizer.param_groups, strict=True
        )
        groups = {id(parameter): group for part, group in parts for parameter in part}
        with plainly():
            for name, parameter in ((name, p) for name, p in watcher.models.distinct() if id(p) in groups):
                watcher.note_settings(name, outer.optimizer, groups[id(parameter)], groups[id(parameter)]["params"][0])
                theirs = watcher.measure(GRADIENT, name, own := divided(distributed.gradient_of(parameter), scale))
                if own is not None:
                    squares[name] = float((own if theirs is None else theirs.to(own.dtype)).double().square().sum())
                if theirs is not None:
                    distributed.overwrite_gradient(parameter, theirs * scale)
        return squares
