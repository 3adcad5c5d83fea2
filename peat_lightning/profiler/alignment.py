"""Whether a faulty run lines up with its golden one."""

from peat_lightning.messages import PeatError, warn
from peat_lightning.recording.format import SampleEntry, StepEntry

_SAME_DATA = "give both runs the same seed, data and batch size"


def pair_samples(golden: StepEntry, faulty: StepEntry) -> list[tuple[SampleEntry, SampleEntry]]:
    """The calls that both runs hold at one step. Raises where they cannot be compared."""
    calls = {(sample.layer, sample.call): sample for sample in golden.samples}
    pairs = [(calls[key], sample) for sample in faulty.samples if (key := (sample.layer, sample.call)) in calls]
    for ours, theirs in pairs:
        check_layer(ours, theirs.op, _shape(theirs, "weight"))
    if golden.batch and faulty.batch and golden.batch != faulty.batch:
        raise PeatError(f"the runs do not line up: they saw other batches at step {golden.step}; {_SAME_DATA}")
    comparable = []
    for ours, theirs in pairs:
        name = next(
            (key for key in ours.tensors if key in theirs.tensors and _shape(ours, key) != _shape(theirs, key)), None
        )
        if name is None:
            comparable.append((ours, theirs))
        elif golden.batch and faulty.batch:  # the same batch, routed otherwise, as among experts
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
        if first and second and first.dtype == second.dtype and first.file != second.file:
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
