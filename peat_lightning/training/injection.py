"""Puts strikes into one call's autograd graph (the paper's Algorithm 2).

The module always runs its own clean kernel, so its state and every result that is not struck stay bit for bit what
they were. A struck result is computed beside it, and takes the clean one's place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from peat_lightning.faults.strike import Strike
from peat_lightning.ops.base import GRAD_OUTPUT, OUTPUT, Call, Operand
from peat_lightning.profiler.kernels import Inputs, Results, current_autocast
from peat_lightning.profiler.slices import Slicer
from peat_lightning.randomness import own_randomness


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()  # not an input and not a view, so a later in-place op is allowed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def graft(value: Tensor, gradient_to: Tensor) -> Tensor:
    """A tensor with `value`'s numbers, whose gradient flows on to `gradient_to`."""
    return _Graft.apply(gradient_to, [value])


class _Tap(torch.autograd.Function):
    """Passes operands through, and lets `strike` replace their gradients."""

    @staticmethod
    def forward(ctx: Any, strike: Callable[..., list[Tensor]], saved: list[Tensor], *operands: Tensor) -> Any:
        ctx.strike = strike
        ctx.save_for_backward(*saved)  # so that checkpointing may drop them
        return tuple(operand.detach() for operand in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.strike(ctx.saved_tensors, gradients)


def watch_gradient(output: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
    """The output to use from here on. `receive` gets its gradient."""
    if output._is_view():  # a hook on a view never fires after an in-place op
        output = output.clone()
    output.register_hook(lambda gradient: None if gradient is None else receive(gradient))
    return output


class Injection:
    def __init__(self, strikes: Sequence[Strike], on_fire: Callable[[Strike], None], *, hand_written: bool) -> None:
        self._strikes, self._on_fire, self._hand_written = strikes, on_fire, hand_written
        self._grad_output: Tensor | None = None
        self._autocast: torch.dtype | None = None
        self._pending_taps = self._taps = 0
        self._same_dropout: Callable[[], AbstractContextManager[None]] = nullcontext

    def run(self, call: Call, native: Callable[[Call], Tensor]) -> Tensor:
        self._autocast = current_autocast(call.input.device)
        present = {GRAD_OUTPUT, None, *(operand.name for operand in call.operands)}
        self._strikes = [strike for strike in self._strikes if strike.operand in present]
        if call.op.is_random(call):
            self._same_dropout = _replayed_randomness(call.input.device)
        output = native(self._tap(call) if torch.is_grad_enabled() else call)
        if self._in("fwd"):
            output = self._struck(Inputs(call, None, self._autocast), "fwd", {OUTPUT: output})[OUTPUT]
        return watch_gradient(output, self._keep_grad_output) if self._taps else output

    def _in(self, phase: str) -> list[Strike]:
        return [strike for strike in self._strikes if strike.phase == phase]

    def _tap(self, call: Call) -> Call:
        saved: list[Tensor] = []
        names = list(call.tensors)
        blank = call.replace(**dict.fromkeys(names))  # the graph must not keep activations alive by reference
        for phase in ("input_grad", "weight_grad"):
            targets = [
                o for o in call.op.gradients(phase) if o in call.differentiable and call[o.argument].requires_grad
            ]
            if self._in(phase) and targets:
                saved = saved or self._snapshot(call)

                def strike(tensors: Any, gradients: Any, phase: str = phase, targets: Any = targets) -> list[Tensor]:
                    restored = blank.replace(**dict(zip(names, tensors, strict=True)))
                    return self._struck_gradients(restored, phase, targets, gradients)

                passed = _Tap.apply(strike, saved, *(call[operand.argument] for operand in targets))
                call = call.replace(**{o.argument: tensor for o, tensor in zip(targets, passed, strict=True)})
                self._taps += 1
        return call

    @staticmethod
    def _snapshot(call: Call) -> list[Tensor]:
        """Parameters hold still until the backward pass. Anything else may be changed in place before it."""
        parameters = {operand.argument for operand in call.operands if operand.phase == "weight_grad"}
        return [t.detach() if name in parameters else t.detach().clone() for name, t in call.tensors.items()]

    def _keep_grad_output(self, gradient: Tensor) -> None:
        # A hand-written kernel may overwrite dO, as Liger's does.
        self._grad_output = gradient.detach().clone() if self._hand_written else gradient.detach()
        self._pending_taps = self._taps

    def _struck_gradients(
        self, call: Call, phase: str, targets: Sequence[Operand], gradients: Sequence[Tensor]
    ) -> list[Tensor]:
        if self._grad_output is None:  # a second-order path that does not pass through the output
            return list(gradients)
        clean = {operand.gradient: gradient for operand, gradient in zip(targets, gradients, strict=True)}
        struck = self._struck(Inputs(call, self._grad_output, self._autocast), phase, clean)
        self._pending_taps -= 1
        if not self._pending_taps:
            self._grad_output = None
        return list(struck.values())

    def _struck(self, inputs: Inputs, phase: str, clean: Results) -> Results:
        strikes = self._in(phase)
        slicer = Slicer.for_strike(inputs, strikes[0]) if len(strikes) == 1 else None
        with torch.no_grad():
            struck = self._patched(slicer, strikes[0], clean) if slicer else self._whole(inputs, phase, clean)
        for strike in strikes:
            self._on_fire(strike)
        return {
            name: kept if struck[name] is kept else graft(struck[name], gradient_to=kept)
            for name, kept in clean.items()
        }

    def _patched(self, slicer: Slicer, strike: Strike, clean: Results) -> Results:
        result = clean[slicer.output]
        if patch := slicer.patches([strike])[0]:
            # torch's own kernels return fresh tensors, and their backward passes do not read them.
            result = result.clone() if self._hand_written else result
            result.data[patch.where] = patch.over(result)
        return {slicer.output: result}

    def _whole(self, inputs: Inputs, phase: str, clean: Results) -> Results:
        strikes = self._in(phase)
        with self._same_dropout():
            struck = inputs.run_struck(strikes, [phase])
        if self._hand_written and not any(strike.is_precision for strike in strikes):
            # The module rounds in its own way, which must survive wherever the strike does not reach.
            with self._same_dropout():
                unstruck = inputs.run([phase])
            struck = {name: clean[name].where(struck[name] == unstruck[name], struck[name]) for name in clean}
        return {name: _like(clean[name], struck[name]) for name in clean}


def _replayed_randomness(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """A context in which the draws that come next are made again, without using up any more."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()

    @contextmanager
    def replayed() -> Iterator[None]:
        with own_randomness(device):
            generator.set_state(state)
            yield

    return replayed


def _like(model: Tensor, values: Tensor) -> Tensor:
    if (values.dtype, values.device, values.stride()) == (model.dtype, model.device, model.stride()):
        return values
    return torch.empty_like(model).copy_(values)
