"""An opened recording, as playback and the verdict use it. `Recording` is what users see of it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from peat_lightning.ops.registry import choose_ops
from peat_lightning.recording.curves import Curves, read_curves
from peat_lightning.recording.format import CURVES, MANIFEST, StepEntry, read_manifest, read_steps
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.recording.tensors import TensorFiles
from peat_lightning.support.messages import PeatError, listing, warn
from peat_lightning.support.selection import Names, as_names, select

Steps = int | Iterable[int] | None


class Archive:
    def __init__(self, path: Path) -> None:
        self.path, self.files = path, TensorFiles(path)
        self.manifest, self.steps = read_manifest(path), read_steps(path)
        #: Each layer with each of its ops.
        self._held = dict.fromkeys((sample.layer, sample.op) for step in self.steps for sample in step.samples)
        recorded = dict.fromkeys(layer for layer, _ in self._held)
        self.layers = list(dict.fromkeys([*filter(recorded.__contains__, self.manifest.layers), *recorded]))
        self.step_numbers = sorted({step.step for step in self.steps})

    @property
    def nbytes(self) -> int:
        paths = [self.path / file for file in {MANIFEST, CURVES}.union(*(step.files() for step in self.steps))]
        return sum(path.stat().st_size for path in paths if path.exists())

    @property
    def curves(self) -> Curves:
        return read_curves(self.path)

    def calls(self, layers: Names = None, op: Names = None, steps: Steps = None) -> Iterator[StoredCall]:
        chosen, when = self._select(layers, op), self._select_steps(steps)
        return (StoredCall(step, s, self.files) for step in when for s in step.samples if (s.layer, s.op) in chosen)

    def choose(self, layers: Names, op: Names, steps: Steps = None) -> list[StoredCall]:
        """As `calls`, and there must be one."""
        if not (calls := list(self.calls(layers, op, steps))):
            raise PeatError(f"the chosen layers have no samples at steps={steps!r}; choose others")
        return calls

    def warn_unless_golden(self) -> None:
        if flaws := self.manifest.flaws:
            warn(f"{str(self.path)!r} is not a clean baseline, since {', and '.join(flaws)}")

    def _select_steps(self, steps: Steps) -> list[StepEntry]:
        if steps is None:
            return self.steps
        wanted = list(steps) if isinstance(steps, Iterable) else [steps]
        if not wanted or any(step not in self.step_numbers for step in wanted):
            raise PeatError(f"steps={steps!r} is not among the recorded steps, {listing(self.step_numbers, most=20)}")
        return [step for step in self.steps if step.step in wanted]

    def _select(self, layers: Names, op: Names) -> set[tuple[str, str]]:
        names = set(select(as_names("layers", layers), self.layers))
        pairs, wanted = {pair for pair in self._held if pair[0] in names}, as_names("op", op)
        if wanted is None or "all" in wanted:
            return pairs
        held = sorted({name for _, name in pairs})
        choose_ops([name for name in wanted if name not in held] or None)  # a misspelt op lists the known ones
        if not (chosen := {pair for pair in pairs if pair[1] in wanted}):
            among = f" among layers={layers!r}" if layers else ""
            raise PeatError(f"{str(self.path)!r} holds no op={op!r}{among}; it holds {listing(held, most=20)}")
        return chosen
