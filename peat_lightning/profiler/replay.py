"""One sample, played back: its golden results, and profile rows for errors against them."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch

from peat_lightning.faults.strike import CUSTOM, PHASES, Strike
from peat_lightning.ops.base import OUTPUT
from peat_lightning.profiler.kernels import Inputs, Results, full_fp32, phase_of
from peat_lightning.profiler.profile import Row
from peat_lightning.profiler.scores import NO_ERROR, Scores, moments, score
from peat_lightning.profiler.slices import Slicer
from peat_lightning.recording.sample import Sample

DRIFT = "drift"


class Replay:
    def __init__(self, sample: Sample, device: torch.device) -> None:
        self.sample, self.device = sample, device
        call = sample._load_call(device)
        self.op = call.op
        self.inputs = Inputs(call.op.replayable(call), sample._load_grad_output(device), sample.autocast)

    @cached_property
    def golden(self) -> Results:
        return self._in_fp32([], PHASES)

    def precision_rows(self, error: str) -> list[Row]:
        if error == "fp64":
            return self._rows(self._floor, error=error)
        return self._rows(self._scores(self.inputs.run_in_precision([error], PHASES), self.golden), error=error)

    def corruption_rows(self, trials: Sequence[Strike]) -> list[Row]:
        """For strikes that differ only in their seeds."""
        if self.inputs.get(trials[0].operand) is None or not self._produces(trials[0].phase):
            return []
        scores = self._sliced_scores(trials) or [
            self._scores(self._in_fp32([s], [s.phase]), self.golden) for s in trials
        ]
        return [row for trial, strike in enumerate(trials) for row in self._strike_rows(strike, scores[trial], trial)]

    def _sliced_scores(self, trials: Sequence[Strike]) -> list[dict[str, Scores]] | None:
        slicer = Slicer.for_strike(self.inputs, trials[0])
        # A NaN in the golden result must show, wherever it lies.
        if slicer is None or not math.isfinite(self._floor[slicer.output].mean):
            return None
        golden, scores = self.golden[slicer.output], []
        batch = max(slicer.length // trials[0].num_pos, 1)  # never more than one whole result at a time
        for start in range(0, len(trials), batch):
            with full_fp32(self.device):
                patches = slicer.patches(trials[start : start + batch], torch.float32)
            size, scale = golden.numel(), self._loss_scale(slicer.output)
            scored = (
                score(patch.struck, patch.unstruck, size).divided(scale) if patch else NO_ERROR for patch in patches
            )
            scores += [{slicer.output: each} for each in scored]
        return scores

    def injected_rows(self) -> list[Row]:
        """What each runtime fault did, alone, in the dtypes that training ran in."""
        strikes = self.sample._load_strikes()
        clean = self.inputs.run({strike.phase for strike in strikes}) if strikes else {}
        return [row for strike in strikes for row in self._strike_rows(strike, self._injected(strike, clean), trial=0)]

    def _injected(self, strike: Strike, clean: Results) -> dict[str, Scores]:
        slicer = Slicer.for_strike(self.inputs, strike)
        if slicer and math.isfinite(self._floor[name := slicer.output].mean):
            (patch,), whole = slicer.patches([strike]), clean[name]
            scores = score(patch.over(whole), whole[patch.where], whole.numel()) if patch else NO_ERROR
            return {name: scores.divided(self._loss_scale(name))}
        struck = self.inputs.run_struck([strike], [strike.phase])
        return self._scores({name: result.to(clean[name]) for name, result in struck.items()}, clean)

    def drift_rows(self, golden: "Replay") -> list[Row]:
        """Algorithm 2's propagated error: this run's results against the golden run's."""
        ours, theirs = self._as_trained(), golden._as_trained()
        return self._rows({name: score(ours[name], theirs[name]) for name in ours if name in theirs}, error=DRIFT)

    def _as_trained(self) -> Results:
        results, strikes = dict(self.golden), self.sample._load_strikes()
        for phase in PHASES:
            if in_phase := [strike for strike in strikes if strike.phase == phase]:
                results |= self._in_fp32(in_phase, [phase])
        return {name: result / self._loss_scale(name) for name, result in results.items()}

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

    def _loss_scale(self, output: str) -> float:
        return 1.0 if output == OUTPUT else self.sample._entry.loss_scale

    def _scores(self, results: Results, golden: Results) -> dict[str, Scores]:
        return {
            name: score(result, golden[name].to(result.device)).divided(self._loss_scale(name))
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
        return sample_context(self.sample, self.inputs, self.sample._entry.loss_scale)


def sample_context(sample: Sample, inputs: Inputs, loss_scale: float) -> Row:
    """The columns that all rows of a sample share."""
    weight, activation = inputs.get("weight"), inputs.call.input
    context: Row = {name: getattr(sample, name) for name in ("layer", "op", "epoch", "step", "call", "rank")}
    for name, tensor in (("weight", weight), ("activation", activation)):
        context |= dict(zip((f"{name}_mean", f"{name}_var", f"{name}_max"), moments(tensor), strict=True))
    return context | {
        "grad_output_max": moments(inputs.grad_output).largest / loss_scale,
        "fault_active": sample._step.fault_active,
        "weight_shape": None if weight is None else "x".join(map(str, weight.shape)),
        "input_shape": "x".join(map(str, activation.shape)),
        "device": activation.device.type,
        "fault": None,
        "num_pos": 0,
        "operand": None,
        "trial": 0,
    }
