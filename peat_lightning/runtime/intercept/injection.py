"""Puts strikes into one call's autograd graph (the paper's Algorithm 2).

The module always runs its own clean kernel, so its state and every result that is not struck stay bit for bit what
they were. A struck result is computed beside it, and takes the clean one's place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from peat_lightning.faults.slices import Slicer
from peat_lightning.faults.strike import RESULT, Strike
from peat_lightning.faults.striking import is_on_result, run_phases, run_struck, struck_result, with_struck_results
from peat_lightning.ops.call import Call, Operand, Results, is_grad_output
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import graft
from peat_lightning.ops.trees import named_tensors, with_tensors
from peat_lightning.runtime.intercept.gradients import watch_outputs
from peat_lightning.runtime.intercept.quiet import quietly
from peat_lightning.support.messages import warn


class _Tap(torch.autograd.Function):
    """Passes operands through, and lets `strike` replace their gradients."""

    @staticmethod
    def forward(ctx: Any, strike: Callable[..., list[Tensor]], saved: list[Tensor], *operands: Tensor) -> Any:
        ctx.strike = strike
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)  # so that checkpointing may drop them
        return tuple(operand.detach() for operand in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.strike(ctx.saved_tensors, gradients)


class Injection:
    def __init__(self, strikes: Sequence[Strike], on_fire: Callable[[Strike], None], *, hand_written: bool) -> None:
        self._strikes, self._on_fire, self._hand_written = strikes, on_fire, hand_written
        self._outputs: list[str] = []
        self._grad_outputs: Results = {}
        self._pending_taps = self._taps = 0

    def run(self, native: Callable[[Call], Any], first_node: int, call: Call) -> Any:
        present = {None, RESULT, *(operand.name for operand in call.operands)}
        self._strikes = [s for s in self._strikes if s.operand in present or is_grad_output(s.operand)]
        # Only a built-in op is known to leave its inputs as they were.
        before = call if isinstance(call.op, BuiltinOp) or not self._in("fwd") else call.replace(_snapshot(call))
        returned = native(self._tap(call) if torch.is_grad_enabled() else call)
        outputs = named_tensors(returned, call.op.output)
        if self._in("fwd"):
            outputs |= self._struck(before, "fwd", {n: t for n, t in outputs.items() if t.is_floating_point()})
        if self._taps:
            self._outputs, outputs = list(outputs), watch_outputs(outputs, first_node, self._keep_grad_output)
        return with_tensors(returned, call.op.output, outputs)

    def _in(self, phase: str) -> list[Strike]:
        return [strike for strike in self._strikes if strike.phase == phase]

    def _tap(self, call: Call) -> Call:
        saved: list[Tensor] = []
        for phase in ("input_grad", "weight_grad"):
            produced = call.produced_by([phase]) if self._in(phase) else ()
            targets = [operand for operand in produced if call[operand.argument].requires_grad]
            if targets:
                saved = saved or list(_snapshot(call).values())
                blank = call.replace(dict.fromkeys(call.tensors))  # the graph must not keep activations alive
                strike = partial(self._struck_gradients, blank, list(call.tensors), phase, targets)
                passed = _Tap.apply(strike, saved, *(call[operand.argument] for operand in targets))
                call = call.replace({o.argument: tensor for o, tensor in zip(targets, passed, strict=True)})
                self._taps += 1
        return call

    def _keep_grad_output(self, output: str, gradient: Tensor) -> None:
        # A hand-written kernel may overwrite dO, as Liger's does.
        self._grad_outputs[output] = gradient.detach().clone() if self._hand_written else gradient.detach()
        self._pending_taps = self._taps

    def _struck_gradients(
        self, blank: Call, names: list[str], phase: str, targets: list[Operand], saved: Sequence, gradients: Sequence
    ) -> list[Tensor | None]:
        clean = {o.gradient: gradient for o, gradient in zip(targets, gradients, strict=True) if gradient is not None}
        if not self._grad_outputs:  # a second-order path that does not pass through an output
            return list(gradients)
        incoming = {name: self._grad_outputs[name] for name in self._outputs if name in self._grad_outputs}
        call = blank.but(arguments={**blank.arguments, **dict(zip(names, saved, strict=True))}, grad_outputs=incoming)
        struck = self._struck(call, phase, clean) if clean else {}
        self._pending_taps -= 1
        if not self._pending_taps:
            self._grad_outputs = {}
        return [struck.get(operand.gradient) for operand in targets]

    def _struck(self, call: Call, phase: str, clean: Results) -> Results:
        strikes = [strike for strike in self._in(phase) if _finds_its_elements(strike, call, clean)]
        on_results = [strike for strike in strikes if is_on_result(strike, call)]
        others, struck = [strike for strike in strikes if strike not in on_results], clean
        slicer = Slicer.for_strike(call, others[0]) if len(others) == 1 else None
        with torch.no_grad(), quietly():
            if others:
                struck = self._patched(slicer, others[0], clean) if slicer else self._whole(call, others, clean)
            struck = with_struck_results(call, struck, on_results) if on_results else struck
        for strike in strikes:
            self._on_fire(strike)
        return {name: t if struck[name] is t else graft(struck[name], gradient_to=t) for name, t in clean.items()}

    def _patched(self, slicer: Slicer, strike: Strike, clean: Results) -> Results:
        result = clean[slicer.output]
        if patch := slicer.patches([strike])[0]:
            # torch's own kernels return fresh tensors, and their backward passes do not read them.
            result = result.clone() if self._hand_written else result
            result.data[patch.where] = patch.over(result)
        return {slicer.output: result}

    def _whole(self, call: Call, strikes: Sequence[Strike], clean: Results) -> Results:
        phase = strikes[0].phase
        struck = run_struck(call, strikes, [phase])
        if self._hand_written and not any(strike.is_precision for strike in strikes):
            # The module rounds in its own way, which must survive wherever the strike does not reach.
            unstruck = run_phases(call, [phase])
            struck = {name: clean[name].where(struck[name] == unstruck[name], struck[name]) for name in clean}
        return {name: _like(clean[name], struck[name]) for name in clean}


def _finds_its_elements(strike: Strike, call: Call, clean: Results) -> bool:
    if strike.operand is None:
        return True
    tensor = call.get(strike.operand)
    if tensor is None and strike.operand == RESULT:
        tensor = clean.get(struck_result(call, strike.phase, clean) or "")
    if tensor is not None and (index := strike.missing_index(tensor)) is not None:
        shape = tuple(tensor.shape)
        warn(f"{strike.fault} leaves out a call whose {strike.operand} has no index {index}: its shape is {shape}")
        return False
    return tensor is not None


def _snapshot(call: Call) -> dict[str, Tensor]:
    """Parameters hold still until the backward pass. Anything else may be changed in place before it."""
    parameters = {operand.argument for operand in call.operands if operand.phase == "weight_grad"}
    return {name: t.detach() if name in parameters else t.detach().clone() for name, t in call.tensors.items()}


def _like(model: Tensor, values: Tensor) -> Tensor:
    if (values.dtype, values.device, values.stride()) == (model.dtype, model.device, model.stride()):
        return values
    return torch.empty_like(model).copy_(values)
