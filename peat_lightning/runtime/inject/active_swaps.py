"""A `Swap`, fitted to one run: where its kernel runs, and its verdicts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from peat_lightning.checks.kernel.adapters import as_kernel
from peat_lightning.checks.kernel.check import check_subjects
from peat_lightning.checks.options import Options, parse_allowance
from peat_lightning.checks.subjects import from_recording
from peat_lightning.faults.fault import Swap
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import under_autocast
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.runtime.inject.active_faults import Intervention
from peat_lightning.runtime.intercept.compilation import compiling_again
from peat_lightning.runtime.intercept.handling import Intercepted, Plan
from peat_lightning.runtime.intercept.layers import ModelLayers, Target
from peat_lightning.runtime.intercept.quiet import quietly
from peat_lightning.runtime.run import Position, Run
from peat_lightning.support.messages import warn
from peat_lightning.support.work import Work
from peat_lightning.verdict.variations.sequences import INTERLEAVED
from peat_lightning.verdict.verdict import Verdict

#: As TensorBoard shows a status.
STATUS_CODES = {"pass": 0, "inconclusive": 1, "imprecise": 2, "fail": 3}


class ActiveSwap(Intervention):
    def __init__(self, swap: Swap, label: str, model: ModelLayers, run: Run) -> None:
        super().__init__(swap, label, model, run, every=1)
        self.swap, self._allowance, self.is_harmful = swap, parse_allowance(swap.allow), not swap.shadow
        self._op = self.targets[0].op
        self._kernel = as_kernel(swap.kernel, self._op)
        self._output_dtypes: dict[tuple[Any, ...], torch.dtype] = {}
        self._worst_reported = 0

    def idle_reason(self) -> str:
        return "the layer was not called"

    def warn_if_idle(self) -> None:
        if not self.swap.shadow or (self._run.rank == 0 and not self.timing.has_begun):
            super().warn_if_idle()

    def plans(self, position: Position, *, is_first_batch: bool) -> list[Plan]:
        targets = self.targets if self.is_here and not self.swap.shadow else ()
        return [Plan(target, kernel=partial(self._run_kernel, target)) for target in targets]

    def _run_kernel(self, target: Target, seen: Intercepted, call: Call) -> Any:
        """It gets the dtypes that the op really got, since few kernels cast for themselves."""
        self.fired.add(target)
        if not isinstance(call.op, BuiltinOp):  # only the user's code knows what autocast does to it
            with compiling_again():
                return call.through(self._kernel)
        if cast := seen.cast:
            call = call.replace({operand.argument: call[operand.argument].to(cast) for operand in call.operands})
        dtype = self._output_dtype(seen) if seen.written_out else call.input.dtype
        with under_autocast(call.device, None), compiling_again():
            return call.through(self._kernel).to(dtype)

    def _output_dtype(self, seen: Intercepted) -> torch.dtype:
        """Hand-written norms differ in how they promote. They hold no state, so one more run does no harm."""
        key = seen.layer, seen.call.autocast, *(tensor.dtype for tensor in seen.call.tensors.values())
        if key not in self._output_dtypes:
            with torch.no_grad(), quietly(), under_autocast(seen.call.device, seen.call.autocast):
                self._output_dtypes[key] = seen.native(seen.call).dtype
        return self._output_dtypes[key]

    def judge(self, calls: Sequence[StoredCall]) -> Verdict | None:
        """On this step's calls as they were, and with another forward pass before the backward one, as in training."""
        chosen = [call for call in calls if call.entry.op == self._op.name and self.covers(call.layer)]
        if not chosen or not self.is_here:
            return None
        backward = any(call.entry.grad_outputs for call in chosen)
        device = torch.device(chosen[0].entry.device)
        options = Options(device, backward=backward, allowance=self._allowance, vary=(INTERLEAVED, "launch"))
        subjects = [from_recording(call, options) for call in chosen]
        with compiling_again():
            verdict = check_subjects(self.swap.kernel, self._op, self._op.name, subjects, options, Work())
        if STATUS_CODES[verdict.status] > self._worst_reported:
            self._worst_reported = STATUS_CODES[verdict.status]
            warn(f"{self.swap} at step {chosen[0].step.step}: {verdict}")
        return replace(verdict, _reproduce=None)  # the step's tensors are gone by then
