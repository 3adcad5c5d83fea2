"""`Recording`: a lazy, read-only view of a recording's folder."""

from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path

from peat_lightning.messages import PeatError, listing, warn
from peat_lightning.ops.registry import choose_ops
from peat_lightning.recording.format import MANIFEST, StepEntry, read_manifest, read_steps
from peat_lightning.recording.sample import Sample
from peat_lightning.recording.tensors import TensorFiles
from peat_lightning.selection import Names, as_names, select

Steps = int | Iterable[int] | None


class Recording:
    """The steps that were finished when it was opened. Training may still be adding more."""

    def __init__(self, path: str | PathLike[str]) -> None:
        if not isinstance(path, str | PathLike):
            raise PeatError(f"{path!r} is not a recording; give a Recording or the path of its folder")
        self.path = Path(path).expanduser()
        self._manifest = read_manifest(self.path)
        self._steps = read_steps(self.path)
        self._files = TensorFiles(self.path)
        recorded = {sample.layer: sample.op for step in self._steps for sample in step.samples}
        self._ops = {name: recorded[name] for name in self._manifest.layers if name in recorded} | recorded

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}: {len(self.layers)} layers, {len(self.steps)} steps)"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that have samples, in the model's order."""
        return list(self._ops)

    @property
    def steps(self) -> list[int]:
        return sorted({step.step for step in self._steps})

    @property
    def nbytes(self) -> int:
        """The size on disk."""
        paths = [self.path / file for file in {MANIFEST}.union(*(step.files() for step in self._steps))]
        return sum(path.stat().st_size for path in paths if path.exists())

    def samples(self, layers: Names = None, op: Names = None, *, steps: Steps = None) -> Iterator[Sample]:
        """The samples of the chosen layers, ops and steps (default: all), by step, then rank, then order of call."""
        chosen, when = set(self._select(layers, op)), self._select_steps(steps)
        return (Sample(step, entry, self._files) for step in when for entry in step.samples if entry.layer in chosen)

    def _select_steps(self, steps: Steps) -> list[StepEntry]:
        if steps is None:
            return self._steps
        wanted = list(steps) if isinstance(steps, Iterable) else [steps]
        if not wanted or any(step not in self.steps for step in wanted):
            raise PeatError(f"steps={steps!r} is not among the recorded steps, {listing(self.steps, most=20)}")
        return [step for step in self._steps if step.step in wanted]

    def _select(self, layers: Names, op: Names) -> list[str]:
        names = select(as_names("layers", layers), self.layers)
        wanted = as_names("op", op)
        if wanted is None or "all" in wanted:
            return names
        held = sorted({self._ops[name] for name in names})
        choose_ops([name for name in wanted if name not in held] or None)  # a misspelt op lists the known ones
        chosen = [name for name in names if self._ops[name] in wanted]
        if not chosen:
            among = f" among layers={layers!r}" if layers else ""
            raise PeatError(f"{str(self.path)!r} holds no op={op!r}{among}; it holds {listing(held, most=20)}")
        return chosen


RecordingLike = Recording | str | PathLike[str]


def open_recording(recording: RecordingLike) -> Recording:
    """The recording, which must have something in it."""
    opened = recording if isinstance(recording, Recording) else Recording(recording)
    if not opened.layers:
        raise PeatError(f"{str(opened.path)!r} holds no finished step yet; let its run record one")
    return opened


def warn_unless_golden(recording: Recording) -> None:
    if faults := recording._manifest.faults:
        warn(f"{str(recording.path)!r} is not a golden run: it was trained with {', '.join(faults)}")


def choose_samples(recording: Recording, layers: Names, op: Names, steps: Steps) -> list[Sample]:
    if not (samples := list(recording.samples(layers, op, steps=steps))):
        raise PeatError(f"the chosen layers have no samples at steps={steps!r}; choose others")
    return samples
