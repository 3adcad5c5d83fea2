"""DeepSpeed's own optimizers step flat FP32 copies of the weights, and clip them inside their step."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from peat_lightning.checks.training.trace import GRADIENT, READ
from peat_lightning.checks.training.watching.tracer import TrainingTracer, divided, plainly
from peat_lightning.step import distributed
from peat_lightning.step.deepspeed import Engine
from peat_lightning.support.names import class_names

#: Each of its optimizers has another name for the model's own parameters.
_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


class DeepSpeedSteps:
    def __init__(self, tracer: TrainingTracer, patches: ExitStack) -> None:
        self._tracer, self._patches, self._engines = tracer, patches, set[int]()
        #: Inside such a step, what is to be told of each step of the inner optimizer.
        self.on_inner_step: Callable[[Optimizer], None] | None = None

    def meet(self, engine: Any) -> None:
        if "DeepSpeedEngine" not in class_names(engine) or id(engine) in self._engines:
            return
        self._engines.add(id(engine))
        stage, setup = int(engine.zero_optimization_stage()), self._tracer.trace.setup
        setup.wrappers.append(f"DeepSpeed's ZeRO {stage}" if stage else "DeepSpeed")
        if any(hasattr(engine.optimizer, name) for name in _GROUPS):  # otherwise it steps an ordinary optimizer
            setup.is_deepspeed = True
            if not stage:  # its copies were made of the weights as they were before they took over the reference's
                engine.optimizer.refresh_fp32_params()
                self._undo_the_empty_step(engine.optimizer.optimizer)
            self._patches.callback(Engine(engine).around_update(partial(self._step, engine)))

    def _undo_the_empty_step(self, optimizer: Optimizer) -> None:
        """It makes Adam's state by a step on zeros. That puts the bias correction one step ahead, which fades."""
        states = list(optimizer.state.values())
        if states and all(
            state.get("step") == 1 and "exp_avg" in state and not state["exp_avg"].any() for state in states
        ):
            optimizer.state.clear()
            self._tracer.trace.setup.had_an_empty_step = True

    def _step(self, engine: Any, take: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        tracer, outer, squares = self._tracer, engine.optimizer, [0.0]
        scale = tracer.step.scale = Engine(engine).get_scale()
        before = self._take_gradients(outer, scale, float(engine.gradient_clipping() or 0))

        def note(optimizer: Optimizer) -> None:
            shards = (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
            squares[0] += sum(float(shard.double().square().sum()) for shard in shards)

        self.on_inner_step = note
        try:
            take(*args, **kwargs)
        finally:
            self.on_inner_step = None
        if getattr(outer, "overflow", False):
            tracer.after_an_overflow(scale)
        total = torch.tensor(squares, device=engine.device)
        if engine.zero_optimization():
            dist.all_reduce(total)
        factor = (float(total) / (sum(before.values()) or 1)) ** 0.5
        with plainly():
            for name in before:
                if (gradient := tracer.reference_gradient(name)) is not None:
                    tracer.measure(READ, name, gradient * (1 if abs(factor - 1) < 1e-5 else float(f"{factor:.9g}")))

    def _take_gradients(self, outer: Any, scale: float, clip: float) -> dict[str, float]:
        """The square of each one's norm, once it is the reference's."""
        tracer, squares = self._tracer, {}
        parts = next(getattr(outer, name) for name in _GROUPS if hasattr(outer, name))
        numbers = getattr(outer, "sub_group_to_group_id", range(len(parts)))  # ZeRO 3 cuts a large group up
        groups = {
            id(parameter): outer.optimizer.param_groups[numbers[i]]
            for i, part in enumerate(parts)
            for parameter in part
        }
        trained = [(name, parameter) for name, parameter in tracer.models.distinct() if id(parameter) in groups]
        states = [*outer.optimizer.state] or [torch.empty(0)]

        def gradients() -> Iterator[tuple[str, Tensor, Any]]:
            return (
                (name, parameter, divided(distributed.gradient_of(parameter), scale)) for name, parameter in trained
            )

        with plainly():
            stage, factor = GRADIENT, 1.0
            if tracer.plan.mode.sketches:  # no clip changes a stand-in, so the real gradient's is worked out
                norm = math.sqrt(sum(_square(gradient) for *_, gradient in gradients() if gradient is not None))
                stage, factor = READ, min(clip / (norm + 1e-6), 1.0) if clip else 1.0
            for name, parameter, gradient in gradients():
                tracer.note_settings(
                    name, outer.optimizer, group := groups[id(parameter)], (group["params"] or states)[0]
                )
                tracer.measure(GRADIENT, name, gradient)
                if stage == READ:
                    tracer.measure(READ, name, divided(gradient, 1 / factor))
                if (theirs := tracer.taken_over(stage, name, gradient)) is not None:
                    distributed.overwrite_gradient(parameter, theirs * scale)
                if gradient is not None:
                    squares[name] = _square(gradient if theirs is None else theirs.to(gradient.dtype))
        return squares


def _square(gradient: Tensor) -> float:
    return float(gradient.double().square().sum())
