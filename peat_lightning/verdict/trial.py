"""One run of the kernel under test, and the parts of its contract that need no reference values."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.dry_run import is_leaf_error
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import Pass, alias
from peat_lightning.support.messages import listing
from peat_lightning.support.tensors import same_bits
from peat_lightning.support.torch_names import without_recompile_limit
from peat_lightning.verdict.crashes import Breach, breach_for, supervised, synchronise
from peat_lightning.verdict.kernels import Kernel
from peat_lightning.verdict.memory import Guarded, poisoned_allocations
from peat_lightning.verdict.reference import Reference

_PHASES = {"fwd": "it", "input_grad": "the backward pass"}


@dataclass
class Trial:
    #: Copies, made at once: no buffer is ever compared with itself.
    results: Results = field(default_factory=dict)
    breaches: list[Breach] = field(default_factory=list)
    #: The very tensors that the kernel returned, which a later call must leave alone.
    returned: Results = field(default_factory=dict)

    @property
    def stopped(self) -> bool:
        return any(breach.kind in ("refusal", "crash") for breach in self.breaches)

    def overwritten(self) -> list[str]:
        return [name for name, tensor in self.returned.items() if not same_bits(tensor, self.results[name])]


class Attempt:
    """The kernel on guarded copies of one call's tensors. A sequence of calls is made of these."""

    def __init__(self, kernel: Kernel, call: Call, reference: Reference, *, aliased: bool, known: Results) -> None:
        """If `aliased`, no tensor is a leaf, so the kernel may write over any. A `known` result needs no copy."""
        self._known = known
        self.kernel, self.call, self.reference, self.trial = kernel, call, reference, Trial()
        self.phase, self._aliased = "fwd", aliased
        self.memory = {name: Guarded(tensor) for name, tensor in call.tensors.items()}
        self._changed: set[str] = set()
        self._is_usable = False

    def refill(self, call: Call) -> None:
        """Other values in the same tensors, as after an optimizer's step."""
        self.call, self.trial, self.phase, self._changed = call, Trial(), "fwd", set()
        for name, guarded in self.memory.items():
            guarded.write(call[name])

    def forward(self) -> None:
        call = self.call.replace({name: guarded.tensor for name, guarded in self.memory.items()})
        operands = call.differentiable if call.grad_outputs else []
        writable = [o.argument for o in operands if self._aliased or o.argument in self.reference.updated]
        self._pass = Pass(call, operands, self.kernel, writable=writable, copy=alias)
        synchronise(call.device)
        self._is_usable = self._accept_outputs(self._pass.outputs, self._pass.returned)
        self.trial.results |= {name: self.memory[name].tensor.detach().clone() for name in self.reference.updated}
        self._check_memory()

    def backward(self, *, retain_graph: bool = False) -> None:
        if not (self._is_usable and self.call.grad_outputs):
            return
        self.phase, outputs = "input_grad", self._pass.outputs
        given = {name: _in_dtype(tensor, outputs[name].dtype) for name, tensor in self.call.grad_outputs.items()}
        incoming = {name: Guarded(tensor) for name, tensor in given.items()}
        gradients = self._pass.backward(
            {n: guarded.tensor for n, guarded in incoming.items()}, retain_graph=retain_graph
        )
        synchronise(self.call.device)
        self._accept_gradients(gradients, has_graph=any(outputs[name].requires_grad for name in given))
        self._check_memory()
        for name in self.reference.updated:
            if not same_bits(self.memory[name].tensor.detach(), self.trial.results[name]):
                self._breach("mismatch", name, f"the backward pass updates {name} again")
        for name, guarded in incoming.items():
            label = "dO" + name.removeprefix(self.call.op.output)
            if not same_bits(guarded.tensor, given[name]):
                self._breach("mutation", None, f"the backward pass changed {label} in place")
            if not guarded.is_intact():
                self._breach("out_of_bounds", None, f"the backward pass wrote outside the elements of {label}")

    def _breach(self, kind: str, output: str | None, message: str, phase: str | None = None) -> None:
        self.trial.breaches.append(Breach(kind, phase or self.phase, output, message))

    def _keep(self, name: str, result: Tensor) -> None:
        result, known = result.detach(), self._known.get(name)
        self.trial.results[name] = known if known is not None and same_bits(result, known) else result.clone()
        self.trial.returned[name] = result

    def _accept_outputs(self, outputs: Results, returned: Any) -> bool:
        expected, before = self.reference.outputs, len(self.trial.breaches)
        if missing := [name for name in expected if name not in outputs]:
            kind = "None" if returned is None else f"a {type(returned).__name__}"
            received = kind + (
                f" that holds {listing(outputs)}" if outputs and not isinstance(returned, Tensor) else ""
            )
            self._breach("shape", missing[0], f"it returned {received} in place of {listing(expected)}")
        for name in (name for name in expected if name in outputs):
            output, form = outputs[name], self.reference.forms[name]
            if output.shape != form.shape:
                self._breach("shape", name, f"it returned {tuple(output.shape)} in place of shape {tuple(form.shape)}")
            elif not self._has_fitting_dtype(output, form) or output.device.type not in self._devices():
                meant = f"{form.dtype} on {self.call.device}"
                self._breach("dtype", name, f"it returned {output.dtype} on {output.device} in place of {meant}")
            else:
                self._keep(name, output)
        return len(self.trial.breaches) == before

    def _devices(self) -> Collection[str]:
        return {tensor.device.type for tensor in self.call.tensors.values()}

    def _has_fitting_dtype(self, output: Tensor, form: Tensor) -> bool:
        if not (form.is_floating_point() or form.is_complex() or form.dtype == torch.bool):
            return not (output.is_floating_point() or output.is_complex())
        is_wider = output.dtype == torch.float32 and form.dtype in (torch.float16, torch.bfloat16)
        is_reduced = output.dim() == 0 or (output.dim() == 1 and self.call.input.dim() > 1)  # a loss, or a statistic
        is_operands = isinstance(self.call.op, BuiltinOp) and output.dtype in self.call.dtypes
        return output.dtype == form.dtype or (is_wider and is_reduced) or is_operands

    def _accept_gradients(self, gradients: dict[str, Tensor | None], *, has_graph: bool) -> None:
        for operand in self.call.differentiable:
            if (gradient := gradients[operand.gradient]) is not None:
                self._keep(operand.gradient, gradient.to_dense())
            elif self.reference.is_zero(operand.gradient):
                self.trial.results[operand.gradient] = torch.zeros_like(self.call[operand.argument])
            else:
                hint = "" if has_graph else "; check a forward-only kernel with backward=False (--no-backward)"
                message = f"it gives no gradient for {operand.argument}{hint}"
                self._breach("missing_gradient", operand.gradient, message, operand.phase)

    def _check_memory(self) -> None:
        for name, guarded in self.memory.items():
            if name in self._changed:
                continue
            if name not in self.reference.updated and not same_bits(guarded.tensor.detach(), self.call[name]):
                self._changed.add(name)
                self._breach("mutation", None, f"{_PHASES[self.phase]} changed its {name} in place")
            if not guarded.is_intact():
                self._changed.add(name)
                self._breach("out_of_bounds", None, f"{_PHASES[self.phase]} wrote outside the elements of its {name}")


