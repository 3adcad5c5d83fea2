"""The golden recording that a live run measures its drift from."""

from collections.abc import Sequence

from peat_lightning.messages import PeatError, listing, warn
from peat_lightning.ops.recognition import Layer
from peat_lightning.profiler.alignment import check_layer, pair_samples
from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.reader import Recording, warn_unless_golden
from peat_lightning.recording.sample import Sample


class GoldenRun:
    def __init__(self, recording: Recording, observed: Sequence[Layer], rank: int) -> None:
        self._recording, self._name = recording, repr(str(recording.path))
        self._steps = {step.step: step for step in recording._steps if step.rank == rank}
        self._missed: list[int] = []
        self._lines_up = True
        held = {sample.layer: sample for step in self._steps.values() for sample in step.samples}
        missing = [layer.name for layer in observed if layer.name not in held]
        if len(missing) == len(observed):
            raise PeatError(
                f"golden={self._name} holds none of the observed layers ({listing(missing)}) for rank {rank}, only "
                f"{listing(held) or 'other ranks'}; record the golden run with the same model, layers and ranks"
            )
        for layer in observed:
            if layer.name in held and layer.weight is not None:
                shape = tuple(layer.weight.shape)
                check_layer(held[layer.name], layer.op.name, shape[::-1] if _is_transposed(layer) else shape)
        if missing:
            warn(f"golden={self._name} does not hold {listing(missing)}, so those layers have no drift")
        warn_unless_golden(recording)

    def counterparts(self, step: StepEntry, *, scheduled: bool) -> dict[tuple[str, int], Sample]:
        """The golden run's samples for this step, by layer and call."""
        golden = self._steps.get(step.step)
        if golden is None and scheduled:
            self._missed.append(step.step)
        if golden is None or not self._lines_up:
            return {}
        try:
            pairs = pair_samples(golden, step)
        except PeatError as error:
            self._lines_up = False
            warn(f"no drift is measured from golden={self._name}: {error}")
            return {}
        return {(entry.layer, entry.call): Sample(golden, entry, self._recording._files) for entry, _ in pairs}

    def warn_of_missed_steps(self) -> None:
        if self._missed:
            warn(
                f"golden={self._name} does not hold steps {listing(self._missed)}, so they have no drift; "
                "give both runs the same length and the same every="
            )


def _is_transposed(layer: Layer) -> bool:
    return layer.formula is not None and layer.formula.transposed
