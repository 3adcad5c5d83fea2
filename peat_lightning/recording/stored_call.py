"""One recorded call, as playback and the verdict use it. `Sample` is what users see of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import UNSET
from torch import Tensor

from peat_lightning.faults.strike import Strike
from peat_lightning.ops.call import Call, Form, Results
from peat_lightning.ops.op import BuiltinOp, Op
from peat_lightning.ops.registry import OPS, ModuleWithReference
from peat_lightning.recording.format import SampleEntry, StepEntry, StrikeEntry, TensorEntry
from peat_lightning.recording.tensors import DamagedTensor, TensorSource
from peat_lightning.step.state import seeded_state
from peat_lightning.support.messages import PeatError


@dataclass(frozen=True, eq=False, repr=False)
class StoredCall:
    step: StepEntry
    entry: SampleEntry
    source: TensorSource
    #: Takes the place of an op that is not registered, for a caller who brings the function.
    stand_in: Op | None = None

    def __repr__(self) -> str:
        entry, step = self.entry, self.step
        return f"Sample(layer={entry.layer!r}, op={entry.op!r}, step={step.step}, call={entry.call}, rank={step.rank})"

    @property
    def layer(self) -> str:
        return self.entry.layer

    @property
    def key(self) -> tuple[Any, ...]:
        return self.step.step, self.step.rank, *self.entry.key

    @property
    def place(self) -> dict[str, Any]:
        """Its columns in a profile."""
        in_step = {name: getattr(self.step, name) for name in ("epoch", "step", "rank", "fault_active")}
        return {"layer": self.layer, "call": self.entry.call, **in_step}

    @property
    def op(self) -> Op:
        if self.entry.op not in OPS and self.stand_in:
            return self.stand_in
        if self.entry.op not in OPS:
            raise PeatError(
                f"layer {self.layer!r} was recorded as op {self.entry.op!r}, which is not registered; "
                "import the module that calls register_op for it (peat --import MODULE)"
            )
        return OPS[self.entry.op]

    @property
    def autocast(self) -> torch.dtype | None:
        return getattr(torch, self.entry.autocast) if self.entry.autocast else None

    @property
    def cast(self) -> torch.dtype | None:
        """The dtype that autocast gave a built-in op's operands, if it touched them."""
        if self.entry.cast is not UNSET:
            return self.entry.cast and getattr(torch, self.entry.cast)
        return op.cast_by(self.autocast, self.entry.device) if isinstance(op := self.op, BuiltinOp) else None

    @property
    def form(self) -> Form:
        """A built-in op's is fixed. So was every op's before format 3."""
        if self.entry.form:
            return Form(*self.entry.form)
        held, op = (*self.entry.tensors, *self.entry.settings), self.op
        if not isinstance(op, BuiltinOp | ModuleWithReference):
            return Form((), held)
        if set(held) != {*op.form.positional, *op.form.keywords}:
            raise PeatError(f"{self} does not hold the arguments of {op.name}: its step's file is damaged")
        return op.form

    def load(self, device: torch.device) -> Call:
        call = self._call(lambda entry: self.tensor(entry, device))
        call = call.replace({name: call[name].cpu() for name in call.tensors.keys() & self.entry.on_cpu})
        return call.but(random_state=seeded_state(device)) if self.entry.random else call

    def outline(self) -> Call:
        """With shapes and dtypes alone, for which no tensor is read."""
        return self._call(lambda entry: torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device="meta"))

    def results(self, device: torch.device) -> Results:
        return {name: self.tensor(entry, device) for name, entry in self.entry.results.items()}

    def strikes(self) -> list[Strike]:
        return [
            Strike(s.error, s.phase, s.operand, s.num_pos, s.bit, s.seed, s.fault, self._stored_result(s), s.indices)
            for s in self.entry.strikes
        ]

    def tensor(self, entry: TensorEntry, device: torch.device) -> Tensor:
        try:
            return self.source.get(entry, device)
        except DamagedTensor as error:
            where = f"layer {self.layer!r} at step {self.step.step}"
            raise DamagedTensor(f"{error}; it belongs to {where}, and other layers can still be chosen") from None

    def _call(self, load: Callable[[TensorEntry], Tensor]) -> Call:
        op, entry, form = self.op, self.entry, self.form
        if not entry.tensors:
            raise PeatError(f"{self} holds no tensor: its step's file is damaged")
        tensors = {name: load(tensor) for name, tensor in entry.tensors.items()}
        wanted = frozenset(name for name, tensor in entry.tensors.items() if tensor.requires_grad)
        parameters = op.parameters_among(tensors) if isinstance(op, ModuleWithReference) else entry.parameters
        gradients = {name: load(tensor) for name, tensor in entry.grad_outputs.items()}
        arguments = {**tensors, **entry.settings}
        return Call(op, arguments, form, wanted, frozenset(parameters), gradients, entry.loss_scale, self.autocast)

    def _stored_result(self, strike: StrikeEntry) -> Callable[[Tensor, torch.Generator], Tensor] | None:
        struck = strike.struck
        return None if struck is None else lambda tensor, _: self.tensor(struck, tensor.device)
