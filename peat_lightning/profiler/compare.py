"""The propagated error of a faulty run: the last step of the paper's Algorithm 2."""

import pandas as pd
import torch

from peat_lightning.messages import PeatError, listing, warn
from peat_lightning.profiler.alignment import pair_samples, warn_of_other_start
from peat_lightning.profiler.profile import pack, unpack
from peat_lightning.profiler.replay import Replay
from peat_lightning.profiler.work import Device, Progress, choose_device, map_samples, replaying
from peat_lightning.recording.reader import Recording, RecordingLike, open_recording, warn_unless_golden
from peat_lightning.recording.sample import Sample
from peat_lightning.selection import Names


def compare(
    golden: RecordingLike,
    faulty: RecordingLike,
    *,
    layers: Names = None,
    op: Names = None,
    device: Device = None,
    progress: Progress = None,
    distributed: bool = False,
) -> pd.DataFrame:
    """The drift of O, dA and dW from the golden run, at every layer and step that both recordings hold.

    The faults that struck the faulty run are applied to its operands again. The keywords are as for `playback`.
    """
    ours, theirs = open_recording(golden), open_recording(faulty)
    pairs = _pairs(ours, theirs, theirs._select(layers, op))
    chosen = choose_device(device, pairs[0][1]._entry.device)
    warn_unless_golden(ours)

    def job(pair: tuple[Sample, Sample]) -> list[tuple]:
        with replaying(pair[1]):
            return pack(Replay(pair[1], chosen).drift_rows(Replay(pair[0], chosen)))

    _warn_of_what_is_left_out(ours, theirs, pairs, all_layers=layers is None and op is None)
    with torch.inference_mode(False):
        return unpack(map_samples(job, pairs, progress, distributed=distributed))


def _pairs(golden: Recording, faulty: Recording, layers: list[str]) -> list[tuple[Sample, Sample]]:
    if not (shared := set(golden.layers) & set(layers)):
        raise PeatError(
            f"the runs do not line up: they share no layer. The golden run has {listing(golden.layers, 3)} "
            f"and the other {listing(layers, 3)}; both must train the same model"
        )
    steps = {(step.step, step.rank): step for step in golden._steps}
    pairs = [
        (Sample(twin, ours, golden._files), Sample(step, theirs, faulty._files))
        for step in faulty._steps
        if (twin := steps.get((step.step, step.rank)))
        for ours, theirs in pair_samples(twin, step)
        if ours.layer in shared
    ]
    if twin := steps.get((0, faulty._steps[0].rank)):
        warn_of_other_start(twin, faulty._steps[0])
    if not pairs:
        raise PeatError(
            f"the runs do not line up: they share no step of one rank. The golden run has {listing(golden.steps)} "
            f"and the other {listing(faulty.steps)}; record both with the same every= and ranks="
        )
    return pairs


def _warn_of_what_is_left_out(
    golden: Recording, faulty: Recording, pairs: list[tuple[Sample, Sample]], *, all_layers: bool
) -> None:
    layers, steps = {sample.layer for sample, _ in pairs}, {sample.step for sample, _ in pairs}
    calls = {(sample.layer, sample.step, sample.call, sample.rank) for sample, _ in pairs}
    parts = []
    for name, recording in (("golden", golden), ("faulty", faulty)):
        if all_layers and (unmatched := [layer for layer in recording.layers if layer not in layers]):
            parts.append(f"layers {listing(unmatched)}, which only the {name} run holds")
        if lone_steps := [step for step in recording.steps if step not in steps]:
            parts.append(f"steps {listing(lone_steps)}, which only the {name} run holds")
        held = (s for s in recording.samples() if s.layer in layers and s.step in steps)
        if lone_calls := [s for s in held if (s.layer, s.step, s.call, s.rank) not in calls]:
            parts.append(f"{len(lone_calls)} calls that only the {name} run holds, such as {lone_calls[0]}")
    if parts:
        warn(f"left out of the comparison: {'; '.join(parts)}")
