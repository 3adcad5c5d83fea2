"""The propagated error of a faulty run: the last step of the paper's Algorithm 2."""

import pandas as pd
import torch

from peat_lightning.profiler.profile import by_kind, pack, unpack, with_curves
from peat_lightning.profiler.replay import Replay
from peat_lightning.recording.archive import Archive
from peat_lightning.recording.format import SampleEntry, StepEntry
from peat_lightning.recording.reader import RecordingLike, open_archive
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.messages import PeatError, listing, warn
from peat_lightning.support.selection import Names
from peat_lightning.support.work import Device, Progress, Work, choose_device, replaying

Pair = tuple[StoredCall, StoredCall]
_SAME_DATA = "give both runs the same seed, data and batch size"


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
        profile = unpack(Work(progress, distributed).map(job, pairs))
    return with_curves(profile, by_kind(theirs.curves, ours.curves))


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


def pair_samples(golden: StepEntry, faulty: StepEntry) -> list[tuple[SampleEntry, SampleEntry]]:
    """The calls that both runs hold at one step. Raises where they cannot be compared."""
    calls = {sample.key: sample for sample in golden.samples}
    pairs = [(calls[sample.key], sample) for sample in faulty.samples if sample.key in calls]
    # A module may be a layer of several ops: its own, and each function's that it calls.
    paired = {ours.layer for ours, _ in pairs}
    lone = {sample.layer: sample for sample in golden.samples if sample.layer not in paired and sample.form is None}
    strangers = [(lone[sample.layer], sample) for sample in faulty.samples if sample.layer in lone and not sample.form]
    for ours, theirs in (*pairs, *strangers):
        check_layer(ours, theirs.op, _shape(theirs, "weight"))
    # A trainer shows the whole batch, and a plain loop only what the model is given.
    digests = [both for both in ((golden.batch, faulty.batch), (golden.inputs, faulty.inputs)) if all(both)]
    if any(first != second for first, second in digests):
        raise PeatError(f"the runs do not line up: they saw different batches at step {golden.step}; {_SAME_DATA}")
    comparable = []
    for ours, theirs in pairs:
        shared = (key for key in ours.tensors if key in theirs.tensors)
        name = next((key for key in shared if _shape(ours, key) != _shape(theirs, key)), None)
        if name is None:
            comparable.append((ours, theirs))
        elif digests:  # the same batch, routed otherwise, as among experts
            warn(f"calls of {ours.layer!r} have no drift where its {name} has another shape than in the golden run")
        else:
            raise PeatError(
                f"the runs do not line up: at step {golden.step} the {name} of {ours.layer!r} has the shape "
                f"{_shape(ours, name)} in the golden run and {_shape(theirs, name)} in the other; {_SAME_DATA}"
            )
    return comparable


def warn_of_other_start(golden: StepEntry, faulty: StepEntry) -> None:
    """Two recordings of step 0 name the same weights by the same checksums."""
    for ours, theirs in pair_samples(golden, faulty) if golden.step == faulty.step == 0 else ():
        first, second = ours.tensors.get("weight"), theirs.tensors.get("weight")
        if first and second and first.dtype == second.dtype and first.checksum != second.checksum:
            warn(
                f"{ours.layer!r} starts from different weights in the two runs, so the drift is not the fault's alone; "
                "give both the same seed before the model is built"
            )
            return


def weights_differ(golden: RecordingLike, faulty: RecordingLike, step: int) -> bool | None:
    """Whether the runs had parted before this step. None if it holds no weight that could show that."""
    ours, theirs = (
        {entry.rank: entry for entry in open_archive(run).steps if entry.step == step} for run in (golden, faulty)
    )
    pairs = (
        pair
        for rank in ours.keys() & theirs.keys()
        for pair in zip(ours[rank].samples, theirs[rank].samples, strict=False)
    )
    weights = ((a.tensors.get("weight"), b.tensors.get("weight")) for a, b in pairs if a.key == b.key)
    return max((a.checksum != b.checksum for a, b in weights if a and b and a.dtype == b.dtype), default=None)


def check_layer(golden: SampleEntry, op: str, weight_shape: tuple[int, ...] | None) -> None:
    if (golden.op, _shape(golden, "weight")) != (op, weight_shape):
        raise PeatError(
            f"the runs do not line up: {golden.layer!r} is {golden.op} with weight shape {_shape(golden, 'weight')} "
            f"in the golden run and {op} with {weight_shape} in the other; the golden run must train the same model"
        )


def _shape(sample: SampleEntry, name: str) -> tuple[int, ...] | None:
    return sample.tensors[name].shape if name in sample.tensors else None
