"""`Recording`: a lazy, read-only view of a recording's folder."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from peat_lightning.recording.archive import Archive, Steps
from peat_lightning.recording.sample import Sample
from peat_lightning.support.messages import PeatError
from peat_lightning.support.selection import Names


class Recording:
    """The steps that were finished when it was opened. Training may still be adding more."""

    def __init__(self, path: str | PathLike[str]) -> None:
        if not isinstance(path, str | PathLike):
            raise PeatError(f"{path!r} is not a recording; give a Recording or the path of its folder")
        self.path = Path(path).expanduser()
        self._archive = Archive(self.path)

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}: {len(self.layers)} layers, {len(self.steps)} steps)"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that have samples, in the model's order."""
        return list(self._archive.layers)

    @property
    def steps(self) -> list[int]:
        return list(self._archive.step_numbers)

    @property
    def nbytes(self) -> int:
        """The size on disk."""
        return self._archive.nbytes

    def samples(self, layers: Names = None, op: Names = None, *, steps: Steps = None) -> Iterator[Sample]:
        """The samples of the chosen layers, ops and steps (default: all), by step, then rank, then order of call."""
        return map(Sample, self._archive.calls(layers, op, steps))


RecordingLike = Recording | str | PathLike[str]


def open_archive(recording: RecordingLike) -> Archive:
    """The recording, which must have something in it."""
    archive = (recording if isinstance(recording, Recording) else Recording(recording))._archive
    if not archive.layers:
        raise PeatError(f"{str(archive.path)!r} holds no finished step yet; let its run record one")
    return archive
