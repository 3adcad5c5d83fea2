"""Keeps one callback's plans attached to the model for one micro-batch."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import nn

from peat_lightning.runtime.intercept.compilation import eager
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.intercept.interception import intercept, is_displaced
from peat_lightning.runtime.run import Run
from peat_lightning.step.patching import After
from peat_lightning.support.messages import listing, warn


class _AfterTrain(After):
    """Hugging Face's `train()` binds hub kernels to the layers again, in the place of whatever stands there."""

    attribute = "train"


class Attachment:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._overriding_train = [module for module in run.model.modules() if type(module).train is not nn.Module.train]
        self._plans: Sequence[Plan] = ()
        self._interceptors, self._rest = ExitStack(), ExitStack()
        self._has_warned = False

    def attach(self, plans: Sequence[Plan]) -> None:
        self._plans = plans
        self._intercept()
        for module in self._overriding_train:
            self._rest.callback(_AfterTrain.join(module, self._reattach))
        if self._run.compiled:
            self._rest.enter_context(eager())

    def detach(self) -> None:
        displaced = list(dict.fromkeys(plan.target.name for plan in self._plans if is_displaced(plan)))
        self._plans = ()
        self._interceptors.close()
        self._rest.close()
        if displaced and not self._has_warned:
            self._has_warned = True
            warn(f"the forward of {listing(displaced)} was replaced in mid-step, so its later calls were missed")

    def _intercept(self) -> None:
        for plan in self._plans:
            for undo in intercept(plan):
                self._interceptors.callback(undo)

    def _reattach(self) -> None:
        if any(map(is_displaced, self._plans)):
            self._interceptors.close()
            self._intercept()
