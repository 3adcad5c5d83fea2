"""Whether a faulty run lines up with its golden one."""

from peat_lightning.recording.format import SampleEntry, StepEntry
from peat_lightning.support.messages import PeatError, warn

_SAME_DATA = "give both runs the same seed, data and batch size"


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
        raise PeatError(f"the runs do not line up: they saw other batches at step {golden.step}; {_SAME_DATA}")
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
                f"{ours.layer!r} starts from other weights in the two runs, so the drift is not the fault's alone; "
                "give both the same seed before the model is built"
            )
            return


def check_layer(golden: SampleEntry, op: str, weight_shape: tuple[int, ...] | None) -> None:
    if (golden.op, _shape(golden, "weight")) != (op, weight_shape):
        raise PeatError(
            f"the runs do not line up: {golden.layer!r} is {golden.op} with weight shape {_shape(golden, 'weight')} "
            f"in the golden run and {op} with {weight_shape} in the other; the golden run must train the same model"
        )


def _shape(sample: SampleEntry, name: str) -> tuple[int, ...] | None:
    return sample.tensors[name].shape if name in sample.tensors else None
