"""A `Swap`, fitted to one run: where its kernel runs, and its verdicts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from peat_lightning.detector.check import check_signature
from peat_lightning.detector.examination import examine
from peat_lightning.detector.judgement import judge
from peat_lightning.detector.options import Options, parse_allow
from peat_lightning.detector.verdict import Verdict
from peat_lightning.faults.swap import Swap
from peat_lightning.messages import warn
from peat_lightning.ops.base import Call
from peat_lightning.profiler.kernels import current_autocast
from peat_lightning.randomness import own_randomness
from peat_lightning.recording.sample import Sample
from peat_lightning.training.active_faults import Intervention
from peat_lightning.training.layers import ModelLayers
from peat_lightning.training.run import Run

#: As TensorBoard shows a status.
STATUS_CODES = {"pass": 0, "inconclusive": 1, "imprecise": 2, "fail": 3}


class ActiveSwap(Intervention):
    def __init__(self, swap: Swap, label: str, model: ModelLayers, run: Run) -> None:
        super().__init__(swap, label, model, run, every=1)
        self.swap, self._allow = swap, parse_allow(swap.allow)
        self._op = self.layers[0].op
        check_signature(swap.kernel, self._op)
        self._worst_reported = 0

    def idle_reason(self) -> str:
        return "the layer was not called"

    def warn_if_idle(self) -> None:
        if not self.swap.shadow or (self._run.rank == 0 and not self.timing.has_begun):
            super().warn_if_idle()

    def run_kernel(self, layer: str, call: Call) -> Tensor:
        """Under autocast the kernel gets the dtypes that it is judged in, since few kernels cast for themselves."""
        self.fired.add(layer)
        if call.op.estimated:  # only the user's code knows what autocast does to it
            return call.through(self.swap.kernel)
        if autocast := current_autocast(call.input.device):
            dtype = autocast if call.op.autocasts else torch.float32
            call = call.replace(**{o.argument: call[o.argument].to(dtype) for o in call.operands})
        with torch.autocast(call.input.device.type, enabled=False):
            return call.through(self.swap.kernel).to(call.input.dtype)

    def judge(self, samples: Sequence[Sample]) -> Verdict | None:
        """On this step's calls as they were, without variations."""
        names = {layer.name for layer in self.layers}
        chosen = [sample for sample in samples if sample.layer in names]
        if not chosen or not self.is_here:
            return None
        device = torch.device(chosen[0]._entry.device)
        backward = any(sample._entry.grad_output for sample in chosen)
        options = Options(device, backward=backward, allow=self._allow)
        with own_randomness(device):
            examined = [(sample, examine(self.swap.kernel, sample, options, vary=False)) for sample in chosen]
            verdict = judge(self.swap.kernel, self._op, examined, options, reproducible=False)
        if STATUS_CODES[verdict.status] > self._worst_reported:
            self._worst_reported = STATUS_CODES[verdict.status]
            warn(f"{self.swap} at step {chosen[0].step}: {verdict}")
        return verdict
