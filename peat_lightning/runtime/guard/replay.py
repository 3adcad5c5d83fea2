"""Runs a lost step again. Afterwards all is as its first run left it, unless the last repeat is adopted."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import inf
from typing import Any

import torch
from torch import Tensor

from peat_lightning.runtime.guard.attempt import StepAttempt
from peat_lightning.runtime.guard.batches import Arguments, copied
from peat_lightning.runtime.guard.passes import PassRecord
from peat_lightning.step.distributed import local
from peat_lightning.step.snapshot import Copies, overwrite
from peat_lightning.support.torch_names import as_written

#: Gets a micro-batch's number, and the copy of its arguments that is about to run.
Around = Callable[[int, Arguments], AbstractContextManager[object]]


class SavedGradients:
    """The first run's gradients, which make room for a repeat's."""

    def __init__(self, attempt: StepAttempt) -> None:
        self._parameters, lasting = attempt.parameters(), attempt.lasting_gradients()
        self._lasting = {p: p.grad for p in self._parameters if p.grad is not None and id(p.grad) in lasting}
        self._values: dict[Tensor, Tensor] = {}

    def lasting(self) -> list[Tensor]:
        return list(self._lasting.values())

    def save(self) -> None:
        """By value, and off the device. Under CUDA graphs a repeat writes to the very same memory."""
        present = ((p, p.grad) for p in self._parameters if p.grad is not None)
        self._values = {p: (g if g.is_sparse else local(g)).detach().to("cpu", copy=True) for p, g in present}

    def put_back(self) -> None:
        self.clear()
        for parameter, values in self._values.items():
            if values.is_sparse:
                parameter.grad = values.to(parameter.device)
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad.detach()).copy_(values)

    def clear(self) -> None:
        self.drop()
        self.hand_back()

    def drop(self) -> None:
        """An optimizer passes over a parameter with no gradient, and leaves its state alone."""
        for parameter in self._parameters:
            parameter.grad = None

    def hand_back(self) -> None:
        for parameter, gradient in self._lasting.items():
            if parameter.grad is None:
                parameter.grad = gradient.detach_().zero_() if gradient.requires_grad else gradient.zero_()


class Replays:
    def __init__(
        self,
        attempt: StepAttempt,
        gradients: SavedGradients,
        around_each: Callable[[int, bool], AbstractContextManager[object]],
    ) -> None:
        self._attempt, self._gradients, self._around_each = attempt, gradients, around_each
        self.is_adopted = False
        #: By each micro-batch of the last repeat.
        self.returned: list[Any] = []
        self._norms: list[object] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        attempt = self._attempt
        left, afterwards = attempt.reach.read(), attempt.changes_since_last_call()
        values = Copies([tensor for tensor, _ in attempt.copies.pairs], inf)
        try:
            with attempt.run.muted():
                yield
        except BaseException:
            self.is_adopted = False
            raise
        finally:
            if self.is_adopted:
                attempt.reach.write(afterwards)
                attempt.patterns.returned.replace_with(self.returned[-1])
                self._hand_back_norms()
            else:
                attempt.reach.put_back(left)
                values.put_back()

    def rewind(self) -> None:
        self._attempt.reach.put_back(self._attempt.start)
        self._attempt.copies.put_back()
        self._gradients.clear()

    def run(self, around: Around | None = None, mode: AbstractContextManager[object] | None = None) -> list[PassRecord]:
        """From the rewound state. With `around` and `mode`, which look inside the model, nothing runs compiled."""
        attempt, seen, self.returned = self._attempt, [], []
        attempt.run.muted_logs = []
        for index, batch in enumerate(attempt.batches):
            attempt.reach.write(batch.changes)
            seen.append(passes := PassRecord(attempt.run))
            with ExitStack() as inside:
                for context in (batch.circumstances.again(), self._around_each(index, mode is None), passes.watching()):
                    inside.enter_context(context)
                for context in (as_written(), mode) if mode else ():
                    inside.enter_context(context)
                args, kwargs = arguments = copied(batch.arguments)
                if around:
                    inside.enter_context(around(index, arguments))
                self.returned.append(batch.function(*args, **kwargs))
        return seen

    def rescale(self) -> None:
        """As the loop did after the first run: the loss scale, and the clips."""
        self._norms = [rescaling.again and rescaling.again() for rescaling in self._attempt.rescalings]

    @torch.no_grad()
    def _hand_back_norms(self) -> None:
        """A trainer logs the norm that its clip returned."""
        for rescaling, norm in zip(self._attempt.rescalings, self._norms, strict=True):
            if rescaling.norm is not None and isinstance(norm, Tensor):
                overwrite(local(rescaling.norm), local(norm))
