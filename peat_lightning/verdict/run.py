"""Runs the kernel under test, and notes breaches of its contract, which need no answers to show."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from peat_lightning.budgets.expected import Expected
from peat_lightning.interpreter.compiler import Compiler
from peat_lightning.interpreter.fake_cuda import reaches_triton
from peat_lightning.interpreter.launches import Launches
from peat_lightning.interpreter.running import can_interpret, launching
from peat_lightning.interpreter.targets import AMD, wanted_targets
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.dry_run import dry_run, is_leaf_error, views_among
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import Pass
from peat_lightning.ops.trees import named_tensors
from peat_lightning.support.flags import narrowing_flags
from peat_lightning.support.messages import listing, one_line
from peat_lightning.support.tensors import same_bits
from peat_lightning.support.torch_names import without_recompile_limit
from peat_lightning.verdict.case import Breach, Outcome
from peat_lightning.verdict.crashes import breach_for, supervised, synchronise
from peat_lightning.verdict.findings import STOPPING, UNNAMED, Label
from peat_lightning.verdict.guarded import Guarded, poisoned_allocations
from peat_lightning.verdict.lines import Lines
from peat_lightning.verdict.undefined_loads import undefined_loads

Kernel = Callable[..., Any]
_PHASES = {"fwd": "it", "input_grad": "the backward pass"}


class KernelRun:
    """The kernel on guarded copies of one call's tensors. A sequence of calls is made of these."""

    def __init__(self, kernel: Kernel, call: Call, expected: Expected, *, aliased: bool, known: Results) -> None:
        """If `aliased`, no tensor is a leaf, so the kernel may write over any. A `known` result needs no copy."""
        self._known = known
        self.kernel, self.call, self.expected, self.outcome = kernel, call, expected, Outcome()
        #: The very tensors that the kernel returned, which a later call must leave alone.
        self.returned: Results = {}
        self.phase, self._aliased = "fwd", aliased
        self.memory = {name: Guarded(tensor) for name, tensor in call.tensors.items()}
        self._changed: set[str] = set()
        self._is_usable = self.is_in_backward = False

    def refill(self, call: Call) -> None:
        """Other values in the same tensors, as after an optimizer's step."""
        self.call, self.outcome, self.returned, self.phase, self._changed = call, Outcome(), {}, "fwd", set()
        for name, guarded in self.memory.items():
            guarded.write(call[name])

    def forward(self) -> None:
        call = self.call.replace({name: guarded.tensor for name, guarded in self.memory.items()})
        operands = call.differentiable if call.grad_outputs else []
        writable = [o.argument for o in operands if self._aliased or o.argument in self.expected.updated]
        self._pass = Pass(call, operands, self.kernel, writable)
        synchronise(call.device)
        self._is_usable = self._accept_outputs(self._pass.outputs, self._pass.returned)
        self.outcome.results |= {name: self.memory[name].tensor.detach().clone() for name in self.expected.updated}
        self._check_memory()
        self._check_views()

    def backward(self, *, retain_graph: bool = False) -> None:
        if not (self._is_usable and self.call.grad_outputs):
            return
        self.phase, outputs = "input_grad", self._pass.outputs
        given = {name: tensor.to(outputs[name].dtype) for name, tensor in self.call.grad_outputs.items()}
        incoming = {name: Guarded(tensor) for name, tensor in given.items()}
        self.is_in_backward = True
        tensors = {name: guarded.tensor for name, guarded in incoming.items()}
        gradients = self._pass.backward(tensors, retain_graph=retain_graph)
        synchronise(self.call.device)
        self.is_in_backward = False
        self._accept_gradients(gradients, has_graph=any(outputs[name].requires_grad for name in given))
        self._check_memory()
        for name in self.expected.updated:
            if not same_bits(self.memory[name].tensor.detach(), self.outcome.results[name]):
                self._breach("mismatch", name, f"the backward pass updates {name} again")
        for name, guarded in incoming.items():
            label = "dO" + name.removeprefix(self.call.op.output)
            if not same_bits(guarded.tensor, given[name]):
                self._breach("mutation", None, f"the backward pass changed {label} in place")
            if not guarded.is_intact():
                self._breach("out_of_bounds", None, f"the backward pass wrote outside the elements of {label}")

    def _breach(self, kind: str, output: str | None, message: str, phase: str | None = None) -> None:
        self.outcome.breaches.append(Breach(kind, phase or self.phase, output, message))

    def _keep(self, name: str, result: Tensor) -> None:
        result, known = result.detach(), self._known.get(name)
        self.outcome.results[name] = known if known is not None and same_bits(result, known) else result.clone()
        self.returned[name] = result

    def _accept_outputs(self, outputs: Results, returned: Any) -> bool:
        expected, before = self.expected.outputs, len(self.outcome.breaches)
        tensors = named_tensors(returned, self.call.op.output)
        outputs = {name: outputs[name] for name in outputs if name in tensors or name in self.expected.numbers}
        if missing := [name for name in expected if name not in outputs]:
            kind = "None" if returned is None else f"a {type(returned).__name__}"
            received = kind + f" that holds {listing(outputs)}" * bool(outputs and not isinstance(returned, Tensor))
            self._breach("shape", missing[0], f"it returned {received} in place of {listing(expected)}")
        for name in (name for name in expected if name in outputs):
            output, form = outputs[name], self.expected.forms[name]
            if output.shape != form.shape:
                self._breach("shape", name, f"it returned {tuple(output.shape)} in place of shape {tuple(form.shape)}")
            elif name in self.expected.numbers:
                self._keep(name, output.to(torch.promote_types(form.dtype, output.dtype)))
            elif not self._has_fitting_dtype(output, form) or output.device.type not in self._devices():
                meant = f"{form.dtype} on {self.call.device}"
                self._breach("dtype", name, f"it returned {output.dtype} on {output.device} in place of {meant}")
            else:
                self._keep(name, output)
        return len(self.outcome.breaches) == before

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
            elif self.expected.is_zero(operand.gradient):
                self.outcome.results[operand.gradient] = torch.zeros_like(self.call[operand.argument])
            elif operand.argument not in self.call.known.optional:
                hint = "" if has_graph else "; check a forward-only kernel with backward=False (--no-backward)"
                message = f"it gives no gradient for {operand.argument}{hint}"
                self._breach("missing_gradient", operand.gradient, message, operand.phase)

    def _check_views(self) -> None:
        """A later step in place on such an output would change an input, or another output."""
        judged = {name: self.returned[name] for name in self.expected.outputs if name in self.returned}
        given = {name: memory.tensor for name, memory in self.memory.items() if name not in self._changed}
        if views := views_among(judged, given):
            allowed = dry_run(self.call, backward=False).views
            for name, base in sorted(views - allowed):
                message = f"its {name} shares its memory with {base}, and the reference's does not; return a copy"
                self.outcome.breaches.append(Breach("aliasing", "fwd", name, message, waiver="mutation"))

    def _check_memory(self) -> None:
        for name, guarded in self.memory.items():
            if name in self._changed:
                continue
            if name not in self.expected.updated and not same_bits(guarded.tensor.detach(), self.call[name]):
                self._changed.add(name)
                self._breach("mutation", None, f"{_PHASES[self.phase]} changed its {name} in place")
            if not guarded.is_intact():
                self._changed.add(name)
                self._breach("out_of_bounds", None, f"{_PHASES[self.phase]} wrote outside the elements of its {name}")


