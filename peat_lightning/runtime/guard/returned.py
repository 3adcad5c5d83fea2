"""What a micro-batch has handed back to the loop, before the guard knew whether its step was sound."""

from typing import Any

from torch import Tensor

from peat_lightning.ops.trees import named_tensors
from peat_lightning.runtime.guard.batches import Arguments, MicroBatch
from peat_lightning.step.snapshot import overwrite
from peat_lightning.support.tensors import is_plain


class Returned:
    """A loop may pass a result on to its next call, as it does a recurrent state. That must not stay NaN."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._addresses: dict[int, str] = {}
        #: For each result that was seen to be passed on, the argument that it became.
        self._arguments: dict[str, str] = {}

    def keep(self, returned: Any) -> None:
        self._tensors = {name: t.detach() for name, t in named_tensors(returned, "result").items() if is_plain(t)}
        self._addresses = {tensor.data_ptr(): name for name, tensor in self._tensors.items() if tensor.dim()}

    def release(self) -> None:
        """The loop alone decides how long its results live."""
        self._tensors = {}

    def see_passed_on(self, batch: MicroBatch, arguments: Arguments) -> None:
        for name, tensor in batch.tensors(arguments).items() if self._addresses else ():
            if result := self._addresses.get(tensor.data_ptr()):
                self._arguments[result] = name
        self.release()

    def replace_with(self, returned: Any) -> None:
        for name, tensor in named_tensors(returned, "result").items():
            if (first := self._tensors.get(name)) is not None and first.shape == tensor.shape:
                overwrite(first, tensor.detach())

    def take_back(self, first_batch: MicroBatch) -> None:
        given = first_batch.tensors()
        for name, tensor in self._tensors.items():
            before = given.get(self._arguments.get(name, ""))
            if before is not None and before.shape == tensor.shape and not tensor.isfinite().all():
                overwrite(tensor, before)
