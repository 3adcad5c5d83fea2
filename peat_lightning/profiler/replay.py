"""One sample, played back: its golden results, and profile rows for errors against them."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from peat_lightning.faults.strike import CUSTOM, PHASES, Strike
from peat_lightning.profiler.kernels import Inputs, Results, full_fp32, phase_of
from peat_lightning.profiler.profile import Row
from peat_lightning.profiler.scores import Scores, moments, score
from peat_lightning.recording.sample import Sample

DRIFT = "drift"


class Replay:
    def __init__(self, sample: Sample, device: torch.device) -> None:
        self.sample, self.device = sample, device
        self.inputs = Inputs(sample._load_call(device), sample._load_grad_output(device), sample.autocast)
        self.op = self.inputs.call.op

    @cached_property
    def golden(self) -> Results:
        return self._in_fp32([], PHASES)

    def precision_rows(self, error: str) -> list[Row]:
        if error == "fp64":
            return self._rows(self._floor, error=error)
        return self._rows(self._scores(self.inputs.run_in_precision([error], PHASES), self.golden), error=error)

    def corruption_rows(self, strike: Strike, trial: int) -> list[Row]:
        if self.inputs.get(strike.operand) is None or not self._produces(strike.phase):
            return []
        return self._strike_rows(strike, self._scores(self._in_fp32([strike], [strike.phase]), self.golden), trial)

    def injected_rows(self) -> list[Row]:
        """What each runtime fault did, alone, in the dtypes that training ran in."""
        strikes = self.sample._load_strikes()
        clean = self.inputs.run({strike.phase for strike in strikes}) if strikes else {}
        rows = []
        for strike in strikes:
            struck = self.inputs.run_struck([strike], [strike.phase])
            scores = self._scores({name: result.to(clean[name]) for name, result in struck.items()}, clean)
            rows += self._strike_rows(strike, scores, trial=0)
        return rows

    def drift_rows(self, golden: "Replay") -> list[Row]:
        """Algorithm 2's propagated error: this run's results against the golden run's."""
        ours, theirs = self._as_trained(), golden._as_trained()
        return self._rows({name: score(ours[name], theirs[name]) for name in ours if name in theirs}, error=DRIFT)

    def _as_trained(self) -> Results:
        results, strikes = dict(self.golden), self.sample._load_strikes()
        for phase in PHASES:
            if in_phase := [strike for strike in strikes if strike.phase == phase]:
                results |= self._in_fp32(in_phase, [phase])
        return {name: self._unscaled(name, result) for name, result in results.items()}

    def _in_fp32(self, strikes: Sequence[Strike], phases: Sequence[str]) -> Results:
        # Struck before the cast, so that a flipped bit is one of the recorded dtype's.
        inputs = self.inputs.corrupted(strikes).to(torch.float32)
        with full_fp32(self.device):
            return inputs.run_struck([strike for strike in strikes if strike.is_precision], phases)

    def _produces(self, phase: str) -> bool:
        return phase == "fwd" or bool(self.inputs.differentiated([phase]))

    @cached_property
    def _floor(self) -> dict[str, Scores]:
        return self._scores(self.inputs.run_in_precision(["fp64"], PHASES), self.golden)

    def _unscaled(self, output: str, result: Tensor) -> Tensor:
        scale = self.sample._entry.loss_scale
        if scale == 1 or phase_of(self.op, output) == "fwd":
            return result
        return result.to(torch.promote_types(result.dtype, torch.float32)) / scale

    def _scores(self, results: Results, golden: Results) -> dict[str, Scores]:
        return {
            name: score(self._unscaled(name, result), self._unscaled(name, golden[name].to(result.device)))
            for name, result in results.items()
        }

    def _strike_rows(self, strike: Strike, scores: dict[str, Scores], trial: int) -> list[Row]:
        num_pos = 0 if strike.is_precision or strike.error == CUSTOM else strike.num_pos
        labels = {"error": strike.error, "fault": strike.fault, "operand": strike.operand}
        return self._rows(scores, **labels, num_pos=num_pos, trial=trial)

    def _rows(self, scores: dict[str, Scores], **labels: object) -> list[Row]:
        rows = []
        for output, scored in scores.items():
            floor = self._floor[output].top10
            where = {"phase": phase_of(self.op, output), "output": output}
            relative = scored.top10 / floor if floor else math.nan
            rows.append({**self._context, **where, **scored._asdict(), "relative": relative, **labels})
        return rows

    @cached_property
    def _context(self) -> Row:
        return sample_context(self.sample, self.inputs)


def sample_context(sample: Sample, inputs: Inputs) -> Row:
    """The columns that all rows of a sample share."""
    weight, activation = inputs.get("weight"), inputs.call.input
    context: Row = {name: getattr(sample, name) for name in ("layer", "op", "epoch", "step", "call", "rank")}
    for name, tensor in (("weight", weight), ("activation", activation)):
        context |= dict(zip((f"{name}_mean", f"{name}_var", f"{name}_max"), moments(tensor), strict=True))
    return context | {
        "grad_output_max": moments(inputs.grad_output).largest / sample._entry.loss_scale,
        "fault_active": sample._step.fault_active,
        "weight_shape": None if weight is None else "x".join(map(str, weight.shape)),
        "input_shape": "x".join(map(str, activation.shape)),
        "device": activation.device.type,
        "fault": None,
        "num_pos": 0,
        "operand": None,
        "trial": 0,
    }
