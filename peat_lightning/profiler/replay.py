"""One sample, played back: its golden results, and profile rows for errors against them."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch

from peat_lightning.faults import striking
from peat_lightning.faults.slices import Slicer
from peat_lightning.faults.strike import CUSTOM, PHASES, Strike
from peat_lightning.faults.striking import run_in_precision, run_phases, run_struck
from peat_lightning.ops.call import Results
from peat_lightning.profiler.context import Row, call_context
from peat_lightning.profiler.scores import NO_ERROR, Scores, score
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.flags import full_fp32

DRIFT = "drift"


class Replay:
    def __init__(self, stored: StoredCall, device: torch.device) -> None:
        self.stored, self.device = stored, device
        self.call = stored.op.replayable(stored.load(device))

    @cached_property
    def golden(self) -> Results:
        return self._in_fp32([], PHASES)

    def precision_rows(self, error: str) -> list[Row]:
        if error == "fp64":
            return self._rows(self._floor, error=error)
        return self._rows(self._scores(run_in_precision(self.call, [error], PHASES), self.golden), error=error)

    def corruption_rows(self, trials: Sequence[Strike]) -> list[Row]:
        """For strikes that differ only in their seeds."""
        if self.call.get(trials[0].operand) is None or not self._produces(trials[0].phase):
            return []
        whole = (self._scores(self._in_fp32([strike], [strike.phase]), self.golden) for strike in trials)
        scores = self._sliced_scores(trials) or list(whole)
        return [row for trial, strike in enumerate(trials) for row in self._strike_rows(strike, scores[trial], trial)]

    def _sliced_scores(self, trials: Sequence[Strike]) -> list[dict[str, Scores]] | None:
        slicer = Slicer.for_strike(self.call, trials[0])
        # A NaN in the golden result must show, wherever it lies.
        if slicer is None or not math.isfinite(self._floor[slicer.output].mean):
            return None
        golden, scores = self.golden[slicer.output], []
        batch = max(slicer.length // trials[0].num_pos, 1)  # never more than one whole result at a time
        for start in range(0, len(trials), batch):
            with full_fp32(self.device):
                patches = slicer.patches(trials[start : start + batch], torch.float32)
            size, scale = golden.numel(), self._loss_scale(slicer.output)
            scored = (score(p.struck, p.unstruck, size).divided(scale) if p else NO_ERROR for p in patches)
            scores += [{slicer.output: each} for each in scored]
        return scores

    def injected_rows(self) -> list[Row]:
        """What each runtime fault did, alone, in the dtypes that training ran in."""
        strikes = self.stored.strikes()
        clean = run_phases(self.call, {strike.phase for strike in strikes}) if strikes else {}
        return [row for strike in strikes for row in self._strike_rows(strike, self._injected(strike, clean), trial=0)]

    def _injected(self, strike: Strike, clean: Results) -> dict[str, Scores]:
        slicer = Slicer.for_strike(self.call, strike)
        if slicer and math.isfinite(self._floor[name := slicer.output].mean):
            (patch,), whole = slicer.patches([strike]), clean[name]
            scores = score(patch.over(whole), whole[patch.where], whole.numel()) if patch else NO_ERROR
            return {name: scores.divided(self._loss_scale(name))}
        struck = run_struck(self.call, [strike], [strike.phase])
        return self._scores({name: result.to(clean[name]) for name, result in struck.items()}, clean)

    def drift_rows(self, golden: "Replay") -> list[Row]:
        """Algorithm 2's propagated error: this run's results against the golden run's."""
        both_stored = bool(self.stored.entry.results and golden.stored.entry.results)
        ours, theirs = self._as_trained(both_stored), golden._as_trained(both_stored)
        shared = [name for name in ours if name in theirs and name in self._floor]
        rows = self._rows({name: score(ours[name], theirs[name]) for name in shared}, error=DRIFT)
        dtypes = [*self.call.dtypes, *golden.call.dtypes, self.call.autocast, golden.call.autocast]
        epsilon = max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes) if dtype)
        forward = _largest_drift(self.call.tensors, golden.call.tensors)
        backward = max(forward, _largest_drift(self.call.grad_outputs, golden.call.grad_outputs))
        for row in rows:
            row |= self._in_proportion(row, theirs[row["output"]], epsilon)
            row["operand_drift"] = forward if row["phase"] == "fwd" else backward
        return rows

    def _in_proportion(self, drift: Row, golden: torch.Tensor, epsilon: float) -> Row:
        """To the tensor's size, and to a rounding: the call's own error in FP32, or that of storing its result."""
        size, floor = score(golden, torch.zeros_like(golden)), self._floor[drift["output"]]
        roundings = (
            _ratio(drift[name], max(getattr(floor, name), epsilon / 2 * getattr(size, name)))
            for name in ("top10", "max")
        )
        return {"relative_to_size": _ratio(drift["top10"], size.top10), "roundings": max(roundings)}

    def _as_trained(self, stored: bool) -> Results:
        """What the device computed, or else what the recorded operands and faults give."""
        if stored:
            results = striking.of_phases(self.call, self.stored.results(self.device), PHASES)
            results = {name: t.to(torch.promote_types(t.dtype, torch.float32)) for name, t in results.items()}
        else:
            results, strikes = dict(self.golden), self.stored.strikes()
            for phase in PHASES:
                if in_phase := [strike for strike in strikes if strike.phase == phase]:
                    results |= self._in_fp32(in_phase, [phase])
        return {name: result / self._loss_scale(name) for name, result in results.items()}

    def _in_fp32(self, strikes: Sequence[Strike], phases: Sequence[str]) -> Results:
        # Struck before the cast, so that a flipped bit is one of the recorded dtype's.
        call = striking.corrupted(self.call, strikes).to(torch.float32)
        with full_fp32(self.device):
            results = run_struck(call, [strike for strike in strikes if strike.is_precision], phases)
        if any(striking.is_on_result(strike, call) for strike in strikes):
            return striking.with_struck_results(call, results, strikes, like=run_phases(self.call, phases))
        return results

    def _produces(self, phase: str) -> bool:
        return phase == "fwd" or bool(self.call.grad_outputs and self.call.produced_by([phase]))

    @cached_property
    def _floor(self) -> dict[str, Scores]:
        return self._scores(run_in_precision(self.call, ["fp64"], PHASES), self.golden)

    def _loss_scale(self, output: str) -> float:
        return 1.0 if self.call.phase_of(output) == "fwd" else self.call.loss_scale

    def _scores(self, results: Results, golden: Results) -> dict[str, Scores]:
        names = (name for name in results if name in golden)  # an integer result has no error to score
        return {n: score(results[n], golden[n].to(results[n].device)).divided(self._loss_scale(n)) for n in names}

    def _strike_rows(self, strike: Strike, scores: dict[str, Scores], trial: int) -> list[Row]:
        num_pos = 0 if strike.is_precision or strike.error == CUSTOM else strike.num_pos
        labels = {"error": strike.error, "fault": strike.fault, "operand": strike.operand}
        return self._rows(scores, **labels, num_pos=num_pos, trial=trial)

    def _rows(self, scores: dict[str, Scores], **labels: object) -> list[Row]:
        rows = []
        for output, scored in scores.items():
            floor = self._floor[output].top10
            where = {"phase": self.call.phase_of(output), "output": output}
            relative = scored.top10 / floor if floor else math.nan
            rows.append({**self._context, **where, **scored._asdict(), "relative": relative, **labels})
        return rows

    @cached_property
    def _context(self) -> Row:
        return call_context(self.call) | self.stored.place


def _largest_drift(ours: Mapping[str, torch.Tensor], golden: Mapping[str, torch.Tensor]) -> float:
    """As a share of that tensor's largest element."""
    pairs = ((ours[name], golden[name]) for name in ours.keys() & golden.keys())
    apart = ((a.float(), b.float()) for a, b in pairs if a.shape == b.shape and not torch.equal(a, b))
    return max((_ratio(float((a - b).abs().max()), float(b.abs().max())) for a, b in apart), default=0.0)


def _ratio(error: float, unit: float) -> float:
    return error / unit if unit else error and error * math.inf
