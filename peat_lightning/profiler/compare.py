"""The propagated error of a faulty run: the last step of the paper's Algorithm 2."""

import pandas as pd
import torch

from peat_lightning.profiler.alignment import pair_samples, warn_of_other_start
from peat_lightning.profiler.profile import pack, unpack
from peat_lightning.profiler.replay import Replay
from peat_lightning.recording.archive import Archive
from peat_lightning.recording.reader import RecordingLike, open_archive
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.messages import PeatError, listing, warn
from peat_lightning.support.selection import Names
from peat_lightning.support.work import Device, Progress, Work, choose_device, replaying

Pair = tuple[StoredCall, StoredCall]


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

    If both runs stored their results, those are compared. Otherwise each is computed from the recorded operands, with
    the faults that struck them. The keywords are as for `playback`.
    """
    ours, theirs = open_archive(golden), open_archive(faulty)
    pairs = _pairs(ours, theirs, theirs.choose(layers, op))
    chosen = choose_device(device, pairs[0][1].entry.device)
    ours.warn_unless_golden()

    def job(pair: Pair) -> list[tuple]:
        with replaying(pair[1]):
            return pack(Replay(pair[1], chosen).drift_rows(Replay(pair[0], chosen)))

    _warn_of_what_is_left_out(ours, theirs, pairs, all_layers=layers is None and op is None)
    with torch.inference_mode(False):
        return unpack(Work(progress, distributed).map(job, pairs))


def _pairs(golden: Archive, faulty: Archive, chosen: list[StoredCall]) -> list[Pair]:
    layers, wanted = dict.fromkeys(call.layer for call in chosen), {(call.layer, call.entry.op) for call in chosen}
    if not set(golden.layers) & set(layers):
        raise PeatError(
            f"the runs do not line up: they share no layer. The golden run has {listing(golden.layers, 3)} "
            f"and the other {listing(layers, 3)}; both must train the same model"
        )
    steps = {(step.step, step.rank): step for step in golden.steps}
    pairs = [
        (StoredCall(twin, ours, golden.files), StoredCall(step, theirs, faulty.files))
        for step in faulty.steps
        if (twin := steps.get((step.step, step.rank)))
        for ours, theirs in pair_samples(twin, step)
        if (ours.layer, ours.op) in wanted
    ]
    if twin := steps.get((0, faulty.steps[0].rank)):
        warn_of_other_start(twin, faulty.steps[0])
    if not pairs:
        raise PeatError(
            "the runs do not line up: they share no step of one rank. "
            f"The golden run has {listing(golden.step_numbers)} and the other {listing(faulty.step_numbers)}; "
            "record both with the same op=, every= and ranks="
        )
    return pairs


def _warn_of_what_is_left_out(golden: Archive, faulty: Archive, pairs: list[Pair], *, all_layers: bool) -> None:
    layers, steps = {sample.layer for sample, _ in pairs}, {sample.step.step for sample, _ in pairs}
    calls = {sample.key for sample, _ in pairs}
    ops = {sample.entry.op for sample, _ in pairs}
    parts = []
    for name, recording in (("golden", golden), ("faulty", faulty)):
        if all_layers and (unmatched := [layer for layer in recording.layers if layer not in layers]):
            parts.append(f"layers {listing(unmatched)}, which only the {name} run holds")
        if lone_steps := [step for step in recording.step_numbers if step not in steps]:
            parts.append(f"steps {listing(lone_steps)}, which only the {name} run holds")
        held = (s for s in recording.calls() if s.layer in layers and s.step.step in steps)
        if lone_calls := [s for s in held if s.key not in calls and (all_layers or s.entry.op in ops)]:
            parts.append(f"{len(lone_calls)} calls that only the {name} run holds, such as {lone_calls[0]}")
    if parts:
        warn(f"left out of the comparison: {'; '.join(parts)}")