#: Makes the calls of one run. It gets the attempt that is judged, and a way to begin another on a call of its own.
Procedure = Callable[[KernelRun, Callable[[Call], KernelRun]], None]


def once(attempt: KernelRun, another: Callable[[Call], KernelRun]) -> None:
    attempt.forward()
    attempt.backward()


def overwritten(returned: Results, copies: Results) -> list[str]:
    """Under CUDA graphs a later call frees an earlier one's outputs, and reading them raises. That harms no one."""
    names = []
    for name, tensor in returned.items():
        with suppress(RuntimeError):
            names += [] if same_bits(tensor, copies[name]) else [name]
    return names


class Runner:
    """Runs one kernel on one call after another. It alone touches the user's kernel."""

    def __init__(self, kernel: Kernel, allow: Collection[str] = (), *, is_reference: bool = False) -> None:
        self.kernel, self.lines, self._targets = kernel, Lines(), wanted_targets(allow)
        self.compiler = Compiler(self._targets)
        self._is_compiling = False
        #: What its last run took, unless that was in the interpreter, which can be interrupted.
        self.seconds = 0.0
        #: Results that need no second copy.
        self.known: Results = {}
        #: Whether it is shown the CPU as a CUDA device. Its first run decides.
        self.fakes_cuda: bool | None = False if is_reference or torch.cuda.is_available() else None
        self._last: tuple[Results, Results] = {}, {}

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Around one call and its variations. Later runs only serve to explain a fault, and go to no compiler."""
        self._is_compiling = True
        try:
            yield
        finally:
            self.compiler.stop()
            self._is_compiling, self.known, self._last = False, {}, ({}, {})

    def run(
        self, call: Call, expected: Expected, label: Label = UNNAMED, procedure: Procedure = once, poison: bool = False
    ) -> Outcome:
        """With `poison`, `torch.empty` gives NaN, and so in a second run does a masked load with no `other=`."""

        def attempt(fake_cuda: bool, poisoned: Collection[str] = ()) -> KernelRun:
            launch = call.launch._replace(ieee=True) if self._targets == AMD else call.launch
            launches = Launches(launch, self._targets, poisoned, builds=[], every_config=label.is_given)
            start = time.monotonic()
            with launching(launches, fake_cuda=fake_cuda, has_a_host=True), self.lines.watching():
                judged = self._attempt(call, expected, label, procedure, aliased=False)
                self.lines.add(launches.lines)
            for message, is_backward in launches.strays.items():
                phase = "input_grad" if is_backward else "fwd"
                judged.outcome.breaches.append(Breach("out_of_bounds", phase, None, message))
            judged.outcome.launches, self.seconds = launches, 0.0 if launches.count else time.monotonic() - start
            return judged

        with poisoned_allocations() if poison else nullcontext(), without_recompile_limit():
            is_decided = self.fakes_cuda is not None or call.device.type != "cpu"
            judged = attempt(bool(self.fakes_cuda)) if is_decided else self._first(attempt)
            if poison and judged.outcome.launches.undefined and judged.outcome.results:
                judged.outcome.breaches += undefined_loads(
                    judged.outcome, call, lambda lines: attempt(bool(self.fakes_cuda), lines).outcome
                )
        outcome, outcome.flags = judged.outcome, narrowing_flags(call.device, expected.dtype)
        if self._is_compiling:
            self.compiler.submit(label, outcome.launches.builds or (), is_required=label.is_given)
        for name in overwritten(*self._last):
            message = f"the {name} of an earlier call changed when it ran again, so the two share a buffer"
            outcome.breaches.append(Breach("shared_buffer", call.phase_of(name), name, message))
        # What is the caller's own memory, or was changed by its own backward pass, is judged as a mutation.
        returned = {name: tensor for name, tensor in judged.returned.items() if name in outcome.results}
        changed = overwritten(returned, outcome.results)
        self._last = {name: tensor for name, tensor in returned.items() if name not in changed}, outcome.results
        return outcome

    def _first(self, attempt: Callable[[bool], KernelRun]) -> KernelRun:
        """The run with a fake CUDA device comes first, or a kernel with a fallback for the CPU would pass on that.

        It is kept only if it leads to Triton. Triton itself may only be imported by the first run.
        """

        def merit(fake_cuda: bool) -> tuple[bool, bool, bool]:
            outcome = runs[fake_cuda].outcome
            is_stopped = any(breach.kind in STOPPING for breach in outcome.breaches)
            return outcome.launches.count > 0, not is_stopped, fake_cuda is (is_stopped and first)

        first = reaches_triton(self.kernel) and can_interpret()
        runs = {first: attempt(first)}
        has_launched, is_finished, _ = merit(first)
        is_settled = runs[first].outcome.launches.has_met_the_host or (is_finished and (has_launched or not first))
        if can_interpret() and not is_settled:
            runs[not first] = attempt(not first)
        useful = [fake_cuda for fake_cuda in runs if fake_cuda is first or merit(fake_cuda)[0] or not fake_cuda]
        self.fakes_cuda = max(useful, key=merit)
        return runs[self.fakes_cuda]

    def _attempt(
        self, call: Call, expected: Expected, label: Label, procedure: Procedure, *, aliased: bool
    ) -> KernelRun:
        attempts: list[KernelRun] = []

        def begin(given: Call) -> KernelRun:
            attempts.append(KernelRun(self.kernel, given, expected, aliased=aliased, known=self.known))
            return attempts[-1]

        judged = begin(call)
        subject = call.describe() + ("" if label.is_given else f", with {label.variation}") + label.where
        try:
            supervised(subject, lambda: procedure(judged, begin), label)
        except (Exception, SystemExit) as error:
            phase = "input_grad" if any(attempt.is_in_backward for attempt in attempts) else "fwd"
            breach = breach_for(error, phase, call.device, label, subject, lambda: procedure(begin(call), begin))
            if breach.waiver and phase == "fwd" and not call.input.numel():
                # Most good code cannot take an empty batch, as `view(n, -1)` cannot, and says so loudly.
                breach = Breach("refusal", phase, None, f"it raised on {subject}: {one_line(error)[:300]}")
            if is_leaf_error(error) and not aliased:  # with allow="mutation", its results still need judging
                judged = self._attempt(call, expected, label, procedure, aliased=True)
            judged.outcome.breaches.append(breach)
        return judged
