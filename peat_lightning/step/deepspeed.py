"""DeepSpeed's engine, which scales the loss, keeps the gradients and makes the update itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from peat_lightning.step.patching import Around, Wrapper, replaced
from peat_lightning.support.names import class_names


class Engine:
    """It also answers for the loss scale as a `GradScaler` would."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @classmethod
    def inside(cls, model: nn.Module) -> "Engine | None":
        return next((cls(part) for part in model.modules() if "DeepSpeedEngine" in class_names(part)), None)

    @property
    def optimizer(self) -> Any:
        """The one that steps the FP32 copies of the weights, inside ZeRO's."""
        return getattr(self.module.optimizer, "optimizer", self.module.optimizer)

    @property
    def scales_loss(self) -> bool:
        return self._torch_scaler is not None or self.module.fp16_enabled() or self.get_scale() != 1

    @property
    def _torch_scaler(self) -> Any:
        return getattr(self.module, "torch_autocast_z0_gradscaler", None)

    def get_scale(self) -> float:
        if self._torch_scaler is not None:
            return self._torch_scaler.get_scale()
        outer = self.module.optimizer
        return float(getattr(getattr(outer, "loss_scale_config", outer), "cur_scale", 1.0))

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self.get_scale()

    @property
    def has_overflowed(self) -> bool:
        """Whether its loss scaler skipped the last update. The scale need not drop at the first overflow."""
        return self.scales_loss and bool(getattr(self.module.optimizer, "overflow", False))

    def around_update(self, wrapper: Wrapper) -> Callable[[], None]:
        """Once in each step, when all its gradients are there. Returns the function that undoes it."""
        return Around.join(self.module, wrapper, "_take_model_step")

    def after_update(self, action: Callable[[], None]) -> Callable[[], None]:
        """Returns the function that undoes it."""

        def step(take: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            before, returned = self.module.global_steps, take(*args, **kwargs)
            if self.module.global_steps > before:  # a loop calls it after every micro-batch
                action()
            return returned

        return Around.join(self.module, step, "step")

    @contextmanager
    def without_update(self) -> Iterator[None]:
        """The engine still clears its gradients and counts the step, and no weight or moment changes."""
        with ExitStack() as inside:
            inside.callback(Around.join(self.optimizer, lambda *_, **__: None, "step"))
            # In bf16, ZeRO 1 and 2 look for a NaN only if asked to. Muon's momentum is updated outside that `step`.
            if hasattr(self.module.optimizer, "check_grad_overflow"):
                inside.enter_context(replaced(self.module.optimizer, "check_grad_overflow", True))
            yield
