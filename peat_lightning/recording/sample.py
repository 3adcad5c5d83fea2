"""`Sample`: one recorded call of one layer."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from peat_lightning.faults.strike import Strike
from peat_lightning.messages import PeatError
from peat_lightning.ops.base import Call, Op
from peat_lightning.ops.registry import OPS
from peat_lightning.recording.format import SampleEntry, StepEntry, StrikeEntry, TensorEntry
from peat_lightning.recording.tensors import DamagedTensor, TensorSource

CPU = torch.device("cpu")


class Sample:
    """One call of one layer. Its tensors are read on first use, onto the CPU, with the strides they had in training.

    `function(*sample.args, **sample.kwargs)` repeats the call, where `function` is the op's in `torch.nn.functional`.
    """

    def __init__(self, step: StepEntry, entry: SampleEntry, source: TensorSource) -> None:
        self._step, self._entry, self._source = step, entry, source
        self.layer: str = entry.layer
        self.op: str = entry.op
        self.epoch: int = step.epoch
        self.step: int = step.step
        self.call: int = entry.call
        self.rank: int = step.rank
        #: The dtype of the autocast region that the layer ran in, if any.
        self.autocast: torch.dtype | None = getattr(torch, entry.autocast) if entry.autocast else None

    def __repr__(self) -> str:
        return f"Sample(layer={self.layer!r}, op={self.op!r}, step={self.step}, call={self.call}, rank={self.rank})"

    @property
    def args(self) -> tuple[Any, ...]:
        return self._cpu_call.args

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._cpu_call.kwargs

    @cached_property
    def grad_output(self) -> Tensor | None:
        """dO without the loss scale, in FP32 if there was one. None if no gradient reached the layer."""
        scaled = self._load_grad_output(CPU)
        if scaled is None or self._entry.loss_scale == 1:
            return scaled
        return scaled.to(torch.promote_types(scaled.dtype, torch.float32)) / self._entry.loss_scale

    @cached_property
    def _cpu_call(self) -> Call:
        return self._load_call(CPU)

    def _known_op(self) -> Op:
        if self.op not in OPS:
            raise PeatError(
                f"layer {self.layer!r} was recorded as op {self.op!r}, which is not registered; "
                "import the module that calls register_op for it (peat --import MODULE)"
            )
        return OPS[self.op]

    def _load_call(self, device: torch.device) -> Call:
        op, entry = self._known_op(), self._entry
        if {*entry.tensors, *entry.settings} != {*op.arguments} or not any(
            tensor.dtype.count("float") for tensor in entry.tensors.values()
        ):
            raise PeatError(f"{self} does not hold the arguments of {self.op}: its step's file is damaged")
        tensors = {name: self._load(tensor, device) for name, tensor in entry.tensors.items()}
        return op.call(
            {**entry.settings, **tensors}, [name for name, tensor in entry.tensors.items() if tensor.requires_grad]
        )

    def _load_grad_output(self, device: torch.device) -> Tensor | None:
        """As the kernel received it: still multiplied by the loss scale."""
        return self._load(self._entry.grad_output, device) if self._entry.grad_output else None

    def _load_strikes(self) -> list[Strike]:
        return [
            Strike(s.error, s.phase, s.operand, s.num_pos, s.bit, s.seed, s.fault, self._stored_result(s))
            for s in self._entry.strikes
        ]

    def _stored_result(self, strike: StrikeEntry) -> Callable[[Tensor, torch.Generator], Tensor] | None:
        struck = strike.struck
        return None if struck is None else lambda tensor, _: self._load(struck, tensor.device)

    def _load(self, entry: TensorEntry, device: torch.device) -> Tensor:
        try:
            return self._source.get(entry, device)
        except DamagedTensor as error:
            where = f"layer {self.layer!r} at step {self.step}"
            raise DamagedTensor(f"{error}; it belongs to {where}, and other layers can still be chosen") from None
