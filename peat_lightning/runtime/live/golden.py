"""The golden recording that a live run measures its drift from."""

from collections.abc import Sequence

from peat_lightning.profiler.compare import check_layer, pair_samples
from peat_lightning.recording.archive import Archive
from peat_lightning.recording.format import StepEntry
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.runtime.intercept.layers import Target
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.step.distributed import is_sharded
from peat_lightning.support.messages import PeatError, listing, warn


class GoldenRun:
    def __init__(self, recording: Archive, observed: Sequence[Target], rank: int) -> None:
        self._recording, self._name = recording, repr(str(recording.path))
        self._steps = {step.step: step for step in recording.steps if step.rank == rank}
        self._missed: list[int] = []
        self._lines_up = True
        samples = [sample for step in self._steps.values() for sample in step.samples]
        self.has_results = any(sample.results for sample in samples)
        held = {sample.layer: sample for sample in sorted(samples, key=lambda sample: sample.form is None)}
        known = {*held, *(f"{sample.op}()" for sample in samples)}
        expected = [target.name for target in observed if target.is_expected]
        if (missing := [name for name in expected if name not in known]) == expected and expected:
            raise PeatError(
                f"golden={self._name} holds none of the observed layers ({listing(missing)}) for rank {rank}, only "
                f"{listing(held) or 'other ranks'}; record the golden run with the same model, layers and ranks"
            )
        # Tensor parallelism records a weight's shard, whose shape shows only in a call.
        for layer in (layer for layer in observed if isinstance(layer, Layer) and not is_sharded(layer.weight)):
            if layer.name in held and (weight := layer.blank_weight) is not None:
                check_layer(held[layer.name], layer.op.name, tuple(weight.shape))
        if missing:
            warn(f"golden={self._name} does not hold {listing(missing)}, so those layers have no drift")
        recording.warn_unless_golden()

    def counterparts(self, step: StepEntry, *, scheduled: bool) -> dict[tuple[str, str, int], StoredCall]:
        """The golden run's samples for this step, by layer, op and call."""
        golden = self._steps.get(step.step)
        is_left_out = self._recording.manifest.thinned and step.step < max(self._steps, default=0)
        if golden is None and scheduled and not is_left_out:
            self._missed.append(step.step)
        if golden is None or not self._lines_up:
            return {}
        try:
            pairs = pair_samples(golden, step)
        except PeatError as error:
            self._lines_up = False
            warn(f"no drift is measured from golden={self._name}: {error}")
            return {}
        return {entry.key: StoredCall(golden, entry, self._recording.files) for entry, _ in pairs}

    def warn_of_missed_steps(self) -> None:
        if self._missed:
            warn(
                f"golden={self._name} does not hold steps {listing(self._missed)}, so they have no drift; "
                "give both runs the same length and the same every="
            )