def _in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


#: Makes the calls of a trial. It gets the attempt that is judged, and a way to begin another on a call of its own.
Procedure = Callable[[Attempt, Callable[[Call], Attempt]], None]


def once(attempt: Attempt, another: Callable[[Call], Attempt]) -> None:
    attempt.forward()
    attempt.backward()


def run_kernel(
    kernel: Kernel,
    call: Call,
    reference: Reference,
    *,
    procedure: Procedure = once,
    poison: bool = True,
    where: str = "",
    aliased: bool = False,
    known: Results | None = None,
) -> Trial:
    """`where` names the variation and the layer, for a kernel that does not come back."""
    attempts: list[Attempt] = []

    def begin(own: Call) -> Attempt:
        attempts.append(Attempt(kernel, own, reference, aliased=aliased, known=known or {}))
        return attempts[-1]

    judged, subject = begin(call), call.describe() + where
    try:
        with poisoned_allocations() if poison else nullcontext(), without_recompile_limit():
            supervised(subject, lambda: procedure(judged, begin))
    except (Exception, SystemExit) as error:
        phase = "fwd" if all(attempt.phase == "fwd" for attempt in attempts) else "input_grad"
        breach = breach_for(error, phase, call.device, subject)
        if is_leaf_error(error) and not aliased:  # with allow="mutation", its results still need judging
            judged.trial = run_kernel(kernel, call, reference, procedure=procedure, where=where, aliased=True)
        judged.trial.breaches.append(breach)
    return judged.trial
